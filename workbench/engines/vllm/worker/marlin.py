"""Marlin's tiles of FP8, MXFP8, NVFP4, MXFP4 and INT4, read as its kernels read them.

Letters: N outputs, K inputs, G groups along K. Both sides are padded with zeros to whole tiles.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .mxfp8 import powers_of_two

LINEARS = {
    "MarlinFP8ScaledMMLinearKernel": "FP8",
    "MarlinMxfp8LinearKernel": "FP8",
    "MarlinNvFp4LinearKernel": "FP4",
    "MarlinMxFp4LinearKernel": "FP4",
    "MarlinLinearKernel": "INT4",
}
EXPERTS = ("MARLIN", "BATCHED_MARLIN")
_BY_TYPE = {"float8_e4m3fn": "FP8", "float4_e2m1f": "FP4", "uint4b8": "INT4", "uint4": "INT4"}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BIAS = {torch.bfloat16: 127, torch.float16: 15}
Held = dict[str, Any]


def linear(layer: Any, kernel: str) -> tuple[Tensor, Held]:
    """[N, K], dequantized."""
    zero_points = None
    if LINEARS[kernel] == "INT4":
        chosen = getattr(getattr(layer, "scheme", None) or layer.quant_method, "kernel", None)
        if chosen is None or chosen.config.weight_type.size_bits != 4:
            raise NotImplementedError
        words, scales = getattr(layer, chosen.w_q_name), getattr(layer, chosen.w_s_name)
        zero_points = getattr(layer, chosen.w_zp_name) if chosen.config.zero_points else None
        columns, rows = chosen.config.partition_weight_shape
    else:
        words, scales = layer.weight, getattr(layer, "weight_scale_inv", None)
        scales = layer.weight_scale if scales is None else scales
        rows, columns = layer.output_size_per_partition, layer.input_size_per_partition
    global_scale = getattr(layer, "weight_global_scale", None)
    values, held = _matrix(LINEARS[kernel], words, scales, zero_points, global_scale, layer.params_dtype, rows)
    if len(values) < rows or values.shape[1] < columns:
        raise NotImplementedError
    return values[:rows, :columns], held


def bias(layer: Any) -> Tensor:
    if layer.bias.ndim != 1 or len(layer.bias) % 64:
        raise NotImplementedError
    return _by_channel(layer.bias)[: layer.output_size_per_partition]


def experts(layer: Any) -> Callable[[int, bool], tuple[Tensor, Held]]:
    """Gives a local expert's gate and up together, or its down. Scales are those that the kernel is handed."""
    from vllm.scalar_type import ScalarType

    kernel: Any = getattr(getattr(layer.quant_method, "moe_kernel", None), "fused_experts", None)
    format = _BY_TYPE.get(str(ScalarType.from_id(kernel.quant_type_id))) if hasattr(kernel, "quant_type_id") else None
    if format is None:
        raise NotImplementedError
    width, hidden = layer.moe_config.intermediate_size_per_partition, layer.moe_config.hidden_dim
    # The step after loading orders these scales by the wrong side's length. Where that gives another order than the
    # kernel's source reads, only a GPU can say which is right.
    groups = kernel.w1_scale.shape[1]
    if format == "INT4" and groups > 1 and hidden // groups >= width:
        raise NotImplementedError
    gate_up = layer.w13_weight, kernel.w1_scale, kernel.w1_zp, kernel.g1_alphas
    down = layer.w2_weight, kernel.w2_scale, kernel.w2_zp, kernel.g2_alphas
    padded = 16 * layer.w2_weight.shape[1]

    def read(local: int, is_down: bool) -> tuple[Tensor, Held]:
        words, scales, *optional = down if is_down else gate_up
        zero_points, global_scale = (None if tensor is None else tensor[local] for tensor in optional)
        rows = hidden if is_down else width
        values, held = _matrix(format, words[local], scales[local], zero_points, global_scale, layer.params_dtype, rows)
        if padded < width or values.shape != ((hidden, padded) if is_down else (2 * padded, hidden)):
            raise NotImplementedError
        return values[:, :width] if is_down else values.unflatten(0, (2, padded))[:, :width].flatten(0, 1), held

    return read


