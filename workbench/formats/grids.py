"""The shapes that a module's scales may have."""

import math
from functools import lru_cache
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.tensors import Shape
from workbench.formats.packed import turned, zero_point_shape
from workbench.formats.scales import holds_exponents
from workbench.formats.scheme import Scheme


@lru_cache(maxsize=4096)
def scale_shapes(scheme: Scheme, weight: Shape, halved: bool = False, transposed: bool = False) -> tuple[Shape, ...]:
    """Every sound shape, the one that we write first. A `halved` weight holds gate above up."""
    experts = weight[:-2]
    rows, columns = weight[:-3:-1] if transposed else weight[-2:]
    whole = scheme.grid_of((rows, columns))
    grids = [(2 * scheme.grid_of((rows // 2, columns))[0], whole[1]), whole] if halved else [whole]
    shapes = [(*experts, *(grid[::-1] if transposed else grid)) for grid in grids]
    if scheme.granularity == "tensor":
        return ((*experts, 2) if halved else experts, experts, (*experts, 1), (), (1,), *shapes)
    if scheme.granularity == "channel":
        return (*shapes, (*experts, rows))
    return (*shapes, (*experts, whole[0], 1, whole[1], 1))  # the last is ModelOpt's


class Misfit(NamedTuple):
    """A tensor that a module's scheme needs."""

    what: str  # scale, global scale or zero point
    name: str | None  # None if it is absent
    shape: Shape = ()  # the one that it should have
    dtype: str = ""  # the same, where it is the dtype that is wrong


def misfit(checkpoint: Checkpoint, module: Module, scheme: Scheme, transposed: bool) -> Misfit | None:
    tensors, packing, halved = checkpoint.tensors, module.packing, module.place.projection == "gate_up"
    stored = tensors[module.weight].shape
    weight = packing.unpacked(stored, module.bits, transposed) if packing else stored
    shapes = scale_shapes(scheme, weight, halved, transposed)
    if packing and packing.inputs_first:
        shapes = (turned(shapes[0]),)
    if module.scale is None or tensors[module.scale].shape not in shapes:
        return Misfit("scale", module.scale, shapes[0])
    if not packing:
        return None
    if holds_exponents(tensors[module.scale].dtype) != holds_exponents(scheme.scale_dtype):
        return Misfit("scale", module.scale, shapes[0], scheme.scale_dtype)
    if scheme.has_global_scale:
        experts = math.prod(weight[:-2])
        counts = (1, experts, experts * (1 + halved))
        if module.global_scale is None or math.prod(tensors[module.global_scale].shape) not in counts:
            return Misfit("global scale", module.global_scale, weight[:-2] or (1,))
    if not scheme.symmetric:
        shape = zero_point_shape(packing, scheme, weight)
        if module.zero_point is None or tensors[module.zero_point].shape != shape:
            return Misfit("zero point", module.zero_point, shape)
    return None
