"""Runs a model beside its reference, and hands each layer to the judges."""

from __future__ import annotations

import math
import random
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.architecture import architecture_settings
from workbench.checkpoint.catalog import EMBEDDING, HEAD, Key
from workbench.checkpoint.digest import Digester, joined
from workbench.inputs.tokens import Tokens
from workbench.measure.kl import output_metrics, score, score_against_sample
from workbench.measure.layer_cache import LayerCache
from workbench.measure.layers import first_non_finite, gap_between, judge_layer, shift_by_token
from workbench.measure.measurement import AfterLayer, LayerOutcome, Measurement, weight_metrics
from workbench.measure.meters import LayerMeters
from workbench.measure.metrics import relative_error, worst_tokens
from workbench.measure.records import Metric, OutputMetrics, TokenError, as_metric
from workbench.measure.reference_cache import ReferenceCache
from workbench.measure.weights.expected_error import WeightErrors, is_suspect
from workbench.measure.weights.pair import ModelPair
from workbench.progress import Progress
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.side_by_side import PairedTensors, SideBySide, Streams
from workbench.runners.emulation.streaming import BatchedModel, State
from workbench.runners.logits import Picker
from workbench.runners.recording import Recording
from workbench.runners.runner import LAYER_OUTPUT, TOPK_IDS, Tensors, Tick, rows_of, run_layers
from workbench.runners.runtime import Runtime
from workbench.thresholds import BF16_STEP, ISOLATED_TOKENS, WIDENING_MARGIN


