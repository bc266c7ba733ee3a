"""KL, top-token agreement and perplexity, taken over slices of the vocabulary so that no logits are ever whole."""

import math

import torch
from torch import Tensor

from workbench.checkpoint.catalog import FINAL_NORM
from workbench.formats.weight import Weight, row_tiles
from workbench.numerics.expected_error import WeightErrors
from workbench.numerics.layer import linear
from workbench.numerics.layer_comparison import Streams, worst_tokens
from workbench.numerics.meta_model import MetaModel
from workbench.numerics.pair import ModelPair
from workbench.numerics.records import OutputFigures, figure
from workbench.numerics.runtime import Runtime
from workbench.numerics.text import Tokens

TOKENS_AT_ONCE = 1024


class _Softmax:
    """Running figures of one stream's logits, per token."""

    def __init__(self, normed: Tensor, targets: Tensor) -> None:
        self.normed, self._targets = normed, targets
        self.log_total, self.best = (torch.full(targets.shape, -math.inf, device=normed.device) for _ in range(2))
        self.top, self.target_logit = torch.zeros_like(targets), torch.zeros_like(self.best)
        self.gap = torch.zeros_like(self.best)  # the mean of (reference logit − own logit) under the reference

    def add(self, logits: Tensor, first_id: int, rows: slice) -> None:
        self.log_total[rows] = torch.logaddexp(self.log_total[rows], logits.logsumexp(-1))
        best, top = logits.max(-1)
        self.top[rows] = torch.where(best > self.best[rows], top + first_id, self.top[rows])
        self.best[rows] = torch.maximum(best, self.best[rows])
        column = self._targets[rows] - first_id
        inside = column.clamp(0, logits.shape[-1] - 1)
        self.target_logit[rows] += torch.where(column == inside, logits.gather(1, inside[:, None])[:, 0], 0)

    def kl_from(self, reference: "_Softmax") -> Tensor:
        return (self.gap - reference.log_total + self.log_total).clamp(min=0)

    def perplexity(self) -> float:
        return (self.log_total - self.target_logit)[self._targets >= 0].mean().exp().item()


def measure_output(
    pair: ModelPair,
    meta_model: MetaModel,
    streams: Streams,
    tokens: Tokens,
    runtime: Runtime,
    weight_errors: WeightErrors,
) -> OutputFigures:
    targets = torch.tensor([id for ids in tokens.sequences for id in (*ids[1:], -1)], device=runtime.device)
    wanted = _Softmax(meta_model.final_norm(pair.reference, streams.reference), targets)
    others = [_Softmax(meta_model.final_norm(pair.model, streams.fp8), targets)]
    if streams.control is not None:
        others.append(_Softmax(meta_model.final_norm(pair.reference, streams.control), targets))
    weight_errors.add(FINAL_NORM, *(weight.to(runtime.device) for weight in pair.read(FINAL_NORM)))
    key, reference_key = meta_model.head_key(pair.model), meta_model.head_key(pair.reference)

    def read(ids: tuple[int, int]) -> list[Weight]:
        return [pair.model.read(key, ids), pair.reference.read(reference_key, ids)]

    for (first_id, _), (head, given) in runtime.read_ahead(row_tiles(pair.model.slots[key].shape), read):
        weight_errors.add(key, head, given)
        reference_head = Weight(given.bf16())
        for start in range(0, len(targets), TOKENS_AT_ONCE):
            rows = slice(start, start + TOKENS_AT_ONCE)
            before = wanted.log_total[rows].clone()
            logits = (linear(wanted.normed[rows], reference_head) / meta_model.logits_divisor).float()
            wanted.add(logits, first_id, rows)
            shares = (logits - wanted.log_total[rows, None]).exp_()
            kept = (before - wanted.log_total[rows]).exp()
            for stream, weight in zip(others, (head, reference_head), strict=False):
                own = (linear(stream.normed[rows], weight) / meta_model.logits_divisor).float()
                stream.add(own, first_id, rows)
                stream.gap[rows] = stream.gap[rows] * kept + own.neg_().add_(logits).mul_(shares).sum(-1)

    got = others[0]
    kl = got.kl_from(wanted)
    agree = (got.top == wanted.top) & kl.isfinite()
    return OutputFigures(
        tokens=len(kl),
        kl=figure(kl.mean().item()),
        top1_agreement=figure(agree.float().mean().item()),
        kl_median=figure(kl.median().item()),
        kl_p99=figure(kl.quantile(0.99).item()),
        kl_standard_error=figure(kl.std(correction=0).item() / math.sqrt(len(kl))),
        kl_expected=figure(others[-1].kl_from(wanted).mean().item()),
        perplexity=figure(got.perplexity()),
        reference_perplexity=figure(wanted.perplexity()),
        worst_tokens=worst_tokens(kl, tokens),
    )
