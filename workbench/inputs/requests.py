"""Continuations whose log-likelihood is wanted, and the sequences that give them."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple


class Request(NamedTuple):
    sequence: int  # the last tokens of that one predict the continuation
    continuation: tuple[int, ...]


class Answer(NamedTuple):
    loglikelihood: float
    is_greedy: bool


class Requests:
    """Those that differ only in their last token share a sequence. Ids are packed, since there are millions."""

    def __init__(self, window: int) -> None:
        self.window, self.cut, self.largest_id = window, 0, 0
        self.all: list[Request] = []
        self.sequences: list[Sequence[int]] = []
        self._numbers: dict[bytes, int] = {}

    def add(self, context: list[int], continuation: list[int]) -> None:
        """What is longer than the window loses its start, as in lm-eval."""
        ids = context + continuation
        packed = array("i", ids[-self.window - 1 : -1]).tobytes()
        if (number := self._numbers.setdefault(packed, len(self.sequences))) == len(self.sequences):
            self.sequences.append(memoryview(packed).cast("i"))
        self.all.append(Request(number, tuple(continuation)))
        self.cut += len(ids) > self.window + 1
        self.largest_id = max(self.largest_id, *ids)

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences))
