"""The rollouts that are run. Letters: T tokens that are run, S those that are scored, K experts a token."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.inputs.rollouts.rows import Array, Rollout
from workbench.inputs.tokens import Tokens


class Reservoir:
    """A seeded sample of rows that holds about `tokens`, however many rows pass."""

    def __init__(self, tokens: int) -> None:
        self._most, self._held, self._draw = tokens, 0, random.Random(0)
        self._heap: list[tuple[float, int, Rollout]] = []
        self.too_long = 0  # rows whose prompt alone takes all the tokens

    def add(self, row: Rollout) -> None:
        if len(row.ids) > self._most and not len((row := row.first(self._most)).offsets):
            self.too_long += 1
            return
        heapq.heappush(self._heap, (self._draw.random(), row.number, row))
        self._held += len(row.ids)
        while self._held - len(self._heap[0][2].ids) >= self._most:
            self._held -= len(heapq.heappop(self._heap)[2].ids)

    def rows(self) -> list[Rollout]:
        """The last one is cut to fit."""
        rows = [row for _, _, row in sorted(self._heap, reverse=True)]
        starts = accumulate((len(row.ids) for row in rows), initial=0)
        cut = (row.first(self._most - start) for row, start in zip(rows, starts, strict=False))
        return [row for row in cut if len(row.offsets)]


@dataclass(frozen=True, eq=False)
class Sample:
    rows: list[Rollout]  # longest first. Everything per token is in this order

    @staticmethod
    def of(rows: Sequence[Rollout]) -> Sample:
        return Sample(sorted(rows, key=lambda row: (-len(row.ids), row.number)))

    @cached_property
    def tokens(self) -> Tokens:
        """A row's last token predicts nothing."""
        return Tokens([row.ids[:-1].tolist() for row in self.rows], None)

    @cached_property
    def positions(self) -> Tensor:
        """[S]: among all tokens, the one that predicts each that is scored."""
        starts = torch.tensor(list(accumulate(map(len, self.tokens.sequences), initial=0)))
        return starts[self.row] + self._joined(lambda row: row.offsets + row.prompt_length - 1)

    @cached_property
    def ids(self) -> Tensor:
        return self._joined(lambda row: row.ids[row.offsets + row.prompt_length])

    @cached_property
    def row(self) -> Tensor:
        """[S]: each one's place in `rows`."""
        return torch.arange(len(self.rows)).repeat_interleave(torch.tensor([len(row.offsets) for row in self.rows]))

    @cached_property
    def offsets(self) -> Tensor:
        return self._joined(lambda row: row.offsets)

    @cached_property
    def rollout(self) -> Tensor:
        return self._joined(lambda row: row.rollout)

    @cached_property
    def trainer(self) -> Tensor | None:
        given = [row.trainer for row in self.rows if row.trainer is not None]
        return torch.from_numpy(np.concatenate(given)) if given else None

    def temperatures(self, default: float) -> Tensor:
        """[S]. Engines give a greedy choice's log-probability unscaled."""
        stated = [default if row.temperature is None else row.temperature for row in self.rows]
        return torch.tensor([one or 1.0 for one in stated])[self.row]

    def routing(self, layers: Sequence[int], layer_count: int, shape: tuple[int, int]) -> dict[int, Tensor]:
        """By layer, [T, K], with -1 where none was recorded. `layers` have experts; `shape` is their number and K."""
        if not layers or all(row.routing is None for row in self.rows):
            return {}
        (experts, k), by_row = shape, []
        for row in self.rows:
            by_row.append(own := np.full((len(row.ids) - 1, len(layers), k), -1))
            if (given := row.routing) is None:
                continue
            if given.shape[1:] not in ((layer_count, k), (len(layers), k)) or given.max() >= experts:
                raise WorkbenchError(
                    f"{row.where}: its routing has {given.shape[1]} layers of {given.shape[2]} ids, up to "
                    f"{given.max()}. The model has {layer_count} layers, and chooses {k} of {experts} experts."
                )
            own[:] = given[: len(own), list(layers) if given.shape[1] == layer_count else slice(None)]
            own[(own < 0).any(2) | ((own == 0).all(2) & (k > 1))] = -1  # engines leave zeros where they record none
        return dict(zip(layers, torch.from_numpy(np.concatenate(by_row)).unbind(1), strict=True))

    def places(self, scored: Sequence[int]) -> str:
        """Of the first few of these tokens, in words."""
        first = (f"row {self.rows[self.row[at]].number:,}, token {int(self.offsets[at]) + 1:,}" for at in scored[:4])
        return "; ".join(first) + ("; …" if scored[4:] else "")

    def part(self, order: Sequence[int], scored: int) -> Sample:
        """The first `scored` tokens of the rows at these places."""
        rows: list[Rollout] = []
        for row in (self.rows[at] for at in order):
            if scored > 0:
                rows.append(row.first(row.prompt_length + int(row.offsets[:scored][-1]) + 1))
                scored -= len(row.offsets)
        return Sample.of(rows)

    def _joined(self, column: Callable[[Rollout], Array]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(map(column, self.rows))))
