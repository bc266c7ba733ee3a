"""A reference's log-probabilities in a small file, so that KL needs no BF16 weights.

Each position keeps a priority sample of the vocabulary: every id above a threshold, and each other one with a chance in
proportion to its probability. KL is exact over the first kind, and estimated without bias over the rest.
Letters: T tokens, K ids kept.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.formats import DEFAULT_SCHEME, SCHEMES
from workbench.formats.scheme import Scheme
from workbench.inputs.tokens import Tokens
from workbench.runners.logits import TOKENS_AT_ONCE, Logits
from workbench.runners.runner import TOP_LOGPROBS, Runner, Tensors

KEPT = 256
# `record` measures what each of these costs: the default, and those that round more coarsely.
RECORDED_SCHEMES = {
    name: scheme
    for name, scheme in SCHEMES.items()
    if scheme is DEFAULT_SCHEME or scheme.rounding_error > DEFAULT_SCHEME.rounding_error
}


@dataclass(frozen=True)
class Recording(Runner[None]):
    name: str
    tokens: Tokens
    ids: Tensor  # [T, K]
    logprobs: Tensor  # [T, K]
    threshold: Tensor  # [T], as a log-probability
    loss: Tensor
    vocabulary: int
    digest: str  # of the reference's weights
    scheme_kl: dict[str, float]  # what a correct quantization costs this model on these tokens, by `--scheme`
    is_quantized: bool
    reference: Checkpoint | None  # its config and tokenizer, with no tensors. Version 1 has neither
    gives = (TOP_LOGPROBS,)

    def top_logprobs(self) -> Tensors:
        return {"ids": self.ids, "logprobs": self.logprobs, "threshold": self.threshold, "loss": self.loss}

    def expected_kl(self, scheme: Scheme, input_kl: float) -> float:
        """Of a model whose coarsest scheme this is, and whose rounded inputs cost `input_kl`. NaN if not known."""
        by_kind = {(one.format, one.power_of_two): name for name, one in RECORDED_SCHEMES.items()}
        recorded = SCHEMES[name := by_kind.get((scheme.format, scheme.power_of_two), "block")]
        kl = self.scheme_kl.get(name, math.nan)
        kl *= max(scheme.rounding_error / recorded.rounding_error, 1) ** 2  # it grows as the error's square
        return kl + input_kl if recorded.activations == "none" or scheme.format.follows_outliers else kl


def sample_vocabulary(source: Logits, count: int) -> tuple[Tensor, ...]:
    """Ids, log-probabilities and thresholds. An id's priority is its probability over a uniform random number."""
    draw, parts = torch.Generator().manual_seed(0), []
    for start in range(0, count, TOKENS_AT_ONCE):
        rows, size = slice(start, start + TOKENS_AT_ONCE), min(TOKENS_AT_ONCE, count - start)
        priorities, logits = torch.full((2, size, 1), -math.inf)
        ids, total = torch.zeros(size, 1, dtype=torch.int64), logits.clone()
        for first, last in source.vocabulary:
            some = source.read(rows, (first, last)).cpu()
            total = torch.logaddexp(total, some.logsumexp(1, keepdim=True))
            every = torch.cat([priorities, some + torch.empty_like(some).exponential_(generator=draw)], 1)
            priorities, at = every.topk(min(KEPT + 1, every.shape[1]))
            logits = torch.cat([logits, some], 1).gather(1, at)
            ids = torch.cat([ids, torch.arange(first, last).expand(size, -1)], 1).gather(1, at)
        parts.append((ids[:, :-1], logits[:, :-1] - total, priorities[:, -1] - total[:, 0]))
    return tuple(map(torch.cat, zip(*parts, strict=True)))
