"""The checkpoint's own names for a step's module, and the weights that it has."""

import re
from collections.abc import Collection

from workbench.checkpoint.catalog import EMBEDDING, FINAL_NORM, HEAD, Key, key_of
from workbench.intent.weights import Weights
from workbench.runners.emulation import points
from workbench.runners.emulation.meta_model import MetaModel

_IN_ATTENTION = re.compile(r"\.kv_b_proj\.|conv")  # modules that have no step of their own


class Names:
    def __init__(self, weights: Weights, meta_model: MetaModel) -> None:
        self._weights, self._meta_model = weights, meta_model

    def keys(self, layer: int | None, module: str, step: str, experts: Collection[int] = ()) -> list[Key]:
        """Those that the step itself computes with."""
        if step == points.EMBEDDING:
            return [EMBEDDING]
        if step == points.SAMPLING:
            return []
        if layer is None:
            keys = [self._meta_model.head_key(self._weights) if step == points.HEAD else FINAL_NORM]
            return [key for key in keys if key in self._weights.slots]
        if step == points.EXPERTS:
            every = self._weights.catalog.layers[layer]
            matrices = [key for key in every if key.expert is not None and (not experts or key.expert in experts)]
            return [*matrices, *(key for key in every if ".experts." in key.part)]  # with their biases
        inside = self._inside(layer, module)
        if step in (points.NORM, points.PROJECTION, points.ROUTER):
            return [key for key in inside if not key.part.endswith("correction_bias")]
        own = [key for key in inside if key.part.count(".") == _depth(module)]  # such as sinks
        own += [key for key in inside if step == points.ATTENTION and _IN_ATTENTION.search(key.part)]
        return [key for key in own if step != points.ROUTING or not key.part.endswith("weight")]

    def module(self, layer: int | None, module: str, step: str = "") -> str:
        """A step with no tensor takes its parent's. An empty `module` is the whole layer, or all after the last."""
        slots = self._weights.slots
        if step == points.EMBEDDING:
            return slots[EMBEDDING].module.name
        if step == points.SAMPLING:
            return module
        if layer is None:
            key = HEAD if module == "lm_head" else FINAL_NORM
            return slots[key].module.name if key in slots else module or "norm"
        if module.endswith(".experts") and (keys := self.keys(layer, module, points.EXPERTS)):
            return slots[keys[0]].module.place.group
        weights = [key for key in self._inside(layer, module) if key.part.endswith(".weight")]
        if not weights:
            return (self._meta_model.prefixes[layer] + module).rstrip(".")
        nearest = min(weights, key=lambda key: key.part.count("."))
        name, above = slots[nearest].module.name, nearest.part.count(".") - _depth(module)
        if above and name.endswith(".router.layer"):  # Granite stores it one level deeper than transformers has it
            name = name.removesuffix(".layer")
        return name.rsplit(".", above)[0]

    def _inside(self, layer: int, module: str) -> list[Key]:
        prefix = key_of(f"{self._meta_model.prefixes[layer]}{module}.").part if module else ""
        keys = self._weights.catalog.layers[layer]
        return [key for key in keys if key.expert is None and key.part.startswith(prefix)]


def _depth(module: str) -> int:
    return len(module.split(".")) if module else 0
