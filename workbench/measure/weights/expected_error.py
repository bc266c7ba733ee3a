"""The weight error that rounding explains.

A format's `rounding_error` holds for any smooth distribution, so it screens every matrix at no extra cost. Where
the error follows outliers, each block's largest value gives it. A matrix that fails is held against a real quantization
of the same weights in the same scheme before it is called faulty.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats.quantize import quantize
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight, as_blocks
from workbench.measure.metrics import block_squares
from workbench.thresholds import (
    BLOCK_MARGIN,
    DRIFT,
    GAIN_LIMIT,
    MATRIX_MARGIN,
    NEGLIGIBLE_SHARE,
    NEGLIGIBLE_SIZE,
    SUSPECT_MARGIN,
)


class WeightCheck(NamedTuple):
    error: float  # ‖model − reference‖ / ‖reference‖
    rms: float  # of the reference's values
    faulty: bool
    from_outliers: float = 0  # the error that rounding gives this matrix, where that follows its outliers

    def rounding_error(self, scheme: Scheme) -> float:
        return max(scheme.rounding_error, self.from_outliers)


def is_suspect(check: WeightCheck, scheme: Scheme, shape: tuple[int, ...]) -> bool:
    """Faulty, or too far off to count towards the expected KL. Many such weights may do harm together."""
    return check.faulty or check.error > (SUSPECT_MARGIN * check.rounding_error(scheme) if shape[1:] else DRIFT)


def as_matrix(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1) if values.ndim > 1 else values.reshape(1, -1)


def judged_block(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    """The blocks that are judged one by one: the scheme's own where that has any."""
    return (128, 128) if scheme.granularity == "tensor" else scheme.block_of(shape)


def _step_squares(matrix: Tensor, scheme: Scheme) -> Tensor:
    """Each block's squared error, where codes are evenly spaced up to its largest value."""
    blocks = as_blocks(matrix, judged_block(scheme, tuple(matrix.shape)))
    steps = blocks.abs().amax((-3, -1)).nan_to_num(0, 0) / scheme.format.max_value
    return steps.square() * (blocks.shape[-3] * blocks.shape[-1] / 12)


def rounding_error_of(matrix: Tensor, scheme: Scheme) -> float:
    """The scheme's, or more where this matrix's outliers cost more."""
    if not scheme.format.follows_outliers:
        return scheme.rounding_error
    return max(scheme.rounding_error, (_step_squares(matrix, scheme).sum().sqrt() / matrix.norm()).item())


def screen(values: Tensor, reference: Tensor, scheme: Scheme, correct: Tensor | None = None) -> Tensor:
    """For each of [G, N, K]: squared error, squared size, values counted, whether it is faulty, and outliers' error."""
    block = judged_block(scheme, tuple(values.shape))
    reference = reference.to(torch.float32, copy=True)
    sizes = block_squares(reference, block).flatten(-2)
    expected = sizes * scheme.rounding_error**2
    limits = sizes * (scheme.worst_block_error or BLOCK_MARGIN * scheme.rounding_error) ** 2
    roundings = [] if correct is None else [block_squares(correct - reference, block).flatten(-2)]
    steps = _step_squares(reference, scheme).flatten(-2) if scheme.format.follows_outliers else torch.zeros_like(sizes)
    for rounding in (*roundings, steps):
        expected, limits = torch.maximum(expected, rounding), torch.maximum(limits, BLOCK_MARGIN**2 * rounding)
    errors = block_squares(reference.sub_(values), block).flatten(-2)
    error, size = errors.sum(-1), sizes.sum(-1)
    count = values.shape[-1] * values.shape[-2]
    dead = NEGLIGIBLE_SIZE**2 * count
    slack = (NEGLIGIBLE_SHARE**2 * sizes.sum(-1, keepdim=True) + dead) / sizes.shape[-1]
    within = (errors <= limits + slack).all(-1)
    within &= (error <= MATRIX_MARGIN**2 * expected.sum(-1) + dead) & error.isfinite()
    if scheme.rounding_error > GAIN_LIMIT:  # so coarse that a wrong factor would hide in it
        overlap = (values.square().sum((-2, -1)) + size - error) / 2
        allowed = GAIN_LIMIT * size + expected.sum(-1) + dead  # values that round to zero lower it
        within &= (overlap - size).abs() <= allowed
    return torch.stack([error, size, torch.full_like(size, count), ~within, steps.sum(-1)], -1)


def judge(values: Tensor, reference: Tensor, scheme: Scheme, correct: Tensor | None = None) -> WeightCheck:
    """One matrix, with a real quantization of the reference to set the limit."""
    values, reference = as_matrix(values), as_matrix(reference)
    row = screen(values, reference, scheme)
    if row[3] and scheme.format.quantized:
        row = screen(values, reference, scheme, quantize(reference, scheme).values() if correct is None else correct)
    return _check(row.tolist())


def block_errors(values: Tensor, reference: Tensor, block: tuple[int, int]) -> Tensor:
    """[n, k]. A dead block is held against a share of the usual one, since its own size is only noise."""
    sizes = block_squares(reference, block)
    floor = NEGLIGIBLE_SHARE**2 * sizes.nanmedian().nan_to_num(0, 0).item() + 1e-30
    return (block_squares(values - reference, block) / sizes.clamp(min=floor)).sqrt()


def worst_block(errors: Tensor) -> tuple[int, int]:
    """Its row and column. NaN is worst of all."""
    return divmod(int(errors.nan_to_num(math.inf).argmax()), errors.shape[-1])


def expected_error(reference: Tensor, scheme: Scheme) -> float:
    """What a correct quantization of this matrix gives."""
    if not scheme.format.quantized:
        return 0.0
    return _check(screen(quantize(reference, scheme).values(), reference, scheme).tolist()).error


def _check(row: list[float]) -> WeightCheck:
    error, size, count, beyond, steps = row
    error, from_outliers = (math.sqrt(squares / (size + NEGLIGIBLE_SIZE**2 * count)) for squares in (error, steps))
    return WeightCheck(error, math.sqrt(size / count), bool(beyond), from_outliers)


class WeightErrors:
    """Screens weights as they stream past, and waits for the device once, at the end."""

    def __init__(self) -> None:
        self._keys: list[Key] = []
        self._rows: list[Tensor] = []

    def add_screened(self, keys: Iterable[Key], rows: Tensor) -> None:
        self._keys += keys
        self._rows.append(rows)

    def add(self, key: Key, weight: Weight, reference: Weight) -> None:
        """A whole weight, or some of its rows."""
        if not weight.data.numel():
            return
        pairs = zip(weight.tiles(), reference.tiles(), strict=True) if weight.data.ndim == 2 else [(weight, reference)]
        for tile, reference_tile in pairs:
            values, wanted = (as_matrix(side.values())[None] for side in (tile, reference_tile))
            self.add_screened([key], screen(values, wanted, weight.scheme))

    def checks(self) -> dict[Key, WeightCheck]:
        sums: dict[Key, list[float]] = {}
        for key, row in zip(self._keys, torch.cat(self._rows).tolist() if self._rows else [], strict=True):
            sums[key] = [a + b for a, b in zip(sums[key], row, strict=True)] if key in sums else row
        return {key: _check(row) for key, row in sums.items()}
