"""Undoes what the step after loading did to a layer's weights. Raises NotImplementedError for a layout that we lack.

Letters: N outputs, K inputs, I intermediate width.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_PLAIN = (torch.bfloat16, torch.float16, torch.float32)
_GATE_FIRST = ("TRITON", "BATCHED_TRITON", "DEEPGEMM", "BATCHED_DEEPGEMM", "VLLM_CUTLASS", "BATCHED_VLLM_CUTLASS")
_UP_FIRST = ("FLASHINFER_CUTLASS", "FLASHINFER_TRTLLM")
_SHUFFLING = ("Marlin", "Humming", "Aiter", "Mxfp8", "B12x", "CPU", "XPU")
Held = dict[str, Any]  # `granularity`, and for one scale its value


def linear_matrix(layer: Any, kernel: str) -> tuple[Tensor, Held]:
    """[N, K], dequantized."""
    weight = layer.weight
    if weight.dtype in _PLAIN:
        return weight, {}
    if weight.dtype not in _FP8 or weight.ndim != 2 or any(word in kernel for word in _SHUFFLING):
        raise NotImplementedError
    # Per-channel and per-tensor weights are held as a transposed view. ROCm pads rows, so neither kind is contiguous.
    if weight.stride(1) != 1:
        weight = weight.t()
    if weight.shape[1] != getattr(layer, "input_size_per_partition", weight.shape[1]):
        raise NotImplementedError
    return _dequantized(weight, _scale(layer, "weight"), getattr(layer, "weight_block_size", None))


def unpermuted(values: Tensor, part: str, attention: Any) -> Tensor:
    """Llama 4's loader puts the even rows of each head of q and k before its odd rows."""
    if type(attention).__name__ != "Llama4Attention" or part not in ("q_proj", "k_proj") or values.ndim != 2:
        return values
    return values.unflatten(0, (-1, 2, attention.head_dim // 2)).transpose(1, 2).flatten(0, 2)


def expert_matrices(layer: Any, kernel: str, parent: Any) -> Iterator[tuple[int, str, Tensor, Held]]:
    """Each local expert by its global number, with each projection [N, K]."""
    method, moe = layer.quant_method, layer.moe_config
    backend = (
        getattr(getattr(method, "unquantized_backend", None), "name", "TRITON") if "Unquantized" in kernel else kernel
    )
    block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
    width = moe.intermediate_size_per_partition
    shuffled = backend == "FLASHINFER_TRTLLM"
    padded = getattr(moe, "intermediate_size_per_partition_unpadded", None) not in (None, width)
    known = backend in (*_GATE_FIRST, *_UP_FIRST) and not hasattr(layer, "expert_substitution")
    if not known or padded or (shuffled and not block):
        raise NotImplementedError
    shapes, size = ((2 * width, moe.hidden_dim), (moe.hidden_dim, width)), width * moe.hidden_dim
    if (layer.w13_weight[0].numel(), layer.w2_weight[0].numel()) != (2 * size, size):
        raise NotImplementedError
    for number, local in _local_experts(layer, parent):
        for at, name in enumerate(("w13_weight", "w2_weight")):
            values = getattr(layer, name)[local]
            held: Held = {}
            if shuffled:
                places = _trtllm_places(shapes, values.device)[at]
                values = values.flatten().view(torch.uint8)[places].view(values.dtype).view(shapes[at])
            if values.dtype not in _PLAIN:
                values, held = _dequantized(values, _scale(layer, name)[local], block)
            parts = ("down",) if at else ("up", "gate") if backend in _UP_FIRST else ("gate", "up")
            for part, matrix in zip(parts, values.chunk(len(parts))):  # noqa: B905
                yield number, part, matrix, held


def _local_experts(layer: Any, parent: Any) -> list[tuple[int, int]]:
    """Each expert's number in the checkpoint, with its place in this rank's tensors."""
    mapping, count = getattr(layer, "expert_map", None), len(layer.w2_weight)
    local = dict(enumerate(range(count) if mapping is None else mapping.tolist()))
    physical = [[number] for number in local]
    parallel = layer.moe_config.moe_parallel_config
    if getattr(parallel, "enable_eplb", False) or getattr(layer, "enable_eplb", False):
        # Load balancing moves and copies experts. The router's map says where they are now.
        table = getattr(getattr(parent, "eplb_state", layer), "logical_to_physical_map", None)
        if table is None:
            raise NotImplementedError
        physical = table.tolist()
    return [
        (number, local[at]) for number, copies in enumerate(physical) for at in copies if 0 <= local.get(at, -1) < count
    ]


def _scale(layer: Any, name: str) -> Tensor:
    scale = getattr(layer, f"{name}_scale_inv", None)
    return getattr(layer, f"{name}_scale") if scale is None else scale


def _dequantized(codes: Tensor, scale: Tensor, block: Any) -> tuple[Tensor, Held]:
    rows, columns = codes.shape
    if codes.dtype not in _FP8:
        raise NotImplementedError
    if block and scale.dtype == torch.int32:  # DeepGEMM on Blackwell: four exponents a word, for every row
        exponents = (scale[:rows, :, None] >> torch.arange(0, 32, 8, device=scale.device)) & 255
        scale, block = (exponents.flatten(1)[:, : -(-columns // block[1])].float() - 127).exp2(), (1, block[1])
    if block and scale.shape == (-(-rows // block[0]), -(-columns // block[1])):
        values, by_row = codes.float(), scale.float().repeat_interleave(block[0], 0)[:rows]
        whole = columns // block[1]
        values[:, : whole * block[1]].unflatten(1, (whole, block[1])).mul_(by_row[:, :whole, None])
        values[:, whole * block[1] :] *= by_row[:, -1:]
        return values, {"granularity": "block"}
    if scale.numel() == 1:
        stored = scale.item() / 2 if codes.dtype == torch.float8_e4m3fnuz else scale.item()  # ROCm doubles it
        return codes.float() * scale.float().flatten(), {"granularity": "tensor", "scale": stored}
    if scale.numel() == rows:
        return codes.float() * scale.float().reshape(rows, 1), {"granularity": "channel"}
    raise NotImplementedError


@lru_cache(maxsize=2)
def _trtllm_places(shapes: tuple[tuple[int, int], ...], device: torch.device) -> list[Tensor]:
    """Where each value went, found by giving vLLM's own shuffle each position's number, a byte at a time."""
    from vllm.model_executor.layers.quantization.utils import flashinfer_utils

    shuffle = getattr(flashinfer_utils, "_shuffle_deepseek_fp8_moe_weights", None)
    if shuffle is None:
        raise NotImplementedError
    numbers = [torch.arange(rows * columns, device=device).view(1, rows, columns) for rows, columns in shapes]
    origins = [torch.zeros(one.numel(), dtype=torch.long, device=device) for one in numbers]
    for shift in range(0, 32, 8):
        moved = shuffle(*(((one >> shift) & 255).to(torch.uint8).view(torch.float8_e4m3fn) for one in numbers))
        for origin, plane in zip(origins, moved):  # noqa: B905
            origin += plane.flatten().view(torch.uint8).long() << shift
    return [origin.argsort() for origin in origins]
