"""Streams a model and its reference through the layers, one layer in memory at a time."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, Key
from workbench.intent.weights import Weights
from workbench.numerics.activations import Clipping
from workbench.numerics.expected_error import WeightCheck, WeightErrors
from workbench.numerics.head import measure_output
from workbench.numerics.layer import SequenceBatch, Side
from workbench.numerics.layer_comparison import LayerComparison, LayerOutcome, Streams, weight_figures
from workbench.numerics.meta_model import Arguments, MetaModel, architecture_settings
from workbench.numerics.pair import ModelPair
from workbench.numerics.records import Figure, LayerFigures, OutputFigures, TokenError, figure
from workbench.numerics.runtime import Runtime
from workbench.numerics.text import Tokens
from workbench.progress import Progress

BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Measurement:
    checks: dict[Key, WeightCheck]
    layers: list[LayerFigures]
    output: OutputFigures | None = None  # None where only weights were compared
    clipping: dict[Key, Clipping] = field(default_factory=dict)
    suspects: set[Key] = field(default_factory=set)  # what the control has in place of the model's
    transform_kl: Figure = 0  # of the reference as smoothed or rotated, from the original
    cache_clipping: dict[tuple[int, str], Clipping] = field(default_factory=dict)  # by layer, and `k` or `v`


class LayerCache:
    """The last comparison's layers, with their outputs on disk, so that the next starts at the first change."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="fp8-workbench-")
        self.layers: list[tuple[Hashable, LayerOutcome]] = []

    def record(self, index: int, fingerprint: Hashable, outcome: LayerOutcome, streams: Streams) -> None:
        del self.layers[index:]
        tensors = {name: hidden.clone() for name, hidden in streams._asdict().items() if hidden is not None}
        save_file(tensors, self._path(index))
        self.layers.append((fingerprint, outcome))

    def streams_after(self, index: int, device: torch.device) -> Streams:
        return Streams(**{name: hidden.to(device, copy=True) for name, hidden in load_file(self._path(index)).items()})

    def _path(self, index: int) -> Path:
        return Path(self._folder.name) / f"{index}.safetensors"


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
        model_side, model = self._embedded(self.meta_model, pair.model)
        reference_side, reference = self._embedded(self.reference_model, pair.reference)
        sides = model_side, model_side if one_config else reference_side
        if layer and self.layer_cache is not None:
            return sides, self.layer_cache.streams_after(layer - 1, self.runtime.device)
        control = None if one_config and torch.equal(reference, model) else reference
        original = self._embedded(self.reference_model, pair.original)[1] if pair.transforms([EMBEDDING]) else None
        return sides, Streams(reference, model, control, original)

    def _embedded(self, meta_model: MetaModel, weights: Weights) -> tuple[Side, Tensor]:
        return embedded(meta_model, weights, self.tokens, self.runtime.device)


def embedded(meta_model: MetaModel, weights: Weights, tokens: Tokens, device: torch.device) -> tuple[Side, Tensor]:
    """The batches, and what the first layer is given."""
    vectors = meta_model.embed(weights, torch.tensor([id for ids in tokens.sequences for id in ids]))
    batches, entering = [], []
    for rows, real in _pad(tokens, device):
        arguments: list[Arguments] = []

        def record(index: int, hidden: Tensor, given: Arguments, seen: list[Arguments] = arguments) -> Tensor:
            seen.append(given)
            return hidden

        # With no layer acting, what comes out is what the first layer would be given.
        entering.append(meta_model.forward(vectors[rows], record)[0].flatten(0, 1)[real])
        batches.append(SequenceBatch(rows, real, arguments))
    return Side(meta_model, batches), torch.cat(entering)


def _pad(tokens: Tokens, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    groups: list[list[range]] = []
    start = 0
    for length in map(len, tokens.sequences):
        longest = len(groups[-1][0]) if groups else 0
        if not groups or length < 0.7 * longest or (len(groups[-1]) + 1) * longest > BATCH_TOKENS:
            groups.append([])
        groups[-1].append(range(start, start + length))
        start += length
    padded = []
    for group in groups:
        rows = torch.tensor([span.start for span in group])[:, None] + torch.arange(len(group[0]))
        last = torch.tensor([span[-1] for span in group])[:, None]
        padded.append((rows.minimum(last).to(device), (rows <= last).flatten().nonzero()[:, 0].to(device)))
    return padded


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
