"""Seeded faults for one layer of a quantized checkpoint whose experts are stored one by one."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import EXPERT_NAMES

PROJECTIONS = EXPERT_NAMES["gate_proj"]
FP8 = ("block", "channel", "tensor", "static")


@dataclass
class Site:
    """A layer, with the edits made to it. Each fault returns the modules that it has made wrong."""

    checkpoint: Checkpoint
    layer: int
    expert: int
    draw: random.Random
    edits: dict[str, Tensor | None] = field(default_factory=dict)

    def of_expert(self, projection: str, shift: int = 0) -> str:
        number = (self.expert + shift) % self.checkpoint.expert_count
        suffix = f".experts.{number}.{projection}"
        return next(name for name in self.checkpoint.modules if f".{self.layer}." in name.removesuffix(suffix) != name)

    def of_attention(self, letters: str = "qkvo") -> str:
        return f"model.layers.{self.layer}.self_attn.{self.draw.choice(letters)}_proj"

    def any_module(self) -> str:
        return self.of_attention() if self.draw.random() < 0.25 else self.of_expert(self.draw.choice(PROJECTIONS))

    def edit(self, module: str, part: str, change: Callable[[Tensor], Tensor | None]) -> set[str]:
        name = getattr(self.checkpoint.modules[module], part)
        stored = self.checkpoint.tensors[name].read()
        changed = change(stored if part == "weight" else stored.float())
        self.edits[name] = None if changed is None else changed.to(stored.dtype)
        return {module}

    def one_value(self, change: Callable[[Tensor], Tensor | float]) -> Callable[[Tensor], Tensor]:
        def changed(tensor: Tensor) -> Tensor:
            at = self.draw.randrange(tensor.numel())
            tensor.view(-1)[at] = change(tensor.view(-1)[at])
            return tensor

        return changed

    def exchange(self, first: str, second: str) -> set[str]:
        for names in zip(*(self.checkpoint.modules[module].tensor_names for module in (first, second)), strict=True):
            self.edits |= {to: self.checkpoint.tensors[at].read() for to, at in (names, names[::-1])}
        return {first, second}


def _gain(factor: float) -> Callable[[Site], set[str]]:
    def plant(site: Site) -> set[str]:
        module = site.any_module()
        if site.checkpoint.modules[module].global_scale:
            return site.edit(module, "global_scale", lambda divisor: divisor / factor)
        return site.edit(module, "scale", lambda scale: scale * factor)

    return plant


def _own_global_scale(site: Site) -> set[str]:
    module = site.of_expert("up_proj")
    return site.edit(module, "global_scale", lambda scale: scale / 4) | site.edit(
        module, "scale", lambda scale: scale / 4
    )


def _in_any(part: str, change: Callable[[Tensor], Tensor | None]) -> Callable[[Site], set[str]]:
    return lambda site: site.edit(site.any_module(), part, change)


def _one_scale(change: Callable[[Tensor], Tensor | float]) -> Callable[[Site], set[str]]:
    return lambda site: site.edit(site.any_module(), "scale", site.one_value(change))


def _nan_byte(site: Site) -> set[str]:
    plant = site.one_value(lambda _: 0x7F)
    return site.edit(site.any_module(), "weight", lambda codes: plant(codes.view(torch.uint8)).view(codes.dtype))


def _columns_rolled(site: Site) -> set[str]:
    return site.edit(site.any_module(), "weight", lambda codes: codes.view(torch.uint8).roll(1, 1).view(codes.dtype))


def _experts_exchanged(site: Site) -> set[str]:
    shift = site.draw.randrange(1, site.checkpoint.expert_count)
    return {name for part in PROJECTIONS for name in site.exchange(site.of_expert(part), site.of_expert(part, shift))}


@dataclass(frozen=True)
class Kind:
    code: str
    plant: Callable[[Site], set[str]]
    schemes: tuple[str, ...] = (*FP8, "nvfp4")


GRIDS, NVFP4 = ("block", "channel"), ("nvfp4",)
KINDS = {
    "gain 1.25": Kind("scale-gain", _gain(1.25)),
    "gain 0.8": Kind("scale-gain", _gain(0.8)),
    "gain 2": Kind("scale-gain", _gain(2)),
    "gain 1.25 on one block": Kind("scale-gain", _one_scale(lambda scale: scale * 1.25), GRIDS),
    "scales rounded to powers of two": Kind("scale-gain", _in_any("scale", lambda s: s.log2().ceil().exp2()), GRIDS),
    "scales merged to their maximum": Kind(
        "scale-gain", _in_any("scale", lambda s: s.fill_(s.max())), (*GRIDS, *NVFP4)
    ),
    "scales inverted": Kind("scale-inverted", _in_any("scale", Tensor.reciprocal), FP8),
    "square grid turned": Kind(
        "scale-transposed", lambda site: site.edit(site.of_attention("qo"), "scale", Tensor.t), ("block",)
    ),
    "gate and up swapped": Kind("gate-up-swapped", lambda site: site.exchange(*map(site.of_expert, PROJECTIONS[:2]))),
    "experts exchanged": Kind("experts-permuted", _experts_exchanged),
    "NaN scale": Kind("bad-scale", _one_scale(lambda _: torch.nan)),
    "zero scale": Kind("bad-scale", _one_scale(lambda _: 0)),
    "negative scale": Kind("bad-scale", _one_scale(Tensor.neg)),
    "NaN byte": Kind("nan-weight", _nan_byte, FP8),
    "scale missing": Kind("missing-scale", _in_any("scale", lambda _: None)),
    "grid cut short": Kind("scale-shape", _in_any("scale", lambda s: s[:-1]), (*GRIDS, *NVFP4)),
    "columns rolled": Kind("unexplained-error", _columns_rolled),
    "one group halved": Kind("scale-gain", _one_scale(lambda scale: scale / 2), NVFP4),
    "global scale inverted": Kind("global-scale-inverted", _in_any("global_scale", Tensor.reciprocal), NVFP4),
    "global scale NaN": Kind("bad-scale", _in_any("global_scale", lambda scale: scale * torch.nan), NVFP4),
    "global scale missing": Kind("missing-scale", _in_any("global_scale", lambda _: None), NVFP4),
    "up with its own global scale": Kind("global-scale-mismatch", _own_global_scale, NVFP4),
    "nibbles swapped": Kind("nibbles-swapped", _in_any("weight", lambda codes: codes << 4 | codes >> 4), NVFP4),
    "input scale 30 times too small": Kind(
        "activation-clipping",
        lambda site: site.edit(site.of_attention("o"), "input_scale", lambda scale: scale / 30),
        ("static",),
    ),
}
