"""A checkpoint's matrices, read as their producer meant them."""

from dataclasses import replace

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Catalog, Key, Slot
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.formats import DEFAULT_SCHEME, format_of
from workbench.formats.grids import scale_shapes
from workbench.formats.kv_cache import KvCache
from workbench.formats.scales import read_scale
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent import read_intent

Rows = tuple[int, int] | None


class Weights:
    """As stored: each quantized matrix with its own scales."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.intent = read_intent(checkpoint)
        self.catalog = Catalog(checkpoint)
        self.slots = self.catalog.slots

    @property
    def format_name(self) -> str:
        """The model's quantized format, for messages."""
        format = self.intent.default.format
        return (format if format.quantized else DEFAULT_SCHEME.format).name

    def read(self, key: Key, rows: Rows = None) -> Weight:
        return self.stored(key, rows)

    def stored(self, key: Key, rows: Rows = None) -> Weight:
        slot = self.slots[key]
        data = self._data(slot, rows)
        if format_of(slot.module).quantized:
            return self._scaled(slot, data, rows, fill=None if self.scale_fits(slot) else 1.0)
        if slot.module.scale and self.scale_fits(slot):
            format = self.quantized_scheme(slot.module).format
            decoded, factor = format.decode(codes := format.encode(data))
            if torch.equal(decoded.mul_(factor).to(data.dtype), data):  # codes that were saved in a wider dtype
                return self._scaled(slot, codes, rows, fill=None)
        return Weight(data)

    def scheme(self, key: Key) -> Scheme:
        """The scheme that `read` gives."""
        module = self.slots[key].module
        return self.quantized_scheme(module) if format_of(module).quantized else PLAIN

    def input_scale(self, key: Key) -> Tensor | None:
        return None

    def kv_cache(self, layer: int) -> KvCache | None:
        return None

    def quantized_scheme(self, module: Module) -> Scheme:
        scheme = self.intent.quantized_scheme(module)
        return scheme if scheme.format.quantized else DEFAULT_SCHEME

    def scale_fits(self, slot: Slot) -> bool:
        module, tensors = slot.module, self.checkpoint.tensors
        shapes = scale_shapes(
            self.quantized_scheme(module), tensors[module.weight].shape, slot.half is not None, slot.transposed
        )
        return module.scale is not None and tensors[module.scale].shape in shapes

    def _data(self, slot: Slot, rows: Rows) -> Tensor:
        tensor = self.checkpoint.tensors[slot.module.weight]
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

    def _scaled(self, slot: Slot, codes: Tensor, rows: Rows, fill: float | None) -> Weight:
        """With the stored scales, or with `fill` in their place."""
        scheme = self.quantized_scheme(slot.module)
        weight = Weight(codes, None, scheme.block_of(slot.shape), scheme)
        grid = scheme.grid_of(slot.shape)
        if fill is not None:
            weight = replace(weight, scale=torch.full(grid, fill))
        else:
            tensor = self.checkpoint.tensors[slot.module.scale or ""]
            scale = read_scale(tensor, slot.index if tensor.shape not in ((), (1,)) else None)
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


class DequantizedWeights(Weights):
    """All in BF16, as a reference is run."""

    def __init__(self, weights: Weights) -> None:
        vars(self).update(vars(weights))  # shares the catalog, which takes seconds to build for a large model

    def read(self, key: Key, rows: Rows = None) -> Weight:
        return self.stored(key, rows).dequantized()
