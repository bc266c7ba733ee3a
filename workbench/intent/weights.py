"""A checkpoint's matrices, as their producer meant them or as the engine loads them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Catalog, Key, Slot
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, owner_of
from workbench.checkpoint.tensors import LazyTensor
from workbench.engines.load_report import UNKNOWN, LoadReport
from workbench.formats.grids import scale_shapes
from workbench.formats.scheme import BLOCK, PLAIN, Scheme
from workbench.formats.weight import Weight, encode, quantize
from workbench.intent import read_intent

Rows = tuple[int, int] | None
UNLOADED_LINEAR_SCALE = torch.finfo(torch.float32).min  # what vLLM makes these parameters with
UNLOADED_EXPERT_SCALE = 1.0


def read_scale(tensor: LazyTensor, index: int | None = None) -> Tensor:
    scale = tensor.read() if index is None else tensor.read(index, index + 1)[0]
    if tensor.dtype in ("U8", "F8_E8M0"):
        return (scale.view(torch.uint8).float() - 127).exp2()
    return scale.float()


class Weights:
    """As stored: each FP8 matrix with its own scales."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.intent = read_intent(checkpoint)
        self.catalog = Catalog(checkpoint)
        self.slots = self.catalog.slots

    def read(self, key: Key, rows: Rows = None) -> Weight:
        return self.stored(key, rows)

    def stored(self, key: Key, rows: Rows = None) -> Weight:
        slot = self.slots[key]
        data = self._data(slot, rows)
        if slot.module.kind == "fp8":
            return self._scaled(slot, data, rows, fill=None if self.scale_fits(slot) else 1.0)
        if slot.module.scale and self.scale_fits(slot) and torch.equal(encode(data).to(data.dtype), data):
            return self._scaled(slot, encode(data), rows, fill=None)  # FP8 codes that a careless save widened
        return Weight(data)

    def scheme(self, key: Key) -> Scheme:
        """The scheme that `read` gives."""
        module = self.slots[key].module
        return self.fp8_scheme(module) if module.kind == "fp8" else PLAIN

    def input_scale(self, key: Key) -> Tensor | None:
        return None

    def fp8_scheme(self, module: Module) -> Scheme:
        scheme = self.intent.fp8_scheme(module)
        return scheme if scheme.kind == "fp8" else BLOCK

    def scale_fits(self, slot: Slot) -> bool:
        module, tensors = slot.module, self.checkpoint.tensors
        shapes = scale_shapes(
            self.fp8_scheme(module), tensors[module.weight].shape, slot.half is not None, slot.transposed
        )
        return module.scale is not None and tensors[module.scale].shape in shapes

    def _data(self, slot: Slot, rows: Rows) -> Tensor:
        tensor = self.checkpoint.tensors[slot.module.weight]
        if slot.index is None and slot.half is None:
            return tensor.read(*rows or ())
        first = (slot.half or 0) * slot.shape[0]
        start, stop = (first + row for row in rows or (0, slot.shape[0]))
        if slot.index is None:
            return tensor.read(start, stop)
        if slot.transposed:
            return tensor.read(slot.index, slot.index + 1)[0].T[start:stop].contiguous()
        return tensor.expert(slot.index).read(start, stop)

    def _scaled(self, slot: Slot, codes: Tensor, rows: Rows, fill: float | None) -> Weight:
        """With the stored scales, or with `fill` in their place."""
        scheme = self.fp8_scheme(slot.module)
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
            elif len(scale) == 2 * grid[0]:
                weight = replace(weight, scale=scale.chunk(2)[slot.half])
            else:  # one grid over gate and up together, with a block across the seam
                height = slot.shape[0]
                whole = replace(weight, scale=scale, block=scheme.block)
                weight = whole.regridded(slot.half * height, (slot.half + 1) * height)
        return weight.regridded(*rows) if rows else weight


class DequantizedWeights(Weights):
    """All in BF16: the reference side of a generation."""

    def read(self, key: Key, rows: Rows = None) -> Weight:
        weight = self.stored(key, rows)
        return weight if weight.scale is None else Weight(weight.bf16())


