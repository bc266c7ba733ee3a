"""compressed-tensors' `transform_config`: rotations of weights, as SpinQuant and QuIP declare them."""

from dataclasses import dataclass

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.intent import read_intent
from workbench.intent.matching import NameList
from workbench.intent.record import Settings

_ONLINE_LOCATIONS = ("input", "output", "q_attn", "k_cache")


@dataclass(frozen=True)
class OnlineRotation:
    """One side of some weights is rotated, and the engine undoes that on the activations as it runs."""

    side: str  # input or output
    suffix: str  # of the modules that hold its matrix. Equal matrices are stored once
    targets: NameList
    ignore: NameList
    inverse: bool
    hadamard: bool  # otherwise the stored matrix alone does not define it

    def applies_to(self, module: Module) -> bool:
        linear = module.place.is_linear and not module.fused_experts
        targeted = ("Linear" in self.targets.entries and linear) or self.targets.match(module)
        return bool(targeted) and not self.ignore.match(module)


def transform_groups(checkpoint: Checkpoint) -> dict[str, Settings]:
    settings = Settings(read_intent(checkpoint).settings, f"{checkpoint.name}/config.json")
    groups = settings.section("transform_config").section("config_groups")
    return {name: groups.section(name) for name in groups.values}


def matrix_suffixes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The endings of the modules that hold a transform's matrix."""
    return tuple(f".{name}_{location}" for name in transform_groups(checkpoint) for location in _ONLINE_LOCATIONS)


def online_rotations(checkpoint: Checkpoint) -> list[OnlineRotation]:
    rotations = []
    for name, group in transform_groups(checkpoint).items():
        steps = [Settings(step, group.origin) for step in group.get("apply", list, []) if isinstance(step, dict)]
        by_location = {step.get("location", str): step for step in steps}
        hadamard = "hadamard" in group.get("type", str, "") and not group.get("randomize", bool)
        for side in ("input", "output"):
            if side in by_location and (step := by_location.get(f"weight_{side}")):
                targets, ignore = step.names("targets", "exact"), step.names("ignore", "exact")
                rotations.append(
                    OnlineRotation(side, f".{name}_{side}", targets, ignore, step.get("inverse", bool, False), hadamard)
                )
    return rotations
