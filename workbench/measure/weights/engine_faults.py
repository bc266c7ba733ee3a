"""Known ways for a running engine to hold the right checkpoint wrongly."""

from collections.abc import Callable
from dataclasses import replace

from workbench.checkpoint.catalog import Key
from workbench.formats.weight import Weight
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights

Fault = Callable[[Weights, Key, Rows], Weight]


def with_fault(model: Weights, fault: Fault) -> Weights:
    return replace(model, read=lambda key, rows=None: fault(model, key, rows))


def unscaled_experts(model: Weights, key: Key, rows: Rows) -> Weight:
    """BF16 values cast to codes, under the scales that were there."""
    weight = model.read(key, rows)
    if key.expert is None or weight.scale is None:
        return weight
    return replace(weight, data=weight.scheme.format.encode(weight.values()))


def scaled_by(factor: float) -> Fault:
    def read(model: Weights, key: Key, rows: Rows) -> Weight:
        weight = model.read(key, rows).served()
        return weight if weight.scale is None else replace(weight, scale=weight.scale * factor)

    return read
