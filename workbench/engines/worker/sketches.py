"""A few numbers that stand for a matrix, so that an engine's weights can be checked without copying them."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

SIDE = 8
_VALUES_AT_ONCE = {True: 1 << 19, False: 1 << 25}  # on a CPU, what its cache holds


@lru_cache(maxsize=64)
def _signs(count: int, seed: int, device: torch.device) -> Tensor:
    draws = torch.randint(2, (count,), generator=torch.Generator().manual_seed(seed), device="cpu")
    return (2.0 * draws - 1).float().to(device)


def sketch(matrix: Tensor) -> Tensor:
    """[N, K] folded to 64 sums with random signs. Two sketches are about as far apart as their matrices."""
    matrix = matrix.reshape(len(matrix), -1) if matrix.ndim else matrix.reshape(1, 1)
    rows, columns = _signs(len(matrix), 0, matrix.device), _signs(matrix.shape[1], 1, matrix.device)
    step = max(_VALUES_AT_ONCE[matrix.is_cpu] // max(matrix.shape[1], 1) // SIDE, 1) * SIDE
    folded = _fold(matrix[:step], rows[:step])
    for start in range(step, len(matrix), step):
        folded += _fold(matrix[start : start + step], rows[start : start + step])
    return _fold(folded.t(), columns).t().flatten()


@lru_cache(maxsize=64)
def _bags(count: int) -> tuple[Tensor, Tensor]:
    """The rows of each of the SIDE sums in turn, and where each sum's begin."""
    sums, rows = (torch.arange(count, device="cpu") % SIDE).sort(stable=True)
    return rows, torch.searchsorted(sums, torch.arange(SIDE, device="cpu"))


def _fold(matrix: Tensor, signs: Tensor) -> Tensor:
    """[N, K] to [SIDE, K]. No matrix product, which TF32 would round."""
    if matrix.is_cpu and matrix.is_contiguous() and matrix.numel():  # one pass, and no signed copy
        rows, starts = _bags(len(matrix))
        return embedding_bag(rows, matrix.float(), starts, mode="sum", per_sample_weights=signs[rows])
    signed = matrix.float() * signs[:, None]
    if len(signed) % SIDE:
        signed = pad(signed, (0, 0, 0, -len(signed) % SIDE))
    return signed.unflatten(0, (-1, SIDE)).sum(0)
