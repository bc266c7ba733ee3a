"""From an engine's forward steps, which mix the tokens of several requests, to whole sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.engines.tracing.trace import ByRank
from workbench.engines.worker.recorder import LOGITS, LOGITS_ROWS


class Step(NamedTuple):
    positions: list[int]  # of each row's token, in its own sequence
    read: Callable[[int | None], ByRank]


@dataclass
class Rows:
    """Where one sequence's tokens were computed."""

    places: list[tuple[int, int]] = field(default_factory=list)  # a step, and a row of it
    prefilled: int = 0


def sequences_in(steps: Sequence[Step]) -> list[Rows]:
    """A token goes on with the sequence whose length is its position; of several, with the one that ran last.

    Raises LookupError for a token whose earlier ones are in no step, as after a hit in the prefix cache.
    """
    found: list[Rows] = []
    by_length: dict[int, list[Rows]] = {}
    for number, step in enumerate(steps):
        for row, position in enumerate(step.positions):
            if position == 0:
                found.append(sequence := Rows())
            else:
                sequence = by_length[position].pop()
            if position == 0 or sequence.places[-1][0] == number:
                sequence.prefilled = position + 1
            sequence.places.append((number, row))
            by_length.setdefault(position + 1, []).append(sequence)
    return found


def gathered(steps: Sequence[Step], places: Sequence[tuple[int, int]], layer: int | None) -> ByRank:
    """Those rows of each tensor. One that some step lacks is left out."""
    read = {number: steps[number].read(layer) for number in sorted({number for number, _ in places})}
    starts, total = {}, 0
    for number in read:
        starts[number], total = total, total + len(steps[number].positions)
    rows = torch.tensor([starts[number] + row for number, row in places])
    tensors: ByRank = {}
    for name, first in next(iter(read.values())).items():
        shapes = {number: [(len(steps[number].positions), one.shape[-1]) for one in first] for number in read}
        if all([one.shape for one in read[number].get(name, ())] == shapes[number] for number in read):
            tensors[name] = [torch.cat([own[name][rank] for own in read.values()])[rows] for rank in range(len(first))]
    return {name: one for name, one in tensors.items() if not name.startswith(LOGITS)} | _logits(read, places)


def _logits(read: dict[int, ByRank], places: Sequence[tuple[int, int]]) -> ByRank:
    tokens = {place: token for token, place in enumerate(places)}
    kept: dict[int, Tensor] = {
        tokens[number, row]: values
        for number, own in read.items()
        if LOGITS in own
        for row, values in zip(own[LOGITS_ROWS][0].tolist(), own[LOGITS][0], strict=True)
        if (number, row) in tokens
    }
    return {LOGITS: [torch.stack(list(kept.values()))], LOGITS_ROWS: [torch.tensor(list(kept))]} if kept else {}
