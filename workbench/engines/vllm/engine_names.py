"""The ignore entries and expert names that a given vLLM understands."""

import re
from collections.abc import Iterable

from packaging.version import InvalidVersion, Version

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import FUSED_PARTS
from workbench.engines.engine import Engine
from workbench.engines.vllm.families import VERSION, Family, family_of
from workbench.intent import read_intent

_GRANITE_RENAMED = "0.29"  # the first release whose Granite loader takes `gate_proj`, and no longer `w1`


def ignore_entries(checkpoint: Checkpoint, modules: Iterable[Module], version: str) -> list[str]:
    """The entries that leave these modules unquantized, and with them the rest of any fused module or layer of experts.

    The checkpoint's own names come first, since other readers of the config go by them. The engine's are added where
    it would not arrive at them itself. vLLM 0.10.1 quantizes routed experts whatever a list says.
    """
    family = family_of(checkpoint) or Family(fuses=tuple(FUSED_PARTS))
    dialect = read_intent(checkpoint).dialect
    renames_lists = not _before(version, VERSION) and dialect != "fbgemm_fp8"
    entries: list[str] = []
    for place in dict.fromkeys(module.place for module in modules):
        fused = place.group.rpartition(".")[2]
        if place.role == "expert":
            names = [place.group]
        elif fused in family.fuses:
            names = [module.name for module in checkpoint.groups[place.group]]
            names += [place.group] if fused in family.unlisted_fusions else []
        else:
            names = [place.pattern]
        reached = [family.renamed(name) if renames_lists else name for name in names]
        names += [wanted for name in names if (wanted := family.engine_name(name)) not in reached]
        if place.role == "expert" and dialect == "compressed-tensors":  # which asks about each projection of expert 0
            names = [rf"re:{re.escape(name)}\..*" for name in names]
            names += [] if ".experts." in place.pattern else [place.pattern]
        entries += names
    return list(dict.fromkeys(entries))


def expert_layout(checkpoint: Checkpoint, version: str) -> str:
    """`gate_proj`, `w1`, `fused` or `fused-transposed`: the FP8 experts that this version loads for this family."""
    if checkpoint.architecture.startswith("GraniteMoe"):
        return "w1" if _before(version, _GRANITE_RENAMED) else "gate_proj"
    if family := family_of(checkpoint):
        return family.expert_names[0]
    return Engine.expert_layout(checkpoint, version)


def _before(version: str, release: str) -> bool:
    try:
        return Version(version) < Version(release)
    except InvalidVersion:  # a build from source
        return False
