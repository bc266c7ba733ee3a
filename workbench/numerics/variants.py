"""Runs several variants of one model side by side. Those that share a layer's weights read them once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from workbench.intent.weights import Weights
from workbench.numerics.layer_comparison import run_alone
from workbench.numerics.meta_model import MetaModel
from workbench.numerics.runtime import Runtime
from workbench.numerics.scorer import log_probabilities
from workbench.numerics.served import Served
from workbench.numerics.streaming import Side, State
from workbench.numerics.text import Tokens
from workbench.progress import Progress

JITTER = 2**-7  # one BF16 step


@dataclass(frozen=True, eq=False)
class Variant:
    weights: Weights
    layer: int | None = None  # the only one in which it has these weights; elsewhere it has the model's
    jitter_seed: int | None = None  # moves each layer's input a little, as another order of sums would


def variant_logprobs(
    model: Weights,
    variants: Sequence[Variant],
    meta_model: MetaModel,
    tokens: Tokens,
    ids: Tensor,
    runtime: Runtime,
    progress: Progress,
) -> list[Tensor]:
    """For each variant, [T, K]: what each position gives the next token's ids [T, K]."""

    def weights_of(variant: Variant, layer: int | None) -> Weights:
        return variant.weights if variant.layer in (None, layer) else model

    plain = Variant(model)
    side = Side.of(meta_model, tokens)
    entering = side.start(model)
    hidden = {
        variant: entering if variant.weights is model else side.start(variant.weights)
        for variant in variants
        if variant.layer is None
    }
    if any(variant.layer is not None for variant in variants):
        hidden[plain] = entering
    for index in range(len(meta_model)):
        tick = partial(progress, "Emulating the server", index, len(meta_model))
        tick()
        hidden |= {variant: hidden[plain] for variant in variants if variant.layer == index}  # they part from it here
        groups: dict[Weights, list[Variant]] = defaultdict(list)
        for variant in hidden:
            groups[weights_of(variant, index)].append(variant)
        for weights, group in groups.items():
            inputs = [_jittered(hidden[variant], variant.jitter_seed, index) for variant in group]
            hidden |= zip(group, run_alone(weights, side, index, inputs, runtime, tick)[0], strict=True)
    ends = (Served(weights_of(variant, None), side, hidden[variant], runtime) for variant in variants)
    return [log_probabilities(end.logits(), len(ids), ids.to(runtime.device), end.vocabulary).cpu() for end in ends]


def _jittered(state: State, seed: int | None, layer: int) -> State:
    if seed is None:
        return state
    hidden = state.embedded if state.hidden is None else state.hidden
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(seed * 10_007 + layer))
    moved = (hidden.float() * (1 + JITTER * noise.to(hidden.device))).to(hidden.dtype)
    return state._replace(embedded=moved) if state.hidden is None else state._replace(hidden=moved)
