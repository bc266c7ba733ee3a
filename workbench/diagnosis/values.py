"""Checks of the stored values themselves, streamed in pieces. Needs numpy, and no torch for files."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.checkpoint.catalog import is_transposed
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, owner_of
from workbench.checkpoint.names import locate
from workbench.checkpoint.ranges import prefetched
from workbench.checkpoint.tensors import DTYPES, LazyTensor, Stored, byte_size, total_bytes
from workbench.diagnosis.finding import Finding, about, finding
from workbench.diagnosis.global_scales import Mismatch, find_mismatches, mismatch_findings
from workbench.diagnosis.scales import INPUT_SCALE_FIX
from workbench.formats import format_of, format_of_dtype
from workbench.formats.format import Codes, Format
from workbench.formats.packed import codes_of, scales_of
from workbench.formats.scales import scale_values, underflows
from workbench.intent import read_intent
from workbench.intent.kv_cache import CACHE_TENSOR
from workbench.intent.record import Intent
from workbench.progress import Progress
from workbench.thresholds import TINY_SCALE

Floats = NDArray[np.floating]
Faults = Iterator[tuple[str, list[str]]]  # a key of `_FAULTS`, and the modules that have it

# Other loose tensors, such as masks and clipping bounds, may be infinite by design.
_LEARNT = re.compile(r"weight$|bias$|A_log$|sinks$")
_REPORT_EVERY = 0.1  # seconds
_BATCH_BYTES = 1 << 30  # of a hub model, on disk at once
_AGAIN = "quantize again from the BF16 original (`--reference`)."


class _Fault(NamedTuple):
    code: str
    what: str
    consequence: str
    fix: str = _AGAIN
    severity: str = "error"


_FAULTS = {
    "nan-weight": _Fault("nan-weight", "NaN or infinite weights", ", which spread to every later layer."),
    "zeros": _Fault(
        "zero-weight",
        "only zeros",
        ", which erases all that passes through.",
        "restore it from the BF16 original (`--reference`).",
    ),
    "non-finite": _Fault("bad-scale", "a NaN or infinite scale", ", so the output becomes NaN."),
    "negative": _Fault("bad-scale", "a negative scale", ", which flips the sign of its weights."),
    "zero": _Fault("bad-scale", "a zero scale on weights that are not zero", ", which erases them."),
    "input": _Fault("bad-scale", "an input scale that is not a positive number", ".", "use dynamic activations."),
    "global": _Fault("bad-scale", "a global scale that is not a positive number", ", which spoils all its weights."),
    "uncalibrated": _Fault(
        "bad-scale",
        "an input scale that is not a positive number",
        ", as when calibration sends an expert no token. Kernels that round inputs to 4 bits can give NaN on it.",
        INPUT_SCALE_FIX,
    ),
    "cache": _Fault(
        "bad-scale",
        "a KV-cache scale that is not a positive number",
        ", which breaks attention under an FP8 KV cache.",
        "calibrate again, or serve with the FP8 KV cache off.",
    ),
    "tiny": _Fault(
        "tiny-scale",
        f"scales below {TINY_SCALE:g}",
        ". They are valid, but some kernels give NaN on them.",
        "raise them to a safe floor, which rounds those weights to zero.",
        "warning",
    ),
}


class ValueScan:
    """Reads each tensor at most once, in any order."""

    def __init__(self, checkpoint: Checkpoint, progress: Progress, within: Iterable[str] | None = None) -> None:
        """`within` limits it to those tensors."""
        self._checkpoint, self._intent, self._progress = checkpoint, read_intent(checkpoint), progress
        self._left = dict.fromkeys(checkpoint.tensors if within is None else within)
        self._within = set(self._left)
        self._found: dict[tuple[str, bool], list[str]] = defaultdict(list)

    def scales(self, names: Iterable[str] | None = None) -> None:
        """Of these tensors or of all, those that are no weights."""
        self._read(
            "Reading scales", [name for name in (self._left if names is None else names) if not self._is_weight(name)]
        )

    def weights(self, modules: Collection[str] | None = None) -> None:
        names = filter(self._is_weight, self._left)
        self._read("Reading values", [name for name in names if modules is None or owner_of(name) in modules])

    def tensors(self, names: Iterable[str]) -> None:
        self._read("Reading values", list(names))

    def findings(self, mismatches: list[Mismatch] | None = None) -> list[Finding]:
        """So far. `mismatches` are the unequal global scales to report, where a reference has explained the others."""
        found = self._found | {("zeros", False): self._erased}
        every = ((fault, in_mtp) for fault in _FAULTS for in_mtp in (False, True))
        findings = [_finding(*kind, found[kind]) for kind in every if found.get(kind)]
        return [*findings, *mismatch_findings(self.mismatches if mismatches is None else mismatches)]

    @cached_property
    def _erased(self) -> list[str]:
        tensors = {name: self._checkpoint.tensors[name] for name in _never_zero(self._checkpoint, self._within)}
        # One row nearly always settles it, and the rest of a head is gigabytes on the hub.
        starts = {name: _first_row(tensor) for name, tensor in tensors.items()}
        with prefetched(starts.values(), self._progress):
            return [owner_of(name) for name in tensors if _is_zero(starts[name]) and _is_zero(tensors[name])]

    @cached_property
    def mismatches(self) -> list[Mismatch]:
        modules = [module for module in self._checkpoint.modules.values() if module.global_scale in self._within]
        with prefetched((self._checkpoint.tensors[module.global_scale or ""] for module in modules), self._progress):
            return find_mismatches(self._checkpoint, modules)

    def _is_weight(self, name: str) -> bool:
        module = self._checkpoint.modules.get(owner_of(name))
        return name == module.weight if module else bool(_LEARNT.search(name))

    def _read(self, task: str, names: list[str]) -> None:
        checkpoint = self._checkpoint
        tensors = {name: checkpoint.tensors[name] for name in names if name in self._left}
        total, done, due = total_bytes(tensors), 0, 0.0
        for batch in _batches(tensors):
            with prefetched(map(tensors.__getitem__, batch), self._progress):
                for name in batch:
                    if time.monotonic() > due:  # by time, since a small scale may need its whole weight read
                        self._progress(task, done, total)
                        due = time.monotonic() + _REPORT_EVERY
                    done += byte_size(tensors[name].dtype, tensors[name].shape)
                    for fault, labels in _faults(checkpoint, self._intent, name, self._is_weight(name)):
                        self._found[fault, locate(name, checkpoint.layer_count)[0].tower == "draft"] += labels
                    del self._left[name]
        if tensors:
            self._progress(task, total, total)


def _batches(tensors: dict[str, LazyTensor]) -> Iterator[list[str]]:
    ends = accumulate(byte_size(tensor.dtype, tensor.shape) for tensor in tensors.values())
    for _, batch in groupby(zip(tensors, ends, strict=True), lambda pair: pair[1] // _BATCH_BYTES):
        yield [name for name, _ in batch]


def _finding(fault: str, in_mtp: bool, labels: list[str]) -> Finding:
    code, what, consequence, fix, severity = _FAULTS[fault]
    where = "That is in a draft layer, which only speculative decoding loads." if in_mtp else ""
    severity = "warning" if in_mtp else severity
    return finding(code, severity, labels, about(labels, "has", "have", what, consequence), where, fix=fix, fault=fault)


def _faults(checkpoint: Checkpoint, intent: Intent, name: str, is_weight: bool) -> Faults:
    owner, tensor = owner_of(name), checkpoint.tensors[name]
    module = checkpoint.modules.get(owner)
    if is_weight:
        if _has_non_finite(tensor):
            experts = range(tensor.shape[0] if module and _holds_experts(module, tensor) else 0)
            yield "nan-weight", _labels(owner, [e for e in experts if _has_non_finite(tensor.expert(e))], tensor)
    elif module is None:
        if name.endswith("_scale") and CACHE_TENSOR.search(name) and not _positive(scale_values(tensor)).all():
            yield "cache", [name]
        elif format_of_dtype(tensor.dtype).plain and _has_non_finite(tensor) and np.isnan(scale_values(tensor)).any():
            yield "nan-weight", [name]
    elif intent.stored_format(module).quantized and (scheme := intent.quantized_scheme(module)).format.quantized:
        weight = codes_of(checkpoint, module, scheme)
        per_expert = _holds_experts(module, weight) and tensor.shape[:1] == weight.shape[:1]
        if name == module.scale:
            block = scheme.block[::-1] if is_transposed(checkpoint, module) else scheme.block
            yield from _scale_faults(module, weight, scales_of(checkpoint, module) or tensor, per_expert, block)
        elif name in (module.input_scale, module.global_scale) and not (sound := _positive(scale_values(tensor))).all():
            faulty = np.flatnonzero(~sound.reshape(weight.shape[0], -1).all(1)).tolist() if per_expert else []
            if name == module.global_scale:
                yield "global", _labels(owner, faulty, weight)
            elif not scheme.has_global_scale:
                yield "input", _labels(owner, faulty, weight)
            elif scheme.activations == "static":
                yield "uncalibrated", _labels(owner, faulty, weight)


def _never_zero(checkpoint: Checkpoint, within: set[str]) -> list[str]:
    """The text model's norms, head and embedding."""
    norms, matrices = [], []
    for name in filter(within.__contains__, checkpoint.outside_experts):
        place = locate(name.removesuffix(".weight"), checkpoint.layer_count)[0]
        readable = format_of_dtype(checkpoint.tensors[name].dtype).supported
        if name.endswith(".weight") and place.tower == "text" and readable:
            if place.part.endswith("norm"):
                norms.append(name)
            elif place.role in ("head", "embedding") and place.layer is None:
                matrices.append(name)
    return matrices if checkpoint.has_zero_centred_norms else norms + matrices


