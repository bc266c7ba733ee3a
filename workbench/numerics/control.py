"""The control: what the model would give if its faulty matrices were quantized correctly."""

from dataclasses import replace

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.engines.loaded_weights import LoadedWeights
from workbench.formats import format_of
from workbench.formats.kv_cache import KvCache
from workbench.formats.quantize import quantize
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent.rotations import Rotation
from workbench.intent.weights import Rows, Weights


class CorrectedWeights(Weights):
    """The model's matrices, with these keys taken from the reference. `fit_cache` replaces the cache's scales."""

    def __init__(self, model: LoadedWeights, reference: Weights, keys: set[Key], fit_cache: bool = False) -> None:
        vars(self).update(vars(model))  # shares the catalog, which takes seconds to build for a large model
        self._model, self._reference, self._keys = model, reference, keys
        self._fit_cache = fit_cache

    def read(self, key: Key, rows: Rows = None) -> Weight:
        if key not in self._keys:
            return replace(self._model.read(key, rows), shared_scale=None)  # a faulty part may have inflated it
        weight, scheme = self._reference.read(key, rows), self.scheme(key)
        if not scheme.format.quantized:
            return weight.dequantized()
        # With no input scale, a static scheme is run as a dynamic one.
        return replace(quantize(weight.values(), scheme), scheme=self._model.kernel_scheme(key, scheme))

    def scheme(self, key: Key) -> Scheme:
        meant_plain = not format_of(self.slots[key].module).quantized and not self._model.is_quantized_at_load(key)
        if key in self._keys and key.expert is None and meant_plain:
            return PLAIN
        return self._model.scheme(key)

    def rotations(self, key: Key) -> list[Rotation]:
        return self._model.rotations(key)

    def kv_cache(self, layer: int) -> KvCache | None:
        cache = self._model.kv_cache(layer)
        return replace(cache, scales=None) if cache and self._fit_cache else cache

    def input_scale(self, key: Key) -> Tensor | None:
        return None if key in self._keys else self._model.input_scale(key)
