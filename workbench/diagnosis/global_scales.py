"""Parts of a fused module whose global scales differ. A kernel takes one for all of them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import FUSED_PARTS, PROJECTIONS
from workbench.diagnosis.finding import Finding, about, finding
from workbench.formats.scales import scale_values
from workbench.thresholds import HARMFUL_GLOBAL_SCALE, SAME_GLOBAL_SCALE

_ORDER = [*PROJECTIONS, *(part for parts in FUSED_PARTS.values() for part in parts)]


class Mismatch(NamedTuple):
    parts: list[str]  # of one fused module, or of one expert
    odd: list[str]  # those that differ from most, or else from the first
    ratio: float  # of the largest to the smallest
    draft: bool


def find_mismatches(checkpoint: Checkpoint, among: list[Module]) -> list[Mismatch]:
    fused: dict[tuple[str, int | None], list[Module]] = defaultdict(list)
    for module in among:
        if module.global_scale and module.place.projection != "down":
            fused[module.place.group, module.expert].append(module)
    found = []
    for modules in fused.values():
        for parts in _scales_by_part(checkpoint, modules):
            scales = [scale for _, scale in parts]
            if all(0 < scale < np.inf for scale in scales) and max(scales) > (1 + SAME_GLOBAL_SCALE) * min(scales):
                usual = max(scales, key=scales.count)
                odd = [label for label, scale in parts if abs(scale / usual - 1) > SAME_GLOBAL_SCALE / 2]
                draft = modules[0].place.tower == "draft"
                found.append(Mismatch([label for label, _ in parts], odd, max(scales) / min(scales), draft))
    return found


def _scales_by_part(checkpoint: Checkpoint, modules: list[Module]) -> Iterator[list[tuple[str, float]]]:
    """A tensor of fused experts gives a list for each expert."""
    stored = {module: scale_values(checkpoint.tensors[module.global_scale or ""]).tolist() for module in modules}
    if len(modules) > 1 and all(len(scales) == 1 for scales in stored.values()):
        yield [(module.name, stored[module][0]) for module in sorted(modules, key=_position)]
    for module, scales in stored.items():
        experts = checkpoint.tensors[module.weight].shape[0] if module.fused_experts else 1
        if module.place.projection == "gate_up" and len(scales) == 2 * experts:
            for expert in range(experts):
                label = f"{module.name}[{expert}]" if module.fused_experts else module.name
                yield [(label, scale) for scale in scales[2 * expert : 2 * expert + 2]]


def _position(module: Module) -> int:
    part = module.place.projection or module.name.rpartition(".")[2]
    return _ORDER.index(part) if part in _ORDER else len(_ORDER)


def mismatch_findings(mismatches: list[Mismatch]) -> Iterator[Finding]:
    by_severity = defaultdict(list)
    for mismatch in mismatches:
        harmful = mismatch.ratio > HARMFUL_GLOBAL_SCALE and not mismatch.draft
        by_severity["error" if harmful else "warning"].append(mismatch)
    for severity, found in by_severity.items():
        names, ratio = {label for mismatch in found for label in mismatch.odd}, max(one.ratio for one in found)
        yield finding(
            "global-scale-mismatch",
            severity,
            names,
            about(names, "has", "have", "another global scale than the rest of the same fused module"),
            "An engine that fuses them keeps one for gate and up, and one for q, k and v.",
            f"So weights are off by a factor of up to {ratio:.3g}.",
            fix="give them one global scale, and fold the difference into their blocks' scales.",
            ratio=ratio,
        )