def _first_row(tensor: LazyTensor) -> LazyTensor:
    return tensor.rows(0, 1) if isinstance(tensor, Stored) and tensor.shape[1:] and tensor.shape[0] else tensor


def _is_zero(tensor: LazyTensor) -> bool:
    """Stops at the first piece that is not."""
    width = DTYPES[tensor.dtype][0] // 8
    magnitude = (1 << (8 * width - 1)) - 1  # so that -0 is zero too
    return not any((np.frombuffer(chunk, f"<u{width}") & magnitude).any() for chunk in tensor.chunks())


def _holds_experts(module: Module, weight: Codes) -> bool:
    return len(weight.shape) == 3 and (module.fused_experts or format_of(module).quantized)


def _positive(scale: Floats) -> NDArray[np.bool_]:
    return np.isfinite(scale) & (scale > 0)


def _has_non_finite(tensor: LazyTensor) -> bool:
    return format_of_dtype(tensor.dtype).has_non_finite(tensor)


def _scale_faults(
    module: Module, weight: Codes, scales: LazyTensor, per_expert: bool, block: tuple[int, int]
) -> Faults:
    hit: dict[str, list[int]] = defaultdict(list)
    format = format_of(module)
    for expert in range(weight.shape[0] if per_expert else 1):
        scale = scale_values(scales.expert(expert) if per_expert else scales)
        scale = np.abs(scale) if format.signed_scales else scale
        if not scale.size or (float(scale.min()) >= TINY_SCALE and scale.max() < np.inf):
            continue
        zero, matrix = scale == 0, weight.expert(expert) if per_expert else weight
        tiny = (scale > 0) & (scale < TINY_SCALE)
        tests = {
            "non-finite": not np.isfinite(scale).all(),
            "negative": (np.isfinite(scale) & (scale < 0)).any(),
            "zero": zero.any() and not underflows(scale, scales.dtype) and _erases(format, matrix, zero, block),
            # Trained models have dead rows, and the NaN is known only from kernels with block scales.
            "tiny": tiny.all() if 1 in block else tiny.any(),
        }
        for fault in filter(tests.get, tests):
            hit[fault].append(expert)
    for fault, experts in hit.items():
        yield fault, _labels(module.name, experts if per_expert else [], weight)


def _erases(format: Format, weight: Codes, zero_scales: NDArray[np.bool_], block: tuple[int, int]) -> bool:
    if 0 in weight.shape:
        return False
    nonzero = format.nonzero(weight).reshape(-1, weight.shape[-1])
    # Gate and up in one tensor may have a grid each, one above the other or side by side.
    for parts in ((1, 1), (2, 1), (1, 2)):
        rows, columns = map(_block_starts, nonzero.shape, block, parts)
        if len(rows) * len(columns) == zero_scales.size:
            in_use = np.logical_or.reduceat(np.logical_or.reduceat(nonzero, rows, 0), columns, 1)
            return bool(in_use.ravel()[zero_scales].any())
    return bool(nonzero.any())


def _block_starts(length: int, side: int, parts: int) -> list[int]:
    each = max(length // parts, 1)
    return [start + at for start in range(0, length - each + 1, each) for at in range(0, each, side or each)]


def _labels(name: str, experts: list[int], tensor: Codes) -> list[str]:
    return [f"{name}[{expert}]" for expert in experts] if experts and len(experts) < tensor.shape[0] else [name]
