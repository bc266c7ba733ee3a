"""Whether KL has changed between two runs on the same tokens.

Tokens differ from one another by orders of magnitude, and that cancels when each is held against itself. A broad change
shows in the mean of the logarithms; one in a few tokens shows in the mean of the differences. Those are summed over
runs of tokens, since one flipped routing can raise the KL of all the rest of a prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.measure.records import Metric
from workbench.thresholds import FEWEST_RUNS, LEAST_REGRESSION, REGRESSION_DEVIATIONS, RUN_TOKENS, TOKEN_KL_FLOOR


class Change(NamedTuple):
    mean: float  # the relative change of the mean KL
    typical: float  # and of a token's KL, as a geometric mean
    deviations: float  # the further of the two from no change, in standard errors; positive is worse

    @property
    def is_noise(self) -> bool:
        return abs(self.deviations) < REGRESSION_DEVIATIONS or max(abs(self.mean), abs(self.typical)) < LEAST_REGRESSION


def change_between(before: Sequence[Metric], after: Sequence[Metric]) -> Change:
    old, new = (np.array(side, dtype=np.float64) + TOKEN_KL_FLOOR for side in (before, after))
    logs = np.log(new / old)
    runs = np.add.reduceat(new - old, np.arange(0, len(old), RUN_TOKENS))
    tested = (logs, runs) if len(runs) >= FEWEST_RUNS else (logs,)
    scores = [each.mean() * np.sqrt(len(each) - 1) / max(each.std(), TOKEN_KL_FLOOR**2) for each in tested]
    deviations = max(scores) if max(scores) >= REGRESSION_DEVIATIONS else max(scores, key=abs)
    return Change(float(new.mean() / old.mean() - 1), float(np.expm1(logs.mean())), float(deviations))
