"""A checkpoint's matrices as an engine holds them after loading."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key, Slot
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import INPUT_SCALE_SUFFIXES, owner_of
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import DEQUANTIZED, UNKNOWN_MODULE, EngineModule, LoadReport, unloaded_scale
from workbench.formats import format_of
from workbench.formats.kv_cache import KvCache
from workbench.formats.quantize import quantize, scale_for
from workbench.formats.scales import as_multiplier, is_divisor, read_scale
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent.kv_cache import cache_scales
from workbench.intent.reader import Reader, Rows
from workbench.intent.rotations import Rotation
from workbench.intent.weights import Weights
from workbench.thresholds import SAME_GLOBAL_SCALE

DTYPE_KEYS = ("dtype", "torch_dtype")


class Loader(ABC):
    """Applies a report's casts, drops and unloaded scales. Each engine adds what it does to scales afterwards."""

    def __init__(self, checkpoint: Checkpoint, report: LoadReport, deployment: Deployment) -> None:
        self.checkpoint, self.report, self.deployment = checkpoint, report, deployment
        self.reader = Reader(checkpoint)
        self.intent, self.slots = self.reader.intent, self.reader.slots
        self._cache_scales = cache_scales(checkpoint)
        self._dropped = set(report.dropped)
        self._fills = {
            owner_of(name): gap.fill
            for gap in report.unloaded
            for name in gap.tensors
            if name.endswith(("scale", "scale_inv", "scale_2", "scales")) and not name.endswith(INPUT_SCALE_SUFFIXES)
        }

    @cached_property
    def weights(self) -> Weights:
        held = self.readable, self.scheme, self.rotations, self.input_scale, self.kv_cache
        return Weights(self.reader, self.read, self.reader.read, *held, self.report.unknown_arithmetic)

    @property
    def launch_dtype(self) -> str:
        """Empty where the launch line leaves it to the config."""
        asked = self.deployment.flag("dtype")
        return {"auto": "", "half": "float16"}.get(asked, asked)

    @property
    def dtype(self) -> str:
        """What activations are served in."""
        configs = self.checkpoint.config, self.checkpoint.text_config
        stated = (config[key] for config in configs for key in DTYPE_KEYS if config.get(key))
        return self.launch_dtype or self._auto_dtype(str(next(stated, "")))

    def _auto_dtype(self, stated: str) -> str:
        """With none stated, that of the weights."""
        if stated:
            return stated
        floats = {tensor.dtype for tensor in self.checkpoint.tensors.values()} & {"F16", "BF16", "F32"}
        return "float16" if floats == {"F16"} else "bfloat16"

    @property
    def residual_divisor(self) -> float:
        """What the engine divides the residual stream by, to keep it within float16."""
        return 1

    @abstractmethod
    def input_scale(self, key: Key) -> Tensor | None:
        """The static scale that this matrix's inputs are rounded with."""

    def shared_scale(self, key: Key) -> Tensor | None:
        """The one scale that this matrix and the rest of its fused module are rounded to again."""
        return None

    def kept_global_scale(self, key: Key) -> Tensor | None:
        """The one that is kept for this matrix and the rest of its fused module, with no rounding again."""
        return None

    def _built(self, key: Key) -> EngineModule:
        return self.report.built.get(self.slots[key].module.name, UNKNOWN_MODULE)

    @abstractmethod
    def _kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme: ...

    def kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        """The scheme that the kernel runs for a matrix that is held in `scheme`."""
        if self._built(key).kernel == DEQUANTIZED:
            return replace(scheme, activations="none")
        return self._kernel_scheme(key, scheme)

    def readable(self, key: Key) -> bool:
        slot = self.slots[key]
        return self.reader.readable(key) and (
            slot.module.scale not in self.report.regrouped or self.reader.scale_fits(slot)
        )

    def read(self, key: Key, rows: Rows = None) -> Weight:
        slot, scheme = self.slots[key], self.scheme(key)
        data, stored_as_codes = self.reader.codes(slot, rows), format_of(slot.module).quantized
        if slot.module.weight in self._dropped:
            data = torch.zeros_like(data)  # in truth, whatever the memory held
        if self.is_quantized_at_load(key):
            return replace(self._quantized(key, data, rows), scheme=self.kernel_scheme(key, scheme))
        if scheme.format.plain:
            return Weight(data.bfloat16() if stored_as_codes else data)
        codes = data if stored_as_codes else scheme.format.encode(data)
        weight = self.reader.scaled(slot, codes, rows, self._fill(slot))
        if weight.scale is not None and (factor := self._global_scale_factor(key)) is not None:
            weight = replace(weight, scale=weight.scale * factor)
        return replace(
            weight,
            scheme=self.kernel_scheme(key, scheme),
            input_scale=self.input_scale(key),
            shared_scale=self.shared_scale(key),
        )

    def scheme(self, key: Key) -> Scheme:
        module = self.slots[key].module
        if at_load := self._built(key).at_load:
            return at_load
        return self.reader.quantized_scheme(module) if self.report.held_format(module).quantized else PLAIN

    def is_quantized_at_load(self, key: Key) -> bool:
        return self._built(key).at_load is not None

    def rotations(self, key: Key) -> list[Rotation]:
        rotations = self.reader.rotations(key)
        return [] if rotations and self.slots[key].module.name in self.report.unrotated else rotations

    def kv_cache(self, layer: int) -> KvCache | None:
        """A scale that is absent or dropped is its partner's, or else 1."""
        if not KvCache.supports(self.report.kv_cache):
            return None
        names, dropped = self._cache_scales.get(layer, {}).items(), self.report.dropped_cache_scales
        stored = {kind: read_scale(self.checkpoint.tensors[name]) for kind, name in names if name not in dropped}
        other = next(iter(stored.values()), torch.tensor(1.0))
        return KvCache(self.report.kv_cache, {kind: stored.get(kind, other) for kind in "kv"})

    def _fused_slots(self, key: Key) -> list[Slot]:
        return [self.slots[part] for part in self.reader.fused_with(key)]

    def _quantized(self, key: Key, data: Tensor, rows: Rows) -> Weight:
        scheme = self.scheme(key)
        if scheme.granularity != "tensor":
            if rows is None:
                return quantize(data, scheme)
            return quantize(self.reader.codes(self.slots[key], None), scheme).rows(*rows)
        amax = torch.stack([self.reader.codes(slot, None).abs().amax() for slot in self._fused_slots(key)]).amax()
        scale = scale_for(amax, scheme).view(1, 1)
        return Weight(scheme.format.encode(data.float() / scale), scale, scheme.block_of(tuple(data.shape)), scheme)

    def faithful(self, key: Key) -> bool:
        """Whether the engine holds what is stored."""
        slot = self.slots[key]
        stored, held = format_of(slot.module), self.report.held_format(slot.module)
        if slot.module.weight in self._dropped or (held is not stored and (held.quantized or stored.quantized)):
            return False
        return not stored.quantized or (self._fill(slot) is None and self._global_scale_factor(key) is None)

    def lacks_scale(self, key: Key) -> bool:
        """Whether its scales keep the value that the engine starts them with."""
        return self._fill(self.slots[key]) is not None

    def _global_scale_factor(self, key: Key) -> Tensor | None:
        """What this matrix is off by, where the engine keeps another part's global scale."""
        own = self.reader.global_scale(self.slots[key])
        kept = None if own is None else self.kept_global_scale(key)
        if own is None or kept is None or not 0 < own < math.inf or abs(kept / own - 1) <= SAME_GLOBAL_SCALE:
            return None
        return kept / own

    def fingerprint(self, key: Key) -> Hashable:
        """Equal for two checkpoints only if `read` gives the same."""
        module, tensors = self.slots[key].module, self.checkpoint.tensors
        stored = tuple(tensors[name] for name in module.tensor_names)
        names = self._cache_scales.get(key.layer or 0, {}).values()
        cache = [tensors[name] for name in names if name not in self.report.dropped_cache_scales]
        scheme = self.kernel_scheme(key, self.scheme(key))
        return key, stored, scheme, self.faithful(key), self.report.kv_cache, *cache, *self.rotations(key)

    def _fill(self, slot: Slot) -> float | None:
        """What stands in place of a scale that is not loaded; None if it is."""
        module = slot.module
        if module.name not in self._fills and module.scale not in self._dropped and self.reader.scale_fits(slot):
            return None
        observed = self._fills.get(module.name)
        return unloaded_scale(module.place) if observed is None else observed


