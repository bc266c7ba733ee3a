"""Logits are read a slice of the vocabulary at a time, so they are never whole. Letters: T tokens, K ids."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TOKENS_AT_ONCE = 1024


class Logits(NamedTuple):
    """Log-probabilities are logits too."""

    read: Callable[[slice, tuple[int, int]], Tensor]  # from some tokens and a range of ids, in float32
    vocabulary: Sequence[tuple[int, int]]  # in ranges
    device: torch.device

    @staticmethod
    def of(whole: Tensor) -> Logits:
        return Logits(lambda rows, ids: whole[rows, slice(*ids)], [(0, whole.shape[1])], whole.device)

    def tiles(self, count: int) -> Iterator[tuple[slice, tuple[int, int]]]:
        """Each range of ids is finished before the next, so that a head is read once."""
        for ids in self.vocabulary:
            yield from ((slice(start, start + TOKENS_AT_ONCE), ids) for start in range(0, count, TOKENS_AT_ONCE))


class Picker:
    """Passes logits on, and keeps their log-probabilities of the ids [T, K] as they are read."""

    def __init__(self, source: Logits, ids: Tensor) -> None:
        self._source, self._ids = source, ids.to(source.device)
        self.log_total = torch.full((len(ids),), -math.inf, device=source.device)
        self.picked = torch.zeros(ids.shape, device=source.device)

    def read(self, rows: slice, ids: tuple[int, int]) -> Tensor:
        logits, column = self._source.read(rows, ids), self._ids[rows] - ids[0]
        self.log_total[rows] = torch.logaddexp(self.log_total[rows], logits.logsumexp(-1))
        inside = column.clamp(0, logits.shape[-1] - 1)
        self.picked[rows] += torch.where(column == inside, logits.gather(1, inside), 0)
        return logits

    @property
    def logprobs(self) -> Tensor:
        return (self.picked - self.log_total[:, None]).cpu()


def log_probabilities(source: Logits, ids: Tensor) -> Tensor:
    picker = Picker(source, ids)
    for tile in source.tiles(len(ids)):
        picker.read(*tile)
    return picker.logprobs
