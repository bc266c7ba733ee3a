"""How to spell ignore entries and expert names so that a given vLLM understands them."""

import re
from collections.abc import Iterable

from packaging.version import InvalidVersion, Version

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import FUSED_PARTS
from workbench.engine.families import Family, family_of
from workbench.intent import read_intent

_GRANITE_RENAMED = "0.20"


def ignore_entries(checkpoint: Checkpoint, modules: Iterable[Module], version: str) -> list[str]:
    """The entries that leave these modules unquantized, and with them the other parts of any fused one."""
    family = family_of(checkpoint) or Family()
    by_pattern = read_intent(checkpoint).dialect == "compressed-tensors"
    entries: list[str] = []
    for place in dict.fromkeys(module.place for module in modules):
        parent, _, leaf = place.group.rpartition(".")
        if place.role == "expert":
            entries.append(f"re:{re.escape(place.group)}\\..*" if by_pattern else place.group)
            if by_pattern and ".experts." not in place.pattern:
                entries.append(place.pattern)
        elif leaf in family.fuses and place.group != place.pattern:
            entries += (f"{parent}.{part}" for part in FUSED_PARTS[leaf])
            if leaf in family.unlisted_fusions:
                entries.append(place.group)
        elif place.role == "head":  # `lm_head.` is renamed, but a bare `lm_head` is not
            entries.append(place.pattern)
        else:
            entries.append(place.pattern)
    return list(dict.fromkeys(entries))


def expert_layout(checkpoint: Checkpoint, version: str) -> str:
    """`gate_proj`, `w1`, `fused` or `fused-transposed`: the FP8 experts that this version loads for this family."""
    if checkpoint.architecture.startswith("GraniteMoe"):
        return "w1" if _before(version, _GRANITE_RENAMED) else "gate_proj"
    if family := family_of(checkpoint):
        return "w1" if family.expert_names[0] == "w1" else "gate_proj"
    stored = {place.pattern.rpartition(".")[2] for place in checkpoint.places if place.role == "expert"}
    return "w1" if "w1" in stored else "gate_proj"


def _before(version: str, release: str) -> bool:
    try:
        return Version(version) < Version(release)
    except InvalidVersion:  # a build from source
        return False
