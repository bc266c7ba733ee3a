"""Runs a sample of rollouts through several versions of one model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.inputs.rollouts.sample import Sample
from workbench.intent.weights import Weights
from workbench.progress import Progress
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.routing import replaying
from workbench.runners.emulation.runner import Emulation
from workbench.runners.emulation.variants import Variant, Variants
from workbench.runners.logits import Logits
from workbench.runners.runner import run_layers
from workbench.runners.runtime import Runtime
from workbench.runners.sampling import Sampling

MOST_AT_ONCE = 16  # candidates, whose hidden states are all in memory
_KEPT_TOKENS = 64  # whose hidden states are kept after each layer


@dataclass(frozen=True, eq=False)
class Candidate:
    """What an engine or a trainer may have computed."""

    weights: Weights
    kind: str = ""  # a key of `diagnosis.mismatch.WORDS`; empty for what it should compute
    source: str = ""  # fills those words in
    layer: int | None = None  # the only one in which it has these weights
    routing: Mapping[int, Tensor] | None = None  # that it is held to
    jitter_seed: int | None = None

    @property
    def jittered(self) -> list[Candidate]:
        return [replace(self, jitter_seed=seed) for seed in (1, 2)]


@dataclass(eq=False)
class Run:
    candidate: Candidate
    sample: Sample
    temperatures: Tensor
    end: Emulation
    routing: dict[int, Tensor]  # by layer
    hidden: list[Tensor]  # of a few tokens, after each layer
    _logprobs: dict[Sampling, Tensor] = field(default_factory=dict)

    def logits(self, scored: Tensor | None = None) -> Logits:
        """Of the tokens that are scored, or of these among them."""
        return self.end.logits(self.sample.positions if scored is None else self.sample.positions[scored])

    def logprobs(self, sampling: Sampling) -> Tensor:
        if sampling not in self._logprobs:
            self._logprobs[sampling] = sampling.logprobs(self.logits(), self.sample.ids, self.temperatures)
        return self._logprobs[sampling]


@dataclass(frozen=True)
class Emulator:
    weights: Weights
    meta_model: MetaModel
    sample: Sample
    temperature: float  # of the rows that state none
    runtime: Runtime
    progress: Progress
    trainer: Checkpoint  # which the updated weights are made from
    recorded: Callable[[Sample], Mapping[int, Tensor]] = lambda sample: {}  # a routing for those that have none

    def run(self, candidates: Sequence[Candidate], task: str) -> list[Run]:
        chunks = (candidates[start : start + MOST_AT_ONCE] for start in range(0, len(candidates), MOST_AT_ONCE))
        return [run for chunk in chunks for run in self._run(chunk, task)]

    def _run(self, candidates: Sequence[Candidate], task: str) -> list[Run]:
        sample, start = self.sample, Emulation.start(self.weights, self.meta_model, self.sample.tokens, self.runtime)
        recorded, batches = self.recorded(sample), start.model.batches
        variants = [
            Variant(one.weights, one.layer, one.jitter_seed, routing=replaying(one.routing or recorded, batches))
            for one in candidates
        ]
        temperatures, kept = sample.temperatures(self.temperature), spread_over(sample.positions, _KEPT_TOKENS)
        runs, together = (
            [Run(one, sample, temperatures, start, {}, []) for one in candidates],
            Variants(start, variants),
        )
        checkpoints = [*dict.fromkeys([self.trainer, *(one.weights.checkpoint for one in candidates)])]
        for index, _ in run_layers([together], range(len(self.meta_model)), self.progress, task, checkpoints):
            for run, variant in zip(runs, variants, strict=True):
                run.end = together.runner(variant)
                run.hidden.append(run.end.state.flat[kept.to(self.runtime.device)].cpu())
                if variant in together.topk_ids:
                    run.routing[index] = together.topk_ids[variant].to("cpu", torch.int16)
        return runs


def spread_over(values: Tensor, most: int) -> Tensor:
    return values[torch.linspace(0, len(values) - 1, min(most, len(values))).long()]
