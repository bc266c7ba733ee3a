"""From a checkpoint's tensors to its matrices, as their producer meant them."""

from dataclasses import replace

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Catalog, Key, Slot
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.formats import DEFAULT_SCHEME, SCHEMES, format_of
from workbench.formats.grids import misfit
from workbench.formats.packed import codes_of, scales_of
from workbench.formats.scales import as_multiplier, is_divisor, read_scale
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent import read_intent
from workbench.intent.rotations import Rotation, Rotations

Rows = tuple[int, int] | None


class Reader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.intent = read_intent(checkpoint)
        self.catalog = Catalog(checkpoint)
        self.slots = self.catalog.slots
        self._rotations = Rotations(checkpoint)

    def readable(self, key: Key) -> bool:
        slot = self.slots[key]
        format = self.intent.stored_format(slot.module)
        return format.plain or (format.quantized and len(slot.shape) == 2)

    def read(self, key: Key, rows: Rows = None) -> Weight:
        slot = self.slots[key]
        data = self.codes(slot, rows)
        if format_of(slot.module).quantized:
            return self.scaled(slot, data, rows, fill=None if self.scale_fits(slot) else 1.0)
        if slot.module.scale and self.scale_fits(slot):
            format = self.quantized_scheme(slot.module).format
            decoded, factor = format.decode(codes := format.encode(data))
            if torch.equal(decoded.mul_(factor).to(data.dtype), data):  # codes that were saved in a wider dtype
                return self.scaled(slot, codes, rows, fill=None)
        return Weight(data)

    def fused_with(self, key: Key) -> list[Key]:
        """The matrices that engines hold in one parameter with this one, and it too."""
        if key.expert is not None:
            parts = [key] if key.part == "down" else [key._replace(part=part) for part in ("gate", "up")]
        else:
            group = self.checkpoint.groups[self.slots[key].module.place.group]
            parts = [part for module in group for part in self.catalog.keys_of(module.name)]
        return [part for part in parts if part in self.slots]

    def scheme(self, key: Key) -> Scheme:
        """The scheme that `read` gives."""
        module = self.slots[key].module
        return self.quantized_scheme(module) if format_of(module).quantized else PLAIN

    def rotations(self, key: Key) -> list[Rotation]:
        """Those that are undone on this matrix's inputs and outputs as the model runs."""
        slot = self.slots.get(key)
        return self._rotations.of(slot.module, slot.shape) if slot else []

    def quantized_scheme(self, module: Module) -> Scheme:
        scheme = self.intent.quantized_scheme(module)
        if scheme.format.quantized:
            return scheme
        return next(
            (one for one in SCHEMES.values() if module.dtype in one.format.dtypes and not module.packing),
            DEFAULT_SCHEME,
        )

    def scale_fits(self, slot: Slot) -> bool:
        """Whether the module has all the scales and zero points that its scheme needs, in the right shapes."""
        module = slot.module
        return misfit(self.checkpoint, module, self.quantized_scheme(module), slot.transposed) is None

    def global_scale(self, slot: Slot) -> Tensor | None:
        """As a multiplier."""
        name = slot.module.global_scale
        return as_multiplier(name, self._stored_global_scale(slot)) if name and self.scale_fits(slot) else None

    def _stored_global_scale(self, slot: Slot) -> Tensor:
        """Fused experts have one in all, one each, or one for gate and one for up."""
        scales = read_scale(self.checkpoint.tensors[slot.module.global_scale or ""]).flatten()
        if slot.index is not None and len(scales) > 1:
            scales = scales.view(self.checkpoint.tensors[slot.module.weight].shape[0], -1)[slot.index]
        return scales[(slot.half or 0) % len(scales)]

    def codes(self, slot: Slot, rows: Rows) -> Tensor:
        """Or plain values, where it is not quantized."""
        module = slot.module
        tensor = codes_of(self.checkpoint, module, self.quantized_scheme(module) if module.packing else PLAIN)
        if slot.index is None and slot.half is None:
            return tensor.read(*rows or ())
        if slot.interleaved:
            whole = tensor.read() if slot.index is None else tensor.expert(slot.index).read()
            return (whole.T if slot.transposed else whole)[slot.half :: 2][slice(*rows or (None,))].contiguous()
        first = (slot.half or 0) * slot.shape[0]
        start, stop = (first + row for row in rows or (0, slot.shape[0]))
        if slot.index is None:
            return tensor.read(start, stop)
        if slot.transposed:
            return tensor.read(slot.index, slot.index + 1)[0].T[start:stop].contiguous()
        return tensor.expert(slot.index).read(start, stop)

    def scaled(self, slot: Slot, codes: Tensor, rows: Rows, fill: float | None) -> Weight:
        """With the stored scales, or with `fill` in their place."""
        scheme = self.quantized_scheme(slot.module)
        weight = Weight(codes, None, scheme.block_of(slot.shape), scheme)
        grid = scheme.grid_of(slot.shape)
        if fill is not None:
            weight = replace(weight, scale=torch.full(grid, fill))
        else:
            tensor = scales_of(self.checkpoint, slot.module)
            assert tensor is not None
            scale = read_scale(tensor, slot.index if tensor.shape not in ((), (1,)) else None)
            if scheme.has_global_scale and (name := slot.module.global_scale):
                stored = self._stored_global_scale(slot)
                scale = scale / stored if is_divisor(name) else scale * stored  # in the producer's order, to the bit
                weight = replace(weight, global_scale=as_multiplier(name, stored))
            scale = (scale.T if slot.transposed and scale.ndim == 2 else scale).reshape(-1, grid[1])
            if slot.half is None or (len(scale) == 1 and scheme.granularity == "tensor"):
                weight = replace(weight, scale=scale)
            elif slot.interleaved:  # one grid over gate and up together, cut to single rows
                by_row = scale.repeat_interleave(scheme.block[0] or 1, 0)[slot.half :: 2][: slot.shape[0]]
                weight = replace(weight, scale=by_row, block=(1, weight.block[1]) if scheme.block[0] else weight.block)
            elif len(scale) == 2 * grid[0]:
                weight = replace(weight, scale=scale.chunk(2)[slot.half])
            else:  # one grid over gate and up together, with a block across the seam
                height = slot.shape[0]
                whole = replace(weight, scale=scale, block=scheme.block)
                weight = whole.regridded(slot.half * height, (slot.half + 1) * height)
        return weight.regridded(*rows) if rows else weight
