"""Whether a server's log-probabilities are the emulation's, but for honest rounding.

Rounding noise is emulated by jitter. Each token's KL is compared with its own noise, and as a logarithm, since a few
tokens whose routing flips would otherwise decide the mean. Letters: T tokens, K ids that the server scored.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.engines.server import Scored
from workbench.numerics.scorer import partial_kl

NOISE_MARGIN = 4  # an honest server's KL may be this many times the jitter's
FALSE_ALARM_RATE = 0.001  # for a server at that margin, over prefill and decoding together
KL_FLOOR = 1e-5
_DEPENDENCE = 2  # widens the standard error, since neighbouring tokens share their context


class Agreement(NamedTuple):
    kl: float
    noise_kl: float
    ratio: float  # of the two, as a geometric mean over tokens
    limit: float
    by_token: list[tuple[int, float, float]]  # the id before each prediction, its KL, and its noise

    @property
    def holds(self) -> bool:
        return self.ratio <= self.limit


class Answers:
    """The server's, laid out by the position that predicts each, longest sequence first."""

    def __init__(self, scored: list[Scored], vocabulary: int) -> None:
        scored = sorted(scored, key=lambda one: -len(one.ids))
        self.sequences = [one.ids for one in scored]
        rows = [row for one in scored for row in (*[{}] * (one.first - 1), *one.logprobs, {})]
        rows = [{id: value for id, value in row.items() if 0 <= id < vocabulary} for row in rows]
        width = max(map(len, rows))
        self.ids = torch.tensor([[*row, *[0] * (width - len(row))] for row in rows])
        self.logprobs = torch.tensor([[*row.values(), *[0.0] * (width - len(row))] for row in rows])
        self.given = torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None]
        # The first token of a continuation still comes from its prefill.
        decoded = torch.tensor([1 < one.first <= at for one in scored for at in range(len(one.ids))])
        self.phases = {"prefill": self.given[:, 0] & ~decoded, "decoding": self.given[:, 0] & decoded}

    def agreement(self, emulated: Tensor, clean: Tensor, jittered: list[Tensor]) -> dict[str, Agreement]:
        """By phase, for the `emulated` log-probabilities. The noise is that of `jittered` about `clean`."""
        kl = partial_kl(self.logprobs, emulated, self.given)
        noise = torch.stack([partial_kl(one, clean, self.given) for one in jittered])
        logs = (noise + KL_FLOOR).log()
        spread = (logs[0] - logs[1])[self.given[:, 0]].std(correction=0).item()
        excess = (kl + KL_FLOOR).log() - logs.mean(0)
        ids = torch.tensor([id for sequence in self.sequences for id in sequence])
        deviations = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / len(self.phases))
        return {
            phase: Agreement(
                kl[rows].mean().item(),
                noise[:, rows].mean().item(),
                excess[rows].mean().exp().item(),
                NOISE_MARGIN * math.exp(deviations * _DEPENDENCE * spread / math.sqrt(rows.sum())),
                list(zip(ids[rows].tolist(), kl[rows].tolist(), noise[:, rows].mean(0).tolist(), strict=True)),
            )
            for phase, rows in self.phases.items()
            if rows.any()
        }
