"""Rows whose logged gap is far beyond the file's, found with no model. A random sample would seldom draw them."""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from workbench.inputs.rollouts.rows import Rollout
from workbench.measure.rollouts.gap import impossible_gap
from workbench.thresholds import CERTAIN_LOGPROB, LEAST_DOUBT, LOGPROB_FLOOR, ROW_SPREAD, STANDOUT_RATIO

_KEPT = 3  # by each of the two measures

Ranked = list[tuple[float, int, Rollout]]


@dataclass
class Standouts:
    _sum: float = 0
    _count: int = 0
    _by_typical: Ranked = field(default_factory=list)
    _by_largest: Ranked = field(default_factory=list)

    def add(self, row: Rollout) -> None:
        if row.trainer is None:
            return
        gaps, lower = abs(row.trainer - row.rollout), np.minimum(row.trainer, row.rollout)
        # Rounding moves a token by less the surer the model is, and some rows are unsure throughout.
        logs = np.log(gaps / (-np.expm1(lower)).clip(min=LEAST_DOUBT) + LOGPROB_FLOOR)[lower < CERTAIN_LOGPROB]
        if not len(logs):
            return
        self._sum, self._count = self._sum + logs.sum(), self._count + len(logs)
        typical = logs.mean() - ROW_SPREAD / math.sqrt(len(logs))
        for ranked, measure in ((self._by_typical, typical), (self._by_largest, gaps.max())):
            (heapq.heappush if len(ranked) < _KEPT else heapq.heappushpop)(ranked, (measure, row.number, row))

    def rows(self) -> list[Rollout]:
        """The worst first."""
        if not self._count:
            return []
        limits = self._sum / self._count + math.log(STANDOUT_RATIO), impossible_gap(self._count)
        pairs = zip((self._by_typical, self._by_largest), limits, strict=True)
        found = (row for ranked, limit in pairs for measure, _, row in sorted(ranked, reverse=True) if measure > limit)
        return list({row.number: row for row in found}.values())
