"""The control: what the model would give if its faulty matrices were quantized correctly."""

from dataclasses import replace

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.engines.loaded_weights import LoadedWeights
from workbench.formats import format_of
from workbench.formats.quantize import quantize
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent.weights import Rows, Weights


class CorrectedWeights(Weights):
    """The model's matrices, with these keys taken from the reference."""

    def __init__(self, model: LoadedWeights, reference: Weights, keys: set[Key]) -> None:
        vars(self).update(vars(model))  # shares the catalog, which takes seconds to build for a large model
        self._model, self._reference, self._keys = model, reference, keys

    def read(self, key: Key, rows: Rows = None) -> Weight:
        if key not in self._keys:
            return replace(self._model.read(key, rows), shared_scale=None)  # a faulty part may have inflated it
        weight, scheme = self._reference.read(key, rows), self.scheme(key)
        if not scheme.format.quantized:
            return weight.dequantized()
        # With no input scale, a static scheme is run as a dynamic one.
        return quantize(weight.values(), self._model.kernel_scheme(key, scheme))

    def scheme(self, key: Key) -> Scheme:
        if key in self._keys and key.expert is None and not format_of(self.slots[key].module).quantized:
            return PLAIN
        return self._model.scheme(key)

    def input_scale(self, key: Key) -> Tensor | None:
        return None if key in self._keys else self._model.input_scale(key)
