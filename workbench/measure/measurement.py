"""What a comparison measured, and the comparison that runs no layer."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from workbench.checkpoint.catalog import Key
from workbench.formats.weight import row_tiles
from workbench.measure.activations import Clipping
from workbench.measure.records import LayerMetrics, Metric, OutputMetrics, WorstWeight, as_metric
from workbench.measure.weights.expected_error import WeightCheck, WeightErrors, as_matrix, expected_error
from workbench.measure.weights.pair import ModelPair
from workbench.progress import Progress
from workbench.runners.runner import run_layers
from workbench.thresholds import MATRIX_MARGIN

AfterLayer = Callable[[int | None, dict[Key, WeightCheck]], None]  # is called while the layer's tensors are at hand


@dataclass(frozen=True)
class LayerOutcome:
    metrics: LayerMetrics
    checks: dict[Key, WeightCheck]
    clipping: dict[Key, Clipping]
    non_finite_part: str | None
    disturbance: float  # the squared error that it adds, relative to the hidden state
    kernel_gap: float | None
    suspects: set[Key]
    cache_clipping: dict[str, Clipping]  # of `k` and `v`
    peaks: dict[str, float]
    looks_wrong: bool  # so that a sample of tokens will not do
    digests: tuple[str, str] = "", ""


@dataclass(frozen=True)
class Measurement:
    checks: dict[Key, WeightCheck]
    layers: list[LayerMetrics]
    output: OutputMetrics | None = None  # None where only weights were compared
    clipping: dict[Key, Clipping] = field(default_factory=dict)
    suspects: set[Key] = field(default_factory=set)  # what the control has in place of the model's
    transform_kl: Metric = 0  # of the reference as smoothed or rotated, from the original
    cache_clipping: dict[tuple[int, str], Clipping] = field(default_factory=dict)  # by layer, and `k` or `v`
    digests: tuple[str, ...] = ("", "")  # of the model's weights and the reference's, where all were read
    sampled: bool = False
    peaks: dict[str, float] = field(default_factory=dict)  # by module, where float16 is too narrow or nearly so


def compare_weights(
    pair: ModelPair, progress: Progress, after_layer: AfterLayer, chosen: Collection[int] | None = None
) -> Measurement:
    """Every weight that both hold, in the chosen layers or in all."""
    checks: dict[Key, WeightCheck] = {}
    metrics: list[LayerMetrics] = []
    layers, task = [one for one in pair.model.catalog.layers if chosen is None or one in chosen], "Comparing weights"
    for done, (layer, _) in enumerate(run_layers([], layers, progress, task, pair.checkpoints)):
        weight_errors = WeightErrors()
        for key in filter(pair.comparable, pair.model.catalog.layers[layer]):
            progress(task, done, len(layers) + 1)
            pair.screen(key, weight_errors)
        checks |= (found := pair.confirmed(weight_errors))
        after_layer(layer, found)
        metrics += layer_weights(pair, found)
    return Measurement(checks, sorted(metrics, key=lambda one: one.index))


def layer_weights(pair: ModelPair, checks: dict[Key, WeightCheck]) -> list[LayerMetrics]:
    """For layers that were not run."""
    layers: dict[int, dict[Key, WeightCheck]] = defaultdict(dict)
    for key, check in checks.items():
        if key.layer is not None:
            layers[key.layer][key] = check
    return [
        LayerMetrics(layer, "faulty" if any(c.faulty for c in own.values()) else "ok", **weight_metrics(pair, own))
        for layer, own in sorted(layers.items())
    ]


def weight_metrics(pair: ModelPair, checks: dict[Key, WeightCheck]) -> dict[str, Any]:
    """A layer's worst weight, beside a real quantization of that weight's first rows."""
    worst = max(checks, key=lambda key: (checks[key].faulty, math.isnan(checks[key].error), checks[key].error))
    shape, scheme = pair.reference.slots[worst].shape, pair.model.scheme(worst)
    sample = pair.reference.read(worst, row_tiles(shape)[0] if len(shape) == 2 else None)
    expected = expected_error(as_matrix(sample.values()), scheme)
    return {
        "worst_weight": WorstWeight(pair.model.slots[worst].label, worst.part, worst.expert),
        "weight_error": as_metric(checks[worst].error),
        "weight_expected": as_metric(expected),
        "weight_limit": as_metric(MATRIX_MARGIN * max(expected, scheme.rounding_error)),
    }
