"""Which of a checkpoint's weights fill which of transformers' parameters. Routed experts' matrices are left out."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Catalog, Key, key_of
from workbench.checkpoint.names import common_name, locate
from workbench.checkpoint.tensors import Shape
from workbench.formats.weight import Weight


class Parameters:
    def __init__(self, model: Any, empty: Mapping[str, Tensor], catalog: Catalog) -> None:
        """`empty` has the parameters to fill, by their full names."""
        self._model, self._conversion = model, catalog.conversion
        self._names: dict[int | None, dict[Key, str]] = defaultdict(dict)
        self._sources: dict[int | None, dict[Key, str]] = defaultdict(dict)  # what a converter takes, by name on disk
        self.shapes: dict[Key, Shape] = {}
        for name, tensor in empty.items():
            if locate(name, 0)[0].role != "expert":
                key = key_of(name)
                self._names[key.layer][key], self.shapes[key] = name, tuple(tensor.shape)
        made = set()
        for key, slot in catalog.slots.items():
            if key.expert is None and key.tower == "text":
                name = slot.module.matrix_name
                if (target := self._conversion.target_of(name)) and key_of(target) in self.shapes:
                    self._sources[key.layer][key] = name
        for sources in self._sources.values():
            blanks = {name: torch.empty(catalog.slots[key].shape, device="meta") for key, name in sources.items()}
            made |= set(map(key_of, self._conversion.convert(blanks, model)))
        self.shapes = {key: shape for key, shape in self.shapes.items() if key not in made}
        self.shapes |= {key: catalog.slots[key].shape for key in self.converted}

    @property
    def converted(self) -> set[Key]:
        return {key for sources in self._sources.values() for key in sources}

    def keys(self, layer: int | None) -> list[Key]:
        return [key for key in self.shapes if key.layer == layer]

    def name(self, key: Key) -> str | None:
        return self._names[key.layer].get(key)

    def filled(self, layer: int | None, weights: Mapping[Key, Weight]) -> dict[str, Weight]:
        """By full name, from the weights of `keys(layer)`."""
        sources = {name: weights[key].values() for key, name in self._sources[layer].items()}
        made = self._conversion.convert(sources, self._model)
        return {
            name: Weight(made[common_name(name)]) if common_name(name) in made else weights[key]
            for key, name in self._names[layer].items()
        }


def as_parameter(weight: Weight, empty: Tensor) -> Tensor:
    """In the dtype that the model keeps it in."""
    if not empty.is_floating_point():
        return weight.data.to(empty.dtype)
    return weight.values() if empty.dtype == torch.float32 else weight.bf16()
