"""How a checkpoint is served. A checkpoint is only ever sound for a deployment."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from workbench.engines.gpus import H100, Gpu
from workbench.errors import WorkbenchError

MAX_TP = 1024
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

    def with_smaller_tp(self) -> Iterator[Deployment]:
        """On as many cards, where the sizes allow it."""
        for tp in (size for size in (16, 8, 4, 2, 1) if size < self.tp):
            yield replace(self, tp=tp, pp=self.pp * (self.tp // tp if self.tp % tp == 0 else 1))

    def step_by_step(self, changes: Iterable[dict[str, Any]]) -> Iterator[Deployment]:
        """Each keeps the changes before it. The last ones give up expert and tensor parallelism."""
        ranks: list[dict[str, Any]] = [
            {"expert_parallel": False},
            {"tp": 1, "dp": 1, "pp": self.pp * self.expert_ranks},
        ]
        last = self
        for change in (*changes, *ranks):
            if (changed := replace(last, **change)) != last:
                yield (last := changed)
