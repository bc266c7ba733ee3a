"""Which routed experts a wrong output comes from. Letters: T tokens, K experts a token, E experts, H hidden width."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.measure.trace.errors import Statistic, StepError
from workbench.thresholds import GAIN_DEVIATIONS, STANDS_OUT, STEP_GAIN_LIMIT, TOKEN_MARGIN

_MOST_BY_TOKENS, _FEWEST_TOKENS = 4, 2  # experts that are blamed for their tokens alone, and the tokens that each needs


def share_gains(difference: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """[T, K]: how much of each of `shares` [T, K, H] is in `difference` [T, H]. And [T]: the size of what is left."""
    difference, shares = difference.float().nan_to_num(0, 0, 0), shares.float()
    gram = (shares @ shares.mT).double()
    ridge = 1e-6 * gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)[:, None, None]
    ridge = ridge * torch.eye(gram.shape[1], device=gram.device)
    gains = torch.linalg.solve(gram + ridge, (shares @ difference[:, :, None]).double())[..., 0]
    return gains, (difference - (gains[:, None].float() @ shares)[:, 0]).double().norm(dim=1)


class ExpertGains(NamedTuple):
    """One expert has a small part in a token's output, so it is judged over all its tokens."""

    ids: Tensor  # [T, K]
    by_pair: Tensor  # [T, K], less 1
    weights: Tensor  # [T, K], one over each one's variance
    gains: Tensor  # [E], less 1
    limits: Tensor  # [E]

    @staticmethod
    def of(difference: Tensor, shares: Tensor, ids: Tensor, step: StepError, count: int) -> "ExpertGains":
        sizes = step.sizes[:, None].float()
        by_pair, left = share_gains(difference / sizes, shares / sizes[..., None])
        # What no expert explains falls on each by chance, a little.
        noise = torch.maximum(step.noise, TOKEN_MARGIN * left / math.sqrt(difference.shape[1]))
        weights = (shares.float().norm(dim=2).double() / sizes / noise[:, None]).square()
        total, weighted = (
            weights.new_zeros(count).index_add_(0, ids.flatten(), one.flatten()) for one in (weights, weights * by_pair)
        )
        return ExpertGains(ids, by_pair, weights, (weighted / total).nan_to_num(0), ExpertGains.limit_of(total))

    @staticmethod
    def limit_of(total_weight: Tensor) -> Tensor:
        return 2 * STEP_GAIN_LIMIT + GAIN_DEVIATIONS * total_weight.rsqrt()

    @property
    def worst(self) -> Statistic:
        at = (self.gains.abs() / self.limits).argmax()
        return Statistic("expert", self.gains[at].abs().item(), self.limits[at].item())

    @property
    def flagged(self) -> Tensor:
        """[E]"""
        return self.gains.abs() > self.limits

    def at_fault(self, failing: Tensor, expert_ranks: list[int]) -> list[int]:
        """Empty unless some experts explain all the `failing` tokens [T], and the others are right."""
        used = self.ids.unique()
        ranks = self.ids.new_tensor(expert_ranks if len(expert_ranks) == len(self.gains) else [])
        for suspects in (self.flagged, self._by_tokens(failing), *(ranks == rank for rank in ranks.unique())):
            pairs = suspects[self.ids]
            if not pairs.any() or suspects[used].all() or not pairs.any(1)[failing].all():
                continue
            rest = ~pairs & pairs.any(1)[:, None]
            if self._size(rest) < STANDS_OUT * self._size(pairs) or self._alone(suspects, failing):
                return suspects.nonzero().flatten().tolist()
        return []

    def _size(self, pairs: Tensor) -> float:
        weights = self.weights * pairs
        return ((weights * self.by_pair.abs()).sum() / weights.sum()).nan_to_num(0).item()

    def _alone(self, suspects: Tensor, failing: Tensor) -> bool:
        """Whether each other expert that is well used has tokens that pass. Garbage or NaN shows no gain at all."""
        tokens, passed = (self._counts(rows) for rows in (torch.ones_like(failing), ~failing))
        often = ~suspects & (tokens >= 4 * _FEWEST_TOKENS)
        return bool(
            often.any()
            and passed[often].all()
            and not passed[suspects].any()
            and (tokens[suspects] >= _FEWEST_TOKENS).all()
        )

    def _counts(self, rows: Tensor) -> Tensor:
        return torch.bincount(self.ids[rows].flatten(), minlength=len(self.gains))

    def _by_tokens(self, failing: Tensor) -> Tensor:
        """[E]: the fewest experts that have no token that passes, and among them all that fail."""
        chosen, left = torch.zeros_like(self.flagged), failing.clone()
        for _ in range(_MOST_BY_TOKENS):
            counts = self._counts(left) * (self._counts(~failing) == 0)
            if counts.max() >= _FEWEST_TOKENS:
                chosen[counts.argmax()] = True
                left &= ~chosen[self.ids].any(1)
        return chosen
