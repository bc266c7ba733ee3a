"""Turns matrices that are made on demand into a module's lazy tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, companion_name
from workbench.checkpoint.tensors import Computed, LazyTensor, Shape
from workbench.formats import format_of
from workbench.formats.grids import scale_shapes
from workbench.formats.quantize import convert
from workbench.formats.scales import encode_scale
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights

Make = Callable[[], Weight]


@dataclass(frozen=True)
class Target:
    """A module to be written."""

    weight: str
    scale: str
    shape: Shape
    scheme: Scheme
    fused: bool = False
    transposed: bool = False
    dtype: str = "BF16"  # where the scheme is not quantized


def pack(target: Target, matrices: Sequence[Sequence[Make]]) -> dict[str, LazyTensor]:
    """`matrices` has an entry for each expert of a fused tensor, or just one: a matrix, or gate and up."""
    scales: dict[int, Tensor] = {}  # small; kept so that writing a weight and its scale quantizes once

    def joined(parts: list[Tensor]) -> Tensor:
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        return whole.T if target.transposed else whole

    def data(index: int = 0) -> Tensor:
        weights = [convert(make(), target.scheme) for make in matrices[index]]
        if target.scheme.format.quantized:
            scales[index] = joined([weight.scale for weight in weights if weight.scale is not None])
        return joined([weight.data for weight in weights])

    def scale(index: int = 0) -> Tensor:
        if index not in scales:
            data(index)
        return encode_scale(scales.pop(index), target.scheme.scale_dtype)

    if not target.scheme.format.quantized:
        return {target.weight: Computed(target.dtype, target.shape, data, target.fused)}
    scale_shape = scale_shapes(target.scheme, target.shape, len(matrices[0]) == 2, target.transposed)[0]
    return {
        target.weight: Computed(target.scheme.format.dtypes[0], target.shape, data, target.fused),
        target.scale: Computed(target.scheme.scale_dtype, scale_shape, scale, target.fused),
    }


def repack(weights: Weights, module: Module, sources: Mapping[Key, Make], quantize: bool) -> dict[str, LazyTensor]:
    """A module's tensors quantized or plain, with these matrices in place of its own."""
    keys = weights.catalog.keys_of(module.name)
    first, stored = weights.slots[keys[0]], weights.checkpoint.tensors[module.weight]
    kept_scale = module.scale if format_of(module).quantized else None
    target = Target(
        module.weight,
        kept_scale or companion_name(module, weights.intent.scale_leaf),
        stored.shape,
        weights.quantized_scheme(module) if quantize else PLAIN,
        first.index is not None,
        first.transposed,
        stored.dtype if format_of(module).plain else "BF16",
    )
    makers = [sources.get(key) or partial(weights.stored, key) for key in keys]
    per_expert = 1 if first.half is None else 2
    return pack(target, [makers[at : at + per_expert] for at in range(0, len(makers), per_expert)])


def rewrite(weights: Weights, sources: Mapping[Key, Make], quantize: bool | None = None) -> Checkpoint:
    """Replaces these matrices. Their modules become quantized or plain, or by default stay what they are."""
    changes: dict[str, LazyTensor | None] = {}
    for module in dict.fromkeys(weights.slots[key].module for key in sources):
        quantized = format_of(module).quantized if quantize is None else quantize
        changes |= dict.fromkeys(filter(None, [module.scale, None if quantized else module.input_scale]))
        changes |= repack(weights, module, sources, quantized)
    return weights.checkpoint.with_tensors(changes)
