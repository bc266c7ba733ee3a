"""Measures one layer.

Three streams of hidden states pass through the layers: the reference; the model, quantized from the first layer on;
and the control, which is the model with the reference's config and a correct quantization of every suspect weight.
The control starts at the first of those, so a healthy model pays nothing for it. Where the reference was smoothed or
rotated to match the model, a fourth stream goes through the original.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, Key
from workbench.formats.weight import row_tiles
from workbench.intent.weights import DequantizedWeights, Weights
from workbench.numerics.activations import ActivationMeter, CacheMeter, Clipping
from workbench.numerics.control import CorrectedWeights
from workbench.numerics.engine_kernel import gap_between, run_kernel
from workbench.numerics.expected_error import (
    WeightCheck,
    WeightErrors,
    as_matrix,
    expected_error,
    is_suspect,
)
from workbench.numerics.expert_comparison import ExpertComparison
from workbench.numerics.experts import project, read_group, stream_experts
from workbench.numerics.layer import Layer, Run, load_layer
from workbench.numerics.metrics import median_error, worst_tokens
from workbench.numerics.overflow import PeakMeter
from workbench.numerics.pair import ModelPair
from workbench.numerics.records import MATRIX_MARGIN, LayerFigures, PartFigures, TokenError, WorstWeight, figure
from workbench.numerics.runtime import Runtime
from workbench.numerics.streaming import Side, State
from workbench.numerics.text import Tokens


class Streams(NamedTuple):
    reference: State
    model: State
    control: State | None = None  # None while it equals the model
    original: State | None = None  # None while it equals the reference


@dataclass(frozen=True)
class LayerOutcome:
    figures: LayerFigures
    checks: dict[Key, WeightCheck]
    clipping: dict[Key, Clipping]
    non_finite_part: str | None
    disturbance: float  # the squared error that it adds, relative to the hidden state
    kernel_gap: float | None
    suspects: set[Key]
    cache_clipping: dict[str, Clipping]  # of `k` and `v`
    digests: tuple[str, str] = "", ""  # of its tensors in the model and in the reference
    peaks: dict[str, float] = field(default_factory=dict)  # by module, where float16 is too narrow or nearly so


@dataclass(frozen=True)
class LayerComparison:
    pair: ModelPair
    model: Side
    reference: Side  # the same object, unless the configs differ
    tokens: Tokens
    runtime: Runtime
    index: int
    tick: Callable[[], None]

    def run(self, streams: Streams) -> tuple[LayerOutcome, Streams]:
        weight_errors, meter = WeightErrors(), ActivationMeter()
        model, reference = self._load(weight_errors)
        hooks = [
            part.register_forward_pre_hook(partial(self._meter, meter, key)) for key, part in reference.linears.items()
        ]
        cache_meter = None
        if cache := self.pair.model.kv_cache(self.index):
            model.hook_cache(cache.rounded)
            reference.hook_cache((cache_meter := CacheMeter(cache)).add)
        one_config = self.model is self.reference
        self.reference.require_streaming(self.index, streams.reference)
        wanted = reference.begin(self.reference, streams.reference)
        peaks, prefix = PeakMeter(self.pair.model.dtype), self.model.meta_model.prefixes[self.index]
        if self.index == 0:
            peaks.add(self.pair.model.slots[EMBEDDING].label, streams.model.embedded)
        with peaks.watching(model.module, prefix):
            runs = [model.begin(self.model, streams.model)]
        runs += [model.begin(self.model, streams.control)] if one_config and streams.control else []
        # Before the experts' rows are in memory, since attention needs much of its own.
        isolated = {role: model.replay(role, wanted, runs[0]) for role in wanted.calls}
        experts, kernel_gap = None, None
        if wanted.routing:
            experts = self._experts(wanted, model, reference)
            expert_batches = [model.expert_batch(*run.routing) for run in runs]
            group = self.pair.model.slots[Key(self.index, "down", 0)].module.place.group
            expert_batches[0].watch = partial(peaks.add, group)
            experts.run(expert_batches, weight_errors, self.runtime, self.tick)
            experts.meter(meter)
            outputs = [expert_batch.output() for expert_batch in (experts.isolated, *expert_batches)]
            if real := run_kernel(self.pair.model, self.index, [experts.isolated, *expert_batches], self.runtime):
                kernel_gap = gap_between(real[0], outputs[0], wanted.routing[1])
                outputs = real
            isolated["experts"] = outputs[0]
            reference.finish(wanted, experts.reference.output())
            with peaks.watching(model.module, prefix):
                model.finish(runs[0], outputs[1])
            for run, output in zip(runs[1:], outputs[2:], strict=True):
                model.finish(run, output)
        for hook in hooks:
            hook.remove()
        isolated |= {role: model.replay(role, wanted, runs[0]) for role in wanted.calls if role not in isolated}
        del model, reference

        checks, clipping = self.pair.confirmed(weight_errors), meter.clipping()
        faulty = {key for key in checks if checks[key].faulty} | {key for key in clipping if clipping[key].harmful}
        control = runs[1].state if len(runs) > 1 else None
        correct_experts = isolated.get("experts")
        suspects = self._suspects(checks, clipping)
        cache_clipping = cache_meter.clipping() if cache_meter else {}
        fit_cache = any(clip.suspect for clip in cache_clipping.values())
        if suspects or fit_cache or not one_config:
            corrected = CorrectedWeights(self.pair.model, self.pair.reference, suspects, fit_cache)
            control, correct_experts = self._run_alone(corrected, streams.control or streams.model, wanted)
        original = streams.original
        if original is not None or self.pair.transforms(checks):
            original = self._run_alone(DequantizedWeights(self.pair.original), original or streams.reference)[0]

        got, parts = runs[0], {role: wanted.part(role) for role in wanted.calls}
        clipped, underflowed = meter.shares()
        figures = LayerFigures(
            self.index,
            status="faulty"
            if faulty or any(clip.harmful for clip in cache_clipping.values())
            else "ok"
            if got.state.flat.isfinite().all()
            else "non-finite",
            hidden_error=median_error(got.state.flat, wanted.state.flat),
            hidden_expected=median_error((control or got.state).flat, wanted.state.flat),
            parts={
                role: PartFigures(median_error(isolated[role], part), median_error(got.part(role), part))
                for role, part in parts.items()
            },
            clipped=figure(clipped),
            underflowed=figure(underflowed),
            **weight_figures(self.pair, checks),
        )
        per_token = _shift(isolated, parts, streams.model.embedded) / wanted.state.flat.float().norm(dim=-1)
        per_token *= getattr(self.model.meta_model.config, "residual_multiplier", 1)
        figures = replace(figures, worst_tokens=worst_tokens(per_token, self.tokens))
        if experts is not None and correct_experts is not None:
            same = wanted.routing[1][:, :, None] == got.routing[1][:, None, :]  # top-k may differ
            moved = ~(same.any(1).all(1) & same.any(2).all(1))
            figures = replace(
                figures,
                moe_error=figures.parts["experts"].isolated,
                moe_expected=median_error(correct_experts, parts["experts"]),
                routing_changed=figure(moved.float().mean().item()) if got.routes and wanted.routes else None,
                weight_share=figure(experts.weight_share()),
                experts=experts.figures(checks, got.routing[1] if got.routes else None, wanted.routes),
            )
        broken = next((role for role in got.calls if not got.part(role).isfinite().all()), None)
        disturbance = per_token.square().mean().item()
        outcome = LayerOutcome(figures, checks, clipping, broken, disturbance, kernel_gap, suspects, cache_clipping)
        return replace(outcome, peaks=peaks.peaks()), Streams(wanted.state, got.state, control, original)

    def expert_errors(self, state: State, expert: int) -> list[TokenError]:
        """Of the tokens routed to one expert, those on which it is furthest from the reference."""
        model, reference = self._load(WeightErrors())
        experts = self._experts(reference.begin(self.reference, state), model, reference)
        experts.run([], WeightErrors(), self.runtime, self.tick)
        routed = (experts.pairs.expert == expert) & experts.pairs.counted
        return worst_tokens(experts.row_errors()[routed], self.tokens, experts.pairs.token[routed])

    def _experts(self, wanted: Run, model: Layer, reference: Layer) -> ExpertComparison:
        functions = model.function, reference.function
        return ExpertComparison(self.pair, self.index, wanted.routing, model.expert_count, *functions)

    def _suspects(self, checks: dict[Key, WeightCheck], clipping: dict[Key, Clipping]) -> set[Key]:
        model = self.pair.model
        weights = {key for key, check in checks.items() if is_suspect(check, model.scheme(key), model.slots[key].shape)}
        return weights | {key for key in clipping if clipping[key].suspect}

    def _load(self, weight_errors: WeightErrors) -> tuple[Layer, Layer]:
        own, theirs = self.model.meta_model, self.reference.meta_model
        model, reference = {}, {}
        for key, (weight, wanted) in self.runtime.read_ahead(own.parameters.keys(self.index), self.pair.read):
            weight_errors.add(key, weight, wanted)
            model[key], reference[key] = weight, wanted.dequantized()
        return Layer(own, self.index, model, self.pair.model), Layer(theirs, self.index, reference, self.pair.reference)

    def _meter(self, meter: ActivationMeter, key: Key, module: torch.nn.Module, args: tuple[Tensor, ...]) -> None:
        model = self.pair.model
        meter.add([key], args[0], model.kernel_scheme(key, model.scheme(key)), model.input_scale(key))

    def _run_alone(self, weights: Weights, state: State, *others: Run) -> tuple[State, Tensor | None]:
        """With the reference's config: the layer's output, and its experts' on another run's input."""
        outputs, experts = run_alone(weights, self.reference, self.index, [state], self.runtime, self.tick, others)
        return outputs[0], next(iter(experts), None)


def _shift(got: dict[str, Tensor], wanted: dict[str, Tensor], embedded: Tensor) -> Tensor:
    """For each token, how far the parts that add to the hidden state move it. Latent experts have another width."""
    adding = (role for role in wanted if role != "router" and wanted[role].shape == embedded.shape)
    return sum((got[role].float() - wanted[role] for role in adding), torch.zeros_like(embedded)).float().norm(dim=-1)


def run_alone(
    weights: Weights,
    side: Side,
    index: int,
    inputs: list[State],
    runtime: Runtime,
    tick: Callable[[], None],
    others: Sequence[Run] = (),
) -> tuple[list[State], list[Tensor]]:
    """One layer with nothing to compare: its output for each input, and its experts' output for each other run."""
    layer = load_layer(weights, side.meta_model, index)
    runs = [layer.begin(side, state) for state in inputs]
    batches = [layer.expert_batch(*run.routing) for run in (*runs, *others) if run.routing]
    if batches:
        for _ in stream_experts(
            [weights],
            index,
            batches,
            runtime,
            read=lambda group: [read_group(weights, index, group)],
            work=lambda group, read: len(project(batches, group, read[0])),
        ):
            tick()
        for run, batch in zip(runs, batches, strict=False):
            layer.finish(run, batch.output())
    return [run.state for run in runs], [batch.output() for batch in batches[len(runs) :]]


def weight_figures(pair: ModelPair, checks: dict[Key, WeightCheck]) -> dict[str, Any]:
    """A layer's worst weight, beside a real quantization of that weight's first rows."""
    worst = max(checks, key=lambda key: (checks[key].faulty, math.isnan(checks[key].error), checks[key].error))
    shape = pair.reference.slots[worst].shape
    sample = pair.reference.read(worst, row_tiles(shape)[0] if len(shape) == 2 else None)
    scheme = pair.model.scheme(worst)
    expected = expected_error(as_matrix(sample.values()), scheme)
    return {
        "worst_weight": WorstWeight(pair.model.slots[worst].label, worst.part, worst.expert),
        "weight_error": figure(checks[worst].error),
        "weight_expected": figure(expected),
        "weight_limit": figure(MATRIX_MARGIN * max(expected, scheme.rounding_error)),
    }
