"""A running server as a runner."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from workbench.engines.completions import IdOf, Request, Row, Scored
from workbench.engines.server import Server
from workbench.inputs.tokens import Tokens
from workbench.progress import Progress
from workbench.runners.runner import TOP_LOGPROBS, Runner, Tensors
from workbench.thresholds import LEAST_TOP_MASS, MOST_TOP_MASS

DECODING_PROMPT = 16  # tokens
DECODING_SHARE, FEWEST_DECODED, MOST_DECODED = 16, 4, 64  # one token is decoded for so many that are prefilled


def id_finder(tokens: Tokens) -> IdOf:
    return tokens.tokenizer.single_id if tokens.tokenizer else lambda text: None


class ServerRunner(Runner[None]):
    """Its tokens are those that it was given, and those that it continued them with."""

    gives = (TOP_LOGPROBS,)

    def __init__(self, scored: Sequence[Scored], vocabulary: int) -> None:
        self.scored, self._vocabulary = scored, vocabulary
        self._longest_first = sorted(enumerate(scored), key=lambda pair: -len(pair[1].ids))
        self.tokens = Tokens([one.ids for _, one in self._longest_first], None)

    @staticmethod
    def ask(server: Server, tokens: Tokens, vocabulary: int, progress: Progress) -> ServerRunner:
        """One request at a time: each prompt, and last a continuation."""
        requests = [Request(ids, echo=True) for ids in tokens.sequences if len(ids) > 1]
        count = min(max(tokens.count // DECODING_SHARE, FEWEST_DECODED), MOST_DECODED)
        requests.append(Request(requests[0].prompt[:DECODING_PROMPT], count + 1))
        scored = []
        for done, request in enumerate(requests):
            progress("Asking the server", done, len(requests))
            scored.append(server.complete(request, id_finder(tokens)))
        return ServerRunner(scored, vocabulary)

    def top_logprobs(self) -> Tensors:
        """Also which were `given`, and each row's `token`, whether that was `decoded`, and its `answer` in `scored`."""
        numbers, scored = [number for number, _ in self._longest_first], [one for _, one in self._longest_first]
        rows: list[Row] = [row for one in scored for row in (*one.logprobs, {})]
        rows = [{id: value for id, value in row.items() if 0 <= id < self._vocabulary} for row in rows]
        width = max(map(len, rows))
        return {
            "ids": torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=torch.long),
            "logprobs": torch.tensor([[*row.values(), *[0.0] * (width - len(row))] for row in rows]),
            "given": torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None],
            "token": torch.tensor([id for one in scored for id in one.ids]),
            # The first token of a continuation still comes from its prefill.
            "decoded": torch.cat([torch.arange(len(one.ids)) >= len(one.prompt) for one in scored]),
            "answer": torch.tensor(numbers).repeat_interleave(torch.tensor([len(one.ids) for one in scored])),
        }

    def first_tokens(self, count: int) -> ServerRunner:
        """Of the prompts that it scored."""
        kept = []
        for one in self.scored:
            if count > 1 and one.logprobs and one.logprobs[0]:
                kept.append(Scored(ids := one.prompt[:count], one.logprobs[: len(ids) - 1]))
                count -= len(ids)
        return ServerRunner(kept, self._vocabulary)

    @property
    def may_give_logits(self) -> bool:
        """Log-probabilities sum to 1 at most, and the likeliest tokens have a fair share of that."""
        rows = [
            (row, at >= len(one.logprobs) - one.made)
            for one in self.scored
            for at, row in enumerate(one.logprobs)
            if row
        ]
        mass = torch.tensor([sum(math.exp(min(value, 1)) for value in row.values()) for row, _ in rows])
        with_top = mass[[at for at, (row, _) in enumerate(rows) if len(row) > 1]]
        greedy = mass[[at for at, (_, made) in enumerate(rows) if made]]
        too_little = with_top.median() < LEAST_TOP_MASS or (greedy < 0.5 / self._vocabulary).any()
        return bool((mass > MOST_TOP_MASS).any() or too_little)
