"""Splits k3 into parts, and measures remedies.

Roundings interact, so their costs alone do not add up. They are switched on one after another, with the routing held
to the trainer's, and a part is what its step adds. Freeing the routing is the last step, and the rest is unexplained.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.diagnosis.mismatch import QUANTIZED
from workbench.formats.weight import Weight
from workbench.inputs.rollouts.rows import Array
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.jobs.mismatch.emulating import Candidate, Emulator, Run
from workbench.jobs.mismatch.explaining import Explanation, Fit
from workbench.measure.metrics import relative_error
from workbench.measure.paired import Estimate, estimate
from workbench.measure.records import Metric, as_metric
from workbench.measure.rollouts import records
from workbench.measure.rollouts.gap import (
    STARTS,
    flipped_tokens,
    impossible_gap,
    k3,
    span_of,
    weighted_k3,
)
from workbench.measure.weights.engine_faults import with_fault
from workbench.runners.emulation.routing import changed_share
from workbench.thresholds import ROLLOUT_MARGIN

_SHARE_OF_LAYERS = 8  # one in so many is tried in BF16, unless some are named


@dataclass(frozen=True)
class Split:
    parts: dict[str, Estimate]
    allowed: float
    largest: list[int]  # the tokens with the most that is unexplained
    drift: dict[int, Metric]  # of rounding alone
    remedies: list[records.Remedy]
    holds_routing: bool  # otherwise changed routing is inside the other parts


@dataclass(frozen=True)
class Splitter:
    emulator: Emulator
    rollout: Explanation
    follows_recorded: bool  # whether that was run on the routing that the rollouts recorded
    trainer: Fit
    trainer_noise: list[Run]  # empty where the trainer's log-probabilities are the emulated ones
    unquantized: Weights
    replayed: Run | None  # the trainer, on the routing that the rollouts recorded
    bf16_layers: Collection[int] | None

    def split(self) -> Split:
        stages, remedies = dict(self._stages()), dict(self._remedies() if self._is_right else ())
        held = [Candidate(weights, routing=self.trainer.run.routing) for weights in stages.values()]
        changed = [Candidate(weights, routing=self._replays) for weights in remedies.values()]
        # A remedy would change the routing too, so it is held against a model that also chooses its own.
        again = (
            [Candidate(self._model, routing=self._replays)]
            if self._replays or (remedies and self.follows_recorded)
            else []
        )
        runs, last = self.emulator.run([*held, *changed, *again], "Splitting the gap"), self.rollout.expected.run
        steps, unchanged = dict(zip(stages, runs, strict=False)), runs[-1] if again else last
        last = unchanged if self._replays else last
        parts, before = {}, self._k3(self.trainer.run)
        for name in (records.WEIGHTS, records.INPUTS, records.KV_CACHE, records.ROUTING):
            run = last if name == records.ROUTING else steps.get(name)
            after = before if run is None else self._k3(run)
            parts[name], before = self._estimate(after - before), after
        sample = self.emulator.sample
        trainer = self.trainer.logprobs if sample.trainer is None or not self.trainer_noise else sample.trainer
        parts[records.UNEXPLAINED] = self._estimate(left := k3((trainer - sample.rollout).numpy()) - before)
        holds = all(changed_share(run.routing, self.trainer.run.routing) == 0 for run in steps.values())
        made = [*self._replay(parts[records.ROUTING])] if holds and self._is_right else []
        for name, run in zip(remedies, runs[len(held) :], strict=False):
            remedy = _remedy(name, self._estimate(self._k3(unchanged) - self._k3(run)), "emulated")
            made.append(replace(remedy, layers=self._layers) if name == records.BF16_LAYERS else remedy)
        starts = STARTS[span_of(sample.offsets.numpy())]
        drift = {int(start): as_metric(float(before[starts == start].mean())) for start in sorted(set(starts))}
        largest = np.argsort(-left)[: flipped_tokens(len(left)) + 1].tolist()
        return Split(parts, self._allowed(left, trainer), largest, drift, made, holds)

    @property
    def _is_right(self) -> bool:
        """Otherwise the fault is what to mend, and no remedy is measured."""
        return self.rollout.is_right and self.rollout.sampling == self.trainer.sampling

    @property
    def _model(self) -> Weights:
        return self.rollout.expected.run.candidate.weights

    @property
    def _replays(self) -> Mapping[int, Tensor] | None:
        """The routing of both sides, if the trainer takes the rollout's."""
        return self.trainer.run.routing if self.trainer.run is self.replayed else None

    def _k3(self, run: Run) -> Array:
        return self._between(self.trainer.logprobs, run.logprobs(self.trainer.sampling))

    def _between(self, trainer: Tensor, other: Tensor) -> Array:
        drawn = self.emulator.sample.rollout
        if not self._is_right:  # or the fault would enter every part
            drawn = torch.maximum(drawn, self.rollout.expected.run.logprobs(self.trainer.sampling))
        return weighted_k3(trainer.numpy(), other.numpy(), drawn.numpy())

    def _estimate(self, values: Array) -> Estimate:
        return estimate(values, self.emulator.sample.row.numpy(), self.emulator.sample.offsets.numpy())

    def _allowed(self, unexplained: Array, trainer: Tensor) -> float:
        """From what jitter does to each observed side, and not from the values that are judged.

        Only a few tokens count as they are, since a flipped routing is too rare for two jitters to show.
        """
        sides = (self.rollout.expected, self.rollout.noise), (self.trainer, self.trainer_noise)
        sampling = self.trainer.sampling
        each = [
            self._between(fit.run.logprobs(sampling), run.logprobs(sampling)) for fit, runs in sides for run in runs
        ]
        noise = float(sum(values.mean() for values in each)) / len(self.rollout.noise)
        expected = self._k3(self.rollout.expected.run)
        margin = max(self._estimate(self._k3(run) - expected).margin for run in self.rollout.noise)
        possible = ((trainer - self.emulator.sample.rollout).abs() < impossible_gap(len(unexplained))).numpy()
        flips = np.sort(abs(unexplained) * possible)[-flipped_tokens(len(unexplained)) :]
        return ROLLOUT_MARGIN * noise + margin + float(flips.sum()) / len(unexplained)

    @cached_property
    def _rounded(self) -> set[str]:
        """What the rollout rounds and the trainer does not. A layer's first expert stands for all."""
        model, rounded = self._model, set[str]()
        if any(model.kv_cache(layer) for layer in range(len(self.emulator.meta_model))):
            rounded.add(records.KV_CACHE)
        keys = (key for key in model.slots if not key.expert and model.scheme(key).format.quantized)
        for weight in map(model.read, () if self.trainer.run.candidate.kind == QUANTIZED else keys):
            rounded |= {records.WEIGHTS} if weight.scale is not None else set()
            if weight.scale is not None and weight.scheme.activations != "none":
                return rounded | {records.INPUTS}
        return rounded

    def _stages(self) -> Iterator[tuple[str, Weights]]:
        model = self._model
        stages = {records.WEIGHTS: with_bf16_cache(_weights_only(model)), records.INPUTS: with_bf16_cache(model)}
        return (stage for stage in (stages | {records.KV_CACHE: model}).items() if stage[0] in self._rounded)

    def _remedies(self) -> Iterator[tuple[str, Weights]]:
        if records.KV_CACHE in self._rounded:
            yield records.BF16_CACHE, with_bf16_cache(self._model)
        if records.INPUTS in self._rounded:
            yield records.WEIGHTS_ONLY, _weights_only(self._model)
        if records.WEIGHTS in self._rounded:
            keys = {key for layer in self._layers for key in self._model.catalog.layers[layer]}
            yield records.BF16_LAYERS, self._model.keeping(keys & self.unquantized.slots.keys(), self.unquantized)

    @cached_property
    def _layers(self) -> list[int]:
        """By default those across which the hidden states move apart the most."""
        if self.bf16_layers is not None:
            return sorted(self.bf16_layers)
        pairs = zip(self.rollout.expected.run.hidden, self.trainer.run.hidden, strict=True)
        errors = torch.stack([relative_error(*pair).median() for pair in pairs]).square()
        growth = errors.diff(prepend=errors.new_zeros(1))
        return sorted(growth.topk(max(len(growth) // _SHARE_OF_LAYERS, 1)).indices.tolist())

    def _replay(self, routing: Estimate) -> Iterator[records.Remedy]:
        if self._replays or not self.trainer.run.routing:
            return
        if self.replayed is not None:
            free, held = (run.logprobs(self.trainer.sampling) for run in (self.trainer.run, self.replayed))
            before, after = (k3((side - self.emulator.sample.rollout).numpy()) for side in (free, held))
            yield _remedy(records.REPLAY, self._estimate(before - after), "observed")
        elif self._rounded:
            yield _remedy(records.REPLAY, routing, "emulated")


def _remedy(name: str, saves: Estimate, basis: str) -> records.Remedy:
    return records.Remedy(name, as_metric(saves.mean), *saves.interval, basis)


def _weights_only(weights: Weights) -> Weights:
    def read(model: Weights, key: Key, rows: Rows) -> Weight:
        weight = model.read(key, rows)
        return replace(weight, scheme=replace(weight.scheme, activations="none"))

    return with_fault(weights, read)


def with_bf16_cache(weights: Weights) -> Weights:
    return replace(weights, kv_cache=lambda layer: None)
