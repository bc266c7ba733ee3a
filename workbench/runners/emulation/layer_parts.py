"""The parts of a decoder layer, found by their names and what they hold."""

import re

from torch import nn

from workbench.errors import NotRunnable

_SHARED_EXPERT = re.compile(r"shared_(?:experts?|mlp)")


def _is_linear(module: nn.Module) -> bool:
    """In a loaded layer, a module of ours holds each quantized matrix."""
    return isinstance(module, nn.Linear) or hasattr(module, "quantized")


def parts_of(layer: nn.Module) -> dict[str, nn.Module]:
    """By role: attention (or whatever else mixes tokens), router, experts, shared_expert and mlp."""
    blocks = [module for module in layer.modules() if isinstance(getattr(module, "experts", None), nn.Module)]
    if len(blocks) > 1:
        raise NotRunnable("a layer has several sets of routed experts")
    parts: dict[str, nn.Module] = {}
    for block in blocks:
        for name, child in block.named_children():
            if name == "experts" or name in ("gate", "router"):
                parts["experts" if name == "experts" else "router"] = child
    for owner in (*blocks, layer):
        for name, child in owner.named_children():
            inside = {name for name, module in child.named_children() if _is_linear(module)}
            if child in blocks or child in parts.values():
                continue
            if _SHARED_EXPERT.fullmatch(name):
                parts.setdefault("shared_expert", child)
            elif owner is layer and inside:
                feeds_forward = "down_proj" in inside or name in ("mlp", "feed_forward")
                parts.setdefault("mlp" if feeds_forward else "attention", child)
    return parts
