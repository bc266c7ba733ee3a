"""The checkpoint's own names for a step's module, and the weights that it has."""

from collections.abc import Collection

from workbench.checkpoint.catalog import EMBEDDING, FINAL_NORM, Key, key_of
from workbench.checkpoint.names import common_name
from workbench.intent.weights import Weights
from workbench.runners.emulation import points
from workbench.runners.emulation.meta_model import MetaModel


class Names:
    def __init__(self, weights: Weights, meta_model: MetaModel) -> None:
        self._weights, self._meta_model = weights, meta_model

    def keys(self, layer: int | None, module: str, step: str, experts: Collection[int] = ()) -> list[Key]:
        """Those that the step itself computes with."""
        if step == points.EMBEDDING:
            return [EMBEDDING]
        if layer is None:
            keys = [self._meta_model.head_key(self._weights) if step == points.HEAD else FINAL_NORM]
            return [key for key in keys if key in self._weights.slots]
        if step == points.EXPERTS:
            every = self._weights.catalog.layers[layer]
            return [key for key in every if key.expert is not None and (not experts or key.expert in experts)]
        inside = self._inside(layer, module)
        if step in (points.NORM, points.PROJECTION, points.ROUTER):
            return [key for key in inside if not key.part.endswith("correction_bias")]
        own = [key for key in inside if key.part.count(".") == module.count(".") + bool(module)]  # such as sinks
        return [key for key in own if step != points.ROUTING or not key.part.endswith("weight")]

    def module(self, layer: int | None, module: str, step: str = "") -> str:
        """A step with no tensor takes its parent's."""
        slots = self._weights.slots
        if layer is None or step == points.EMBEDDING:
            keys = self.keys(layer, module, points.HEAD if module == "lm_head" else step)
            return (
                slots[keys[0]].module.name if keys and module != "lm_head" else module or "the final norm and the head"
            )
        if step == points.EXPERTS or module.endswith(".experts"):
            if keys := self.keys(layer, module, points.EXPERTS):
                return slots[keys[0]].module.place.group
        for key in self._inside(layer, module):
            name = slots[key].module.name.removesuffix(".bias")
            below = (
                key.part.removesuffix(".weight").removesuffix(".bias").count(".")
                + 1
                - len(module.split(".")) * bool(module)
            )
            if not below or step not in (points.ROUTER, points.ROUTING) or key.part.endswith("weight"):
                return name.rsplit(".", below)[0]
        return (self._meta_model.prefixes[layer] + module).rstrip(".")

    def _inside(self, layer: int, module: str) -> list[Key]:
        """Weights first, and the nearest first."""
        prefix = (
            common_name(key_of(f"{self._meta_model.prefixes[layer]}{module}.x").part).removesuffix("x")
            if module
            else ""
        )
        keys = [
            key for key in self._weights.catalog.layers[layer] if key.expert is None and key.part.startswith(prefix)
        ]
        return sorted(keys, key=lambda key: (not key.part.endswith(".weight"), key.part.count(".")))
