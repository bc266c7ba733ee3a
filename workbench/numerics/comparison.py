"""Streams a model and its reference through the layers, one layer in memory at a time."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from workbench.checkpoint.architecture import architecture_settings
from workbench.checkpoint.catalog import EMBEDDING, Key
from workbench.numerics.activations import Clipping
from workbench.numerics.expected_error import WeightCheck, WeightErrors
from workbench.numerics.head import measure_output
from workbench.numerics.layer_cache import LayerCache
from workbench.numerics.layer_comparison import LayerComparison, LayerOutcome, Streams, weight_figures
from workbench.numerics.meta_model import MetaModel
from workbench.numerics.pair import ModelPair
from workbench.numerics.records import Figure, LayerFigures, OutputFigures, TokenError, figure
from workbench.numerics.runtime import Runtime
from workbench.numerics.streaming import Side
from workbench.numerics.text import Tokens
from workbench.progress import Progress


@dataclass(frozen=True)
class Measurement:
    checks: dict[Key, WeightCheck]
    layers: list[LayerFigures]
    output: OutputFigures | None = None  # None where only weights were compared
    clipping: dict[Key, Clipping] = field(default_factory=dict)
    suspects: set[Key] = field(default_factory=set)  # what the control has in place of the model's
    transform_kl: Figure = 0  # of the reference as smoothed or rotated, from the original
    cache_clipping: dict[tuple[int, str], Clipping] = field(default_factory=dict)  # by layer, and `k` or `v`


@dataclass(frozen=True)
class Comparison:
    pair: ModelPair
    meta_model: MetaModel
    reference_model: MetaModel  # the same object, unless the configs differ
    tokens: Tokens
    runtime: Runtime
    layer_cache: LayerCache | None = None

    def measure(self, progress: Progress) -> Measurement:
        count = len(self.meta_model)
        outcomes = self._unchanged_outcomes()
        sides, streams = self._enter(len(outcomes))
        for index in range(len(outcomes), count):
            tick = partial(progress, "Comparing layers", index, count + 1)
            tick()
            outcome, streams = self._layer(index, sides, tick).run(streams)
            outcomes.append(outcome)
            if self.layer_cache is not None:
                self.layer_cache.record(index, self._fingerprint(index), outcome, streams)
        progress("Comparing layers", count, count + 1)

        weight_errors = WeightErrors()
        output, transform_kl = measure_output(self.pair, sides, streams, self.tokens, self.runtime, weight_errors)
        checks = weight_errors.checks()
        if EMBEDDING not in checks:
            self.pair.screen(EMBEDDING, weight_errors := WeightErrors())
            checks |= weight_errors.checks()
        if output.kl_expected == output.kl and any(check.faulty for check in checks.values()):
            output = replace(output, kl_expected=None)
        layers = _with_costs(outcomes)
        broken = next((outcome for outcome in outcomes if outcome.non_finite_part), None)
        gaps = [outcome.kernel_gap for outcome in outcomes if outcome.kernel_gap is not None]
        output = replace(
            output,
            first_bad_layer=next((layer.index for layer in layers if layer.status != "ok"), None),
            first_non_finite=f"layer {broken.figures.index}, {broken.non_finite_part}" if broken else None,
            kernel_gap=figure(max(gaps)) if gaps else None,
        )
        checks |= {key: check for outcome in outcomes for key, check in outcome.checks.items()}
        clipping = {key: clip for outcome in outcomes for key, clip in outcome.clipping.items()}
        suspects = {key for outcome in outcomes for key in outcome.suspects}
        cache = {(o.figures.index, kind): clip for o in outcomes for kind, clip in o.cache_clipping.items()}
        return Measurement(checks, layers, output, clipping, suspects, transform_kl, cache)

    def expert_errors(self, layer: int, expert: int, progress: Progress) -> list[TokenError]:
        """One expert's worst tokens. Needs a cache that reaches this layer, and loads this layer only."""
        sides, streams = self._enter(layer)
        tick = partial(progress, f"Loading layer {layer}", 0, 0)
        return self._layer(layer, sides, tick).expert_errors(streams.reference, expert)

    def _layer(self, index: int, sides: tuple[Side, Side], tick: partial[None]) -> LayerComparison:
        return LayerComparison(self.pair, *sides, self.tokens, self.runtime, index, tick)

    def _fingerprint(self, index: int) -> Hashable:
        model = self.pair.model
        keys = [*model.catalog.layers[index], *([] if index else [EMBEDDING])]
        return frozenset(map(model.fingerprint, keys)), repr(architecture_settings(model.checkpoint))

    def _unchanged_outcomes(self) -> list[LayerOutcome]:
        outcomes = []
        for index, (fingerprint, outcome) in enumerate(self.layer_cache.layers if self.layer_cache else []):
            if fingerprint != self._fingerprint(index):
                break
            outcomes.append(outcome)
        return outcomes

    def _enter(self, layer: int) -> tuple[tuple[Side, Side], Streams]:
        """The model's and the reference's side, and the streams as they enter this layer."""
        pair, one_config = self.pair, self.meta_model is self.reference_model
        model_side = Side.of(self.meta_model, self.tokens)
        reference_side = model_side if one_config else model_side._replace(meta_model=self.reference_model)
        model, reference = model_side.start(pair.model), reference_side.start(pair.reference)
        original = reference_side.start(pair.original)
        if layer and self.layer_cache is not None:
            starts = Streams(reference, model, reference, original)
            return (model_side, reference_side), self.layer_cache.streams_after(layer - 1, starts)
        control = None if one_config and torch.equal(reference.embedded, model.embedded) else reference
        streams = Streams(reference, model, control, original if pair.transforms([EMBEDDING]) else None)
        return (model_side, reference_side), streams


def _with_costs(outcomes: list[LayerOutcome]) -> list[LayerFigures]:
    """Shares the output's error among the healthy layers, by how much each disturbs the hidden state."""
    healthy = {
        o.figures.index: o.disturbance
        for o in outcomes
        if o.figures.status != "faulty" and math.isfinite(o.disturbance)
    }
    total = sum(healthy.values()) or math.inf
    return [replace(o.figures, cost=figure(healthy.get(o.figures.index, math.nan) / total)) for o in outcomes]


def compare_weights(pair: ModelPair, progress: Progress) -> Measurement:
    """For a model whose layers cannot be run: every weight that both sides hold."""
    checks: dict[Key, WeightCheck] = {}
    layers = []
    for done, (layer, keys) in enumerate(pair.model.catalog.layers.items()):
        weight_errors = WeightErrors()
        for key in filter(pair.comparable, keys):
            progress("Comparing weights", done, len(pair.model.catalog.layers))
            pair.screen(key, weight_errors)
        found = pair.confirmed(weight_errors)
        checks |= found
        if found and layer is not None:
            status = "faulty" if any(check.faulty for check in found.values()) else "ok"
            layers.append(LayerFigures(layer, status, **weight_figures(pair, found)))
    return Measurement(checks, sorted(layers, key=lambda figures: figures.index))
