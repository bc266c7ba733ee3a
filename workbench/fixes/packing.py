"""Turns matrices that are made on demand into a module's lazy tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.modules import leaf_name
from workbench.checkpoint.tensors import Computed, LazyTensor, Shape
from workbench.formats.grids import scale_shapes
from workbench.formats.packed import pack_codes, turned, zero_point_shape
from workbench.formats.quantize import convert
from workbench.formats.scales import as_multiplier, encode_scale
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight

Make = Callable[[], Weight]
MakeScale = Callable[[], Tensor]


@dataclass(frozen=True)
class Target:
    """A module to be written."""

    names: Mapping[str, str]  # of its tensors, by their fields in `Storage`
    shape: Shape  # unpacked
    scheme: Scheme
    fused: bool = False
    transposed: bool = False
    interleaved: bool = False
    dtype: str = "BF16"  # where the scheme is not quantized
    global_shape: Shape = ()

    def joined(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        return torch.stack(parts, 1).flatten(0, 1) if self.interleaved else torch.cat(parts)

    def headers(self, halved: bool) -> dict[str, tuple[str, Shape]]:
        scheme, shape, storage = self.scheme, self.shape, self.scheme.storage
        if not scheme.format.quantized:
            return {"weight": (self.dtype, shape)}
        grid = scale_shapes(scheme, shape, halved and not self.interleaved, self.transposed)[0]
        if storage is None:
            return {"weight": (scheme.format.dtypes[0], shape), "scale": (scheme.scale_dtype, grid)}
        packing = storage.packing
        words = packing.packed(shape, scheme.format.bits, self.transposed)
        every = {
            "weight": ("I8" if (self.dtype, packing.dtype) == ("I8", "U8") else packing.dtype, words),
            "scale": (scheme.scale_dtype, turned(grid) if packing.inputs_first else grid),
            "global_scale": ("F32", self.global_shape),
            "zero_point": ("I32", zero_point_shape(packing, scheme, shape)),
            "shape": ("I64", (*shape[:-2], 2)),
            "group_index": ("I32", (*shape[:-2], shape[-1])),
        }
        return {field: header for field, header in every.items() if field in self.names}


def tensor_names(module: str, scheme: Scheme, scale_leaf: str, bare: bool = False) -> dict[str, str]:
    """For a `Target`. A `bare` module's matrix has no `.weight`."""
    leaves = {"weight": "weight", "scale": scale_leaf if scheme.format.quantized else ""}
    if scheme.storage:
        leaves = {field: leaf for field, leaf in scheme.storage._asdict().items() if field != "input_scale"}
    return {field: leaf_name(module, leaf, bare) for field, leaf in leaves.items() if leaf and isinstance(leaf, str)}


def pack(
    target: Target, matrices: Sequence[Sequence[Make]], global_scales: Sequence[MakeScale] = ()
) -> dict[str, LazyTensor]:
    """`matrices` has an entry for each expert of a fused tensor, or just one: a matrix, or gate and up.

    `global_scales` has the same, where the scheme has them.
    """
    scheme, headers = target.scheme, target.headers(halved=len(matrices[0]) == 2)
    kept: dict[int, dict[str, Tensor]] = {}  # small; so that writing a weight and its scale quantizes once

    def read(field: str, index: int = 0) -> Tensor:
        if field == "global_scale":
            stored = as_multiplier(target.names[field], global_scales[index]())
            return stored.new_empty(target.global_shape[by_expert(field) :]).copy_(stored)
        if field in ("shape", "group_index"):
            groups = torch.arange(target.shape[-1]) // scheme.block_of(target.shape)[1]
            return torch.tensor(target.shape[-2:]) if field == "shape" else groups
        if field in kept.get(index, ()):
            return kept[index].pop(field)
        made = _encoded(target, [make() for make in matrices[index]], global_scales[index]() if global_scales else None)
        kept[index] = {other: tensor for other, tensor in made.items() if other not in (field, "weight")}
        return made[field]

    def by_expert(field: str) -> bool:
        return target.fused and (field != "global_scale" or math.prod(target.global_shape) > 1)

    return {
        target.names[field]: Computed(dtype, shape, partial(read, field), by_expert(field))
        for field, (dtype, shape) in headers.items()
    }


def _encoded(target: Target, sources: list[Weight], global_scale: Tensor | None) -> dict[str, Tensor]:
    scheme = target.scheme
    if target.interleaved and scheme.format.quantized and scheme.block[0] != 1:  # gate and up share each block
        sources = [Weight(target.joined([source.values() for source in sources]))]
    weights = [convert(source, scheme, global_scale) for source in sources]
    made, turn = {"weight": target.joined([weight.data for weight in weights])}, {"weight": target.transposed}
    if scheme.format.quantized:
        scale = target.joined([weight.scale for weight in weights if weight.scale is not None])
        made["scale"] = encode_scale(scale if global_scale is None else scale / global_scale, scheme.scale_dtype)
        turn["scale"] = target.transposed or bool(scheme.storage and scheme.storage.packing.inputs_first)
    if scheme.storage:
        made["weight"], zero_points = pack_codes(made["weight"], scheme, scheme.storage.packing)
        made |= {} if zero_points is None else {"zero_point": zero_points}
    return {field: tensor.T if turn.get(field) else tensor for field, tensor in made.items()}
