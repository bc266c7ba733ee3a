"""Reads what a `Recorder` left in its folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from workbench.checkpoint.parsing import Json
from workbench.engines.tracing.steps import Step, gathered, sequences_in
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
            if rows is None:
                raise WorkbenchError(
                    "The engine did not run every token through the hooks on its layers, so it cannot be traced. "
                    "Start it in eager mode, with no speculative decoding."
                )
            places = [(len(steps) + number, row) for number, row in rows.places[: len(ids) - 1]]
            found[asked["prompt"]] = TracedSequence(ids[:-1], min(rows.prefilled, len(places))), places
        steps += own
    sequences, places_of = zip(*(found[number] for number in sorted(found)), strict=True)
    read = partial(gathered, steps, [place for own_places in places_of for place in own_places])
    return Trace("the engine", engine, list(sequences), request.layers, read, digests)


def _read(folder: Path, ranks: int, step: int, layer: int | None) -> ByRank:
    paths = [folder / file_name(step, layer, rank) for rank in range(ranks)]
    files = [load_file(path) if path.exists() else {} for path in paths]
    shared = {name: [file[name] for file in files] for name in files[0] if all(name in file for file in files)}
    return shared | {name: [tensor] for name, tensor in files[0].items() if name.startswith(LOGITS)}
