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
_LEAST_USUAL_MASS, _MOST_MASS = 0.05, 1.05  # of the likeliest tokens together; above 1 for BF16's rounding


class Agreement(NamedTuple):
    kl: float
    noise_kl: float
    ratio: float  # of the two, as a geometric mean over tokens
    limit: float
    by_token: list[tuple[int, float, float]]  # the id before each prediction, its KL, and its noise

    @property
    def holds(self) -> bool:
        return self.ratio <= self.limit


def may_be_logits(scored: list[Scored], vocabulary: int) -> bool:
    """Log-probabilities sum to 1 at most, and the likeliest tokens have a fair share of that."""
    rows = [(row, one.first > 1) for one in scored for row in one.logprobs]
    mass = torch.tensor([sum(math.exp(min(value, 1)) for value in row.values()) for row, _ in rows])
    with_top = mass[[at for at, (row, _) in enumerate(rows) if len(row) > 1]]
    greedy = mass[[at for at, (_, decoded) in enumerate(rows) if decoded]]
    return bool((mass > _MOST_MASS).any() or with_top.median() < _LEAST_USUAL_MASS or (greedy < 0.5 / vocabulary).any())


class Answers:
    """The server's, laid out by the position that predicts each, longest sequence first.

    Logits lack each position's normalizer. So with `logits`, both sides are normalized over the ids that were scored,
    and a position with only one id says nothing.
    """

    def __init__(self, scored: list[Scored], vocabulary: int, logits: bool = False) -> None:
        self.logits = logits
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
        self._usable = self.given.sum(1) > (1 if logits else 0)
        self.phases = {"prefill": self._usable & ~decoded, "decoding": self._usable & decoded}

    def _kl(self, one: Tensor, other: Tensor) -> Tensor:
        if self.logits:
            one, other = (side.masked_fill(~self.given, -math.inf).log_softmax(1) for side in (one, other))
        return partial_kl(one, other, self.given)

    def agreement(self, emulated: Tensor, clean: Tensor, jittered: list[Tensor]) -> dict[str, Agreement]:
        """By phase, for the `emulated` log-probabilities. The noise is that of `jittered` about `clean`."""
        kl = self._kl(self.logprobs, emulated)
        noise = torch.stack([self._kl(one, clean) for one in jittered])
        logs = (noise + KL_FLOOR).log()
        spread = (logs[0] - logs[1])[self._usable].std(correction=0).item()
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
