"""Puts other matrices in a checkpoint's modules, or changes their format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from workbench.checkpoint.catalog import Key, weight_shape
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import DERIVED_SUFFIXES, Module
from workbench.checkpoint.packing import Packing
from workbench.checkpoint.tensors import LazyTensor
from workbench.fixes.packing import Make, MakeScale, Target, pack, tensor_names
from workbench.formats import format_of
from workbench.formats.packed import turned
from workbench.formats.quantize import shared_global_scale
from workbench.formats.scales import is_divisor
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.intent.weights import Weights


class GlobalScales:
    """One for each fused module, made when it is first asked for."""

    def __init__(self, weights: Weights, sources: Mapping[Key, Make]) -> None:
        self._weights, self._sources = weights, sources
        self._made: dict[tuple[Key, ...], Tensor] = {}

    def sharing(self, key: Key) -> tuple[Key, ...]:
        weights, slot = self._weights, self._weights.slots[key]
        stored = weights.checkpoint.tensors.get(slot.module.global_scale or "")
        if slot.index is not None and stored and math.prod(stored.shape) == 1:
            return tuple(weights.catalog.keys_of(slot.module.name))
        others = (part for part in weights.reader.fused_with(key) if weights.readable(part))
        return tuple(part for part in others if part in self._sources or weights.reader.scale_fits(weights.slots[part]))

    def makers(self, keys: Sequence[Key], scheme: Scheme) -> list[MakeScale]:
        return [partial(self._scale, key, scheme) for key in keys if scheme.has_global_scale]

    def _scale(self, key: Key, scheme: Scheme) -> Tensor:
        if (keys := self.sharing(key) or (key,)) not in self._made:
            parts = (self._sources.get(part, partial(self._weights.stored, part))() for part in keys)
            self._made[keys] = shared_global_scale(parts, scheme)
        return self._made[keys]


def repack(
    weights: Weights, module: Module, sources: Mapping[Key, Make], quantize: bool, scales: GlobalScales | None = None
) -> dict[str, LazyTensor]:
    """A module's tensors quantized or plain, with these matrices in place of its own."""
    keys = weights.catalog.keys_of(module.name)
    target = _target(weights, module, weights.reader.quantized_scheme(module) if quantize else PLAIN)
    makers = [sources.get(key) or partial(weights.stored, key) for key in keys]
    each = 1 if weights.slots[keys[0]].half is None else 2
    global_scales = (scales or GlobalScales(weights, sources)).makers(keys[::each], target.scheme)
    return pack(target, [makers[at : at + each] for at in range(0, len(makers), each)], global_scales)


def _target(weights: Weights, module: Module, scheme: Scheme) -> Target:
    """A module that stays in its format keeps its tensors' names and dtypes."""
    checkpoint, first = weights.checkpoint, weights.slots[weights.catalog.keys_of(module.name)[0]]
    tensors, shape, transposed = checkpoint.tensors, weight_shape(checkpoint, module), first.transposed
    names = tensor_names(module.name, scheme, weights.intent.scale_leaf, bare=module.matrix_name == module.name)
    packing, stays = scheme.storage and scheme.storage.packing, scheme.format is format_of(module)
    global_shape = shape[:-2] or (1,) * is_divisor(names.get("global_scale", ""))
    if stays:
        own = {field: getattr(module, field) for field in ("weight", "scale", "global_scale", "zero_point")}
        names = {field: own.get(field) or name for field, name in names.items()}
        if scheme.storage and module.packing:
            packing = module.packing
            scheme = replace(scheme, storage=scheme.storage._replace(packing=packing))
            if weights.reader.scale_fits(first):
                scheme = replace(scheme, scale_dtype=tensors[names["scale"]].dtype)
                global_shape = tensors[module.global_scale].shape if module.global_scale else global_shape
    elif module.fused_experts and Packing.BLOCKS in (packing, module.packing):
        # Blocks always run along the last side, and the family that has them stores its BF16 experts transposed.
        transposed, was = packing is None, transposed
        shape = shape if transposed == was else turned(shape)
    dtype = module.dtype if stays else "BF16"
    return Target(names, shape, scheme, first.index is not None, transposed, first.interleaved, dtype, global_shape)


def rewrite(weights: Weights, sources: Mapping[Key, Make], quantize: bool | None = None) -> Checkpoint:
    """Replaces these matrices. Their modules become quantized or plain, or by default stay what they are."""
    changes: dict[str, LazyTensor | None] = {}
    scales, keys = GlobalScales(weights, sources), list(sources)
    for key in sources if quantize is not False else ():
        module = weights.slots[key].module
        if (quantize or format_of(module).quantized) and weights.reader.quantized_scheme(module).has_global_scale:
            keys += scales.sharing(key)  # it may change for all parts
    for module in dict.fromkeys(weights.slots[key].module for key in keys):
        quantized = format_of(module).quantized if quantize is None else quantize
        old = owned_tensors(weights.checkpoint, module)
        changes |= dict.fromkeys(name for name in old if not (quantized and name == module.input_scale))
        changes |= repack(weights, module, sources, quantized, scales)
    return weights.checkpoint.with_tensors(changes)


def owned_tensors(checkpoint: Checkpoint, module: Module) -> list[str]:
    derived = (module.name + suffix for suffix in DERIVED_SUFFIXES)
    return [*module.tensor_names, *(name for name in derived if name in checkpoint.tensors)]
