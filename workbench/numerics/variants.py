"""Runs several variants of one model side by side. Those that share a layer's weights read them once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from workbench.formats.weight import row_tiles
from workbench.intent.weights import Weights
from workbench.numerics.comparison import embedded
from workbench.numerics.layer_comparison import run_alone
from workbench.numerics.linear import linear
from workbench.numerics.meta_model import MetaModel
from workbench.numerics.runtime import Runtime
from workbench.numerics.scorer import log_probabilities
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
    side, entering = embedded(meta_model, model, tokens, runtime.device)
    hidden = {
        variant: entering
        if variant.weights is model
        else embedded(meta_model, variant.weights, tokens, runtime.device)[1]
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
    return [_head(weights_of(variant, None), meta_model, hidden[variant], ids, runtime) for variant in variants]


def _jittered(hidden: Tensor, seed: int | None, layer: int) -> Tensor:
    if seed is None:
        return hidden
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(seed * 10_007 + layer))
    return (hidden.float() * (1 + JITTER * noise.to(hidden.device))).to(hidden.dtype)


def _head(weights: Weights, meta_model: MetaModel, hidden: Tensor, ids: Tensor, runtime: Runtime) -> Tensor:
    key, normed = meta_model.head_key(weights), meta_model.final_norm(weights, hidden)

    def logits(rows: slice, some: tuple[int, int]) -> Tensor:
        return (linear(normed[rows], weights.read(key, some).to(runtime.device)) / meta_model.logits_divisor).float()

    return log_probabilities(logits, len(hidden), ids.to(runtime.device), row_tiles(weights.slots[key].shape)).cpu()
