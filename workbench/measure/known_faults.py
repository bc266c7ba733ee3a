"""Faults that engines have had, as changes to the emulation. One is the cause if it gives what the engine gave."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.checkpoint.catalog import Key
from workbench.formats.weight import Weight
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.measure.weights import engine_faults, hypotheses
from workbench.runners.emulation import faults
from workbench.runners.emulation.layer import Layer
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.points import ACTIVATION, ATTENTION, EXPERTS, NORM, PROJECTION, ROPE, ROUTER, ROUTING
from workbench.runners.traced import to_halves, to_pairs

_BIAS = "e_score_correction_bias"
_PRODUCTS = (PROJECTION, ROUTER, EXPERTS)


@dataclass(frozen=True, eq=False)
class KnownFault:
    cause: str
    words: str  # completes "Its output is reproduced with"
    steps: tuple[str, ...]  # those of `points.py` that it changes
    alter: faults.Alteration = lambda layer, index: nullcontext()
    read: engine_faults.Fault | None = None
    value: float | None = None  # of the setting that is wrong

    def weights(self, model: Weights) -> Weights:
        return model if self.read is None else engine_faults.with_fault(model, self.read)

    def applied(self, layer: Layer) -> AbstractContextManager[Any]:
        return self.alter(layer.module, layer.index)


class WrongSetting(NamedTuple):
    """A fault with a number in it, which can be fitted."""

    fault: Callable[[float], KnownFault]
    low: float
    high: float
    usual: tuple[float, ...]  # wrong values, for a caller that cannot fit


def known_faults(weights: Weights, meta_model: MetaModel) -> Iterator[KnownFault]:
    """Those that this model can have."""
    yield from _routing_faults(weights, meta_model.config)
    yield from _activation_faults(meta_model)
    yield from _rope_faults(meta_model)
    yield from _cache_faults(weights)
    yield from _norm_faults(weights)
    if any(slot.module.scale for slot in weights.slots.values()):
        yield from _scale_faults(weights)
    yield from (setting.fault(value) for setting in wrong_settings(meta_model) for value in setting.usual)


def wrong_settings(meta_model: MetaModel) -> Iterator[WrongSetting]:
    rotary = meta_model.rotary

    def softmax_scale(factor: float) -> KnownFault:
        alter = faults.with_attention(lambda _, query, key, value: (query * factor, key, value))
        return KnownFault("softmax-scale", f"the softmax scale times {factor:.3g}", (ATTENTION,), alter, value=factor)

    def epsilon(value: float) -> KnownFault:
        alter = faults.with_attributes(variance_epsilon=value, eps=value)
        return KnownFault("norm-epsilon", f"an epsilon of {value:.2g} in the norm", (NORM,), alter, value=value)

    def rope(cause: str, words: str, value: float, **settings: Any) -> KnownFault:
        alter = faults.with_rope_settings(rotary, lambda given: given | settings)  # type: ignore[arg-type]
        return KnownFault(cause, words, (ROPE,), alter, value=value)

    def base(value: float) -> KnownFault:
        return rope("rope-base", f"a RoPE base of {float(f'{value:.3g}'):,.0f}", value, rope_theta=value)

    def scaling(factor: float) -> KnownFault:
        words = f"RoPE's positions divided by {factor:.3g}"
        return rope("rope-scaling", words, factor, rope_type="linear", factor=factor)

    def setting(name: str, value: float) -> KnownFault:
        words, alter = f"the activation's {name} at {value:.3g}", faults.with_attributes(**{name: value})
        return KnownFault(f"activation-{name}", words, (ACTIVATION, EXPERTS), alter, value=value)

    yield WrongSetting(softmax_scale, 1 / 64, 64, (0.5, 2**-0.5, 2**0.5, 2))
    yield WrongSetting(epsilon, 1e-10, 10, (1e-6, 1e-5))
    if rotary is not None:
        yield WrongSetting(base, 10, 1e9, (1e4, 5e5, 1e6))
        yield WrongSetting(scaling, 1 / 8, 64, ())
    if _has(meta_model, "alpha"):
        yield WrongSetting(partial(setting, "alpha"), 0.25, 8, ())
    if _has(meta_model, "limit"):
        yield WrongSetting(partial(setting, "limit"), 0.25, 64, ())


def _has(meta_model: MetaModel, attribute: str) -> bool:
    return any(isinstance(vars(module).get(attribute), float | int) for module in meta_model.model.modules())


def _routing_faults(weights: Weights, config: Any) -> Iterator[KnownFault]:
    if not any(key.expert is not None for key in weights.slots):
        return
    has_bias = any(key.part.endswith(_BIAS) for key in weights.slots)
    stated = getattr(config, "scoring_func", None)
    own = stated if stated in ("softmax", "sigmoid") else "sigmoid" if has_bias else "softmax"
    normalised, factor = getattr(config, "norm_topk_prob", True), getattr(config, "routed_scaling_factor", None) or 1

    def fault(cause: str, words: str, scoring: str = own, normalise: bool = normalised, **more: Any) -> KnownFault:
        def routing(block: nn.Module, logits: Tensor, ids: Tensor) -> Tensor:
            scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
            if more.get("biased"):
                scores = scores + next(bias for name, bias in block.state_dict().items() if name.endswith(_BIAS))
            chosen = scores.gather(1, ids.long())
            return (chosen / chosen.sum(1, keepdim=True) if normalise else chosen) * more.get("factor", factor)

        return KnownFault(cause, words, (ROUTING,), faults.with_routing_weights(routing))

    if normalised:
        yield fault("routing-not-renormalised", "routing weights that are not renormalised", normalise=False)
    else:
        yield fault("routing-renormalised", "routing weights renormalised, as this model's are not", normalise=True)
    other = "sigmoid" if own == "softmax" else "softmax"
    yield fault("routing-scoring", f"{other} in place of {own} as the scoring function", other)
    if factor != 1:
        yield fault("routing-scaling", "`routed_scaling_factor` left out", factor=1)
        yield fault("routing-scaling", "`routed_scaling_factor` applied twice", factor=factor**2)
    if has_bias:
        yield fault("routing-bias", f"`{_BIAS}` added to the routing weights, and not only to the choice", biased=True)
        yield KnownFault("routing-bias", f"`{_BIAS}` left out", (ROUTING,), read=_without_bias)


def _without_bias(model: Weights, key: Key, rows: Rows) -> Weight:
    weight = model.read(key, rows)
    return Weight(torch.zeros_like(weight.data)) if key.part.endswith(_BIAS) else weight


def _activation_faults(meta_model: MetaModel) -> Iterator[KnownFault]:
    steps = ACTIVATION, EXPERTS
    yield KnownFault("gate-up-swapped", "gate and up swapped", (*steps, PROJECTION), read=_swapped)
    if _has(meta_model, "alpha"):
        yield KnownFault("activation-alpha", "the activation's alpha left out", steps, faults.with_attributes(alpha=1))
    if _has(meta_model, "limit"):
        alter = faults.with_attributes(limit=math.inf)
        yield KnownFault("activation-limit", "the activation's limit left out", steps, alter)
    for function in (nn.SiLU(), nn.GELU(), nn.ReLU()):
        words = f"{type(function).__name__} as the activation"
        yield KnownFault("activation-function", words, steps, faults.with_attributes(act_fn=function))


def _swapped(model: Weights, key: Key, rows: Rows) -> Weight:
    return model.read(hypotheses.partner(model, key) or key, rows)


def _rope_faults(meta_model: MetaModel) -> Iterator[KnownFault]:
    styles: list[Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]] = [
        lambda x, rope: to_pairs(rope(to_halves(x))),
        lambda x, rope: rope(x),
        lambda x, rope: to_halves(rope(to_pairs(x))),  # MLA's channels have been reordered before they get here
    ]
    for style in styles:
        words = "RoPE in the other style: neighbouring channels in pairs, against the two halves of a head"
        yield KnownFault("rope-style", words, (ROPE,), faults.with_rope_pairs(style))
    yield KnownFault("rope-skipped", "no RoPE", (ROPE,), faults.with_rope_pairs(lambda x, rope: x))
    for shift in (1, -1) if meta_model.rotary is not None else ():
        alter = faults.with_rope_settings(meta_model.rotary, dict, shift)  # type: ignore[arg-type]
        yield KnownFault("rope-positions", f"positions that are off by {shift:+}", (ROPE,), alter, value=shift)
    if meta_model.rotary is not None and getattr(meta_model.rotary, "rope_type", "default") != "default":
        alter = faults.with_rope_settings(meta_model.rotary, lambda given: given | {"rope_type": "default"})
        yield KnownFault("rope-scaling", "RoPE's scaling left out", (ROPE,), alter)


def _cache_faults(weights: Weights) -> Iterator[KnownFault]:
    def scaled(kinds: str, power: int, index: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        scales = cache.scales if (cache := weights.kv_cache(index)) else None
        pairs = (("k", key), ("v", value))
        return query, *(x * scales[kind].max().item() ** power if scales and kind in kinds else x for kind, x in pairs)

    if any(weights.kv_cache(layer) for layer in weights.catalog.layers if layer is not None):
        for kinds, which in (("kv", "its scales"), ("k", "the keys' scale"), ("v", "the values' scale")):
            for power, how in ((-1, "read"), (1, "written")):
                alter = faults.with_attention(partial(scaled, kinds, power))
                yield KnownFault("kv-scales-ignored", f"the KV cache {how} without {which}", (ATTENTION,), alter)


def _norm_faults(weights: Weights) -> Iterator[KnownFault]:
    def unit(x: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=1e-6)

    parts = (key.part for key in weights.slots if key.tower == "text" and key.part.endswith("norm.weight"))
    for name in dict.fromkeys(part.split(".")[-2] for part in parts):
        ways: list[tuple[str, str, Callable[[Any, Tensor], Tensor]]] = [
            ("norm-skipped", f"`{name}` skipped", lambda norm, x: x),
            ("norm-skipped", f"`{name}` not dividing by the root mean square", lambda norm, x: x * norm.weight),
            ("norm-weight", f"the weight of `{name}` left out", lambda norm, x: unit(x)),
            ("norm-offset", f"`{name}` multiplying by 1 + weight", lambda norm, x: unit(x) * (1 + norm.weight.float())),
            (
                "norm-offset",
                f"`{name}` multiplying by its weight, not 1 + weight",
                lambda norm, x: unit(x) * norm.weight,
            ),
        ]
        yield from (KnownFault(cause, words, (NORM,), faults.with_norm(name, way)) for cause, words, way in ways)


def _scale_faults(weights: Weights) -> Iterator[KnownFault]:
    def regridded(change: Callable[[Tensor], Tensor], model: Weights, key: Key, rows: Rows) -> Weight:
        weight = model.read(key).served()
        weight = weight if weight.scale is None else replace(weight, scale=change(weight.scale))
        return weight.rows(*rows) if rows else weight

    def undone(undo: Callable[[Weights, Key], Weight | None], model: Weights, key: Key, rows: Rows) -> Weight:
        """What mends a stored fault makes the same fault in a sound weight."""
        weight = undo(model, key) or model.read(key)
        return weight.rows(*rows) if rows else weight

    grids: dict[str, Callable[[Tensor], Tensor]] = {
        "the grid of scales read column by column": lambda grid: grid.mT.reshape(grid.shape),
        "the first scale used for every block": lambda grid: grid[..., :1, :1].expand_as(grid),
        "each row's first scale used for the whole row": lambda grid: grid[..., :1].expand_as(grid),
        "each column's first scale used for the whole column": lambda grid: grid[..., :1, :].expand_as(grid),
    }
    yield from (
        KnownFault("scale-grid", words, _PRODUCTS, read=partial(regridded, way)) for words, way in grids.items()
    )
    stored = {
        "scale-transposed": ("scale-grid", "the grid of scales transposed"),
        "scale-inverted": ("scale-inverted", "the scales taken for divisors"),
        "global-scale-inverted": ("global-scale-inverted", "the global scale inverted"),
        "nibbles-swapped": ("nibbles-swapped", "the two halves of each byte swapped"),
    }
    for name, (cause, words) in stored.items():
        yield KnownFault(cause, words, _PRODUCTS, read=partial(undone, hypotheses.REVERSIBLE[name]))
    yield KnownFault("scales-ignored", "the scales left out", _PRODUCTS, read=partial(regridded, torch.ones_like))
    words = "the experts cast from BF16 under old scales"
    yield KnownFault("experts-unscaled", words, (EXPERTS,), read=engine_faults.unscaled_experts)
    for gain, mix_up in weights.intent.default.format.gain_causes.items():
        words = f"every scale times {gain:g}, as when {mix_up}"
        yield KnownFault("scale-gain", words, _PRODUCTS, read=engine_faults.scaled_by(gain), value=gain)
