"""Whether observed log-probabilities are the emulation's, but for rounding. Tensors have one value a scored token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.measure.agreement import over_noise
from workbench.measure.rollouts.gap import STARTS, flipped_tokens, impossible_gap, span_of
from workbench.thresholds import (
    CERTAIN_LOGPROB,
    CLEAR_IMPROVEMENT,
    FALSE_ALARM_RATE,
    FEWEST_TOKENS,
    LOGPROB_FLOOR,
    OUTLIER_MARGIN,
    OUTLIER_SHARE,
    ROLLOUT_MARGIN,
    TOKEN_DEPENDENCE,
)

_DEVIATIONS = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE)
_BLOCK = 8  # tokens that stay together when a row is halved


class Verdict(NamedTuple):
    ratio: float  # of a typical token's distance from the emulation to its rounding noise
    limit: float
    rows: list[int]  # those that are past limits of their own, by their places in the sample
    spans: list[int]  # and the starts of such spans of the responses
    outliers: list[int]  # tokens far beyond the noise, if there are more than rounding gives

    @property
    def holds(self) -> bool:
        return self.ratio <= self.limit and not (self.rows or self.spans or self.outliers)


@dataclass(frozen=True, eq=False)
class Judge:
    observed: Tensor
    expected: Tensor  # by the emulation of a healthy run
    row: Tensor
    offsets: Tensor

    @cached_property
    def telling(self) -> Tensor:
        """A token that both are certain of shows nothing."""
        return torch.minimum(self.observed, self.expected) < CERTAIN_LOGPROB

    def distances(self, emulated: Tensor) -> Tensor:
        """Logarithms of squares, since a few tokens whose routing flips would otherwise decide a mean."""
        return ((self.observed - emulated).square().nan_to_num(1e6, 1e6) + LOGPROB_FLOOR**2).log()

    def distance(self, emulated: Tensor) -> float:
        return self.distances(emulated)[self.telling].mean().item()

    def by_row(self, emulated: Tensor, tokens: Tensor | bool = True) -> Tensor:
        """Each row's mean distance; NaN if no token of it tells."""
        sums = [
            torch.bincount(self.row, one * (self.telling & tokens))
            for one in (self.distances(emulated), torch.ones_like(self.observed))
        ]
        return sums[0] / sums[1]

    def closer_rows(self, one: Tensor, other: Tensor) -> Tensor:
        """A mask of rows, empty unless some are clearly closer. Each half of a row is tested if the other half is."""
        halves = [self.offsets // _BLOCK % 2 == half for half in (0, 1)]
        chosen = [(self.by_row(one, half) < self.by_row(other, half))[self.row] for half in halves]
        tested = (halves[0] & chosen[1]) | (halves[1] & chosen[0])
        return (self.by_row(one) < self.by_row(other)) & self.is_closer(one, other, tested)

    def is_closer(self, one: Tensor, other: Tensor, tokens: Tensor | bool = True, one_run: bool = False) -> bool:
        """Paired, so it can tell two emulations apart that are both within the noise.

        Two runs may differ all along a row, by one flipped routing. Two samplings of `one_run` cannot.
        """
        gains = (self.distances(other) - self.distances(one))[self.telling & tokens]
        if len(gains) < FEWEST_TOKENS:
            return False
        error = (
            (math.sqrt(TOKEN_DEPENDENCE) if one_run else TOKEN_DEPENDENCE) * gains.std().item() / math.sqrt(len(gains))
        )
        return gains.mean().item() > max(_DEVIATIONS * error, -2 * math.log(CLEAR_IMPROVEMENT))

    def verdict(self, emulated: Tensor, jittered: Sequence[Tensor]) -> Verdict:
        """Of all tokens, and of each row and span apart: one worker may be stale, or only long responses wrong."""
        if not self.telling.any():
            return Verdict(1, math.inf, [], [], [])
        squares, noise = (self.observed - emulated).square(), (torch.stack(list(jittered)) - emulated).square()

        def wrong(groups: Tensor) -> list[int]:
            parts = {group: (groups == group) & self.telling for group in groups.unique().tolist()}
            parts = {group: part for group, part in parts.items() if 2 * part.sum() >= FEWEST_TOKENS}
            judged = over_noise(squares, noise, parts, LOGPROB_FLOOR**2, ROLLOUT_MARGIN) if len(parts) > 1 else {}
            return [group for group, (ratio, limit) in judged.items() if not ratio <= limit]

        ((ratio, limit),) = over_noise(squares, noise, {"": self.telling}, LOGPROB_FLOOR**2, ROLLOUT_MARGIN).values()
        spans = wrong(torch.from_numpy(STARTS[span_of(self.offsets.numpy())]))
        outliers = self._outliers(squares.sqrt(), noise[:, self.telling].sqrt())
        return Verdict(math.sqrt(ratio), math.sqrt(limit), wrong(self.row), spans, outliers)

    def _outliers(self, gaps: Tensor, noise: Tensor) -> list[int]:
        """Many beyond the noise's tail, a few beyond all of it, or one that no rounding can give. The worst first."""
        count, usual = noise.shape[1], 1 + OUTLIER_SHARE * noise.shape[1]
        tail, largest = noise.quantile(1 - OUTLIER_SHARE).item(), noise.max().item()
        for least, most in (
            (OUTLIER_MARGIN * tail + LOGPROB_FLOOR, usual + _DEVIATIONS * math.sqrt(TOKEN_DEPENDENCE * usual)),
            (max(OUTLIER_MARGIN * largest, 1), flipped_tokens(count)),
            (max(impossible_gap(count), largest + 1), 0),
        ):
            if (found := int((gaps > least).sum())) > most:
                return gaps.topk(found).indices.tolist()
        return []
