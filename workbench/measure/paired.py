"""The mean of differences that are paired by token, with its interval."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from workbench.inputs.rollouts.rows import Array
from workbench.measure.records import as_metric
from workbench.thresholds import FEWEST_RUNS, GAP_CONFIDENCE, RUN_TOKENS


class Estimate(NamedTuple):
    mean: float
    margin: float  # half of its interval

    @property
    def interval(self) -> tuple[float | None, float | None]:
        return as_metric(self.mean - self.margin), as_metric(self.mean + self.margin)


def estimate(values: Array, rows: Array, offsets: Array) -> Estimate:
    """The mean of paired differences. Neighbours share their context, so errors are summed over runs of them."""
    errors = values - values.mean()
    runs = np.unique(np.stack([rows, offsets // RUN_TOKENS]), axis=1, return_inverse=True)[1].reshape(-1)
    by_run = np.bincount(runs, errors)
    squares = np.square(by_run).sum() * len(by_run) / (len(by_run) - 1) if len(by_run) >= FEWEST_RUNS else 0
    error = math.sqrt(max(squares, np.square(errors).sum())) / len(values)
    return Estimate(float(values.mean()), NormalDist().inv_cdf((1 + GAP_CONFIDENCE) / 2) * error)
