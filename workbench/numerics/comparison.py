"""Streams a model and its reference through the layers, one layer in memory at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from workbench.checkpoint.architecture import architecture_settings
from workbench.checkpoint.catalog import EMBEDDING, Key
from workbench.checkpoint.digest import Digester, joined
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.numerics.activations import Clipping
from workbench.numerics.expected_error import WeightCheck, WeightErrors
from workbench.numerics.head import measure_output
from workbench.numerics.layer_cache import LayerCache
from workbench.numerics.layer_comparison import LayerComparison, LayerOutcome, Streams, weight_figures
from workbench.numerics.meta_model import MetaModel
from workbench.numerics.overflow import PeakMeter
from workbench.numerics.pair import ModelPair
from workbench.numerics.recording import Recording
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
    digests: tuple[str, ...] = ("", "")  # of the model's weights and the reference's, where all were read
    sampled: bool = False
    peaks: dict[str, float] = field(default_factory=dict)  # by module, where float16 is too narrow or nearly so


AfterLayer = Callable[[int | None, dict[Key, WeightCheck]], None]  # is called while the layer's tensors are at hand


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
        count = len(self.meta_model) if first_layers is None else first_layers
        outcomes = self.layer_cache.outcomes(self._fingerprint) if self.layer_cache else []
        sides, streams = self._enter(len(outcomes))
        for index in range(len(outcomes), count):
            tick = partial(progress, "Comparing layers", index, count + 1)
            tensors = layer_of(index, *self.pair.checkpoints)
            with prefetched(tensors, progress, f"Downloading layer {index}"), Digester().listening(tensors) as digester:
                tick()
                outcome, streams = self._layer(index, sides, tick).run(streams)
                outcomes.append(replace(outcome, digests=self._digests(digester, index)))
                after_layer(index, outcome.checks)
            if self.layer_cache is not None:
                self.layer_cache.record(index, self._fingerprint(index), outcomes[-1], streams)
        progress("Comparing layers", count, count + 1)
        layers = _with_costs(outcomes)
        measured = Measurement(
            {key: check for outcome in outcomes for key, check in outcome.checks.items()},
            layers,
            clipping={key: clip for outcome in outcomes for key, clip in outcome.clipping.items()},
            suspects={key for outcome in outcomes for key in outcome.suspects},
            cache_clipping={(o.figures.index, kind): clip for o in outcomes for kind, clip in o.cache_clipping.items()},
            peaks={name: peak for outcome in outcomes for name, peak in outcome.peaks.items()},
        )
        if first_layers is not None:
            return measured

        weight_errors, peaks = WeightErrors(), PeakMeter(self.pair.model.dtype)
        with Digester().listening(layer_of(None, *self.pair.checkpoints)) as digester:
            output, transform_kl = measure_output(
                self.pair, sides, streams, self.tokens, self.runtime, weight_errors, self.recording, peaks
            )
            checks = weight_errors.checks()
            if EMBEDDING not in checks:
                self.pair.screen(EMBEDDING, weight_errors := WeightErrors())
                checks |= weight_errors.checks()
        if output.kl_expected == output.kl and any(check.faulty for check in checks.values()):
            output = replace(output, kl_expected=None)
        broken = next((outcome for outcome in outcomes if outcome.non_finite_part), None)
        gaps = [outcome.kernel_gap for outcome in outcomes if outcome.kernel_gap is not None]
        output = replace(
            output,
            first_bad_layer=next((layer.index for layer in layers if layer.status != "ok"), None),
            first_non_finite=f"layer {broken.figures.index}, {broken.non_finite_part}" if broken else None,
            kernel_gap=figure(max(gaps)) if gaps else None,
        )
        by_layer = self._digests(digester, None), *(outcome.digests for outcome in outcomes)
        digests = tuple(map(joined, zip(*by_layer, strict=True)))
        checks |= measured.checks
        measured = replace(measured, peaks=measured.peaks | peaks.peaks())
        return replace(measured, checks=checks, output=output, transform_kl=transform_kl, digests=digests)

    def _digests(self, digester: Digester, layer: int | None) -> tuple[str, str]:
        model, reference = self.pair.checkpoints
        return digester.of_layer(model, layer), "" if reference is model else digester.of_layer(reference, layer)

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
        return frozenset(map(model.fingerprint, keys)), model.dtype, repr(architecture_settings(model.checkpoint))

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


def compare_weights(
    pair: ModelPair, progress: Progress, after_layer: AfterLayer, chosen: Collection[int] | None = None
) -> Measurement:
    """With no layer run: every weight that both sides hold, in the chosen layers or in all."""
    checks: dict[Key, WeightCheck] = {}
    figures: list[LayerFigures] = []
    layers = {layer: keys for layer, keys in pair.model.catalog.layers.items() if chosen is None or layer in chosen}
    for done, (layer, keys) in enumerate(layers.items()):
        weight_errors = WeightErrors()
        with prefetched(layer_of(layer, *pair.checkpoints), progress):
            for key in filter(pair.comparable, keys):
                progress("Comparing weights", done, len(layers))
                pair.screen(key, weight_errors)
            checks |= (found := pair.confirmed(weight_errors))
            after_layer(layer, found)
            figures += layer_weights(pair, found)
    return Measurement(checks, sorted(figures, key=lambda one: one.index))


def layer_weights(pair: ModelPair, checks: dict[Key, WeightCheck]) -> list[LayerFigures]:
    """The figures of layers that were not run."""
    layers: dict[int, dict[Key, WeightCheck]] = defaultdict(dict)
    for key, check in checks.items():
        if key.layer is not None:
            layers[key.layer][key] = check
    return [
        LayerFigures(layer, "faulty" if any(c.faulty for c in own.values()) else "ok", **weight_figures(pair, own))
        for layer, own in sorted(layers.items())
    ]
