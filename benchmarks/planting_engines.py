"""Seeded faults for one layer of a live model, vLLM's or transformers'. Its weights stay right.

Where the engine has a setting for it, the fault is that setting, so that the engine's own code computes it.
"""

import copy
import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.result import JobResult


class Site:
    """Each fault returns the name, within the layer, of the module that it has made wrong."""

    def __init__(self, layer: Any, index: int, draw: random.Random, undo: ExitStack) -> None:
        self.layer, self.index, self.draw, self.undo = layer, index, draw, undo
        self.block_name, self.block = next((n, m) for n, m in layer.named_children() if hasattr(m, "experts"))
        self.experts = f"{self.block_name}.experts"
        self.router = f"{self.block_name}.{'router' if hasattr(self.block, 'router') else 'gate'}"

    def set(self, owner: Any, **values: Any) -> None:
        for name, value in values.items():
            self.undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

    def output(self, name: str, change: Callable[[Tensor], Tensor]) -> str:
        def hook(module: nn.Module, args: Any, made: Any) -> Any:
            first = made[0] if isinstance(made, tuple) else made
            changed = change(first.reshape(-1, first.shape[-1]).clone()).view_as(first).to(first.dtype)
            return (changed, *made[1:]) if isinstance(made, tuple) else changed

        self.undo.enter_context(self.layer.get_submodule(name).register_forward_hook(hook))
        return name

    def norm(self) -> str:
        return self.draw.choice(["input_layernorm", "post_attention_layernorm"])

    def skip_norm(self) -> str:
        def skip(x: Tensor, residual: Tensor | None = None) -> Any:
            return x.clone() if residual is None else (x + residual, x + residual)

        self.set(self.layer.get_submodule(name := self.norm()), forward=skip)
        return name

    def epsilon(self) -> str:
        """As large as the input's mean square, which differs a millionfold between models."""
        norm, sizes = self.layer.get_submodule(name := self.norm()), []

        def hook(module: nn.Module, args: Any) -> None:
            if not sizes:
                sizes.append(sum(args).float().square().mean(-1).median().item())
                self.set(norm, variance_epsilon=sizes[0] * self.draw.uniform(0.3, 1))

        self.undo.enter_context(norm.register_forward_pre_hook(hook))
        return name

    def routing(self, change: Callable[[Tensor, Tensor, Tensor], Tensor]) -> str:
        """`change` gives the weights from the logits, the ids and the right weights."""
        raise NotImplementedError

    def rope(self, base: float = 1, stretch: float = 1, other_style: bool = False) -> str:
        """`base` is a factor on the model's own."""
        raise NotImplementedError

    def attention(self, change: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]) -> str:
        raise NotImplementedError

    def softmax_scale(self, factor: float) -> str:
        raise NotImplementedError

    def other_activation(self) -> str:
        raise NotImplementedError

    def swap_gate_and_up(self) -> str:
        raise NotImplementedError

    def expert_gain(self, gain: float) -> str:
        """Of the expert that is chosen most in the first pass."""
        raise NotImplementedError


