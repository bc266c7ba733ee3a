"""The what-ifs. Each gives another lazy checkpoint, and reads no value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Computed
from workbench.engines.engine import Engine
from workbench.errors import WorkbenchError
from workbench.fixes.config_edits import with_true_ignore_list
from workbench.fixes.layout import relayout
from workbench.fixes.packing import Make
from workbench.fixes.requantizing import requantized
from workbench.fixes.rewriting import rewrite
from workbench.formats import SCHEMES, format_of
from workbench.formats.quantize import quantize
from workbench.formats.weight import Weight, as_blocks, from_blocks
from workbench.intent.weights import Weights
from workbench.intent.writing import for_family
from workbench.measure.weights.equivalence import equivalent_reference


@dataclass(frozen=True)
class Editor:
    weights: Weights  # as they are stored
    reference: Checkpoint | None
    replaced: Mapping[Key, Tensor]  # the user's own values, which take the reference's place
    readers: Sequence[tuple[type[Engine], str]]  # the engines that are to load it, with their versions

    def keep_bf16(self, keys: Sequence[Key]) -> Checkpoint:
        weights = self._apart(keys)
        return with_true_ignore_list(rewrite(weights, self._sources(keys), quantize=False), self.readers)

    def requantize(self, keys: Sequence[Key], scheme: str) -> Checkpoint:
        if not isinstance(scheme, str) or scheme not in SCHEMES:
            raise WorkbenchError(f"The scheme {scheme!r} is not known. Choose from {', '.join(SCHEMES)}.")
        checkpoint, (engine, version) = self.weights.checkpoint, self.readers[0]
        weights, chosen = self._apart(keys), for_family(SCHEMES[scheme], checkpoint)
        # Engines load quantized experts under other names than some families store their BF16 ones.
        fused = {slot.module.place.group for key in keys if (slot := weights.slots[key]).index is not None}
        fused = {group for group in fused if format_of(checkpoint.groups[group][0]).plain or chosen.storage}
        if fused and not checkpoint.interleaves_gate_and_up:
            weights = Weights.of(relayout(weights.checkpoint, engine.expert_layout(checkpoint, version), fused))
        whole = [key for one in keys for key in weights.catalog.keys_of(weights.slots[one].module.name)]
        return with_true_ignore_list(requantized(weights, self._sources(dict.fromkeys(whole)), chosen), self.readers)

    def replace(self, values: Mapping[Key, Tensor], held: Weights) -> Checkpoint:
        """A module stays in its format, so a quantized one is quantized again. `held` is what `weight` gave."""
        checkpoint, slots = self.weights.checkpoint, self.weights.slots
        matrices = {
            key: partial(self._edited, key, one, held)
            for key, one in values.items()
            if slots[key].module.name in checkpoint.modules
        }
        vectors = {
            slots[key].module.weight: Computed(slots[key].module.dtype, slots[key].shape, one.clone)
            for key, one in values.items()
            if key not in matrices
        }
        return rewrite(self.weights, matrices).with_tensors(vectors)

    def _edited(self, key: Key, values: Tensor, held: Weights) -> Weight:
        """Values that were read and put back are not rounded again, so editing one block leaves the others."""
        if not self.weights.readable(key) or (stored := self.weights.stored(key)).scale is None:
            return Weight(values)
        before, scheme, global_scale = stored.values(), stored.scheme, stored.global_scale
        same = (values == before) | (values == held.read(key).served().values())
        merged = torch.where(same, before, values)
        kept = ~as_blocks(~same, stored.block).any(-1).any(-2)
        if kept.all():
            return stored
        outgrown = global_scale is not None and merged.abs().max() > before.abs().max()
        if not kept.any() or outgrown or (made := quantize(merged, scheme, global_scale)).scale is None:
            return Weight(merged)
        own = kept[:, None, :, None].expand(as_blocks(same, stored.block).shape)
        codes = torch.where(from_blocks(own, same.shape), stored.data.view(torch.uint8), made.data.view(torch.uint8))
        return replace(stored, data=codes.view(stored.data.dtype), scale=torch.where(kept, stored.scale, made.scale))

    def _apart(self, keys: Sequence[Key]) -> Weights:
        """A tensor has one format, so fused experts are taken apart where only some are chosen."""
        weights, chosen = self.weights, set(keys)
        modules = {weights.slots[key].module for key in keys if key.expert is not None}
        groups = {one.place.group for one in modules if not chosen.issuperset(weights.catalog.keys_of(one.name))}
        return Weights.of(relayout(weights.checkpoint, "gate_proj", groups)) if groups else weights

    def _sources(self, keys: Sequence[Key] | Mapping[Key, None]) -> dict[Key, Make]:
        """With no reference, a weight can only be dequantized."""
        weights = self.weights
        reference = self.reference and equivalent_reference(self.reference, weights)
        source, sources = reference.weights if reference else weights, dict[Key, Make]()
        for key in keys:
            slot = weights.slots[key]
            if key in self.replaced:
                sources[key] = partial(Weight, self.replaced[key])
                continue
            fits = key in source.slots and source.slots[key].shape == slot.shape and source.readable(key)
            if not fits or (reference and not reference.is_defined(key)):
                raise WorkbenchError(f"{source.checkpoint.name} has nothing readable that fits `{slot.label}`.")
            sources[key] = partial(source.stored, key)
        return sources
