"""Which rows of which matrices a budget of bytes is spent on, and weights that read only those."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import NamedTuple

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.tensors import LazyTensor, Stored, byte_size
from workbench.formats.weight import Weight, as_blocks, from_blocks
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.measure.weights.equivalence import Reference
from workbench.measure.weights.expected_error import WeightCheck, judge
from workbench.measure.weights.pair import ModelPair

FEWEST_ROWS = 4
MOST_MATRICES = 4000  # each is a request to each model
Kind = tuple[int | None, str]  # a layer, and a matrix's name within it; experts share theirs


class Sample(NamedTuple):
    keys: list[Key]
    rows: int

    def span(self, key: Key, height: int) -> tuple[int, int]:
        """The same for a layer's matrices of one height, so that one which has another's place can be recognised."""
        count = min(self.rows, height)
        start = random.Random(f"{key.layer} {height}").randrange(height // count) * count
        return start, start + count


def kinds_of(keys: Iterable[Key]) -> dict[Kind, list[Key]]:
    kinds = defaultdict(list)
    for key in keys:
        kinds[key.layer, key.part].append(key)
    return kinds


def spread(keys: Iterable[Key]) -> list[Key]:
    """One of each kind, then a second of each, and so on. An expert's projections come together."""
    kinds = kinds_of(keys).values()
    shuffled = (sorted(own, key=lambda key: random.Random(f"{key.layer} {key.expert}").random()) for own in kinds)
    return [key for key in chain.from_iterable(zip_longest(*shuffled)) if key][: max(MOST_MATRICES, len(kinds))]


def tensors_of(pair: ModelPair, sample: Sample, paid: set[LazyTensor]) -> Iterator[LazyTensor]:
    """All that reading the sample touches, less what has been `paid` for."""
    seen = set(paid)
    for key in sample.keys:
        for side in (pair.model,) if pair.self_referenced else (pair.model, pair.reference):
            for tensor in _touched(side, key, sample.span(key, side.slots[key].shape[0])):
                if tensor not in seen:
                    seen.add(tensor)
                    yield tensor


def _touched(weights: Weights, key: Key, rows: tuple[int, int]) -> Iterator[LazyTensor]:
    slot, tensors = weights.slots[key], weights.checkpoint.tensors
    module, first = slot.module, (slot.half or 0) * slot.shape[0]
    matrix = tensors[module.weight] if slot.index is None else tensors[module.weight].expert(slot.index)
    by_rows = not (slot.transposed or slot.interleaved or (module.packing and module.packing.inputs_first))
    yield matrix.rows(first + rows[0], first + rows[1]) if by_rows and isinstance(matrix, Stored) else matrix
    yield from (tensors[name] for name in module.tensor_names[1:])


def cost(tensors: Iterable[LazyTensor]) -> int:
    return sum(byte_size(tensor.dtype, tensor.shape) for tensor in tensors)


def largest_sample(pair: ModelPair, keys: list[Key], budget: int, paid: set[LazyTensor]) -> Sample:
    """As many of the first keys as fit, and if all do, as many rows as fit."""

    def fits(sample: Sample) -> bool:
        return cost(tensors_of(pair, sample, paid)) <= budget

    count = bisect_left(range(1, len(keys) + 1), True, key=lambda count: not fits(Sample(keys[:count], FEWEST_ROWS)))
    if count < len(keys):
        return Sample(keys[:count], FEWEST_ROWS)
    heights = range(FEWEST_ROWS + 1, max((pair.model.slots[key].shape[0] for key in keys), default=0) + 1)
    return Sample(keys, FEWEST_ROWS + bisect_left(heights, True, key=lambda rows: not fits(Sample(keys, rows))))


def sampled_pair(pair: ModelPair, samples: Sequence[Sample]) -> ModelPair:
    """Each matrix is only its sampled rows. Later samples overrule earlier ones."""
    by_key = {key: sample for sample in samples for key in sample.keys}

    def sampled(weights: Weights) -> Weights:
        def within(key: Key, rows: Rows) -> Rows:
            if len(shape := weights.slots[key].shape) != 2:
                return rows
            start, stop = by_key.get(key, samples[0]).span(key, shape[0])
            return (start, stop) if rows is None else (min(start + rows[0], stop), min(start + rows[1], stop))

        return replace(
            weights,
            read=lambda key, rows=None: weights.read(key, within(key, rows)),
            stored=lambda key, rows=None: weights.stored(key, within(key, rows)),
            readable=lambda key: (key in by_key or len(weights.slots[key].shape) == 1) and weights.readable(key),
        )

    return ModelPair(pair.loader, sampled(pair.model), Reference(sampled(pair.original), sampled(pair.reference)))


def judge_rows(weight: Weight, reference: Weight) -> WeightCheck:
    """The rest of a block may be far larger than these rows, so rounding is tried with the stored scales."""
    values, wanted = weight.values(), reference.values()
    check = judge(values, wanted, weight.scheme)
    if not check.faulty or weight.scale is None:
        return check
    format, scale = weight.scheme.format, weight.scale[:, None, :, None]
    codes = from_blocks(as_blocks(wanted, weight.block) / scale, wanted.shape)
    rounded = replace(weight, data=format.encode(codes)).values().where(codes.abs() <= format.max_value, wanted)
    return judge(values, wanted, weight.scheme, rounded.where(rounded.isfinite(), wanted))
