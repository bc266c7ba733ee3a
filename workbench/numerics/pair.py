"""A model and its reference, read side by side."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.engines.loaded_weights import LoadedWeights
from workbench.formats.weight import TILE, Weight, row_tiles
from workbench.intent.weights import Rows, Weights
from workbench.numerics.equivalence import equivalent_reference
from workbench.numerics.equivalence.transform import Transform
from workbench.numerics.expected_error import WeightCheck, WeightErrors, judge


@dataclass(frozen=True, eq=False)
class ModelPair:
    model: LoadedWeights
    reference: Weights  # with any smoothing or rotation that the model has

    @staticmethod
    def of(model: LoadedWeights, reference: Checkpoint | None) -> ModelPair:
        if reference is None or reference is model.checkpoint:
            return ModelPair(model, Weights(model.checkpoint))
        return ModelPair(model, equivalent_reference(reference, model))

    @property
    def original(self) -> Weights:
        """The reference, untouched."""
        return self.reference.original if isinstance(self.reference, Transform) else self.reference

    def transforms(self, keys: Iterable[Key]) -> list[str]:
        """What was done to any of these weights on purpose, in words."""
        return self.reference.recognised(keys) if isinstance(self.reference, Transform) else []

    @property
    def checkpoints(self) -> tuple[Checkpoint, Checkpoint]:
        return self.model.checkpoint, self.reference.checkpoint

    @property
    def self_referenced(self) -> bool:
        """With no reference given, the baseline is the model's own weights, dequantized."""
        return self.reference.checkpoint is self.model.checkpoint

    def same(self, key: Key) -> bool:
        """Whether one reading serves both sides."""
        return self.self_referenced and self.model.faithful(key) and not self.model.is_quantized_at_load(key)

    def read(self, key: Key, rows: Rows = None) -> list[Weight]:
        weight = self.model.read(key, rows)
        return [weight, weight if self.same(key) else self.reference.read(key, rows)]

    def comparable(self, key: Key) -> bool:
        slots = self.model.slots.get(key), self.reference.slots.get(key)
        if slots[0] is None or slots[1] is None:
            return False
        if isinstance(self.reference, Transform) and not self.reference.is_defined(key):
            return False
        return slots[0].shape == slots[1].shape and self.model.readable(key) and self.reference.readable(key)

    def screen(self, key: Key, weight_errors: WeightErrors) -> None:
        """Screens a weight that no layer needs in memory, a tile at a time."""
        shape = self.model.slots[key].shape
        for rows in row_tiles(shape) if len(shape) == 2 else [None]:
            weight_errors.add(key, *self.read(key, rows))

    def confirmed(self, weight_errors: WeightErrors) -> dict[Key, WeightCheck]:
        """The screened weights, each failure tried again against a real quantization."""
        checks = weight_errors.checks()
        for key, check in checks.items():
            shape = self.model.slots[key].shape
            # Past 50%, or as NaN, no rounding explains it.
            if check.faulty and check.error < 0.5 and len(shape) == 2 and shape[0] * shape[1] <= 16 * TILE:
                weight, reference = self.read(key)
                checks[key] = judge(weight.values(), reference.values(), weight.scheme)
        return checks
