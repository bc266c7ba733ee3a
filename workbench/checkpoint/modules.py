"""Groups tensors into modules: a weight matrix with its scales."""

from collections.abc import Mapping
from typing import NamedTuple

from workbench.checkpoint.names import Place, locate
from workbench.checkpoint.tensors import FP8, PLAIN_DTYPES, LazyTensor

SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scale", "_weight_scale", "_scale_inv", "_scale")
INPUT_SCALE_SUFFIXES = (".input_scale", ".activation_scale", "_input_scale", "_activation_scale")
_PACKED_SUFFIXES = (".qweight", ".weight_packed", "_blocks")
_NOT_WEIGHTS = (*SCALE_SUFFIXES, "scales", "scale_2", "bias", "zeros", "zero_point")


class Module(NamedTuple):
    name: str  # the weight's tensor name, less a final `.weight`
    weight: str  # tensor names, these three
    scale: str | None
    input_scale: str | None
    kind: str  # as stored: fp8, plain (BF16, F16, F32) or other (4-bit and integer forms)
    place: Place
    expert: int | None  # where experts are stored one by one

    @property
    def fused_experts(self) -> bool:
        return self.place.role == "expert" and self.expert is None


def find_modules(tensors: Mapping[str, LazyTensor], layer_count: int) -> dict[str, Module]:
    scales: dict[str, str] = {}
    input_scales: dict[str, str] = {}
    weights: dict[str, str] = {}
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        if leaf == "weight":
            if len(tensor.shape) > 1:
                weights[owner] = name
        elif leaf == "weight_scale_inv":
            scales[owner] = name
        elif name.endswith(INPUT_SCALE_SUFFIXES):
            input_scales[_without(name, INPUT_SCALE_SUFFIXES)] = name
        elif name.endswith(SCALE_SUFFIXES):
            scales.setdefault(_without(name, SCALE_SUFFIXES), name)
        elif name.endswith(_PACKED_SUFFIXES):
            weights[_without(name, _PACKED_SUFFIXES)] = name
        elif len(tensor.shape) == 3 and not name.endswith(_NOT_WEIGHTS) and owner.endswith("experts"):
            weights[name] = name

    kinds = {FP8: "fp8", **dict.fromkeys(PLAIN_DTYPES, "plain")}
    return {
        name: Module(
            name,
            weight,
            scales.get(name),
            input_scales.get(name),
            kinds.get(tensors[weight].dtype, "other"),
            *locate(name, layer_count),
        )
        for name, weight in weights.items()
    }


def owner_of(tensor_name: str) -> str:
    """The module that a weight or scale belongs to; any other tensor stands for itself."""
    return _without(tensor_name, (".weight", *INPUT_SCALE_SUFFIXES, *SCALE_SUFFIXES, *_PACKED_SUFFIXES))


def companion_name(module: Module, leaf: str) -> str:
    """Where `weight_scale_inv`, `weight_scale` or `input_scale` belongs, with or without a `.weight` to sit by."""
    if module.weight != module.name:
        return f"{module.name}.{leaf}"
    return f"{module.name}_{leaf.removeprefix('weight_')}"


def _without(name: str, suffixes: tuple[str, ...]) -> str:
    return next((name.removesuffix(suffix) for suffix in suffixes if name.endswith(suffix)), name)
