"""Whether a server's log-probabilities are the emulation's, but for honest rounding.

Rounding noise is emulated by jitter. Each token's KL is compared with its own noise, and as a logarithm, since a few
tokens whose routing flips would otherwise decide the mean. Letters: T tokens, K ids that the server scored.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.measure.kl import partial_kl
from workbench.runners.runner import Tensors
from workbench.thresholds import FALSE_ALARM_RATE, NOISE_MARGIN, TOKEN_DEPENDENCE, TOKEN_KL_FLOOR


class Agreement(NamedTuple):
    kl: float
    noise_kl: float
    ratio: float  # of the two, as a geometric mean over tokens
    limit: float
    by_token: list[tuple[int, float, float]]  # the id before each prediction, its KL, and its noise

    @property
    def holds(self) -> bool:
        return self.ratio <= self.limit


def phases_of(served: Tensors, logits: bool) -> dict[str, Tensor]:
    """The tokens that can be judged, by phase. One logit alone says nothing."""
    usable = served["given"].sum(1) > (1 if logits else 0)
    return {"prefill": usable & ~served["decoded"], "decoding": usable & served["decoded"]}


def judge_agreement(
    served: Tensors, emulated: Tensor, clean: Tensor, jittered: list[Tensor], logits: bool = False
) -> dict[str, Agreement]:
    """By phase, against the `emulated` log-probabilities of the served ids. Noise is that of `jittered` about `clean`.

    Logits lack each token's normalizer. So with `logits`, both sides are normalized over the ids that were given.
    """
    given, phases = served["given"], phases_of(served, logits)

    def kl_between(one: Tensor, other: Tensor) -> Tensor:
        if logits:
            one, other = (side.masked_fill(~given, -math.inf).log_softmax(1) for side in (one, other))
        return partial_kl(one, other, given)

    kl, noise = kl_between(served["logprobs"], emulated), torch.stack([kl_between(one, clean) for one in jittered])
    logs = (noise + TOKEN_KL_FLOOR).log()
    spread = (logs[0] - logs[1])[phases["prefill"] | phases["decoding"]].std(correction=0).item()
    excess = (kl + TOKEN_KL_FLOOR).log() - logs.mean(0)
    deviations = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / len(phases))
    return {
        phase: Agreement(
            kl[rows].mean().item(),
            noise[:, rows].mean().item(),
            excess[rows].mean().exp().item(),
            NOISE_MARGIN * math.exp(deviations * TOKEN_DEPENDENCE * spread / math.sqrt(rows.sum())),
            list(zip(served["token"][rows].tolist(), kl[rows].tolist(), noise[:, rows].mean(0).tolist(), strict=True)),
        )
        for phase, rows in phases.items()
        if rows.any()
    }
