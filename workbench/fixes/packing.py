"""Turns matrices that are made on demand into a module's lazy tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, companion_name
from workbench.checkpoint.tensors import FP8, Computed, LazyTensor, Shape
from workbench.formats.grids import scale_shapes
from workbench.formats.scheme import PLAIN, Scheme
from workbench.formats.weight import Weight, quantize, row_tiles
from workbench.intent.weights import Weights

Make = Callable[[], Weight]


def conform(weight: Weight, scheme: Scheme) -> Weight:
    """The weight in this scheme, untouched if it is in it already."""
    if scheme.kind != "fp8":
        return weight if weight.scale is None else Weight(weight.bf16())
    shape = tuple(weight.data.shape)
    sides = zip(weight.block, scheme.block_of(shape), shape, strict=True)
    if weight.scale is not None and all(min(own, side) == min(wanted, side) for own, wanted, side in sides):
        return weight
    values = weight.data if weight.scale is None else weight.values()
    if not scheme.block[0] or 128 % scheme.block[0]:
        return quantize(values, scheme)
    tiles = [quantize(values[start:stop], scheme) for start, stop in row_tiles(shape, on_cpu=values.is_cpu)]
    if len(tiles) == 1:
        return tiles[0]
    scale = torch.cat([tile.scale for tile in tiles if tile.scale is not None])
    return Weight(torch.cat([tile.data for tile in tiles]), scale, tiles[0].block, scheme)


@dataclass(frozen=True)
class Target:
    """A module to be written."""

    weight: str
    scale: str
    shape: Shape
    scheme: Scheme
    fused: bool = False
    transposed: bool = False
    dtype: str = "BF16"  # where the scheme is not FP8


def pack(target: Target, matrices: Sequence[Sequence[Make]]) -> dict[str, LazyTensor]:
    """`matrices` has an entry for each expert of a fused tensor, or just one: a matrix, or gate and up."""
    scales: dict[int, Tensor] = {}  # small; kept so that writing a weight and its scale quantizes once

    def joined(parts: list[Tensor]) -> Tensor:
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return whole.T if target.transposed else whole

    def data(index: int = 0) -> Tensor:
        weights = [conform(make(), target.scheme) for make in matrices[index]]
        if target.scheme.kind == "fp8":
            scales[index] = joined([weight.scale for weight in weights if weight.scale is not None])
        return joined([weight.data for weight in weights])

    def scale(index: int = 0) -> Tensor:
        if index not in scales:
            data(index)
        grid = scales.pop(index)
        return grid.log2().round() + 127 if microscaled else grid

    if target.scheme.kind != "fp8":
        return {target.weight: Computed(target.dtype, target.shape, data, target.fused)}
    microscaled = target.scheme.format == "MXFP8"
    scale_shape = scale_shapes(target.scheme, target.shape, len(matrices[0]) == 2, target.transposed)[0]
    return {
        target.weight: Computed(FP8, target.shape, data, target.fused),
        target.scale: Computed("U8" if microscaled else "F32", scale_shape, scale, target.fused),
    }


def repack(weights: Weights, module: Module, sources: Mapping[Key, Make], kind: str) -> dict[str, LazyTensor]:
    """A module's tensors as `kind` (fp8 or plain), with these matrices in place of its own."""
    keys = weights.catalog.keys_of(module.name)
    first, stored = weights.slots[keys[0]], weights.checkpoint.tensors[module.weight]
    kept_scale = module.scale if module.kind == "fp8" else None
    target = Target(
        module.weight,
        kept_scale or companion_name(module, weights.intent.scale_leaf),
        stored.shape,
        weights.fp8_scheme(module) if kind == "fp8" else PLAIN,
        first.index is not None,
        first.transposed,
        stored.dtype if module.kind == "plain" else "BF16",
    )
    makers = [sources.get(key) or partial(weights.stored, key) for key in keys]
    per_expert = 1 if first.half is None else 2
    return pack(target, [makers[at : at + per_expert] for at in range(0, len(makers), per_expert)])


def rewrite(weights: Weights, sources: Mapping[Key, Make], kind: str | None = None) -> Checkpoint:
    """Replaces these matrices. Their modules become `kind`, or stay what they are."""
    changes: dict[str, LazyTensor | None] = {}
    for module in dict.fromkeys(weights.slots[key].module for key in sources):
        new_kind = kind or module.kind
        changes |= dict.fromkeys(filter(None, [module.scale, None if new_kind == "fp8" else module.input_scale]))
        changes |= repack(weights, module, sources, new_kind)
    return weights.checkpoint.with_tensors(changes)
