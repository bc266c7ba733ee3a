"""Whether KL has changed between two runs on the same tokens.

Tokens differ from one another by orders of magnitude, and that cancels when each is held against itself. A broad change
shows in the mean of the logarithms; one in a few tokens shows in the mean of the differences. Those are summed over
runs of tokens, since one flipped routing can raise the KL of all the rest of a prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.numerics.records import Figure

DEVIATIONS = 3.0  # standard errors
LEAST_CHANGE = 0.02
_RUN, _FEWEST_RUNS = 64, 8
_FLOOR = 1e-5  # below this, float32 logits cannot resolve a token's KL


class Change(NamedTuple):
    mean: float  # the relative change of the mean KL
    typical: float  # and of a token's KL, as a geometric mean
    deviations: float  # the further of the two from no change, in standard errors; positive is worse

    @property
    def is_noise(self) -> bool:
        return abs(self.deviations) < DEVIATIONS or max(abs(self.mean), abs(self.typical)) < LEAST_CHANGE


def change_between(before: Sequence[Figure], after: Sequence[Figure]) -> Change:
    old, new = (np.array(side, dtype=np.float64) + _FLOOR for side in (before, after))
    logs = np.log(new / old)
    runs = np.add.reduceat(new - old, np.arange(0, len(old), _RUN))
    tested = (logs, runs) if len(runs) >= _FEWEST_RUNS else (logs,)
    scores = [each.mean() * np.sqrt(len(each) - 1) / max(each.std(), _FLOOR**2) for each in tested]
    deviations = max(scores) if max(scores) >= DEVIATIONS else max(scores, key=abs)
    return Change(float(new.mean() / old.mean() - 1), float(np.expm1(logs.mean())), float(deviations))