def _matrix(
    format: str,
    words: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    global_scale: Tensor | None,
    dtype: torch.dtype,
    rows: int,
) -> tuple[Tensor, Held]:
    """With its padding. At least the first `rows` are no padding."""
    bits = 8 if format == "FP8" else 4
    if words.dtype != torch.int32 or words.ndim != 2 or scales.ndim != 2 or dtype not in _EXPONENT_BIAS:
        raise NotImplementedError
    groups, outputs = scales.shape
    if outputs % 64 or words.shape[1] != outputs * bits // 2 or not groups or 16 * len(words) % groups:
        raise NotImplementedError
    codes = _codes(words, bits)
    factors, held = _factors(format, scales, global_scale, dtype)
    if format == "FP8":
        values = codes.view(torch.float8_e4m3fn).float()
    elif format == "FP4":
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=words.device).float()[codes.int()]
    else:
        values = codes.float()
    grouped = values.unflatten(1, (groups, -1))
    if grouped.shape[2] != held.get("group", grouped.shape[2]):
        raise NotImplementedError
    if format == "INT4":
        grouped -= 8 if zero_points is None else _zero_points(zero_points, scales.shape).t()[..., None]
    grouped *= factors.t()[..., None]
    if format == "FP8" and groups == 1 and len(distinct := factors[0, :rows].unique()) == 1:
        held["scale"] = distinct.item()
    # A tensor's scale is repeated for each channel. The checkpoint tells them apart, and at load it is per tensor.
    return values, {"bits": bits, "granularity": "block" if groups > 1 else "tensor", **held}


def _codes(words: Tensor, bits: int) -> Tensor:
    """[N, K], a byte each. A tile of 16 inputs and 64 outputs lies by thread, then warp, then place in a word."""
    raw = words.contiguous().view(torch.uint8)
    if bits == 8:
        # K tile, N tile, the thread's output, its pair of inputs, warp, output + 8, input + 1, input + 8
        tiles = raw.view(len(words), -1, 8, 4, 4, 2, 2, 2)
    else:
        tiles = _nibbles(raw).view(len(words), -1, 8, 4, 4, 2, 2, 2).transpose(5, 6)
    return tiles.permute(1, 4, 5, 2, 0, 7, 3, 6).reshape(-1, 16 * len(words))


def _factors(format: str, scales: Tensor, global_scale: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Held]:
    """[G, N] in float32. The kernels leave a code's exponent unbiased, and its scale makes up for that."""
    if scales.dtype == dtype and format != "FP4":
        ordered = _by_group(scales) if len(scales) > 1 else _by_channel(scales)
        factor = 2.0 ** (7 - _EXPONENT_BIAS[dtype]) if format == "FP8" else 1.0
        return ordered.float() * factor, {"scale_dtype": str(dtype).removeprefix("torch.")}
    if scales.element_size() != 1 or format == "INT4" or len(scales) == 1:
        raise NotImplementedError
    raw = _by_group(_transposed(scales.view(torch.uint8), 2, 2))
    if scales.dtype == torch.float8_e8m0fnu:
        return powers_of_two(raw), {"group": 32}
    if format != "FP4" or scales.dtype != torch.float8_e4m3fn or global_scale is None or global_scale.numel() != 1:
        raise NotImplementedError
    # NVFP4's scale is the float16 of 128 times its value, less the sign and seven low bits. Under 2 it was made 0.
    unit = global_scale.float().flatten() * 2.0 ** (1 - _EXPONENT_BIAS[dtype])
    return (raw.to(torch.int16) << 7).view(torch.float16).float() * unit, {"group": 16, "flushed": True}


def _zero_points(words: Tensor, shape: torch.Size) -> Tensor:
    """[G, N]"""
    if words.dtype != torch.int32 or words.shape != (shape[0], shape[1] // 8):
        raise NotImplementedError
    return _by_group(_transposed(_nibbles(words.contiguous().view(torch.uint8)), 2, 4))


def _nibbles(raw: Tensor) -> Tensor:
    return torch.stack([raw & 15, raw >> 4], -1).flatten(-2)


def _transposed(tensor: Tensor, rows: int, columns: int) -> Tensor:
    return tensor.reshape(-1, rows, columns).transpose(1, 2).reshape(tensor.shape)


def _by_group(scales: Tensor) -> Tensor:
    return _transposed(scales, 8, 8)


def _by_channel(scales: Tensor) -> Tensor:
    return scales.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(scales.shape)