class FusedLoader(Loader):
    """What an engine that fuses modules does to their scales, in `process_weights_after_loading`."""

    def __init__(self, checkpoint: Checkpoint, report: LoadReport, deployment: Deployment) -> None:
        super().__init__(checkpoint, report, deployment)
        self._input_scales: dict[tuple[str, bool], Tensor] = {}

    def input_scale(self, key: Key) -> Tensor | None:
        """One is kept for a fused module, and for a layer's experts: the largest."""
        if self.kernel_scheme(key, self.scheme(key)).activations != "static":
            return None
        place = self.slots[key].module.place
        shared = place.group, place.projection == "down"
        if shared not in self._input_scales:
            members = [m for m in self.checkpoint.groups[place.group] if (m.place.projection == "down") == shared[1]]
            names = filter(None, (member.input_scale for member in members))
            scales = [as_multiplier(name, read_scale(self.checkpoint.tensors[name])).max() for name in names]
            self._input_scales[shared] = torch.stack(scales).max() if scales else torch.tensor(unloaded_scale(place))
        return self._input_scales[shared]

    def shared_scale(self, key: Key) -> Tensor | None:
        """Under per-tensor scales, the largest among a fused module's parts."""
        if self.scheme(key).granularity != "tensor" or key.part == "down":
            return None
        slots = self._fused_slots(key)
        scales = [self.reader.scaled(slot, torch.empty(0), None, self._fill(slot)).scale for slot in slots]
        return torch.stack([scale for scale in scales if scale is not None]).amax(0) if len(slots) > 1 else None

    def kept_global_scale(self, key: Key) -> Tensor | None:
        """An expert's is its gate's. A linear's is the largest as stored, be that a multiplier or a divisor."""
        scales = [scale for slot in self._fused_slots(key) if (scale := self.reader.global_scale(slot)) is not None]
        if key.expert is not None or len(scales) < 2:
            return next(iter(scales), None)
        stored_as_divisor = is_divisor(self.slots[key].module.global_scale or "")
        return torch.stack(scales).min() if stored_as_divisor else torch.stack(scales).max()
