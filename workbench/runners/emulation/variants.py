"""Several variants of one model as one runner. Those that share a layer's weights read them once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workbench.intent.weights import Weights
from workbench.progress import Progress
from workbench.runners.emulation.runner import Alteration, Emulation
from workbench.runners.emulation.streaming import State
from workbench.runners.logits import log_probabilities
from workbench.runners.runner import LAYERS, Runner, Tick, run_through
from workbench.thresholds import BF16_STEP


@dataclass(frozen=True, eq=False)
class Variant:
    weights: Weights
    layer: int | None = None  # the only one in which it has these weights and its alteration
    jitter_seed: int | None = None  # moves each layer's input a little, as another order of sums would
    alteration: Alteration | None = None
    routing: Alteration | None = None  # in every layer that the other does not reach

    def reaches(self, layer: int | None) -> bool:
        return self.layer in (None, layer)


class Variants(Runner[None]):
    gives = (LAYERS,)

    def __init__(self, model: Emulation, variants: Sequence[Variant]) -> None:
        self._model, self._variants = model, variants
        self._plain = Variant(model.weights, routing=next((one.routing for one in variants if one.layer), None))
        self._states: dict[Variant, State] = {}
        self.topk_ids: dict[Variant, Tensor] = {}  # in the last layer that was run, if that has experts
        for one in variants:
            weights = self._weights(one, None)
            # Until its own layer, one that has no jitter is the model.
            starts = one if one.layer is None or one.jitter_seed is not None else self._plain
            self._states[starts] = model.state if weights is model.weights else model.model.start(weights)

    def step(self, index: int, tick: Tick) -> None:
        for one in self._variants:
            if one.layer == index and one not in self._states:
                self._states[one] = self._states[self._plain]
        alterations = {one: (one.alteration if one.reaches(index) else None) or one.routing for one in self._states}
        groups: dict[tuple[Weights, Alteration | None], list[Variant]] = defaultdict(list)
        for variant, own in alterations.items():
            groups[self._weights(variant, index), own if own and own.in_experts else None].append(variant)
        self.topk_ids = {}
        for (weights, _), group in groups.items():
            states = [_jittered(self._states[variant], variant.jitter_seed, index) for variant in group]
            runner = replace(self._model, weights=weights)
            passes, _ = runner.run(index, states, tick, alterations=[alterations[one] for one in group])
            for variant, done in zip(group, passes, strict=True):
                self._states[variant] = done.state
                self.topk_ids |= {variant: done.routing[1]} if done.routing else {}

    def logprobs(self, ids: Tensor, progress: Progress, rows: Tensor | None = None) -> list[Tensor]:
        """Runs every layer. For each variant, what each token, or each of `rows`, gives the next one's ids [T, K]."""
        checkpoints = [*dict.fromkeys(one.weights.checkpoint for one in (self._plain, *self._variants))]
        run_through([self], len(self._model.model.meta_model), progress, "Emulating the server", checkpoints)
        return [log_probabilities(self.runner(one).logits(rows), ids) for one in self._variants]

    def runner(self, variant: Variant) -> Emulation:
        """As it stands after the last layer that was run."""
        state = self._states[variant if variant in self._states else self._plain]
        return replace(self._model, weights=self._weights(variant, None), state=state)

    def _weights(self, variant: Variant, layer: int | None) -> Weights:
        return variant.weights if variant.reaches(layer) else self._model.weights


def _jittered(state: State, seed: int | None, layer: int) -> State:
    if seed is None:
        return state
    hidden = state.embedded if state.hidden is None else state.hidden
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(seed * 10_007 + layer))
    moved = (hidden.float() * (1 + BF16_STEP * noise.to(hidden.device))).to(hidden.dtype)
    return state._replace(embedded=moved) if state.hidden is None else state._replace(hidden=moved)
