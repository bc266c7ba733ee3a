"""k1, k3 and the importance ratios, from each token's trainer's log-probability less its rollout's."""

import math

import numpy as np

from workbench.inputs.rollouts.rows import Array
from workbench.measure.records import as_metric
from workbench.measure.rollouts.records import Drift, Ratios, RolloutGap
from workbench.thresholds import FALSE_ALARM_RATE, FLIPPED_TOKENS

STARTS = np.array([0, *(2**power for power in range(3, 32))])  # of the spans of a response
_LARGEST = 60  # log-ratio, so that sums of ratios stay finite


def k3(log_ratios: Array) -> Array:
    return np.expm1(log_ratios.clip(max=_LARGEST)) - log_ratios


def weighted_k3(trainer: Array, other: Array, rollout: Array) -> Array:
    """Another policy's k3, on tokens that the rollout drew. Unweighted, one that it would never draw outweighs all."""
    return np.exp((other - rollout).clip(-_LARGEST, _LARGEST)) * k3((trainer - other).clip(max=_LARGEST))


def impossible_gap(tokens: int) -> float:
    """By Markov's inequality, no other policy makes one of so many drawn tokens likelier by more than this."""
    return math.log(tokens / FALSE_ALARM_RATE)


def flipped_tokens(tokens: int) -> int:
    return FLIPPED_TOKENS + tokens // 2048


def span_of(offsets: Array) -> Array:
    return np.searchsorted(STARTS, offsets, side="right") - 1


class _RatioMeter:
    def __init__(self, cap: float) -> None:
        self._cap, self._sums, self._low, self._high = cap, np.zeros(4), math.inf, 0.0

    def add(self, log_ratios: Array) -> None:
        ratios = np.exp(log_ratios.clip(-_LARGEST, _LARGEST))
        self._sums += len(ratios), ratios.sum(), (ratios > self._cap).sum(), (ratios < 1 / self._cap).sum()
        self._low, self._high = min(self._low, ratios.min()), max(self._high, ratios.max())

    def ratios(self) -> Ratios:
        mean, clipped, below = map(as_metric, (self._sums[1:] / self._sums[0]).tolist())
        return Ratios(mean, as_metric(float(self._low)), as_metric(float(self._high)), clipped, below)


class GapMeter:
    """Takes a row at a time, and keeps only sums."""

    def __init__(self, cap: float) -> None:
        self.rows, self._by_span = 0, np.zeros((4, len(STARTS)))
        self._tokens, self._sequences = _RatioMeter(cap), _RatioMeter(cap)

    def add(self, log_ratios: Array, offsets: Array) -> None:
        self.rows, spans = self.rows + 1, span_of(offsets)
        for sums, values in zip(self._by_span, (None, -log_ratios, k3(log_ratios), abs(log_ratios)), strict=True):
            sums += np.bincount(spans, values, len(STARTS))
        self._tokens.add(log_ratios)
        self._sequences.add(log_ratios.sum(keepdims=True))

    def gap(self) -> RolloutGap:
        count, *sums = self._by_span.sum(1).tolist()
        first, third, absolute = (_exact(total / count) for total in sums)
        drift = [
            Drift(int(STARTS[at]), int(STARTS[at + 1]), int(tokens), as_metric(one / tokens), as_metric(three / tokens))
            for at, (tokens, one, three, _) in enumerate(self._by_span.T.tolist())
            if tokens
        ]
        ratios = self._tokens.ratios(), self._sequences.ratios()
        return RolloutGap(self.rows, int(count), first, third, absolute, *ratios, drift)


def _exact(value: float) -> float | None:
    """Not rounded, so that it can be held against a trainer's log."""
    return value if math.isfinite(value) else None
