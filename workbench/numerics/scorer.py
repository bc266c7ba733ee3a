"""KL, top-token agreement and perplexity, whatever gives the tokens' probabilities.

Sources are read a slice of the vocabulary at a time, so no logits are ever whole. Letters: T tokens, V vocabulary.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.numerics.metrics import worst_tokens
from workbench.numerics.records import OutputFigures, PositionKl, PromptKl, figure
from workbench.numerics.text import Tokens

TOKENS_AT_ONCE = 1024
_LEAST_PROBABILITY = 1e-6  # below this, float32 log-probabilities cannot tell what is left of 1

# From some positions and a range of ids to finite float32 logits, [positions, ids]. Log-probabilities are logits too.
LogitSource = Callable[[slice, tuple[int, int]], Tensor]


class TokenScores(NamedTuple):
    kl: Tensor  # [T], KL(reference ‖ this source)
    top_id: Tensor  # [T]
    loss: Tensor  # −log p of the next token, for each position that has one

    @property
    def perplexity(self) -> float:
        return self.loss.mean().exp().item()


class _OnlineSoftmax:
    """Running figures of one source's logits, per token."""

    def __init__(self, targets: Tensor) -> None:
        self._targets = targets
        self.log_total, self._best = (torch.full(targets.shape, -math.inf, device=targets.device) for _ in range(2))
        self._top_id, self._target_logit = torch.zeros_like(targets), torch.zeros_like(self._best)
        self.gap = torch.zeros_like(self._best)  # the mean of (reference logit − own logit) under the reference

    def add(self, logits: Tensor, rows: slice, first_id: int) -> None:
        self.log_total[rows] = torch.logaddexp(self.log_total[rows], logits.logsumexp(-1))
        best, top = logits.max(-1)
        self._top_id[rows] = torch.where(best > self._best[rows], top + first_id, self._top_id[rows])
        self._best[rows] = torch.maximum(best, self._best[rows])
        column = self._targets[rows] - first_id
        inside = column.clamp(0, logits.shape[-1] - 1)
        self._target_logit[rows] += torch.where(column == inside, logits.gather(1, inside[:, None])[:, 0], 0)

    def scores(self, reference_log_total: Tensor) -> TokenScores:
        kl = (self.gap - reference_log_total + self.log_total).clamp(min=0)
        return TokenScores(kl, self._top_id, (self.log_total - self._target_logit)[self._targets >= 0])


def score(
    reference: LogitSource,
    models: Sequence[LogitSource],
    tokens: Tokens,
    vocabulary: Iterable[tuple[int, int]],
    device: torch.device,
) -> list[TokenScores]:
    """The reference's scores, then each model's. `vocabulary` is V in ranges, and each is finished before the next."""
    targets = torch.tensor(tokens.targets, device=device)
    expected, *others = (_OnlineSoftmax(targets) for _ in (reference, *models))
    for ids in vocabulary:
        for start in range(0, len(targets), TOKENS_AT_ONCE):
            rows = slice(start, start + TOKENS_AT_ONCE)
            earlier_total, reference_logits = expected.log_total[rows].clone(), reference(rows, ids)
            expected.add(reference_logits, rows, ids[0])
            probabilities = (reference_logits - expected.log_total[rows, None]).exp_()
            earlier_share = (earlier_total - expected.log_total[rows]).exp()
            for softmax, model in zip(others, models, strict=True):
                logits = model(rows, ids)
                softmax.add(logits, rows, ids[0])
                gap = (reference_logits - logits).mul_(probabilities).sum(-1)
                softmax.gap[rows] = softmax.gap[rows] * earlier_share + gap
    return [softmax.scores(expected.log_total) for softmax in (expected, *others)]


def output_figures(reference: TokenScores, model: TokenScores, control: TokenScores, tokens: Tokens) -> OutputFigures:
    kl = model.kl
    agree = (model.top_id == reference.top_id) & kl.isfinite()
    return OutputFigures(
        tokens=len(kl),
        kl=figure(kl.mean().item()),
        top1_agreement=figure(agree.float().mean().item()),
        kl_median=figure(kl.median().item()),
        kl_p99=figure(kl.quantile(0.99).item()),
        kl_standard_error=figure(kl.std(correction=0).item() / math.sqrt(len(kl))),
        kl_expected=figure(control.kl.mean().item()),
        perplexity=figure(model.perplexity),
        reference_perplexity=figure(reference.perplexity),
        worst_tokens=worst_tokens(kl, tokens),
        kl_by_position=list(_by_position(kl.cpu(), tokens)),
        kl_by_prompt=sorted(_by_prompt(kl.cpu(), tokens), key=lambda one: -math.inf if one.kl is None else -one.kl),
        token_kl=list(map(figure, kl.tolist())),
        builtin_prompts=tokens.builtin,
    )


def _by_position(kl: Tensor, tokens: Tokens) -> Iterator[PositionKl]:
    """In ranges that double."""
    positions, start = torch.cat([torch.arange(len(ids)) for ids in tokens.sequences]), 0
    while start <= positions.max():
        stop = min(max(2 * start, 16), int(positions.max()) + 1)
        some = kl[(start <= positions) & (positions < stop)]
        yield PositionKl(start, stop, len(some), figure(some.mean().item()))
        start = stop


def _by_prompt(kl: Tensor, tokens: Tokens) -> Iterator[PromptKl]:
    numbers = tokens.prompts or range(1, len(tokens.sequences) + 1)
    for number, ids, some in zip(numbers, tokens.sequences, kl.split(list(map(len, tokens.sequences))), strict=True):
        yield PromptKl(number, tokens.decode(ids[:12]), len(ids), figure(some.mean().item()))


class Watched:
    """Passes a source on, and keeps its log-probabilities of the token ids [T, K] as it is read."""

    def __init__(self, source: LogitSource, ids: Tensor) -> None:
        self._source, self._ids = source, ids
        self._log_total = torch.full((len(ids),), -math.inf, device=ids.device)
        self._picked = torch.zeros(ids.shape, device=ids.device)

    def __call__(self, rows: slice, ids: tuple[int, int]) -> Tensor:
        logits, column = self._source(rows, ids), self._ids[rows] - ids[0]
        self._log_total[rows] = torch.logaddexp(self._log_total[rows], logits.logsumexp(-1))
        inside = column.clamp(0, logits.shape[-1] - 1)
        self._picked[rows] += torch.where(column == inside, logits.gather(1, inside), 0)
        return logits

    @property
    def logprobs(self) -> Tensor:
        return self._picked - self._log_total[:, None]


def log_probabilities(source: LogitSource, rows: int, ids: Tensor, vocabulary: Iterable[tuple[int, int]]) -> Tensor:
    """[T, K] for the token ids [T, K]."""
    watched = Watched(source, ids)
    for some in vocabulary:
        for start in range(0, rows, TOKENS_AT_ONCE):
            watched(slice(start, start + TOKENS_AT_ONCE), some)
    return watched.logprobs


def partial_kl(reference: Tensor, other: Tensor, given: Tensor) -> Tensor:
    """[T], from log-probabilities [T, K] of which those `given` count. All other tokens are one more outcome."""
    sides = []
    for logprobs in (reference, other):
        known = logprobs.double().exp() * given
        sides.append(torch.cat([known, 1 - known.sum(1, keepdim=True)], 1).clamp(min=0) + _LEAST_PROBABILITY)
    return (sides[0] * (sides[0] / sides[1]).log() - sides[0] + sides[1]).sum(1).float()