@dataclass(frozen=True)
class Comparison:
    pair: ModelPair
    meta_model: MetaModel
    reference_model: MetaModel  # the same object, unless the configs differ
    tokens: Tokens
    runtime: Runtime
    layer_cache: LayerCache | None = None
    recording: Recording | None = None  # in place of a reference

    def measure(self, progress: Progress, after_layer: AfterLayer, first_layers: int | None = None) -> Measurement:
        """With `first_layers` it stops after those, and there is no output."""
        count, task = len(self.meta_model) if first_layers is None else first_layers, "Comparing layers"
        outcomes = self.layer_cache.outcomes(self._fingerprint) if self.layer_cache else []
        meters, checkpoints = LayerMeters(self.pair), self.pair.checkpoints
        runner, cache = self._runner(len(outcomes), meters), ReferenceCache(self.pair, self.reference_model)
        runner.recall = cache.recall
        with Digester().listening(*checkpoints) as digester:
            for index, _ in run_layers([], range(count), progress, task, checkpoints, len(outcomes)):
                # Faults come in runs of layers, and one that looks wrong on a sample is run twice.
                runner.sample = None if outcomes and outcomes[-1].looks_wrong else self._sample()
                outcomes.append(self._layer(index, runner, cache, digester, partial(progress, task, index, count + 1)))
                after_layer(index, outcomes[-1].checks)
                if self.layer_cache is not None:
                    self.layer_cache.record(index, self._fingerprint(index), outcomes[-1], runner.streams)
            runner.meters = meters
            measured = _joined(outcomes)
            if first_layers is not None:
                return measured
            output, transform_kl = self._judge_output(runner)
            checks = meters.weight_errors().checks()
            if EMBEDDING not in checks:
                self.pair.screen(EMBEDDING, weight_errors := WeightErrors())
                checks |= weight_errors.checks()
        if output.kl_expected == output.kl and any(check.faulty for check in checks.values()):
            output = output.without_control()
        broken = next((outcome for outcome in outcomes if outcome.non_finite_part), None)
        gaps = [outcome.kernel_gap for outcome in outcomes if outcome.kernel_gap is not None]
        by_layer = self._digests(digester, None), *(outcome.digests for outcome in outcomes)
        return replace(
            measured,
            checks=checks | measured.checks,
            output=replace(
                output,
                first_bad_layer=next((layer.index for layer in measured.layers if layer.status != "ok"), None),
                first_non_finite=f"layer {broken.metrics.index}, {broken.non_finite_part}" if broken else None,
                kernel_gap=as_metric(max(gaps)) if gaps else None,
            ),
            transform_kl=transform_kl,
            digests=tuple(map(joined, zip(*by_layer, strict=True))),
            peaks=measured.peaks | meters.peaks.peaks(),
        )

    def expert_errors(self, layer: int, expert: int, progress: Progress) -> list[TokenError]:
        """One expert's worst tokens. Needs a cache that reaches this layer, and loads this layer only."""
        meters = LayerMeters(self.pair)
        self._runner(layer, meters).replay_experts(layer, partial(progress, f"Loading layer {layer}", 0, 0))
        return meters.worst_tokens(expert, self.tokens)

    def cached_input(self, layer: int) -> tuple[int, State | None]:
        """The last layer up to this one whose input is in the cache, and the model's state there."""
        at = min(layer, len(self.layer_cache.outcomes(self._fingerprint))) if self.layer_cache else 0
        return at, self._runner(at, LayerMeters(self.pair)).streams.model if at else None

    def _sample(self) -> Tensor | None:
        """The tokens that the isolated figures are taken on. A verdict on the engine's kernel takes them all."""
        count = self.tokens.count
        if count < 2 * ISOLATED_TOKENS or self.runtime.kernel or self.meta_model is not self.reference_model:
            return None
        return torch.tensor(sorted(random.Random(0).sample(range(count), ISOLATED_TOKENS)), device=self.runtime.device)

    def _layer(
        self, index: int, runner: SideBySide, cache: ReferenceCache, digester: Digester, tick: Tick
    ) -> LayerOutcome:
        """It runs again if the cache was outdated, and on every token if it looks wrong on a sample."""
        while True:
            runner.meters = meters = LayerMeters(self.pair)
            step, digests = runner.step(index, tick), self._digests(digester, index)
            if cache.confirm(digests[1], step.reference_experts):
                if outcome := self._judge(index, runner, meters, step, tick):
                    return replace(outcome, digests=digests)
                runner.sample = None
            runner.step_back()
            del step  # or both runs' tensors would be in memory

    def _judge(
        self, index: int, runner: SideBySide, meters: LayerMeters, step: PairedTensors, tick: Tick
    ) -> LayerOutcome | None:
        """None if it looks wrong on a sample."""
        pair, (got, wanted, replayed, emulated, sample, _) = self.pair, step
        model, checks = pair.model, pair.confirmed(meters.weight_errors())
        clipping, cached = meters.activations.clipping(), meters.cache.clipping()
        suspects = {key for key in checks if is_suspect(checks[key], model.scheme(key), model.slots[key].shape)}
        suspects |= {key for key in clipping if clipping[key].suspect}
        fit_cache, control = any(clip.suspect for clip in cached.values()), replayed
        looks_wrong = bool(suspects) or fit_cache or self._stands_out(index, replayed, rows_of(wanted, sample))
        if looks_wrong and sample is not None:
            return None
        if suspects or fit_cache or self.meta_model is not self.reference_model:
            control = runner.step_control(index, pair.corrected(suspects, fit_cache), wanted, tick)
        runner.step_original(index, bool(pair.equivalent.recognised(checks)), tick)

        control = {**control, LAYER_OUTPUT: (runner.streams.control or runner.streams.model).flat}
        metrics = judge_layer(index, got, wanted, replayed, control, sample)
        shift = shift_by_token(replayed, rows_of(wanted, sample), runner.streams.model.embedded.shape[1])
        shift *= getattr(self.meta_model.config, "residual_multiplier", 1)
        faulty = any(check.faulty for check in checks.values())
        faulty |= any(clip.harmful for clip in (*clipping.values(), *cached.values()))
        clipped, underflowed = map(as_metric, meters.activations.shares())
        metrics = replace(
            metrics,
            status="faulty" if faulty else metrics.status,
            clipped=clipped,
            underflowed=underflowed,
            worst_tokens=worst_tokens(shift, self.tokens, sample),
            **weight_metrics(pair, checks),
        )
        if TOPK_IDS in wanted:
            experts = meters.experts(index, checks, got, wanted)
            metrics = replace(metrics, weight_share=as_metric(meters.weight_share()), experts=experts)
        gap = None if emulated is None else gap_between(replayed["experts.output"], emulated, wanted[TOPK_IDS])
        return LayerOutcome(
            metrics=metrics,
            checks=checks,
            clipping=clipping,
            non_finite_part=first_non_finite(got),
            disturbance=shift.square().mean().item(),
            kernel_gap=gap,
            suspects=suspects,
            cache_clipping=cached,
            peaks=meters.peaks.peaks(),
            looks_wrong=looks_wrong,
        )

    def _stands_out(self, index: int, replayed: Tensors, wanted: Tensors) -> bool:
        """Whether the routed experts' error is far above their rounding, as when their inputs are at fault."""
        if (name := "experts.output") not in replayed:
            return False
        rounding = max(self.pair.model.scheme(Key(index, "up", 0)).rounding_error, BF16_STEP)
        errors = relative_error(replayed[name], wanted[name])
        return not (errors.isfinite().all() and errors.median() <= WIDENING_MARGIN * rounding)

    def _judge_output(self, runner: SideBySide) -> tuple[OutputMetrics, Metric]:
        """KL is from the untouched reference. Also gives that of the reference as smoothed or rotated."""
        logits = runner.logits_by_stream(transformed=bool(self.pair.equivalent.recognised([HEAD, EMBEDDING])))
        if self.recording:
            picker = Picker(logits["model"], self.recording.ids)
            logits["model"] = logits["model"]._replace(read=picker.read)
        wanted, *rest = score(logits.pop("original"), list(logits.values()), self.tokens)
        scores = dict(zip(logits, rest, strict=True))
        control = scores.get("control", scores["model"])
        if self.recording is None:
            output = output_metrics(wanted, scores["model"], control, self.tokens)
            return output, as_metric(scores.get("reference", wanted).kl.mean().item())
        recorded, model = score_against_sample(self.recording.top_logprobs(), picker.logprobs, scores["model"])
        schemes = (self.pair.model.scheme(key) for key in self.pair.model.slots if not key.expert)
        expected = self.recording.expected_kl(
            max(schemes, key=lambda one: (one.format.quantized, one.rounding_error)), control.kl.mean().item()
        )
        return replace(output_metrics(recorded, model, None, self.tokens), kl_expected=as_metric(expected)), 0

    def _digests(self, digester: Digester, layer: int | None) -> tuple[str, str]:
        model, reference = self.pair.checkpoints
        return digester.of_layer(model, layer), "" if reference is model else digester.of_layer(reference, layer)

    def _fingerprint(self, index: int) -> Hashable:
        loader = self.pair.loader
        keys = [*self.pair.model.catalog.layers[index], *([] if index else [EMBEDDING])]
        settings = loader.dtype, repr(architecture_settings(loader.checkpoint)), self.runtime.kernel is None
        return frozenset(map(loader.fingerprint, keys)), *settings, self.tokens.digest, self.tokens.prompts

    def _runner(self, layer: int, meters: LayerMeters) -> SideBySide:
        """As it enters this layer."""
        pair, one_config = self.pair, self.meta_model is self.reference_model
        own = BatchedModel.of(self.meta_model, self.tokens)
        theirs = own if one_config else own._replace(meta_model=self.reference_model)
        model, reference, original = own.start(pair.model), theirs.start(pair.reference), theirs.start(pair.original)
        if layer and self.layer_cache is not None:
            streams = self.layer_cache.streams_after(layer - 1, Streams(reference, model, reference, original))
        else:
            control = None if one_config and torch.equal(reference.embedded, model.embedded) else reference
            streams = Streams(reference, model, control, original if pair.equivalent.recognised([EMBEDDING]) else None)
        return SideBySide(pair, own, theirs, streams, self.runtime, meters)


def _joined(outcomes: list[LayerOutcome]) -> Measurement:
    """The output's error is shared among the healthy layers, by how much each disturbs the hidden state."""
    healthy = [one for one in outcomes if one.metrics.status != "faulty" and math.isfinite(one.disturbance)]
    total = sum(one.disturbance for one in healthy) or math.inf
    costs = {one.metrics.index: as_metric(one.disturbance / total) for one in healthy}
    return Measurement(
        {key: check for one in outcomes for key, check in one.checks.items()},
        [replace(one.metrics, cost=costs.get(one.metrics.index)) for one in outcomes],
        clipping={key: clip for one in outcomes for key, clip in one.clipping.items()},
        suspects={key for one in outcomes for key in one.suspects},
        cache_clipping={
            (one.metrics.index, kind): clip for one in outcomes for kind, clip in one.cache_clipping.items()
        },
        peaks={name: peak for one in outcomes for name, peak in one.peaks.items()},
    )
