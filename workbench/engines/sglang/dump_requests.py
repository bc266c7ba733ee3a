"""Which request and position each row of a dumped forward pass belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from workbench.engines.sglang.dump_files import File, read_file, read_tensor
from workbench.errors import WorkbenchError

FIELDS = "input_ids", "seq_lens", "positions", "req_pool_indices"
_REQUEST_IDS = "rids"


class Batch(NamedTuple):
    ids: list[int]  # of each row, padding included
    positions: list[int]
    requests: list[tuple[str, range]]  # each one's name and rows


@dataclass
class Computed:
    """One request's tokens."""

    ids: list[int] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)  # a step, and a row of it
    prefilled: int = 0


def read_batch(files: Sequence[File]) -> Batch:
    """From one pass's files, which have all the `FIELDS`. The model's own come first, and its modules repeat some."""
    first = {file.name: file for file in reversed(files)}
    ids, lengths, positions, slots = (_integers(first[name]) for name in FIELDS)
    names = read_file(first[_REQUEST_IDS])[0] if _REQUEST_IDS in first else slots
    if not isinstance(names, list) or not len(names) == len(slots) == len(lengths) or len(ids) != len(positions):
        raise _unfollowed(files[0].path.parent)
    requests, row = [], 0
    for name, length in zip(names, lengths, strict=True):
        count = length - positions[row] if row < len(positions) else 0
        if not 0 < count <= len(ids) - row or positions[row : row + count] != list(range(length - count, length)):
            raise _unfollowed(files[0].path.parent)
        requests.append((str(name), range(row, row + count)))
        row += count
    return Batch(ids, positions, requests)


def computed_requests(batches: Sequence[Batch], folder: Path) -> tuple[list[Computed], int]:
    """Those that are there from their first token, and the number of the others, whose prefix came from the cache."""
    found: list[Computed] = []
    running: dict[str, Computed] = {}
    cached = set()
    for step, batch in enumerate(batches):
        for name, rows in batch.requests:
            if (start := batch.positions[rows.start]) == 0:
                found.append(Computed())
                running[name] = found[-1]
            if name in running and start < len(running[name].ids):
                raise _unfollowed(folder)
            if name not in running or start > len(running[name].ids):
                running.pop(name, None)
                cached.add(name)
                continue
            request = running[name]
            request.ids += batch.ids[rows.start : rows.stop]
            request.places += [(step, row) for row in rows]
            if start == 0 or len(rows) > 1:
                request.prefilled = len(request.ids)
    return found, len(cached)


def _integers(file: File) -> list[int]:
    tensor = read_tensor(file)
    if tensor is not None and tensor.ndim == 1 and tensor.dtype in (torch.int32, torch.int64):
        return tensor.tolist()
    raise WorkbenchError(f"{file.path} does not hold a list of integers, as SGLang's `{file.name}` is.")


def _unfollowed(folder: Path) -> WorkbenchError:
    return WorkbenchError(
        f"In {folder}, the positions of the tokens do not fit the lengths of their requests. "
        "Record it again, with no speculative decoding."
    )
