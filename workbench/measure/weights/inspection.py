"""One matrix up close."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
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
    scales: list[list[Metric]]  # empty if unquantized; with very many rows, the largest of each run
    block_errors: list[list[Metric]]
    reference_values: list[Metric]  # a seeded sample, paired with the next
    loaded_values: list[Metric]
    against: str  # the reference, the stored weights, or empty if it would only be compared with itself
    worst_block: tuple[int, int]  # row and column, in blocks of `whole_block`
    worst_block_error: Metric
    whole_block: tuple[int, int]  # `block`, before very many rows were merged
    never_loaded: bool  # its scales
    worst_tokens: list[TokenError] | None = None  # of an expert that was run; empty if no token was routed to it


def inspect_matrix(pair: ModelPair, key: Key) -> Inspection:
    weight, reference = pair.read(key)
    values, wanted = as_matrix(weight.values()), as_matrix(reference.values())
    block = judged_block(weight.scheme, tuple(values.shape))
    errors = block_errors(values, wanted, block)
    run = -(-len(errors) // MOST_BLOCK_ROWS)
    sample = torch.randint(values.numel(), (SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0))
    check = judge(values, wanted, weight.scheme)
    return Inspection(
        label=pair.model.slots[key].label,
        scheme=str(weight.scheme),
        shape=tuple(values.shape),
        error=as_metric(check.error),
        expected=as_metric(expected_error(wanted, weight.scheme)),
        faulty=check.faulty,
        block=(block[0] * run, block[1]),
        scales=[] if weight.scale is None else _grid(weight.scale, run),
        block_errors=_grid(errors, run),
        reference_values=list(map(as_metric, wanted.flatten()[sample].tolist())),
        loaded_values=list(map(as_metric, values.flatten()[sample].tolist())),
        against="" if pair.same(key) else "the stored weights" if pair.self_referenced else "the reference",
        worst_block=worst_block(errors),
        worst_block_error=as_metric(errors[worst_block(errors)].item()),
        whole_block=(min(block[0], len(values)), min(block[1], values.shape[1])),
        never_loaded=weight.scale is not None and pair.loader.lacks_scale(key),
    )


def _grid(grid: Tensor, run: int) -> list[list[Metric]]:
    return [list(map(as_metric, rows.amax(0).tolist())) for rows in grid.split(run)]
