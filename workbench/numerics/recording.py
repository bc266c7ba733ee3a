"""A reference's log-probabilities in a small file, so that KL needs no BF16 weights.

Each position keeps a priority sample of the vocabulary: every id above a threshold, and each other one with a chance in
proportion to its probability. KL is exact over the first kind, and estimated without bias over the rest.
Letters: T tokens, K ids kept.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from workbench.checkpoint.sources import RECORDING_FORMAT, is_marked_as_recording
from workbench.errors import WorkbenchError
from workbench.numerics.scorer import TOKENS_AT_ONCE, LogitSource, TokenScores
from workbench.numerics.text import Tokenizer, Tokens

VERSION = "1"
KEPT = 256
_LEAST_REST = 1e-5  # below this, float32 log-probabilities cannot tell what is left of 1


@dataclass(frozen=True)
class Recording:
    name: str
    tokens: Tokens
    ids: Tensor  # [T, K]
    logprobs: Tensor  # [T, K]
    threshold: Tensor  # [T], as a log-probability
    loss: Tensor
    vocabulary: int
    digest: str  # of the reference's weights
    fp8_kl: float  # what block FP8 costs this model on these tokens; NaN if that is not known

    @property
    def own_scores(self) -> TokenScores:
        top = self.ids.gather(1, self.logprobs.argmax(1, keepdim=True))[:, 0]
        return TokenScores(torch.zeros(len(top)), top, self.loss)

    def kl(self, logprobs: Tensor) -> Tensor:
        """[T], from another model's log-probabilities of the same ids."""
        own, other, threshold = self.logprobs.double(), logprobs.double(), self.threshold.double()[:, None]
        sure = own >= threshold
        rest, other_rest = (
            (1 - (side.exp() * sure).sum(1, keepdim=True)).clamp(min=0) + _LEAST_REST for side in (own, other)
        )
        shift = (other_rest / rest).log()
        # As r − 1 − log r, whose terms are never negative, a sum has far less noise than as −log r.
        exact = (own.exp() * _excess(other - own) * sure).sum(1, keepdim=True) + rest * _excess(shift)
        bounded = (other - own - shift).minimum((rest.log() - threshold).clamp(min=0) + 1)
        return (exact + (threshold.exp() * _excess(bounded) * ~sure).sum(1, keepdim=True))[:, 0].float()

    def to_bytes(self) -> bytes:
        tokens = self.tokens
        tensors = {
            "tokens": torch.tensor([id for ids in tokens.sequences for id in ids], dtype=torch.int32),
            "lengths": torch.tensor(list(map(len, tokens.sequences)), dtype=torch.int32),
            "prompts": torch.tensor(tokens.prompts, dtype=torch.int32),
            "ids": self.ids.int(),
            **{name: getattr(self, name).contiguous() for name in ("logprobs", "threshold", "loss")},
        }
        facts = {"vocabulary": self.vocabulary, "digest": self.digest, "fp8_kl": self.fp8_kl}
        return save(
            tensors, {"format": RECORDING_FORMAT, "version": VERSION} | {key: str(fact) for key, fact in facts.items()}
        )


def _excess(log_ratio: Tensor) -> Tensor:
    return log_ratio.expm1() - log_ratio


def sample_vocabulary(source: LogitSource, count: int, vocabulary: list[tuple[int, int]]) -> tuple[Tensor, ...]:
    """Ids, log-probabilities and thresholds. An id's priority is its probability over a uniform random number."""
    draw, parts = torch.Generator().manual_seed(0), []
    for start in range(0, count, TOKENS_AT_ONCE):
        rows, size = slice(start, start + TOKENS_AT_ONCE), min(TOKENS_AT_ONCE, count - start)
        priorities, logits = torch.full((2, size, 1), -math.inf)
        ids, total = torch.zeros(size, 1, dtype=torch.int64), logits.clone()
        for first, last in vocabulary:
            some = source(rows, (first, last)).cpu()
            total = torch.logaddexp(total, some.logsumexp(1, keepdim=True))
            every = torch.cat([priorities, some + torch.empty_like(some).exponential_(generator=draw)], 1)
            priorities, at = every.topk(min(KEPT + 1, every.shape[1]))
            logits = torch.cat([logits, some], 1).gather(1, at)
            ids = torch.cat([ids, torch.arange(first, last).expand(size, -1)], 1).gather(1, at)
        parts.append((ids[:, :-1], logits[:, :-1] - total, priorities[:, -1] - total[:, 0]))
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def is_recording(path: Path) -> bool:
    """Also a damaged one, unless it lies in a checkpoint's folder."""
    return path.is_file() and (is_marked_as_recording(path) or not path.with_name("config.json").exists())


def read_recording(path: Path, tokenizer: Tokenizer | None) -> Recording:
    try:
        with safe_open(path, "pt") as file:
            facts, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if facts.get("format") != RECORDING_FORMAT:
            raise ValueError("it is another kind of safetensors file")
        if facts["version"] != VERSION:
            raise WorkbenchError(f"{path} is not a recording of version {VERSION}. A newer fp8-workbench may read it.")
        sequences = [ids.tolist() for ids in tensors["tokens"].split(tensors["lengths"].tolist())]
        tokens = Tokens(
            sequences,
            tokenizer,
            ("The recording sets the tokens, so --tokens has no effect.",),
            tuple(tensors["prompts"].tolist()),
        )
        ids, logprobs, threshold, loss = (tensors[name] for name in ("ids", "logprobs", "threshold", "loss"))
        vocabulary, every = int(facts["vocabulary"]), torch.cat([ids.flatten(), tensors["tokens"]])
        fits = ids.shape == logprobs.shape and len(ids) == len(threshold) == tokens.count
        if not (fits and 0 <= every.min() <= every.max() < vocabulary):
            raise ValueError("its tensors do not fit one another")
        facts_after = vocabulary, facts["digest"], float(facts["fp8_kl"])
        return Recording(str(path), tokens, ids.long(), logprobs, threshold, loss, *facts_after)
    except (SafetensorError, OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise WorkbenchError(f"{path} is neither a checkpoint nor a sound file from `record`: {error}.") from None