class TransformersSite(Site):
    def routing(self, change: Callable[[Tensor, Tensor, Tensor], Tensor]) -> str:
        def hook(module: nn.Module, args: Any, made: Any) -> Any:
            logits, weights, ids = made
            return logits, change(logits.float(), ids, weights).to(weights.dtype), ids

        self.undo.enter_context(self.layer.get_submodule(self.router).register_forward_hook(hook))
        return self.router

    def rope(self, base: float = 1, stretch: float = 1, other_style: bool = False) -> str:
        attention = self.layer.self_attn
        theta, width = attention.config.rope_parameters["rope_theta"] * base, attention.head_dim

        def hook(module: nn.Module, args: Any, kwargs: Any) -> Any:
            angles = kwargs["position_ids"][..., None] / stretch * theta ** -(torch.arange(0, width, 2) / width)
            angles = angles.repeat_interleave(2, -1) if other_style else angles.repeat(1, 1, 2)
            like = kwargs["position_embeddings"][0]
            if other_style:
                self._pairing = ExitStack()
                model_file = __import__(type(attention).__module__, fromlist=["rotate_half"])
                self._pairing.callback(setattr, model_file, "rotate_half", model_file.rotate_half)
                model_file.rotate_half = lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
            return args, kwargs | {"position_embeddings": (angles.cos().to(like), angles.sin().to(like))}

        self._pairing = ExitStack()
        self.undo.enter_context(self.layer.register_forward_pre_hook(hook, with_kwargs=True))
        self.undo.enter_context(self.layer.register_forward_hook(lambda *_: self._pairing.close()))
        return "self_attn"

    def attention(self, change: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]) -> str:
        from transformers import AttentionInterface

        def attend(module: Any, *args: Any, **kwargs: Any) -> Any:
            by_token = change(*(tensor[0].transpose(0, 1) for tensor in args[:3]))
            return AttentionInterface()["sdpa"](
                module, *(x.transpose(0, 1)[None] for x in by_token), *args[3:], **kwargs
            )

        AttentionInterface.register(name := f"planted_{self.index}", attend)
        config = copy.deepcopy(self.layer.self_attn.config)
        config._attn_implementation = name
        self.set(self.layer.self_attn, config=config)
        return "self_attn"

    def softmax_scale(self, factor: float) -> str:
        self.set(self.layer.self_attn, scaling=self.layer.self_attn.scaling * factor)
        return "self_attn"

    def other_activation(self) -> str:
        self.set(self.block.experts, act_fn=nn.GELU())
        return self.experts

    def swap_gate_and_up(self) -> str:
        apply = self.block.experts._apply_gate
        self.set(self.block.experts, _apply_gate=lambda both: apply(both.roll(both.shape[-1] // 2, -1)))
        return self.experts

    def expert_gain(self, gain: float) -> str:
        forward, chosen = self.block.experts.forward, []

        def faulty(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            chosen.append(ids.flatten().mode().values)
            return forward(x, ids, torch.where(ids == chosen[0], weights * gain, weights))

        self.set(self.block.experts, forward=faulty)
        return self.experts


class VllmSite(Site):
    def routing(self, change: Callable[[Tensor, Tensor, Tensor], Tensor]) -> str:
        router = self.block.experts.router
        compute = router._compute_routing

        def faulty(x: Tensor, logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            weights, ids = compute(x, logits, *args, **kwargs)
            return change(logits.float(), ids.long(), weights).contiguous(), ids

        self.set(router, _compute_routing=faulty)
        return self.router

    def rope(self, base: float = 1, stretch: float = 1, other_style: bool = False) -> str:
        own = self.layer.self_attn.rotary_emb  # all layers share it
        rotary = copy.deepcopy(own)
        angles = torch.arange(len(own.cos_sin_cache))[:, None] / stretch * own._compute_inv_freq(own.base * base)
        rotary.cos_sin_cache = torch.cat([angles.cos(), angles.sin()], -1).to(own.cos_sin_cache)
        rotary.is_neox_style = own.is_neox_style != other_style
        for owner in list(self.layer.modules()):
            if getattr(owner, "rotary_emb", None) is own:
                self.set(owner, rotary_emb=rotary)
        return "self_attn"

    @property
    def _attention(self) -> Any:
        return next(module for module in self.layer.modules() if hasattr(module, "impl"))

    def attention(self, change: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]) -> str:
        forward = self._attention.forward
        self.set(self._attention, forward=lambda *args, **kwargs: forward(*change(*args[:3]), *args[3:], **kwargs))
        return "self_attn"

    def softmax_scale(self, factor: float) -> str:
        if hasattr(self._attention, "kv_b_proj"):  # MLA keeps its scale in several places
            return self.attention(lambda query, *rest: (query * factor, *rest))
        self.set(self._attention.impl, scale=self._attention.impl.scale * factor)
        return "self_attn"

    def other_activation(self) -> str:
        routed = self.block.experts.routed_experts
        self.set(routed, activation=type(routed.activation).GELU)
        return self.experts

    def swap_gate_and_up(self) -> str:
        """Only while the kernel runs, as if it read its halves the other way round."""
        routed = self.block.experts.routed_experts
        forward = routed.forward_modular

        def swap() -> None:
            for name, tensor in routed.named_parameters():
                if name.startswith("w13_weight") and tensor.ndim == 3:
                    tensor.data.copy_(torch.cat(tensor.data.chunk(2, 1)[::-1], 1))

        def faulty(**arguments: Any) -> Tensor:
            with ExitStack() as back:
                swap()
                back.callback(swap)
                return forward(**arguments)

        self.set(routed, forward_modular=faulty)
        return self.experts

    def expert_gain(self, gain: float) -> str:
        routed, chosen = self.block.experts.routed_experts, []
        forward = routed.forward_modular

        def faulty(topk_ids: Tensor, topk_weights: Tensor, **rest: Any) -> Tensor:
            chosen.append(topk_ids.flatten().mode().values)
            weights = torch.where(topk_ids == chosen[0], topk_weights * gain, topk_weights)
            return forward(topk_ids=topk_ids, topk_weights=weights, **rest)

        self.set(routed, forward_modular=faulty)
        return self.experts


def _in_rows(change: Callable[[Tensor], Tensor | float], site: Site) -> Callable[[Tensor], Tensor]:
    """One token in 32."""
    first = site.draw.randrange(1, 16)

    def changed(x: Tensor) -> Tensor:
        x[first::32] = change(x[first::32])
        return x

    return changed


def _in_channels(x: Tensor) -> Tensor:
    x[:, 64:96] *= -1
    return x


def _wrong_scoring(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum(1, keepdim=True)
    candidates = [one.gather(1, ids) for one in (logits.softmax(-1), logits.sigmoid())]
    candidates = [one / one.sum(1, keepdim=True) * total for one in candidates]
    return max(candidates, key=lambda one: (one - weights).norm())


def _unnormalised(logits: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum(1, keepdim=True)
    scores = (logits.softmax(-1) if total.median().round(decimals=1) == 1 else logits.sigmoid()).gather(1, ids)
    return scores * total


def _decoding_only(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    return query.flip(-1).contiguous() if len(query) < 4 else query, key, value


class Kind(NamedTuple):
    cause: str | None  # None where no hypothesis is meant to fit
    plant: Callable[[Site], str]


_OUT = "self_attn.o_proj"
KINDS = {
    "the experts' output times 1.1": Kind("gain", lambda site: site.output(site.experts, lambda x: 1.1 * x)),
    "a projection times 0.95": Kind("gain", lambda site: site.output(_OUT, lambda x: 0.95 * x)),
    "one expert times 1.5": Kind("gain", lambda site: site.expert_gain(1.5)),
    "one expert left out": Kind("experts-dropped", lambda site: site.expert_gain(0)),
    "routing weights not renormalised": Kind("routing-not-renormalised", lambda site: site.routing(_unnormalised)),
    "the other scoring function": Kind("routing-scoring", lambda site: site.routing(_wrong_scoring)),
    "gate and up swapped": Kind("gate-up-swapped", lambda site: site.swap_gate_and_up()),
    "GELU for SiLU": Kind("activation-function", lambda site: site.other_activation()),
    "RoPE's base": Kind("rope-base", lambda site: site.rope(base=site.draw.choice([1 / 30, 7, 100]))),
    "RoPE's style": Kind("rope-style", lambda site: site.rope(other_style=True)),
    "RoPE's scaling": Kind("rope-scaling", lambda site: site.rope(stretch=site.draw.choice([1.5, 4]))),
    "the softmax scale": Kind("softmax-scale", lambda site: site.softmax_scale(site.draw.choice([0.6, 1.87, 8]))),
    "a norm skipped": Kind("norm-skipped", lambda site: site.skip_norm()),
    "a norm's epsilon": Kind("norm-epsilon", lambda site: site.epsilon()),
    "one row in 32 unwritten": Kind("rows-unwritten", lambda site: site.output(_OUT, _in_rows(lambda x: 0, site))),
    "one row in 32 times 1.3": Kind("gain", lambda site: site.output(_OUT, _in_rows(lambda x: 1.3 * x, site))),
    "one row in 32 shuffled": Kind(None, lambda s: s.output(s.experts, _in_rows(lambda x: x.roll(1, 1), s))),
    "32 channels negated": Kind(None, lambda site: site.output(_OUT, _in_channels)),
    "attention wrong in decoding": Kind(None, lambda site: site.attention(_decoding_only)),
    "routing weights reversed": Kind(None, lambda site: site.routing(lambda _, __, weights: weights.flip(1))),
}


class Score(NamedTuple):
    kind: str
    located: bool  # its module is blamed, and no other of its layer
    right_cause: bool  # also where none is meant to fit, and none is given


def plant(site: type[Site], layers: Any, kinds: dict[int, str], draw: random.Random, undo: ExitStack) -> dict[int, str]:
    """One kind in each of these layers. Gives the modules at fault."""
    return {index: KINDS[kind].plant(site(layers[index], index, draw, undo)) for index, kind in kinds.items()}


def score(result: JobResult, kinds: dict[int, str], modules: dict[int, str]) -> tuple[list[Score], list[str]]:
    """Also gives the modules that are blamed in layers with no fault."""
    blamed = {(name, found.details["cause"]) for found in result.errors for name in found.modules}
    scores = []
    for index, kind in kinds.items():
        here = {(name, cause) for name, cause in blamed if f".layers.{index}." in f"{name}."}
        blamed -= here
        wanted, names = f"model.layers.{index}.{modules[index]}", {name for name, _ in here}
        if wanted.endswith(".experts"):  # which checkpoints store under several names
            located = bool(names) and all(
                ".experts." in name or name.partition("[")[0].endswith("put_linear") for name in names
            )
        else:
            located = {name.removesuffix(".layer") for name in names} == {wanted}
        scores.append(Score(kind, located, bool(here) and {cause for _, cause in here} == {KINDS[kind].cause}))
    return scores, sorted(name for name, _ in blamed)
