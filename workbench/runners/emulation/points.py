"""The tensors of a layer at which the emulation can meet an engine, and the step that makes each."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from workbench.engines.worker.recorder import is_norm
from workbench.runners.emulation.layer import Layer
from workbench.runners.traced import tensor_name

EMBEDDING, NORM, PROJECTION, ROPE, ATTENTION = "embedding", "norm", "projection", "rope", "attention"
ROUTER, ROUTING, EXPERTS, ACTIVATION = "router", "routing", "experts", "activation"
SUM, RESIDUAL, HEAD, SAMPLING = "sum", "residual", "head", "sampling"


class Point(NamedTuple):
    tensor: str  # its name in a trace
    module: str  # transformers' name, within the layer, for what makes it. Empty for the layer's own code
    step: str
    required: bool = False  # a module with weights gives it


class ModulePoints(NamedTuple):
    module: nn.Module
    input: Point | None
    output: Point


def module_points(layer: Layer) -> Iterator[ModulePoints]:
    """What a module is given was made by its parent's own code: attention itself, an activation, a sum."""
    roles = {module: role for role, module in layer.parts.items()}
    inside = {one for role in ("router", "experts") if role in layer.parts for one in layer.parts[role].modules()}
    for name, module in layer.module.named_modules():
        if not name or (module in inside and module not in roles):
            continue
        given = Point(tensor_name(f"{name}.input"), *_own_code(layer, name.rpartition(".")[0]))
        made, has_weights = tensor_name(f"{name}.output"), next(module.parameters(), None) is not None
        if roles.get(module) == "router":
            yield ModulePoints(module, None, Point(made, name, ROUTER, required=True))
        elif roles.get(module) == "experts":
            yield ModulePoints(module, given, Point(made, name, EXPERTS, required=True))
        elif is_norm(module):
            yield ModulePoints(module, given, Point(made, name, NORM, required=has_weights))
        elif is_linear(module):
            yield ModulePoints(module, given, Point(made, name, PROJECTION, required=True))
        elif any(module.children()):
            yield ModulePoints(module, None, Point(made, *_own_code(layer, name)))


def is_linear(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Linear") or type(module).forward is nn.Linear.forward


def name_of(layer: Layer, part: nn.Module) -> str:
    return next(name for name, module in layer.module.named_modules() if module is part)


def _own_code(layer: Layer, name: str) -> tuple[str, str]:
    module, attention = layer.module.get_submodule(name), layer.parts.get("attention")
    if not name:
        return name, RESIDUAL
    if attention is not None and module in attention.modules():
        return name, ATTENTION
    return name, SUM if hasattr(module, "experts") else ACTIVATION
