"""Reads what a `Recorder` left in its folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from workbench.checkpoint.parsing import Json
from workbench.engines.tracing.steps import Rows, Step, gathered, sequences_in
from workbench.engines.tracing.trace import ByRank, Request, Trace, TracedEngine, TracedSequence
from workbench.engines.worker.recorder import LOGITS, file_name
from workbench.errors import WorkbenchError


def recorded_trace(
    request: Request, engine: TracedEngine, batches: list[Json], digests: Callable[[], list[Json]]
) -> Trace:
    """Each batch has a `folder`, the `positions` of each step, and each request's `prompt` number and all its `ids`.

    The prompts of one batch differ so much in length that a sequence's length tells whose it is.
    """
    steps: list[Step] = []
    found: dict[int, tuple[TracedSequence, list[tuple[int, int]]]] = {}
    for batch in batches:
        reader = partial(_read, request.folder / batch["folder"], engine.ranks)
        own = [Step(positions, partial(reader, number)) for number, positions in enumerate(batch["positions"])]
        try:
            computed = sequences_in(own)
        except LookupError:
            computed = []
        for asked in batch["requests"]:
            ids = asked["ids"]
            rows = next((rows for rows in computed if len(ids) - 1 <= len(rows.places) <= len(ids)), None)
            if rows is None and not batch["requests"][1:]:
                rows = _in_order(own, len(ids))
            if rows is None:
                raise WorkbenchError(
                    "The rows and positions that the engine gave its layers are not those of the tokens that it was "
                    "asked for, so it cannot be traced. Speculative decoding and compiled layers do that."
                )
            places = [(len(steps) + number, row) for number, row in rows.places[: len(ids) - 1]]
            prefilled, prompted = min(rows.prefilled, len(places)), len(request.prompts[asked["prompt"]])
            found[asked["prompt"]] = TracedSequence(ids[:-1], prefilled, greedy_from=prompted), places
        steps += own
    sequences, places_of = zip(*(found[number] for number in sorted(found)), strict=True)
    read = partial(gathered, steps, [place for own_places in places_of for place in own_places])
    return Trace("the engine", engine, list(sequences), request.layers, read, digests)


def _in_order(steps: list[Step], length: int) -> Rows | None:
    """A lone request's rows, whatever positions they were given. Wrong ones then show in RoPE."""
    places = [(number, row) for number, step in enumerate(steps) for row in range(len(step.positions))]
    prefilled = sum(len(step.positions) for number, step in enumerate(steps) if step.positions[1:] or not number)
    return Rows(places, prefilled) if length - 1 <= len(places) <= length else None


def _read(folder: Path, ranks: int, step: int, layer: int | None) -> ByRank:
    paths = [folder / file_name(step, layer, rank) for rank in range(ranks)]
    files = [load_file(path) if path.exists() else {} for path in paths]
    shared = {name: [file[name] for file in files] for name in files[0] if all(name in file for file in files)}
    return shared | {name: [tensor] for name, tensor in files[0].items() if name.startswith(LOGITS)}
