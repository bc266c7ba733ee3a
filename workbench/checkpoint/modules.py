"""Groups tensors into modules: a weight matrix with its scales."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from workbench.checkpoint.names import Place, locate
from workbench.checkpoint.packing import Packing, Widths, packing_of, width_of
from workbench.checkpoint.tensors import LazyTensor

SCALE_SUFFIXES = (
    *(".weight_scale_inv", ".weight_scale", ".weight_quantizer.scale", ".scale", ".scales"),
    *("_weight_scale", "_scale_inv", "_scale", "_scales"),
)
INPUT_SCALE_SUFFIXES = (
    *(".input_scale", ".input_global_scale", ".input_quantizer.scale", ".activation_scale"),
    *("_input_scale", "_input_global_scale", "_activation_scale"),
)
GLOBAL_SCALE_SUFFIXES = (".weight_global_scale", ".weight_scale_2", "_weight_global_scale", "_weight_scale_2")
ZERO_POINT_SUFFIXES = (".weight_zero_point", ".qzeros")
DERIVED_SUFFIXES = (".weight_shape", ".g_idx", ".weight_g_idx")  # these follow from the config and the shape
PACKED_SUFFIXES = (".qweight", ".weight_packed", "_blocks")
_OWNED_SUFFIXES = (
    *(".weight", *INPUT_SCALE_SUFFIXES, *GLOBAL_SCALE_SUFFIXES, *SCALE_SUFFIXES),
    *(*PACKED_SUFFIXES, *ZERO_POINT_SUFFIXES, *DERIVED_SUFFIXES),
)
_OWNED_LEAVES = frozenset(suffix[1:] for suffix in _OWNED_SUFFIXES if suffix[0] == ".")
_NOT_WEIGHTS = (*SCALE_SUFFIXES, "scale_2", "bias", "zeros", "zero_point")
_WORD_DTYPES = frozenset(("U8", "I8", "I32"))
_FORM = attrgetter("dtype", "shape")
_NOT_PACKED: tuple[Packing | None, str | None, str | None, int] = None, None, None, 4


class Module(NamedTuple):
    name: str  # the weight's tensor name, less a final `.weight`
    weight: str  # this and the next two are tensor names
    scale: str | None
    input_scale: str | None
    dtype: str  # the weight's
    place: Place
    expert: int | None  # where experts are stored one by one
    packing: Packing | None = None
    global_scale: str | None = None  # multiplies the scales of a packed weight
    zero_point: str | None = None
    bits: int = 4  # of a packed code

    @property
    def fused_experts(self) -> bool:
        return self.place.role == "expert" and self.expert is None

    @property
    def matrix_name(self) -> str:
        """What its weight is called when it is not packed."""
        return self.name if self.weight in (self.name, f"{self.name}_blocks") else f"{self.name}.weight"

    @property
    def tensor_names(self) -> list[str]:
        return [
            name for name in (self.weight, self.scale, self.input_scale, self.global_scale, self.zero_point) if name
        ]


def find_modules(tensors: Mapping[str, LazyTensor], layer_count: int, widths: Widths = ()) -> dict[str, Module]:
    scales: dict[str, str] = {}
    input_scales: dict[str, str] = {}
    global_scales: dict[str, str] = {}
    zero_points: dict[str, str] = {}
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
        elif name.endswith(GLOBAL_SCALE_SUFFIXES):
            global_scales[module] = name
        elif name.endswith(ZERO_POINT_SUFFIXES):
            zero_points[module] = name
        elif name.endswith(SCALE_SUFFIXES):
            scales.setdefault(module, name)
        elif len(tensor.shape) > 1 and not name.endswith(DERIVED_SUFFIXES):
            weights.append((module, name, tensor.dtype))

    make, scale_of, input_scale_of = tuple.__new__, scales.get, input_scales.get
    modules = {}
    for name, weight, dtype in weights:
        place, expert = locate(name, layer_count)
        scale, packed = scale_of(name), _NOT_PACKED
        if dtype in _WORD_DTYPES:
            zero, stored = zero_points.get(name), (tensors[weight], tensors.get(scale or ""))
            packing = packing_of(weight, *stored, tensors.get(zero or ""), widths)
            bits = width_of(*stored, widths) if packing is Packing.WORDS else 4
            packed = packing, global_scales.get(name), zero, bits
        # `make` is half the cost of calling the class.
        modules[name] = make(Module, (name, weight, scale, input_scale_of(name), dtype, place, expert) + packed)
    return modules


def are_stored_alike(modules: Sequence[Module], tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether each has tensors of the same suffixes, dtypes and shapes, so that the first can stand for all."""
    names, weights, scales, input_scales, _, _, _, _, global_scales, zero_points, _ = zip(*modules, strict=True)
    for column in filter(any, (weights, scales, input_scales, global_scales, zero_points)):
        if not all(column):
            return False
        suffixes, forms = map(str.removeprefix, column, names), map(_FORM, map(tensors.__getitem__, column))
        if not (all_equal(suffixes) and all_equal(forms)):
            return False
    return True


def all_equal(values: Iterable[object]) -> bool:
    runs = groupby(values)
    return next(runs, None) is None or next(runs, None) is None


def owner_of(tensor_name: str) -> str:
    """The module that a weight or scale belongs to; any other tensor, such as `k_scale`, stands for itself."""
    parent, _, leaf = tensor_name.rpartition(".")
    if parent and leaf in _OWNED_LEAVES and not parent.endswith("_quantizer"):
        return parent
    for suffix in _OWNED_SUFFIXES:
        # Only fused experts, which have no `.weight`, are joined to their companions by an underscore.
        if tensor_name.endswith(suffix) and (suffix[0] == "." or parent.endswith("experts")):
            return tensor_name.removesuffix(suffix)
    return tensor_name


def companion_name(module: Module, leaf: str) -> str:
    """Where `weight_scale_inv`, `weight_scale` or `input_scale` belongs, with or without a `.weight` to sit by."""
    return leaf_name(module.name, leaf, bare=module.matrix_name == module.name)


def leaf_name(module: str, leaf: str, bare: bool) -> str:
    """A `bare` module's matrix has no `.weight`."""
    if not bare:
        return f"{module}.{leaf}"
    return module if leaf == "weight" else f"{module}_{leaf if leaf.endswith('_2') else leaf.removeprefix('weight_')}"
