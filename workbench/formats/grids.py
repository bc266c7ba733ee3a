"""The shapes that a scale tensor may have."""

from functools import lru_cache

from workbench.checkpoint.tensors import Shape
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
