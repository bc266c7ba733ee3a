"""A model and its reference, read side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.engines.loader import Loader
from workbench.formats import format_of
from workbench.formats.kv_cache import KvCache
from workbench.formats.quantize import quantize
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import TILE, Weight, row_tiles
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.measure.weights.equivalence import Reference, equivalent_reference
from workbench.measure.weights.expected_error import WeightCheck, WeightErrors, judge
from workbench.thresholds import UNRELATED_ERROR


@dataclass(frozen=True, eq=False)
class ModelPair:
    loader: Loader
    model: Weights
    equivalent: Reference

    @staticmethod
    def of(loader: Loader, reference: Checkpoint | None) -> ModelPair:
        if reference is None or reference is loader.checkpoint:
            return ModelPair.plain(loader, loader.checkpoint)
        return ModelPair(loader, loader.weights, equivalent_reference(reference, loader.weights))

    @staticmethod
    def plain(loader: Loader, reference: Checkpoint) -> ModelPair:
        """With no smoothing or rotation looked for."""
        weights = Weights.of(reference)
        return ModelPair(loader, loader.weights, Reference(weights, weights))

    @property
    def reference(self) -> Weights:
        return self.equivalent.weights

    @property
    def original(self) -> Weights:
        return self.equivalent.original

    @property
    def checkpoints(self) -> tuple[Checkpoint, Checkpoint]:
        return self.model.checkpoint, self.reference.checkpoint

    @property
    def self_referenced(self) -> bool:
        """With no reference given, the baseline is the model's own weights, dequantized."""
        return self.reference.checkpoint is self.model.checkpoint

    def same(self, key: Key) -> bool:
        """Whether one reading serves both sides."""
        return self.self_referenced and self.loader.faithful(key) and not self.loader.is_quantized_at_load(key)

    def read(self, key: Key, rows: Rows = None) -> list[Weight]:
        weight = self.model.read(key, rows)
        return [weight, weight if self.same(key) else self.reference.read(key, rows)]

    def comparable(self, key: Key) -> bool:
        own, wanted = self.model.slots.get(key), self.reference.slots.get(key)
        if own is None or wanted is None or not self.equivalent.is_defined(key):
            return False
        return own.shape == wanted.shape and self.model.readable(key) and self.reference.readable(key)

    def corrected(self, keys: set[Key], fit_cache: bool) -> Weights:
        """The control: the model with these matrices quantized correctly. `fit_cache` replaces the cache's scales."""
        model = self.model

        def scheme(key: Key) -> Scheme:
            meant_plain = not format_of(model.slots[key].module).quantized and not self.loader.is_quantized_at_load(key)
            return PLAIN if key in keys and key.expert is None and meant_plain else model.scheme(key)

        def read(key: Key, rows: Rows = None) -> Weight:
            if key not in keys:
                return replace(model.read(key, rows), shared_scale=None)  # a faulty part may have inflated it
            weight, meant = self.reference.read(key, rows), scheme(key)
            if not meant.format.quantized:
                return weight.dequantized()
            # With no input scale, a static scheme is run as a dynamic one.
            return replace(quantize(weight.values(), meant), scheme=self.loader.kernel_scheme(key, meant))

        def kv_cache(layer: int) -> KvCache | None:
            cache = model.kv_cache(layer)
            return replace(cache, scales=None) if cache and fit_cache else cache

        def input_scale(key: Key) -> Tensor | None:
            return None if key in keys else model.input_scale(key)

        return replace(model, read=read, scheme=scheme, kv_cache=kv_cache, input_scale=input_scale)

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
            if check.faulty and check.error < UNRELATED_ERROR and len(shape) == 2 and shape[0] * shape[1] <= 16 * TILE:
                weight, reference = self.read(key)
                checks[key] = judge(weight.values(), reference.values(), weight.scheme)
        return checks
