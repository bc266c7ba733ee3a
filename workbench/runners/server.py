"""A running server as a runner."""

from __future__ import annotations

import math

import torch

from workbench.engines.server import Scored, Server
from workbench.inputs.tokens import Tokens
from workbench.progress import Progress
from workbench.runners.runner import TOP_LOGPROBS, Runner, Tensors
from workbench.thresholds import LEAST_TOP_MASS, MOST_TOP_MASS

DECODING_PROMPT = 16  # tokens
DECODING_SHARE, FEWEST_DECODED, MOST_DECODED = 16, 4, 64  # one token is decoded for so many that are prefilled


class ServerRunner(Runner[None]):
    """Its tokens are those that it was given, and one sequence that it continued."""

    gives = (TOP_LOGPROBS,)

    def __init__(self, scored: list[Scored], vocabulary: int) -> None:
        self.scored, self._vocabulary = scored, vocabulary
        self._longest_first = sorted(scored, key=lambda one: -len(one.ids))
        self.tokens = Tokens([one.ids for one in self._longest_first], None)

    @staticmethod
    def ask(server: Server, tokens: Tokens, vocabulary: int, progress: Progress) -> ServerRunner:
        scored = []
        for done, ids in enumerate(sequences := [ids for ids in tokens.sequences if len(ids) > 1]):
            progress("Asking the server", done, len(sequences) + 1)
            scored.append(server.prefill(ids))
        count = min(max(tokens.count // DECODING_SHARE, FEWEST_DECODED), MOST_DECODED)
        id_of = tokens.tokenizer.single_id if tokens.tokenizer else lambda text: None
        return ServerRunner([*scored, server.decode(sequences[0][:DECODING_PROMPT], count + 1, id_of)], vocabulary)

    def top_logprobs(self) -> Tensors:
        """Also which of them were `given`, each row's `token`, and whether that was `decoded`."""
        scored = self._longest_first
        rows = [row for one in scored for row in (*[{}] * (one.first - 1), *one.logprobs, {})]
        rows = [{id: value for id, value in row.items() if 0 <= id < self._vocabulary} for row in rows]
        width = max(map(len, rows))
        return {
            "ids": torch.tensor([[*row, *[0] * (width - len(row))] for row in rows]),
            "logprobs": torch.tensor([[*row.values(), *[0.0] * (width - len(row))] for row in rows]),
            "given": torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None],
            "token": torch.tensor([id for one in scored for id in one.ids]),
            # The first token of a continuation still comes from its prefill.
            "decoded": torch.tensor([1 < one.first <= at for one in scored for at in range(len(one.ids))]),
        }

    def first_tokens(self, count: int) -> ServerRunner:
        """Of its prefills."""
        kept = []
        for one in self.scored[:-1]:
            if count > 1:
                kept.append(Scored(one.ids[:count], 1, one.logprobs[: count - 1]))
            count -= len(one.ids)
        return ServerRunner(kept, self._vocabulary)

    @property
    def may_give_logits(self) -> bool:
        """Log-probabilities sum to 1 at most, and the likeliest tokens have a fair share of that."""
        rows = [(row, one.first > 1) for one in self.scored for row in one.logprobs]
        mass = torch.tensor([sum(math.exp(min(value, 1)) for value in row.values()) for row, _ in rows])
        with_top = mass[[at for at, (row, _) in enumerate(rows) if len(row) > 1]]
        greedy = mass[[at for at, (_, decoded) in enumerate(rows) if decoded]]
        too_little = with_top.median() < LEAST_TOP_MASS or (greedy < 0.5 / self._vocabulary).any()
        return bool((mass > MOST_TOP_MASS).any() or too_little)
