"""Undoes what the step after loading did to a layer's weights. Raises NotImplementedError for a layout that we lack.

Letters: N outputs, K inputs, I intermediate width.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from . import marlin, mxfp8

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_PLAIN = (torch.bfloat16, torch.float16, torch.float32)
_GATE_FIRST = ("TRITON", "BATCHED_TRITON", "DEEPGEMM", "BATCHED_DEEPGEMM", "VLLM_CUTLASS", "BATCHED_VLLM_CUTLASS")
_UP_FIRST = ("FLASHINFER_CUTLASS", "FLASHINFER_TRTLLM")
_SHUFFLING = ("Marlin", "Humming", "Aiter", "Mxfp8", "MxFp8", "B12x", "CPU", "XPU")
_RELEASE = "0.35."  # of Marlin's and MXFP8's layouts, which change between releases with no change of shape
_PACKED = ("weight_packed", "qweight")
_BESIDE_PACKED = ("scales", "qzeros", "w_zp", "g_idx", "weight_g_idx", "weight_shape", "weight_scale_2", "alpha")
Held = dict[str, Any]  # the fields of a `Digest` that say how it is quantized


def own_parameters(layer: Any) -> dict[str, Tensor]:
    """A packed weight is called `weight`, and stands for the tensors that unpack it too."""
    own = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    packed = next((own[name] for name in _PACKED if name in own), own.get("weight"))
    if packed is None or packed.is_floating_point():
        return own
    return {"weight": packed} | {name: one for name, one in own.items() if name not in _PACKED + _BESIDE_PACKED}


def as_stored(layer: Any, name: str, tensor: Tensor, kernel: str) -> tuple[Tensor, Held]:
    """One of `own_parameters`, dequantized. A linear's weight is [N, K]."""
    if name not in ("weight", "bias"):
        return tensor, {}
    if kernel in marlin.LINEARS:
        _require_release()
        return marlin.linear(layer, kernel) if name == "weight" else (marlin.bias(layer), {})
    if name == "bias":
        return tensor, {}
    if kernel in mxfp8.LINEARS:
        _require_release()
        return mxfp8.linear(layer, kernel), mxfp8.HELD
    return _linear_matrix(layer, tensor, kernel)


def _linear_matrix(layer: Any, weight: Tensor, kernel: str) -> tuple[Tensor, Held]:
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
    sides = ("intermediate_size_per_partition", "hidden_dim")
    padded = any(getattr(moe, f"{side}_unpadded", None) not in (None, getattr(moe, side)) for side in sides)
    if padded or backend not in (*_GATE_FIRST, *_UP_FIRST, *marlin.EXPERTS) or hasattr(layer, "expert_substitution"):
        raise NotImplementedError
    if backend in marlin.EXPERTS:
        _require_release()
        if moe.activation.name == "SWIGLUOAI":  # gate and up take turns, row by row
            raise NotImplementedError
    read = marlin.experts(layer) if backend in marlin.EXPERTS else partial(_expert, layer, backend)
    for number, local in _local_experts(layer, parent):
        for is_down in (False, True):
            values, held = read(local, is_down)
            parts = ("down",) if is_down else ("up", "gate") if backend in _UP_FIRST else ("gate", "up")
            for part, matrix in zip(parts, values.chunk(len(parts))):  # noqa: B905
                yield number, part, matrix, held


def _expert(layer: Any, backend: str, local: int, is_down: bool) -> tuple[Tensor, Held]:
    """Its down, or its gate and up together."""
    method, moe, name = layer.quant_method, layer.moe_config, "w2_weight" if is_down else "w13_weight"
    block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
    width, values = moe.intermediate_size_per_partition, getattr(layer, name)[local]
    shapes = (2 * width, moe.hidden_dim), (moe.hidden_dim, width)
    rows, columns = shapes[is_down]
    shuffled, is_mxfp8 = backend == "FLASHINFER_TRTLLM", tuple(block or ()) == (1, mxfp8.GROUP)
    if values.numel() != rows * columns or (shuffled and not block):
        raise NotImplementedError
    if is_mxfp8:
        _require_release()
        if shuffled:
            return mxfp8.trtllm_expert(values, _scale(layer, name)[local], is_down), mxfp8.HELD
        if backend != "DEEPGEMM":
            raise NotImplementedError
        return _dequantized(values, _scale(layer, name)[local], block)[0], mxfp8.HELD
    if shuffled:
        places = _trtllm_places(shapes, values.device)[is_down]
        values = values.flatten().view(torch.uint8)[places].view(values.dtype).view(rows, columns)
    return (values, {}) if values.dtype in _PLAIN else _dequantized(values, _scale(layer, name)[local], block)


def _require_release() -> None:
    if not sys.modules["vllm"].__version__.startswith(_RELEASE):
        raise NotImplementedError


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
    if codes.dtype not in _FP8 or scale.dtype == torch.uint8:
        raise NotImplementedError
    if block and scale.dtype == torch.int32:  # DeepGEMM on Blackwell: four exponents a word, for every row
        exponents = (scale[:rows, :, None] >> torch.arange(0, 32, 8, device=scale.device)) & 255
        scale, block = (exponents.flatten(1)[:, : -(-columns // block[1])].float() - 127).exp2(), (1, block[1])
    if block and scale.shape == (-(-rows // block[0]), -(-columns // block[1])):
        values, by_row = _widened(codes), scale.float().repeat_interleave(block[0], 0)[:rows]
        whole = columns // block[1]
        values[:, : whole * block[1]].unflatten(1, (whole, block[1])).mul_(by_row[:, :whole, None])
        values[:, whole * block[1] :] *= by_row[:, -1:]
        return values, {"granularity": "block"}
    if scale.numel() == 1:
        stored = scale.item() / 2 if codes.dtype == torch.float8_e4m3fnuz else scale.item()  # ROCm doubles it
        return _widened(codes).mul_(scale.float().flatten()), {"granularity": "tensor", "scale": stored}
    if scale.numel() == rows:
        return _widened(codes).mul_(scale.float().reshape(rows, 1)), {"granularity": "channel"}
    raise NotImplementedError


def _widened(codes: Tensor) -> Tensor:
    """In float32. Torch's CPU cast is slow; shifted up 7 bits, any code but NaN is the float16 for its value / 256."""
    signed, fast = codes.view(torch.int8), codes.is_cpu and codes.dtype == torch.float8_e4m3fn and codes.numel()
    if not fast or signed.amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF:
        return codes.float()
    return signed.to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16).mul_(256).float()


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
