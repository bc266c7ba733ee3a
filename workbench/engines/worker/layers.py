"""A model whose layers each have a quant method, built so that one refused layer does not hide the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .exchange import summary
from .matchers import Recorder


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def targets_of(model: torch.nn.Module) -> dict[tuple[int, int], str]:
    """Names by storage and byte offset. A parameter that layers share, such as a tied head, goes by its first."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {(storage_of(tensor), offset_of(tensor)): name for name, tensor in reversed(tensors)}


def offset_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


@dataclass
class Layers(ABC):
    model: Any = None
    refusal: str = ""  # of the whole model
    refused_layers: dict[Any, str] = field(default_factory=dict)  # each was built unquantized instead
    wanted: dict[Any, Any] = field(default_factory=dict)  # the quant method that each refused layer would have had
    fills: dict[int, tuple[torch.Tensor, float]] = field(default_factory=dict)  # by storage, which the tensor keeps
    recorder: Recorder = field(default_factory=Recorder)
    ignore_lists: dict[str, Any] = field(default_factory=lambda: {"read": [], "hidden_by": {}})  # from `lists_read`

    @abstractmethod
    def _details(self, layer: Any, method: Any) -> dict[str, Any]:
        """The other fields of `observed.Layer`."""

    @abstractmethod
    def _unquantized(self, layer: Any, error: Exception) -> Any:
        """The method to go on with. Raises the error again if it is no refusal of this layer."""

    def describe(self) -> dict[str, Any]:
        layers, modules = {}, {}
        if self.model is not None:
            names = set(targets_of(self.model).values())
            for path, layer in self.model.named_modules():
                own = {k: v for k, v in layer.named_parameters(recurse=False) if f"{path}.{k}".lstrip(".") in names}
                if own:
                    layers[path], modules[path] = self._layer(layer, own), layer
        matching = self.recorder.describe(modules)
        return {"refusal": self.refusal, "layers": layers, "matching": matching, "ignore_lists": self.ignore_lists}

    def _layer(self, layer: Any, parameters: dict[str, Any]) -> dict[str, Any]:
        method = self.wanted.get(layer, getattr(layer, "quant_method", None))
        owners = (method, getattr(layer, "scheme", None), layer)
        return {
            "method": type(method).__name__ if method else "",
            "block": next(filter(None, (getattr(owner, "weight_block_size", None) for owner in owners)), None),
            "refusal": self.refused_layers.get(layer, ""),
            "parameters": {
                leaf: [str(tensor.dtype), tensor.shape, self.fills.get(storage_of(tensor), (None, None))[1]]
                for leaf, tensor in parameters.items()
            },
            **self._details(layer, method),
        }

    def go_on_past_refusals(self, config_class: Any) -> None:
        choose = config_class.get_quant_method

        def substitute(layer: Any, wanted: Any, error: Exception) -> Any:
            method = self._unquantized(layer, error)
            self.wanted[layer], self.refused_layers[layer] = wanted, summary(error)
            return method

        def get_quant_method(config: Any, layer: Any, prefix: str) -> Any:
            layer.asked_as = prefix
            try:
                with self.recorder.asking_about(layer):
                    method = choose(config, layer, prefix)
            except Exception as error:
                return substitute(layer, None, error)
            self.recorder.chosen[layer] = "" if method is None else type(method).__name__
            if method is None or "create_weights" in vars(method):
                return method
            create = method.create_weights

            def create_weights(*args: Any, **kwargs: Any) -> None:
                try:
                    with _Fills(self.fills):
                        create(*args, **kwargs)
                except Exception as error:
                    layer.quant_method = substitute(layer, method, error)
                    layer._parameters.clear()
                    layer.quant_method.create_weights(*args, **kwargs)

            method.create_weights = create_weights
            return method

        config_class.get_quant_method = get_quant_method


class _Fills(TorchFunctionMode):
    """Notes the constant that a new tensor is filled with, since a meta tensor keeps no values."""

    def __init__(self, fills: dict[int, tuple[torch.Tensor, float]]) -> None:
        super().__init__()
        self.fills = fills

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("ones", "zeros", "full", "fill_", "__setitem__"):
            tensor = args[0] if name == "__setitem__" else made
            value = {"ones": 1.0, "zeros": 0.0}.get(name, (kwargs or {}).get("fill_value", args and args[-1]))
            if isinstance(value, (int, float)):
                self.fills[storage_of(tensor)] = (tensor, float(value))
        return made
