"""Judges any runner's predictions against another's: KL, the top token and perplexity. Letters: T tokens, K ids."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.inputs.tokens import Tokens
from workbench.measure.metrics import worst_tokens
from workbench.measure.paired import estimate
from workbench.measure.records import Interval, Metric, OutputMetrics, PositionKl, PromptKl, as_metric
from workbench.runners.logits import Logits, Picker
from workbench.runners.runner import Runner, Tensors
from workbench.thresholds import LEAST_RECORDED_REST, LEAST_SERVED_REST


class TokenScores(NamedTuple):
    kl: Tensor  # [T], KL(reference ‖ this source)
    top_id: Tensor  # [T]
    loss: Tensor  # −log p of the next token, for each position that has one

    @property
    def perplexity(self) -> float:
        return self.loss.mean().exp().item()


class _OnlineSoftmax(Picker):
    """Running figures of one source's logits, per token. It picks the next token's."""

    def __init__(self, source: Logits, targets: Tensor) -> None:
        super().__init__(source, targets[:, None])
        self._has_target, self._top_id = targets >= 0, torch.zeros_like(targets)
        self._best = torch.full_like(self.log_total, -math.inf)
        self.gap = torch.zeros_like(self._best)  # the mean of (reference logit − own logit) under the reference

    def read(self, rows: slice, ids: tuple[int, int]) -> Tensor:
        best, top = (logits := super().read(rows, ids)).max(-1)
        self._top_id[rows] = torch.where(best > self._best[rows], top + ids[0], self._top_id[rows])
        self._best[rows] = torch.maximum(best, self._best[rows])
        return logits

    def scores(self, reference_log_total: Tensor) -> TokenScores:
        kl = (self.gap - reference_log_total + self.log_total).clamp(min=0)
        return TokenScores(kl, self._top_id, (self.log_total - self.picked[:, 0])[self._has_target])


def judge_outputs(reference: Runner[object], runners: Sequence[Runner[object]]) -> list[OutputMetrics]:
    wanted, *scores = score(reference.logits(), [runner.logits() for runner in runners], reference.tokens)
    return [output_metrics(wanted, one, one, reference.tokens) for one in scores]


def score(reference: Logits, models: Sequence[Logits], tokens: Tokens) -> list[TokenScores]:
    """The reference's scores, then each model's."""
    targets = torch.tensor(tokens.targets, device=reference.device)
    expected, *others = (_OnlineSoftmax(source, targets) for source in (reference, *models))
    for rows, ids in reference.tiles(len(targets)):
        earlier_total = expected.log_total[rows].clone()
        reference_logits = expected.read(rows, ids)
        probabilities = (reference_logits - expected.log_total[rows, None]).exp_()
        earlier_share = (earlier_total - expected.log_total[rows]).exp()
        for softmax in others:
            gap = (reference_logits - softmax.read(rows, ids)).mul_(probabilities).sum(-1)
            softmax.gap[rows] = softmax.gap[rows] * earlier_share + gap
    return [softmax.scores(expected.log_total) for softmax in (expected, *others)]


def score_against_sample(sample: Tensors, logprobs: Tensor, model: TokenScores) -> tuple[TokenScores, TokenScores]:
    """A recording's scores, and a model's with its KL taken from its `logprobs` of the recorded ids."""
    top = sample["ids"].gather(1, sample["logprobs"].argmax(1, keepdim=True))[:, 0]
    kl = sampled_kl(sample["logprobs"], sample["threshold"], logprobs)
    return TokenScores(torch.zeros(len(top)), top, sample["loss"]), TokenScores(kl, model.top_id.cpu(), model.loss)


def sampled_kl(own: Tensor, threshold: Tensor, other: Tensor) -> Tensor:
    """[T], from a priority sample [T, K]: exact over the ids above its threshold, and without bias over the rest."""
    own, other, threshold = own.double(), other.double(), threshold.double()[:, None]
    sure = own >= threshold
    rest, other_rest = (
        (1 - (side.exp() * sure).sum(1, keepdim=True)).clamp(min=0) + LEAST_RECORDED_REST for side in (own, other)
    )
    shift = (other_rest / rest).log()
    # As r − 1 − log r, whose terms are never negative, a sum has far less noise than as −log r.
    exact = (own.exp() * _excess(other - own) * sure).sum(1, keepdim=True) + rest * _excess(shift)
    bounded = (other - own - shift).minimum((rest.log() - threshold).clamp(min=0) + 1)
    return (exact + (threshold.exp() * _excess(bounded) * ~sure).sum(1, keepdim=True))[:, 0].float()


def _excess(log_ratio: Tensor) -> Tensor:
    return log_ratio.expm1() - log_ratio


def output_metrics(
    reference: TokenScores, model: TokenScores, control: TokenScores | None, tokens: Tokens
) -> OutputMetrics:
    """`control` is a correct quantization, where one was run."""
    kl = model.kl
    agree = (model.top_id == reference.top_id) & kl.isfinite()
    return OutputMetrics(
        tokens=len(kl),
        kl=as_metric(kl.mean().item()),
        top1_agreement=as_metric(agree.float().mean().item()),
        kl_median=as_metric(kl.median().item()),
        kl_p99=as_metric(kl.quantile(0.99).item()),
        kl_standard_error=_standard_error(kl),
        kl_expected=as_metric(control.kl.mean().item()) if control else None,
        kl_expected_standard_error=_standard_error(control.kl) if control else None,
        perplexity_change=perplexity_change(reference.loss, model.loss, tokens),
        perplexity_change_expected=perplexity_change(reference.loss, control.loss, tokens) if control else None,
        perplexity=as_metric(model.perplexity),
        reference_perplexity=as_metric(reference.perplexity),
        worst_tokens=worst_tokens(kl, tokens),
        kl_by_position=list(_by_position(kl.cpu(), tokens)),
        kl_by_prompt=sorted(_by_prompt(kl.cpu(), tokens), key=lambda one: -math.inf if one.kl is None else -one.kl),
        token_kl=list(map(as_metric, kl.tolist())),
        builtin_prompts=tokens.builtin,
        random_ids=tokens.builtin and tokens.tokenizer is None,
    )


def _standard_error(values: Tensor) -> Metric:
    return as_metric(values.std(correction=0).item() / math.sqrt(len(values)))


def perplexity_change(reference_loss: Tensor, loss: Tensor, tokens: Tokens) -> Interval | None:
    """Each token is held against itself, so how hard the text is cancels. None where it is not finite."""
    differences = loss.cpu().double() - reference_loss.cpu().double()
    if len(differences) < 2 or not differences.isfinite().all():
        return None
    counts = [len(ids) - 1 for ids in tokens.sequences]
    rows, offsets = np.repeat(np.arange(len(counts)), counts), np.concatenate([np.arange(count) for count in counts])
    mean, margin = estimate(differences.numpy(), rows, offsets)
    shares = torch.tensor([mean, mean - margin, mean + margin], dtype=torch.float64).expm1()
    figures = [figure for figure in map(as_metric, shares.tolist()) if figure is not None]
    return Interval(*figures) if len(figures) == len(shares) else None


def _by_position(kl: Tensor, tokens: Tokens) -> Iterator[PositionKl]:
    """In ranges that double."""
    positions, start = torch.cat([torch.arange(len(ids)) for ids in tokens.sequences]), 0
    while start <= positions.max():
        stop = min(max(2 * start, 16), int(positions.max()) + 1)
        some = kl[(start <= positions) & (positions < stop)]
        yield PositionKl(start, stop, len(some), as_metric(some.mean().item()))
        start = stop


def _by_prompt(kl: Tensor, tokens: Tokens) -> Iterator[PromptKl]:
    numbers = tokens.prompts or range(1, len(tokens.sequences) + 1)
    for number, ids, some in zip(numbers, tokens.sequences, kl.split(list(map(len, tokens.sequences))), strict=True):
        yield PromptKl(number, tokens.decode(ids[:12]), len(ids), as_metric(some.mean().item()))


def partial_kl(reference: Tensor, other: Tensor, given: Tensor) -> Tensor:
    """[T], from log-probabilities [T, K] of which those `given` count. All other tokens are one more outcome."""
    sides = []
    for logprobs in (reference, other):
        known = logprobs.double().exp() * given
        sides.append(torch.cat([known, 1 - known.sum(1, keepdim=True)], 1).clamp(min=0) + LEAST_SERVED_REST)
    return (sides[0] * (sides[0] / sides[1]).log() - sides[0] + sides[1]).sum(1).float()
