"""Whether a server's log-probabilities are the emulation's, but for honest rounding.

Rounding noise is emulated by jitter. Each token's KL is compared with its own noise, and as a logarithm, since a few
tokens whose routing flips would otherwise decide the mean. Letters: T tokens, K ids that the server scored.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from workbench.measure.kl import partial_kl
from workbench.runners.runner import Tensors
from workbench.thresholds import FALSE_ALARM_RATE, NOISE_MARGIN, TOKEN_DEPENDENCE, TOKEN_KL_FLOOR

Part = TypeVar("Part")


class Agreement(NamedTuple):
    kl: float
    noise_kl: float
    ratio: float  # of the two, as a geometric mean over tokens
    limit: float
    by_token: list[tuple[int, float, float]]  # the id before each prediction, its KL, and its noise

    @property
    def holds(self) -> bool:
        return self.ratio <= self.limit

    @property
    def share_of_limit(self) -> float:
        return math.inf if math.isnan(share := self.ratio / self.limit) else share


class Rounding(NamedTuple):
    """The emulation's log-probabilities of the served ids [T, K], as it is and with two jitters."""

    clean: Tensor
    jittered: Sequence[Tensor]


def phases_of(served: Tensors, logits: bool) -> dict[str, Tensor]:
    """The tokens that can be judged, by phase. One logit alone says nothing."""
    usable = served["given"].sum(1) > (1 if logits else 0)
    return {"prefill": usable & ~served["decoded"], "decoding": usable & served["decoded"]}


def judge_agreement(
    served: Tensors,
    emulated: Tensor,
    rounding: Rounding,
    parts: Mapping[Part, Tensor],
    logits: bool = False,
    false_alarm_rate: float = FALSE_ALARM_RATE,
) -> dict[Part, Agreement]:
    """Each of the `parts`, a mask of tokens, against the `emulated` log-probabilities. They share the false alarms.

    Logits lack each token's normalizer. So with `logits`, both sides are normalized over the ids that were given.
    """
    given = served["given"]

    def kl_between(one: Tensor, other: Tensor) -> Tensor:
        if logits:
            one, other = (side.masked_fill(~given, -math.inf).log_softmax(1) for side in (one, other))
        return partial_kl(one, other, given)

    if not any(rows.any() for rows in parts.values()):
        return {}
    kl = kl_between(served["logprobs"], emulated)
    noise = torch.stack([kl_between(one, rounding.clean) for one in rounding.jittered])
    ratios = over_noise(kl, noise, parts, TOKEN_KL_FLOOR, NOISE_MARGIN, false_alarm_rate)
    return {
        part: Agreement(
            kl[rows].mean().item(),
            noise[:, rows].mean().item(),
            *ratios[part],
            list(zip(served["token"][rows].tolist(), kl[rows].tolist(), noise[:, rows].mean(0).tolist(), strict=True)),
        )
        for part, rows in parts.items()
        if rows.any()
    }


def over_noise(
    distance: Tensor,
    noise: Tensor,
    parts: Mapping[Part, Tensor],
    floor: float,
    margin: float,
    false_alarm_rate: float = FALSE_ALARM_RATE,
) -> dict[Part, tuple[float, float]]:
    """For each part, the geometric mean of `distance` [T] over that of two jitters [2, T], and its limit."""
    logs = (noise + floor).log()
    spread = (logs[0] - logs[1])[torch.stack(list(parts.values())).any(0)].std(correction=0).item()
    excess = (distance + floor).log() - logs.mean(0)
    deviations = NormalDist().inv_cdf(1 - false_alarm_rate / len(parts))
    return {
        part: (
            excess[rows].mean().exp().item(),
            margin * math.exp(deviations * TOKEN_DEPENDENCE * spread / math.sqrt(rows.sum())),
        )
        for part, rows in parts.items()
        if rows.any()
    }
