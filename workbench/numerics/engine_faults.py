"""Known ways for a running engine to hold the right checkpoint wrongly."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats.kv_cache import KvCache
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight
from workbench.intent.rotations import Rotation
from workbench.intent.weights import Rows, Weights
from workbench.numerics.hypotheses import partner

Read = Callable[[Weights, Key, Rows], Weight]


class FaultyWeights(Weights):
    def __init__(self, model: Weights, read: Read) -> None:
        self.checkpoint, self.intent = model.checkpoint, model.intent
        self.catalog, self.slots = model.catalog, model.slots
        self._model, self._read = model, read

    def read(self, key: Key, rows: Rows = None) -> Weight:
        return self._read(self._model, key, rows)

    def scheme(self, key: Key) -> Scheme:
        return self._model.scheme(key)

    def input_scale(self, key: Key) -> Tensor | None:
        return self._model.input_scale(key)

    def rotations(self, key: Key) -> list[Rotation]:
        return self._model.rotations(key)

    def kv_cache(self, layer: int) -> KvCache | None:
        return self._model.kv_cache(layer)


def swapped_halves(model: Weights, key: Key, rows: Rows) -> Weight:
    return model.read((key.expert is not None and partner(model, key)) or key, rows)


def unscaled_experts(model: Weights, key: Key, rows: Rows) -> Weight:
    """BF16 values cast to codes, under the scales that were there."""
    weight = model.read(key, rows)
    if key.expert is None or weight.scale is None:
        return weight
    return replace(weight, data=weight.scheme.format.encode(weight.values()))


def scaled_by(factor: float) -> Read:
    def read(model: Weights, key: Key, rows: Rows) -> Weight:
        weight = model.read(key, rows).served()
        return weight if weight.scale is None else replace(weight, scale=weight.scale * factor)

    return read
