"""Checks of the stored values themselves, streamed in pieces. Needs numpy, and no torch for files."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from workbench.checkpoint.catalog import is_transposed
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, owner_of
from workbench.checkpoint.tensors import FP8, LazyTensor
from workbench.diagnosis.finding import Finding, finding, subject
from workbench.intent import read_intent
from workbench.intent.scheme import Scheme
from workbench.progress import Progress

TINY_SCALE = 1e-19  # its square is the smallest normal float32
# Read as integers, the smallest magnitude that is NaN or infinite.
_NON_FINITE = {FP8: (1, 0x7F), "BF16": (2, 0x7F80), "F16": (2, 0x7C00), "F32": (4, 0x7F800000)}
_AGAIN = "Fix: quantize again from the BF16 original (`--reference`)."
_FAULTS = {
    "nan-weight": ("nan-weight", "error", "NaN or infinite weights, which spread to every later layer.", _AGAIN),
    "non-finite": ("bad-scale", "error", "a NaN or infinite scale, so the output becomes NaN.", _AGAIN),
    "negative": ("bad-scale", "error", "a negative scale, which flips the sign of its weights.", _AGAIN),
    "zero": ("bad-scale", "error", "a zero scale on weights that are not zero, which erases them.", _AGAIN),
    "input": ("bad-scale", "error", "an input scale that is not a positive number.", "Fix: use dynamic activations."),
    "tiny": (
        "tiny-scale",
        "warning",
        f"scales below {TINY_SCALE:g}. They are valid, but some kernels give NaN on them.",
        "Fix: raise them to a safe floor, which rounds those weights to zero.",
    ),
}


def check_values(
    checkpoint: Checkpoint, progress: Progress, weights_of: Collection[str] | None = None
) -> list[Finding]:
    """Reads every scale, and the weights of all modules or only of those named."""
    intent, tensors = read_intent(checkpoint), checkpoint.tensors
    found: dict[str, list[str]] = defaultdict(list)
    for done, (name, tensor) in enumerate(tensors.items()):
        if done % 64 == 0:
            progress("Reading values", done, len(tensors))
        owner = owner_of(name)
        module = checkpoint.modules.get(owner)
        if module is None or name == module.weight:
            if (weights_of is None or owner in weights_of) and _has_non_finite(tensor):
                fused = module is not None and module.fused_experts
                experts = [e for e in range(tensor.shape[0]) if _has_non_finite(tensor.expert(e))] if fused else []
                found["nan-weight"] += _labels(owner, experts, tensor)
        elif module.kind == "fp8" and name == module.scale:
            for fault, labels in _scale_faults(checkpoint, module, intent.fp8_scheme(module)):
                found[fault] += labels
        elif module.kind == "fp8" and name == module.input_scale:
            scale = _floats(tensor)
            if not (np.isfinite(scale) & (scale > 0)).all():
                found["input"].append(owner)
    return [
        finding(code, severity, found[fault], subject(found[fault], "has", "have"), what, fix, fault=fault)
        for fault, (code, severity, what, fix) in _FAULTS.items()
        if found[fault]
    ]


def _has_non_finite(tensor: LazyTensor) -> bool:
    if tensor.dtype not in _NON_FINITE:
        return False
    width, least = _NON_FINITE[tensor.dtype]
    sign = 1 << (8 * width - 1)
    return any(
        np.frombuffer(chunk, f"<i{width}").max(initial=0) >= least
        or np.frombuffer(chunk, f"<u{width}").max(initial=0) >= sign + least
        for chunk in tensor.chunks()
    )


def _bytes(tensor: LazyTensor) -> bytes:
    return b"".join(map(bytes, tensor.chunks()))


def _floats(tensor: LazyTensor) -> NDArray[np.floating]:
    raw = _bytes(tensor)
    if tensor.dtype == "BF16":
        return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    if tensor.dtype in ("U8", "F8_E8M0"):
        exponents = np.frombuffer(raw, np.uint8).astype(np.float64)
        # An exponent of 0 is how these formats mark an all-zero block.
        return np.where(exponents == 255, np.nan, np.where(exponents == 0, 0, np.exp2(exponents - 127)))
    if tensor.dtype not in ("F16", "F32", "F64"):
        return np.ones(1)
    return np.frombuffer(raw, f"<f{int(tensor.dtype[1:]) // 8}")


def _scale_faults(checkpoint: Checkpoint, module: Module, scheme: Scheme) -> Iterator[tuple[str, list[str]]]:
    weight, tensor = checkpoint.tensors[module.weight], checkpoint.tensors[module.scale or ""]
    scale = _floats(tensor).astype(np.float64)
    if not scale.size or (scale.min() >= TINY_SCALE and scale.max() < np.inf):
        return
    per_expert = module.fused_experts and tensor.shape[:1] == weight.shape[:1] and scale.size > 1
    scale = scale.reshape(weight.shape[0] if per_expert else 1, -1)
    tests = {"non-finite": ~np.isfinite(scale), "negative": np.isfinite(scale) & (scale < 0), "zero": scale == 0}
    for fault, hit in (tests | {"tiny": (scale > 0) & (scale < TINY_SCALE)}).items():
        rows = np.flatnonzero(hit.any(1)).tolist()
        if fault == "zero":
            turned = is_transposed(checkpoint, module)
            rows = [r for r in rows if _erases(weight.expert(r) if per_expert else weight, hit[r], scheme, turned)]
        if rows:
            yield fault, _labels(module.name, rows if per_expert else [], weight)


def _erases(weight: LazyTensor, zero_scales: NDArray[np.bool_], scheme: Scheme, transposed: bool) -> bool:
    nonzero = (np.frombuffer(_bytes(weight), np.uint8) & 0x7F).reshape(-1, weight.shape[-1])
    if not nonzero.size:
        return False
    block = scheme.block[::-1] if transposed else scheme.block
    for axis, side in enumerate(block):
        nonzero = np.maximum.reduceat(nonzero, range(0, nonzero.shape[axis], side or nonzero.shape[axis]), axis)
    return bool(nonzero.ravel()[zero_scales].any() if nonzero.size == zero_scales.size else nonzero.any())


def _labels(name: str, experts: list[int], tensor: LazyTensor) -> list[str]:
    return [f"{name}[{expert}]" for expert in experts] if 0 < len(experts) < tensor.shape[0] else [name]
