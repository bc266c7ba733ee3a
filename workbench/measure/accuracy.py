"""Two models' accuracy on the same documents. It imports no torch, since results hold its record."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist


@dataclass(frozen=True)
class TaskAccuracy:
    task: str  # or a group
    metric: str
    documents: int
    accuracy: float
    reference_accuracy: float
    difference: float  # the model's less the reference's
    low: float  # the interval of the difference
    high: float
    confidence: float  # of that interval alone
    flipped: int  # the next two together
    lost: int  # right in the reference, and wrong in the model
    gained: int
    num_fewshot: int | None  # None for a group whose tasks differ in it
    chat_template: bool
    limited: bool  # not all the task's documents were used
    group: str = ""  # the one whose row includes this one


def flips(model: Sequence[bool], reference: Sequence[bool]) -> tuple[int, int]:
    """How many answers were lost, and how many gained."""
    pairs = list(zip(model, reference, strict=True))
    return pairs.count((False, True)), pairs.count((True, False))


def paired_interval(lost: int, gained: int, count: int, confidence: float) -> tuple[float, float]:
    """Tango's score interval with a continuity correction, for (gained - lost) / count.

    Unlike a standard error it holds with few flips or none. It leaves out 0 where McNemar's corrected test rejects.
    """
    deviations = NormalDist().inv_cdf((1 + confidence) / 2)

    def is_inside(difference: float) -> bool:
        linear = (2 * count - gained + lost) * difference - gained - lost
        root = math.sqrt(max(linear**2 + 8 * count * lost * difference * (1 - difference), 0))
        losing = (root - linear) / (4 * count)  # the likeliest rate of losses, given that difference
        variance = count * (2 * losing + difference * (1 - difference))
        return abs(gained - lost - count * difference) - 1 <= deviations * math.sqrt(max(variance, 0))

    def end(outside: float) -> float:
        inside = (gained - lost) / count
        for _ in range(60):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_inside(middle) else (inside, middle)
        return inside

    return end(-1), end(1)
