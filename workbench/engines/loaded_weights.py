"""A checkpoint's matrices as an engine holds them after loading."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key, Slot
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import Place
from workbench.engines.load_report import LoadReport
from workbench.formats import format_of
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent.weights import Rows, Weights


class LoadedWeights(Weights, ABC):
    """Applies a report's casts, drops and unloaded scales. Each engine adds what it does to scales afterwards."""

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

    @abstractmethod
    def input_scale(self, key: Key) -> Tensor | None:
        """The static scale that this matrix's inputs are rounded with."""

    @abstractmethod
    def shared_scale(self, key: Key) -> Tensor | None:
        """The one scale that this matrix and the rest of its fused module are rounded to again."""

    @abstractmethod
    def kernel_scheme(self, key: Key, scheme: Scheme) -> Scheme:
        """The scheme that the kernel runs for a matrix that is held in `scheme`."""

    @abstractmethod
    def _unloaded_scale(self, place: Place) -> float: ...

    def read(self, key: Key, rows: Rows = None) -> Weight:
        slot, scheme = self.slots[key], self.scheme(key)
        data, stored_as_codes = self._data(slot, rows), format_of(slot.module).quantized
        if slot.module.weight in self._dropped:
            data = torch.zeros_like(data)  # in truth, whatever the memory held
        if scheme.format.plain:
            return Weight(data.bfloat16() if stored_as_codes else data)
        return replace(
            self._scaled(slot, data if stored_as_codes else scheme.format.encode(data), rows, self._fill(slot)),
            scheme=self.kernel_scheme(key, scheme),
            input_scale=self.input_scale(key),
            shared_scale=self.shared_scale(key),
        )

    def scheme(self, key: Key) -> Scheme:
        module = self.slots[key].module
        return self.quantized_scheme(module) if self.report.held_format(module).quantized else PLAIN

    def faithful(self, key: Key) -> bool:
        """Whether the engine holds what is stored."""
        slot = self.slots[key]
        stored, held = format_of(slot.module), self.report.held_format(slot.module)
        if slot.module.weight in self._dropped or (held is not stored and (held.quantized or stored.quantized)):
            return False
        return not stored.quantized or self._fill(slot) is None

    def fingerprint(self, key: Key) -> Hashable:
        """Equal for two checkpoints only if `read` gives the same."""
        module, tensors = self.slots[key].module, self.checkpoint.tensors
        stored = tuple(tensors.get(name or "") for name in (module.weight, module.scale, module.input_scale))
        return key, stored, self.scheme(key), self.faithful(key)

    def _fill(self, slot: Slot) -> float | None:
        """What stands in place of a scale that is not loaded; None if it is."""
        module = slot.module
        if module.name not in self._fills and module.scale not in self._dropped and self.scale_fits(slot):
            return None
        observed = self._fills.get(module.name)
        return self._unloaded_scale(module.place) if observed is None else observed
