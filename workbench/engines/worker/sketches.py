"""A few numbers that stand for a matrix, so that an engine's weights can be checked without copying them."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

SIDE = 8
_ROWS_AT_ONCE = 4096


@lru_cache(maxsize=64)
def _signs(count: int, seed: int, device: torch.device) -> Tensor:
    draws = torch.randint(2, (count,), generator=torch.Generator().manual_seed(seed), device="cpu")
    return (2.0 * draws - 1).float().to(device)


def sketch(matrix: Tensor) -> Tensor:
    """[N, K] folded to 64 sums with random signs. Two sketches are about as far apart as their matrices."""
    matrix = matrix.reshape(len(matrix), -1) if matrix.ndim else matrix.reshape(1, 1)
    rows, columns = _signs(len(matrix), 0, matrix.device), _signs(matrix.shape[1], 1, matrix.device)
    parts = zip(matrix.split(_ROWS_AT_ONCE), rows.split(_ROWS_AT_ONCE))  # noqa: B905
    folded = torch.stack([_fold(part, signs) for part, signs in parts]).sum(0)
    return _fold(folded.t(), columns).t().flatten()


def _fold(matrix: Tensor, signs: Tensor) -> Tensor:
    """[N, K] to [SIDE, K]. No matrix product, which TF32 would round."""
    signed = matrix.float() * signs[:, None]
    if len(signed) % SIDE:
        signed = torch.nn.functional.pad(signed, (0, 0, 0, -len(signed) % SIDE))
    return signed.unflatten(0, (-1, SIDE)).sum(0)
