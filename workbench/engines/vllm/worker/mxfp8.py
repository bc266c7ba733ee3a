"""MXFP8 as FlashInfer's and torch's kernels hold it. Letters: N outputs, K inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

GROUP = 32
HELD = {"granularity": "block", "group": GROUP}
_TRANSPOSED, _SHUFFLED = "FlashInferCutedslMxfp8LinearKernel", "FlashInferTrtllmMxfp8LinearKernel"
_EMULATED = "EmulationMxfp8LinearKernel"
LINEARS = (_TRANSPOSED, _SHUFFLED, _EMULATED, "FlashInferCutlassMxfp8LinearKernel", "TorchMxFp8LinearKernel")


def linear(layer: Any, kernel: str) -> Tensor:
    """[N, K], dequantized. Some kernels pad N."""
    codes, scales = layer.weight, layer.weight_scale
    rows, columns = layer.output_size_per_partition, layer.input_size_per_partition
    if codes.ndim != 2:
        raise NotImplementedError
    codes = codes.t() if kernel == _TRANSPOSED else codes
    if len(codes) < rows or codes.shape[1] != columns or not codes.is_contiguous():
        raise NotImplementedError
    if kernel == _EMULATED:
        return codes if codes.dtype == torch.bfloat16 else _dequantized(codes, scales)
    if scales.ndim != 1:
        raise NotImplementedError
    values = _dequantized(codes, _unswizzled(scales, len(codes), columns // GROUP))
    return (_unshuffled(values) if kernel == _SHUFFLED else values)[:rows]


def trtllm_expert(codes: Tensor, scales: Tensor, is_down: bool) -> Tensor:
    """Its down, or its up and then its gate. The kernel has those two row by row in turn."""
    values = _unshuffled(_dequantized(codes, _unswizzled(scales, len(codes), codes.shape[1] // GROUP)))
    return values if is_down else torch.cat([values[::2], values[1::2]])


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 is the exponent of a float32."""
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def _dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    fits = scales.element_size() == 1 and codes.shape == (len(scales), scales.shape[-1] * GROUP)
    if codes.dtype != torch.float8_e4m3fn or not fits:
        raise NotImplementedError
    return codes.float().unflatten(1, (-1, GROUP)).mul_(powers_of_two(scales)[..., None]).flatten(1)


def _unswizzled(scales: Tensor, rows: int, columns: int) -> Tensor:
    """From tiles of 128 rows and 4 columns, in which rows that are 32 apart lie together."""
    down, across = -(-rows // 128), -(-columns // 4)
    if scales.element_size() != 1 or scales.numel() != down * across * 512:
        raise NotImplementedError
    tiles = scales.view(torch.uint8).reshape(down, across, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(128 * down, -1)[:rows, :columns]


def _unshuffled(values: Tensor) -> Tensor:
    """In each 32 rows, TRT-LLM puts every fourth first."""
    if len(values) % 32:
        raise NotImplementedError
    return values.unflatten(0, (-1, 4, 8)).transpose(1, 2).flatten(0, 2)
