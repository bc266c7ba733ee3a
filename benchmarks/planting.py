"""Seeded faults for one layer of an FP8 checkpoint whose experts are stored one by one."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import EXPERT_NAMES

PROJECTIONS = EXPERT_NAMES["gate_proj"]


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
        self.edits[name] = change(self.checkpoint.tensors[name].read())
        return {module}

    def one_value(self, change: Callable[[Tensor], Tensor | float]) -> Callable[[Tensor], Tensor]:
        def changed(tensor: Tensor) -> Tensor:
            at = self.draw.randrange(tensor.numel())
            tensor.view(-1)[at] = change(tensor.view(-1)[at])
            return tensor

        return changed

    def exchange(self, first: str, second: str) -> set[str]:
        for part in ("weight", "scale"):
            names = [getattr(self.checkpoint.modules[module], part) for module in (first, second)]
            self.edits |= {to: self.checkpoint.tensors[at].read() for to, at in (names, names[::-1])}
        return {first, second}


def _gain(factor: float) -> Callable[[Site], set[str]]:
    return lambda site: site.edit(site.any_module(), "scale", lambda scale: scale * factor)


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
    schemes: tuple[str, ...] = ("block", "channel", "tensor", "static")


GRIDS = ("block", "channel")
KINDS = {
    "gain 1.25": Kind("scale-gain", _gain(1.25)),
    "gain 0.8": Kind("scale-gain", _gain(0.8)),
    "gain 2": Kind("scale-gain", _gain(2)),
    "gain 1.25 on one block": Kind("scale-gain", _one_scale(lambda scale: scale * 1.25), GRIDS),
    "scales rounded to powers of two": Kind(
        "scale-gain", lambda site: site.edit(site.any_module(), "scale", lambda s: s.log2().ceil().exp2()), GRIDS
    ),
    "scales merged to their maximum": Kind(
        "scale-gain", lambda site: site.edit(site.any_module(), "scale", lambda s: s.fill_(s.max())), GRIDS
    ),
    "scales inverted": Kind("scale-inverted", lambda site: site.edit(site.any_module(), "scale", Tensor.reciprocal)),
    "square grid turned": Kind(
        "scale-transposed", lambda site: site.edit(site.of_attention("qo"), "scale", Tensor.t), ("block",)
    ),
    "gate and up swapped": Kind("gate-up-swapped", lambda site: site.exchange(*map(site.of_expert, PROJECTIONS[:2]))),
    "experts exchanged": Kind("experts-permuted", _experts_exchanged),
    "NaN scale": Kind("bad-scale", _one_scale(lambda _: torch.nan)),
    "zero scale": Kind("bad-scale", _one_scale(lambda _: 0)),
    "negative scale": Kind("bad-scale", _one_scale(Tensor.neg)),
    "NaN byte": Kind("nan-weight", _nan_byte),
    "scale missing": Kind("missing-scale", lambda site: site.edit(site.any_module(), "scale", lambda _: None)),
    "grid cut short": Kind("scale-shape", lambda site: site.edit(site.any_module(), "scale", lambda s: s[:-1]), GRIDS),
    "columns rolled": Kind("unexplained-error", _columns_rolled),
    "input scale 30 times too small": Kind(
        "activation-clipping",
        lambda site: site.edit(site.of_attention("o"), "input_scale", lambda scale: scale / 30),
        ("static",),
    ),
}
