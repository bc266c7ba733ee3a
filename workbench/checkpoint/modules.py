"""Groups tensors into modules: a weight matrix with its scales."""

from collections.abc import Mapping
from typing import NamedTuple

from workbench.checkpoint.names import Place, locate
from workbench.checkpoint.tensors import LazyTensor

SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scale", "_weight_scale", "_scale_inv", "_scale")
INPUT_SCALE_SUFFIXES = (".input_scale", ".activation_scale", "_input_scale", "_activation_scale")
_PACKED_SUFFIXES = (".qweight", ".weight_packed", "_blocks")
_OWNED_SUFFIXES = (".weight", *INPUT_SCALE_SUFFIXES, *SCALE_SUFFIXES, *_PACKED_SUFFIXES)
_NOT_WEIGHTS = (*SCALE_SUFFIXES, "scales", "scale_2", "bias", "zeros", "zero_point")


class Module(NamedTuple):
    name: str  # the weight's tensor name, less a final `.weight`
    weight: str  # this and the next two are tensor names
    scale: str | None
    input_scale: str | None
    dtype: str  # the weight's
    place: Place
    expert: int | None  # where experts are stored one by one

    @property
    def fused_experts(self) -> bool:
        return self.place.role == "expert" and self.expert is None

    @property
    def matrix_name(self) -> str:
        """What its weight is called when it is not packed."""
        return self.name if self.weight in (self.name, f"{self.name}_blocks") else f"{self.name}.weight"

    @property
    def tensor_names(self) -> list[str]:
        return [name for name in (self.weight, self.scale, self.input_scale) if name]


def find_modules(tensors: Mapping[str, LazyTensor], layer_count: int) -> dict[str, Module]:
    scales: dict[str, str] = {}
    input_scales: dict[str, str] = {}
    weights: list[tuple[str, str, str]] = []  # module, tensor and dtype
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        if leaf == "weight":
            if len(tensor.shape) > 1:
                weights.append((owner, name, tensor.dtype))
        elif leaf == "weight_scale_inv":
            scales[owner] = name
        elif leaf == "weight_scale":
            scales.setdefault(owner, name)
        elif (module := owner_of(name)) == name:
            if len(tensor.shape) == 3 and owner.endswith("experts") and not name.endswith(_NOT_WEIGHTS):
                weights.append((name, name, tensor.dtype))
        elif name.endswith(INPUT_SCALE_SUFFIXES):
            input_scales[module] = name
        elif name.endswith(SCALE_SUFFIXES):
            scales.setdefault(module, name)
        elif len(tensor.shape) > 1:
            weights.append((module, name, tensor.dtype))

    make, scale_of, input_scale_of = tuple.__new__, scales.get, input_scales.get
    modules = {}
    for name, weight, dtype in weights:
        place, expert = locate(name, layer_count)
        # `make` is half the cost of calling the class.
        modules[name] = make(Module, (name, weight, scale_of(name), input_scale_of(name), dtype, place, expert))
    return modules


def owner_of(tensor_name: str) -> str:
    """The module that a weight or scale belongs to; any other tensor, such as `k_scale`, stands for itself."""
    for suffix in _OWNED_SUFFIXES:
        # Only fused experts, which have no `.weight`, are joined to their companions by an underscore.
        if tensor_name.endswith(suffix) and (suffix[0] == "." or tensor_name.rpartition(".")[0].endswith("experts")):
            return tensor_name.removesuffix(suffix)
    return tensor_name


def companion_name(module: Module, leaf: str) -> str:
    """Where `weight_scale_inv`, `weight_scale` or `input_scale` belongs, with or without a `.weight` to sit by."""
    if module.weight != module.name:
        return f"{module.name}.{leaf}"
    return f"{module.name}_{leaf.removeprefix('weight_')}"
