"""Tensors that should be in the checkpoint and are not."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import abbreviate, locate, number_ranges
from workbench.checkpoint.tensors import Stored
from workbench.diagnosis import expected_tensors
from workbench.diagnosis.expected_tensors import MOST_NAMED
from workbench.diagnosis.finding import Claim, Finding, about, claim, counted, finding
from workbench.diagnosis.misnamed_tensors import find_misnamed
from workbench.diagnosis.module_table import ModuleTable

_NO_WEIGHT = re.compile(r"scale(_inv|_2|s)?$|inv_freq$|zero_point$|qzeros$|g_idx$|weight_shape$")
_CONSEQUENCE = "The engine refuses such a checkpoint, or leaves that memory unset."
_FIX = "download it again, or restore what is absent from the BF16 original (`--reference`)."


def missing_tensors(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    """What is there under another name is told as that, and not as missing."""
    missing = list(_absent_tensors(table, table.checkpoint, set()))
    misnamed = find_misnamed(table, (name for found in missing for name in found.details["tensors"]))
    if misnamed.renames or misnamed.unsure:
        yield from misnamed.findings(table.checkpoint)
        unsure = {name for names in misnamed.unsure.values() for name in names}
        missing = list(_absent_tensors(table, misnamed.renamed(table.checkpoint), unsure))
    yield from missing


def _absent_tensors(table: ModuleTable, checkpoint: Checkpoint, told: set[str]) -> Iterator[Finding]:
    known = table.report.knows_architecture
    indexed, cause = _indexed_but_absent(checkpoint) if checkpoint.absent else (set(), None)
    indexed = {name for name in indexed if owner_of(name) not in told}
    if indexed and cause:
        yield _missing(indexed, cause)
    accounted = told.union(map(owner_of, indexed))

    def absent(*names: Iterable[str]) -> set[str]:
        unheld = (name for name in islice(chain(*names), MOST_NAMED) if name not in checkpoint.tensors)
        return {
            name for name in unheld if (owner := owner_of(name)) not in accounted and owner not in checkpoint.modules
        }

    evident = absent(expected_tensors.implied_by_siblings(checkpoint))
    expected = evident | absent(expected_tensors.absent_experts(checkpoint), _unloaded_for_absence(table))
    bare: dict[str, set[int]] = {}
    if table.engine.knows_family(checkpoint):  # in other families, layers may rightly differ from one another
        layers = expected_tensors.Layers(checkpoint)
        expected |= absent(layers.usual_parts(), expected_tensors.common_parts(checkpoint))
        bare = {} if indexed or told else layers.bare()
    if known:
        yield from _short_fused_experts(checkpoint)

    needed = {name for name in expected if locate(name, checkpoint.layer_count)[0].tower != "draft"}
    if bare or (needed if known else needed & evident):
        gaps = "".join(f" Layer {number_ranges(numbers)} has no {side}." for side, numbers in bare.items())
        yield _missing(expected, claim("The model needs tensors that the checkpoint does not hold", f".{gaps}"))
    elif needed:
        yield _missing(expected, claim("Some layers have fewer experts than the config says"), table.may_be_convention)
    elif expected:
        yield _missing(expected, claim("A draft layer is incomplete"), "This matters only with speculative decoding.")


def _missing(tensors: set[str], cause: Claim, caveat: str = "") -> Finding:
    """With a caveat it is only a warning."""
    modules = set(map(owner_of, tensors))
    listed = f"Absent: {counted(len(tensors), 'tensor')} of {abbreviate(modules)}." if tensors else ""
    severity, fix = ("warning", "") if caveat else ("error", _FIX)
    return finding(
        "missing-tensor", severity, modules, cause, listed, caveat or _CONSEQUENCE, fix=fix, tensors=sorted(tensors)
    )


def _indexed_but_absent(checkpoint: Checkpoint) -> tuple[set[str], Claim]:
    present = {tensor.shard.name for tensor in checkpoint.tensors.values() if isinstance(tensor, Stored)}
    lost = {shard for shard in set(checkpoint.absent.values()) if present.isdisjoint((shard, shard.split("/")[-1]))}
    # A scale that went with a lost shard is part of that loss. Any other is a `missing-scale`, if it is needed.
    names = {name for name, shard in checkpoint.absent.items() if shard in lost or not _NO_WEIGHT.search(name)}
    if not lost:
        return names, claim("The index lists tensors that no shard holds")
    shown = ", ".join(sorted(lost)[:4]) + (f" and {len(lost) - 4} more" if len(lost) > 4 else "")
    return names, claim(f"{counted(len(lost), 'shard')} that the index lists cannot be found", f": {shown}.")


def _unloaded_for_absence(table: ModuleTable) -> Iterator[str]:
    """Where the engine passes over or refuses a tensor, what it misses may be present under another name."""
    report = table.report
    if not report.dropped and not report.refusals:
        yield from (name for gap in report.unloaded for name in gap.tensors if not _NO_WEIGHT.search(name))


def _short_fused_experts(checkpoint: Checkpoint) -> Iterator[Finding]:
    count = checkpoint.expert_count
    fused = (modules[0] for place, modules in checkpoint.places.items() if place.projection and place.tower == "text")
    held = {m: shape[0] for m in fused if m.fused_experts and len(shape := checkpoint.tensors[m.weight].shape) == 3}
    if short := [module for module in held if held[module] < count]:
        names, tensors = [module.name for module in short], [module.weight for module in short]
        fault = about(names, "holds", "hold", f"{counted(held[short[0]], 'expert')}, but the config has {count}")
        labels = (f"{module.name}[{expert}]" for module in short for expert in range(held[module], count))
        yield finding(
            "missing-tensor", "error", islice(labels, MOST_NAMED), fault, _CONSEQUENCE, fix=_FIX, tensors=tensors
        )
