"""One pass over the rollouts: it checks every row, sums their figures and draws the sample."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.checkpoint.folder import GENERATION_CONFIG
from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.finding import counted
from workbench.errors import WorkbenchError
from workbench.inputs.rollouts.files import RolloutReader
from workbench.inputs.rollouts.rows import Rollout
from workbench.inputs.rollouts.sample import Reservoir, Sample
from workbench.measure.rollouts.gap import GapMeter
from workbench.measure.rollouts.records import RolloutGap
from workbench.measure.rollouts.standouts import Standouts
from workbench.progress import Progress

_COPIED = "The trainer's log-probabilities are a copy of the rollouts', so the trainer's were emulated."


@dataclass(frozen=True)
class Read:
    sample: Sample
    rows: int
    all_rows: RolloutGap | None  # if they have the trainer's log-probabilities, and the sample is only a part
    notes: list[str]
    unjudged: list[int]  # rows that stand out, and did not fit beside the sample


def read_rollouts(source: Any, model: Checkpoint, tokens: int, cap: float, progress: Progress) -> Read:
    reader = RolloutReader(source, model.size("vocab_size"), set(_padding(model)))
    reservoir, meter, standouts, first = Reservoir(tokens), GapMeter(cap), Standouts(), None
    count = empty = scored = 0
    differs = has_values = False
    for count, row in enumerate(reader, 1):
        if count % 1000 == 1:
            progress(f"Reading the rollouts, from row {count:,}", 0, 0)
        if not len(row.offsets):
            empty += 1
            continue
        first = first or row
        if (row.trainer is None) != (first.trainer is None):
            has, lacks = (first, row) if row.trainer is None else (row, first)
            raise WorkbenchError(f"{lacks.where} lacks the trainer's log-probabilities, which row {has.number} has.")
        if row.trainer is not None:
            meter.add(row.trainer - row.rollout, row.offsets)
            differs |= not np.array_equal(row.trainer, row.rollout)
        has_values, scored = has_values or bool(row.rollout.any()), scored + len(row.offsets)
        reservoir.add(row)
        standouts.add(row)
    if first is None:
        raise WorkbenchError(f"{reader.name}: there is no response token to score, in {counted(count, 'row')}.")
    if not has_values:
        raise WorkbenchError(f"{reader.name}: every log-probability of the rollouts is 0, so none was recorded.")
    if not (rows := reservoir.rows()):
        raise WorkbenchError(f"{reader.name}: every prompt is longer than --tokens {tokens}. Raise that.")
    added, unjudged = _beside(rows, standouts.rows(), tokens)
    every = list(({row.number: row for row in rows} | added).values())
    sample = Sample.of(every if differs else [replace(row, trainer=None) for row in every])
    notes = [
        *_sampling_notes(rows, count - empty, scored, tokens, reservoir.too_long),
        f"Also run, since their gap stands out: rows {', '.join(map(str, sorted(added)))}." if added else "",
        f"{counted(empty, 'row')} had no token to score." if empty else "",
        f"Not read, as no known column: `{'`, `'.join(sorted(reader.unread))[:200]}`." if reader.unread else "",
        _COPIED if first.trainer is not None and not differs else "",
    ]
    all_rows = meter.gap() if differs and len(sample.ids) < scored else None
    return Read(sample, count, all_rows, list(filter(None, notes)), unjudged)


def _beside(drawn: list[Rollout], standouts: list[Rollout], tokens: int) -> tuple[dict[int, Rollout], list[int]]:
    """By number, those that are added to the sample, for as many tokens again; and those that do not fit."""
    lengths, added, left = {row.number: len(row.ids) for row in drawn}, {}, []
    for row in (row for row in standouts if lengths.get(row.number) != len(row.ids)):
        if len(row.ids) <= tokens:
            added[row.number], tokens = row, tokens - len(row.ids)
        else:
            left.append(row.number)
    return added, left


def _sampling_notes(rows: list[Rollout], count: int, scored: int, tokens: int, too_long: int) -> Iterator[str]:
    if (used := sum(len(row.offsets) for row in rows)) < scored:
        yield (
            f"--tokens {tokens} covered a random {len(rows):,} of {count:,} rows, with their prompts: "
            f"{used:,} of {scored:,} response tokens. The last row may be cut short."
        )
    if too_long:
        yield f"{counted(too_long, 'row')} could not be drawn, with a prompt longer than --tokens."


def _padding(model: Checkpoint) -> Iterable[int]:
    for config in (model.text_config, model.read_settings(GENERATION_CONFIG)):
        for stated in (config.get("pad_token_id"), config.get("eos_token_id")):
            yield from (id for id in (stated if isinstance(stated, list) else [stated]) if isinstance(id, int))
