"""The temperature and the truncation that bring logits nearest to logged log-probabilities."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from workbench.runners.logits import Logits
from workbench.runners.sampling import Sampling
from workbench.thresholds import CLEAR_IMPROVEMENT, SAME_TEMPERATURE

_TEMPERATURES = 0.02, 5.0
_TOP_P, _TOP_K = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99), (1, 5, 10, 20, 40, 50, 64, 100)
_LIKELIEST = 512
_GOLDEN = (math.sqrt(5) - 1) / 2


def fitted_sampling(logits: Logits, ids: Tensor, stated: Tensor, observed: Tensor) -> Sampling:
    """For a few tokens, whose logits are held whole. What fits no better than the `stated` temperatures is left out."""
    whole = torch.cat([logits.read(slice(None), span) for span in logits.vocabulary], 1)
    # Truncations are many, and leave only the likeliest ids, so they are ranked on those. The token's own goes first.
    own = ids[:, None].to(whole.device)
    likeliest = whole.scatter(1, own, -math.inf).topk(min(_LIKELIEST, whole.shape[1] - 1)).values
    few = _Fitter(Logits.of(torch.cat([whole.gather(1, own), likeliest], 1)), torch.zeros_like(ids), stated, observed)
    by_p, by_k = [Sampling(top_p=top_p) for top_p in _TOP_P], [Sampling(top_k=top_k) for top_k in _TOP_K]
    one = min(map(few.with_temperature, (*by_p, *by_k)), key=few.loss)
    pairs = (Sampling(None, min(one.top_p, other.top_p), one.top_k or other.top_k) for other in (*by_p, *by_k))
    both = min(map(few.with_temperature, dict.fromkeys(pairs)), key=few.loss)

    every = _Fitter(Logits.of(whole), ids, stated, observed)
    best = every.with_temperature(Sampling())
    for truncated in (one, both):  # the simplest first
        if few.loss(truncated) < CLEAR_IMPROVEMENT * few.loss(best):
            best = min(best, every.with_temperature(truncated), key=every.loss)
    return best


@dataclass(frozen=True)
class _Fitter:
    logits: Logits
    ids: Tensor
    stated: Tensor
    observed: Tensor

    def loss(self, sampling: Sampling) -> float:
        """A mean of roots, which the few tokens whose routing flips do not move."""
        errors = sampling.logprobs(self.logits, self.ids, self.stated) - self.observed
        return errors.abs().sqrt().mean().nan_to_num(math.inf).item() ** 2

    def with_temperature(self, sampling: Sampling) -> Sampling:
        """By golden-section search."""

        @cache
        def loss(at: float) -> float:
            return self.loss(sampling._replace(temperature=math.exp(at)))

        low, high = map(math.log, _TEMPERATURES)
        while high - low > SAME_TEMPERATURE / 2:
            left, right = (round(at, 6) for at in (high - _GOLDEN * (high - low), low + _GOLDEN * (high - low)))
            low, high = (low, right) if loss(left) < loss(right) else (left, high)
        found, unfitted = math.exp((low + high) / 2), sampling._replace(temperature=None)
        # With one id left, no temperature shows.
        if sampling.top_k == 1 or ((self.stated / found).log().abs() < SAME_TEMPERATURE).all():
            return unfitted
        usual = round(20 * found) / 20  # people choose round ones
        fitted = sampling._replace(temperature=usual if abs(usual / found - 1) < SAME_TEMPERATURE else round(found, 2))
        return min(unfitted, fitted, key=self.loss)
