"""Distances from a reference."""

import math

import torch
from torch import Tensor

from workbench.formats.weight import as_blocks
from workbench.inputs.tokens import Tokens
from workbench.measure.records import Metric, TokenError, as_metric

WORST_TOKENS = 5


def block_squares(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """Each block's sum of squares, [..., n, k]."""
    return torch.linalg.vector_norm(as_blocks(matrix, block), dim=-1).square_().sum(-2)


def relative_error(values: Tensor, reference: Tensor) -> Tensor:
    """‖values − reference‖ / ‖reference‖ for each row."""
    reference = reference.float()
    return (values.float() - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-30)


def median_error(values: Tensor, reference: Tensor) -> Metric:
    return as_metric(relative_error(values, reference).quantile(0.5).item())


def worst_tokens(errors: Tensor, tokens: Tokens, positions: Tensor | None = None) -> list[TokenError]:
    order = errors.nan_to_num(math.inf, math.inf).sort(descending=True, stable=True).indices[:WORST_TOKENS]
    chosen = order if positions is None else positions[order]
    return [
        TokenError(at, *tokens.in_context(at), as_metric(error))
        for at, error in zip(chosen.tolist(), errors[order].tolist(), strict=True)
    ]
