"""One matrix up close."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats.weight import TILE
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.measure.records import Metric, TokenError, as_metric
from workbench.measure.weights.expected_error import (
    as_matrix,
    block_errors,
    expected_error,
    judge,
    judged_block,
    worst_block,
)
from workbench.measure.weights.pair import ModelPair
from workbench.progress import Progress, silent
from workbench.thresholds import NEGLIGIBLE_SIZE

SAMPLED_VALUES = 2000
MOST_BLOCK_ROWS = 256


@dataclass(frozen=True)
class Inspection:
    label: str
    scheme: str  # as the engine holds it
    shape: tuple[int, ...]
    error: Metric
    expected: Metric  # what a correct quantization gives
    faulty: bool
    block: tuple[int, int]  # rows and columns of one cell below
    scales: list[list[Metric]] = field(repr=False)  # empty if unquantized; of very many rows, each run's largest
    block_errors: list[list[Metric]] = field(repr=False)
    reference_values: list[Metric] = field(repr=False)  # a seeded sample, paired with the next
    loaded_values: list[Metric] = field(repr=False)
    against: str  # the reference, the stored weights, or empty if it would only be compared with itself
    worst_block: tuple[int, int]  # row and column, in blocks of `whole_block`
    worst_block_error: Metric
    whole_block: tuple[int, int]  # `block`, before very many rows were merged
    never_loaded: bool  # its scales
    worst_tokens: list[TokenError] | None = None  # of an expert that was run; empty if no token was routed to it


def inspect_matrix(weights: Weights, key: Key, pair: ModelPair | None, progress: Progress = silent) -> Inspection:
    """With no `pair` it is compared with nothing. The head and the embedding are read a tile at a time."""
    slot = weights.slots[key]
    shape = (slot.shape[0], math.prod(slot.shape[1:])) if len(slot.shape) > 1 else (1, math.prod(slot.shape))
    block = judged_block(weights.scheme(key), shape)
    run = -(-shape[0] // (block[0] * MOST_BLOCK_ROWS))
    tiles: list[Rows] = [None]
    if key.layer is None and len(slot.shape) == 2:
        step = max(TILE // (shape[1] * run * block[0]), 1) * run * block[0]
        tiles = [(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
    sample = torch.randint(math.prod(shape), (SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0))
    sampled, squares, faulty = torch.empty(2, SAMPLED_VALUES), torch.zeros(3, dtype=torch.float64), False
    scales: list[list[Metric]] = []
    by_block: list[list[Metric]] = []
    worst: list[tuple[int, int, float]] = []  # of each tile: row, column and error
    for done, rows in enumerate(tiles):
        progress("Reading the weight", done, len(tiles))
        weight, reference = pair.read(key, rows) if pair else [weights.read(key, rows)] * 2
        values, wanted, start = as_matrix(weight.values()), as_matrix(reference.values()), rows[0] if rows else 0
        errors, check = block_errors(values, wanted, block), judge(values, wanted, weight.scheme)
        size = (check.rms**2 + NEGLIGIBLE_SIZE**2) * values.numel()  # what each of the two errors is relative to
        squares += size * squares.new_tensor([1, check.error, expected_error(wanted, weight.scheme)]).square()
        faulty |= check.faulty
        if weight.scale is not None and (weight.scheme.block[0] or not start):
            scales += _grid(weight.scale, run)
        by_block += _grid(errors, run)
        row, column = worst_block(errors)
        worst.append((start // block[0] + row, column, errors[row, column].item()))
        own = sample - start * shape[1]
        inside = (own >= 0) & (own < values.numel())
        sampled[:, inside] = torch.stack([side.flatten()[own[inside]] for side in (wanted, values)])
    row, column, worst_error = max(worst, key=lambda one: math.inf if math.isnan(one[2]) else one[2])
    error, expected = (squares[1:] / squares[0]).sqrt().tolist()
    against = "" if not pair or pair.same(key) else "the stored weights" if pair.self_referenced else "the reference"
    return Inspection(
        label=slot.label,
        scheme=str(weight.scheme),
        shape=shape,
        error=as_metric(error),
        expected=as_metric(expected),
        faulty=faulty,
        block=(block[0] * run, block[1]),
        scales=scales,
        block_errors=by_block,
        reference_values=list(map(as_metric, sampled[0].tolist())),
        loaded_values=list(map(as_metric, sampled[1].tolist())),
        against=against,
        worst_block=(row, column),
        worst_block_error=as_metric(worst_error),
        whole_block=(min(block[0], shape[0]), min(block[1], shape[1])),
        never_loaded=weight.scale is not None and pair is not None and pair.loader.lacks_scale(key),
    )


def _grid(grid: Tensor, run: int) -> list[list[Metric]]:
    return [list(map(as_metric, rows.amax(0).tolist())) for rows in grid.split(run)]
