"""How a checkpoint is served. A checkpoint is only ever sound for a deployment."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from workbench.engines.gpus import H100, Gpu
from workbench.errors import WorkbenchError

MAX_TP = 1024
_COUNT = re.compile(r"(\d{1,9}(?:\.\d+)?)([kKmM]?)")
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Deployment:
    engine: str
    version: str | None  # auto, rules, a release, or the path of a Python; None is the first one installed
    gpu: Gpu = H100
    gpu_source: str = "default"  # given, present or default
    tp: int = 1
    pp: int = 1
    dp: int = 1
    expert_parallel: bool = False
    quantization: str = ""  # asked for at launch
    kv_cache_dtype: str = "auto"
    flags: Pairs = ()  # the others that choose kernels, by the engine's names
    variables: Pairs = ()  # and the environment variables that do
    length: int = 0  # the context length that is asked for, where the engine holds it to the model's own
    other_words: tuple[str, ...] = ()  # the rest of the line that can hold no secret, for a corrected line
    unfollowed: tuple[str, ...] = ()  # flags and variables that may matter and are not followed, less any secret
    overrides: str = ""  # of the config's keys, as JSON
    hide_modules_to_not_convert: bool = False  # a what-if: the engine does not read that list

    def __post_init__(self) -> None:
        for kind, size in (("tensor", self.tp), ("pipeline", self.pp), ("data", self.dp)):
            if not 1 <= size <= MAX_TP:
                raise WorkbenchError(f"The {kind}-parallel size must be from 1 to {MAX_TP}, not {size}.")

    @property
    def expert_ranks(self) -> int:
        """The ranks that share a layer's experts: whole ones under expert parallelism, and otherwise slices."""
        return self.tp * self.dp

    def flag(self, name: str) -> str:
        return dict(self.flags).get(name, "auto")

    @property
    def cards(self) -> int:
        return self.expert_ranks * self.pp

    def with_smaller_tp(self) -> Iterator[Deployment]:
        for tp in (size for size in (16, 8, 4, 2, 1) if size < self.tp):
            yield replace(self, tp=tp, expert_parallel=self.expert_parallel and tp * self.dp > 1)

    def with_more_cards(self) -> Iterator[Deployment]:
        """Tensor parallelism up to one machine's eight cards, and pipeline stages."""
        for tp in (self.tp, *(size for size in (2, 4, 8) if size > self.tp)):
            for pp in (self.pp, *(size for size in (2, 4, 8, 16) if size > self.pp)):
                yield replace(self, tp=tp, pp=pp)
                if tp > 1 and not self.expert_parallel:
                    yield replace(self, tp=tp, pp=pp, expert_parallel=True)

    def within_layers(self, count: int) -> Deployment:
        """With no pipeline stage that would be empty. A count of 0 is not known."""
        return replace(self, pp=min(self.pp, count or self.pp))

    def with_flag(self, name: str, value: str) -> Deployment:
        return replace(self, flags=tuple((dict(self.flags) | {name: value}).items()))

    def with_variable(self, name: str, value: str) -> Deployment:
        return replace(self, variables=tuple((dict(self.variables) | {name: value}).items()))

    def number_after(self, flag: str) -> int | None:
        """Of a flag among `other_words`."""
        values = [value for word, value in pairwise(self.other_words) if word == flag]
        return read_count(values[-1]) if values else None

    def with_words(self, *words: str, without: Collection[str] = ()) -> Deployment:
        """These flags take the place of their own, and of those in `without`, among `other_words`."""
        gone, kept, keeps = {*without, *words}, [], True
        for word in self.other_words:
            keeps = word not in gone if word.startswith("--") else keeps
            kept += [word] if keeps else []
        return replace(self, other_words=(*kept, *words))

    def on_one_rank(self) -> Iterator[Deployment]:
        """Without expert parallelism, and then with the cards in a pipeline."""
        if self.expert_ranks > 1:
            if self.expert_parallel:
                yield replace(self, expert_parallel=False)
            yield replace(self, expert_parallel=False, tp=1, dp=1, pp=self.pp * self.expert_ranks)

    def step_by_step(self, steps: Iterable[Step]) -> Iterator[Deployment]:
        """Each keeps the changes before it."""
        last = self
        for step in steps:
            for changed in step(last):
                yield (last := changed)


Step = Callable[[Deployment], Iterable[Deployment]]  # turns something off, and gives nothing where that is not in use


def read_count(text: str) -> int | None:
    """Such as 8192, 8k or 8K."""
    match = _COUNT.fullmatch(text)
    return int(float(match[1]) * _UNITS[match[2]]) if match else None