class LoadedWeights(Weights):
    """As the engine holds them: cast where it casts, and with its own fill where nothing is loaded."""

    def __init__(self, checkpoint: Checkpoint, report: LoadReport) -> None:
        super().__init__(checkpoint)
        self.report = report
        self._dropped = set(report.dropped)
        self._fills = {
            owner_of(name): gap.fill
            for gap in report.unloaded
            for name in gap.tensors
            if name.endswith(("scale", "scale_inv")) and not name.endswith(("input_scale", "activation_scale"))
        }
        self._input_scales: dict[tuple[str, bool], Tensor] = {}

    def read(self, key: Key, rows: Rows = None) -> Weight:
        slot = self.slots[key]
        data = self._data(slot, rows)
        if slot.module.weight in self._dropped:
            data = torch.zeros_like(data)  # in truth, whatever the memory held
        if not self._built_fp8(slot.module):
            return Weight(data.bfloat16() if slot.module.kind == "fp8" else data)
        weight = self._scaled(slot, data if slot.module.kind == "fp8" else encode(data), rows, self._fill(slot))
        return replace(weight, input_scale=self.input_scale(key), shared_scale=self._shared_scale(key))

    def scheme(self, key: Key) -> Scheme:
        module = self.slots[key].module
        return self.fp8_scheme(module) if self._built_fp8(module) else PLAIN

    def faithful(self, key: Key) -> bool:
        """Whether the engine holds what is stored."""
        slot = self.slots[key]
        if slot.module.weight in self._dropped or self._built_fp8(slot.module) != (slot.module.kind == "fp8"):
            return False
        return slot.module.kind != "fp8" or self._fill(slot) is None

    def fingerprint(self, key: Key) -> Hashable:
        """Equal for two checkpoints only if `read` gives the same."""
        module, tensors = self.slots[key].module, self.checkpoint.tensors
        stored = tuple(tensors.get(name or "") for name in (module.weight, module.scale, module.input_scale))
        return key, stored, self.scheme(key), self.faithful(key)

    def input_scale(self, key: Key) -> Tensor | None:
        """vLLM keeps one static input scale for a fused module, and for a layer's experts: the largest."""
        if self.scheme(key).activations != "static":
            return None
        place = self.slots[key].module.place
        shared = place.group, place.projection == "down"
        if shared not in self._input_scales:
            members = [m for m in self.checkpoint.groups[place.group] if (m.place.projection == "down") == shared[1]]
            scales = [read_scale(self.checkpoint.tensors[m.input_scale]).max() for m in members if m.input_scale]
            self._input_scales[shared] = torch.stack(scales).max() if scales else torch.tensor(_unloaded(members[0]))
        return self._input_scales[shared]

    def _shared_scale(self, key: Key) -> Tensor | None:
        if self.scheme(key).granularity != "tensor" or key.part == "down":
            return None
        if key.expert is not None:
            parts = [key._replace(part=part) for part in ("gate", "up")]
        else:
            group = self.checkpoint.groups[self.slots[key].module.place.group]
            parts = [part for module in group for part in self.catalog.keys_of(module.name)]
        slots = [self.slots[part] for part in parts if part in self.slots]
        scales = [self._scaled(slot, torch.empty(0), None, self._fill(slot)).scale for slot in slots]
        return torch.stack([scale for scale in scales if scale is not None]).amax(0) if len(slots) > 1 else None

    def _built_fp8(self, module: Module) -> bool:
        built = self.report.built.get(module.name, UNKNOWN).kind
        return (built if built in ("fp8", "plain") else module.kind) == "fp8"

    def _fill(self, slot: Slot) -> float | None:
        module = slot.module
        if module.name not in self._fills and module.scale not in self._dropped and self.scale_fits(slot):
            return None
        observed = self._fills.get(module.name)
        return _unloaded(module) if observed is None else observed


class CorrectedWeights(LoadedWeights):
    """The control: the model, with chosen matrices replaced by a correct quantization of the reference's."""

    def __init__(self, model: LoadedWeights, reference: Weights, keys: set[Key]) -> None:
        vars(self).update(vars(model))
        self._model, self._reference, self._keys = model, reference, keys

    def read(self, key: Key, rows: Rows = None) -> Weight:
        if key not in self._keys:
            return replace(self._model.read(key, rows), shared_scale=None)  # a faulty part may have set it
        weight, scheme = self._reference.read(key, rows), self.scheme(key)
        if scheme.kind != "fp8":
            return weight if weight.scale is None else Weight(weight.bf16())
        return quantize(weight.values(), scheme)  # with no input scale, a static scheme is run as a dynamic one

    def scheme(self, key: Key) -> Scheme:
        if key in self._keys and key.expert is None and self.slots[key].module.kind != "fp8":
            return PLAIN
        return self._model.scheme(key)

    def input_scale(self, key: Key) -> Tensor | None:
        return None if key in self._keys else self._model.input_scale(key)


def _unloaded(module: Module) -> float:
    return UNLOADED_EXPERT_SCALE if module.place.role == "expert" else UNLOADED_LINEAR_SCALE
