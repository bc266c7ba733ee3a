"""Reading a shard by range requests. What is about to be needed is fetched ahead, merged and in parallel, to disk."""

from __future__ import annotations

import os
import tempfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import LazyTensor, Stored, byte_size
from workbench.progress import Progress

REQUESTS_AT_ONCE = 12
REQUEST_BYTES = 1 << 24
GAP_BYTES = 256  # less than another request's headers, so it is fetched with its neighbours


class _Held(NamedTuple):
    start: int
    stop: int
    file: int  # a descriptor
    position: int


class RemoteShard:
    def __init__(self, fetch: Callable[[int, int], bytes]) -> None:
        """`fetch` takes a start and a count."""
        self.fetch = fetch
        self.held: list[list[_Held]] = []  # each list is sorted

    def find(self, start: int, stop: int) -> _Held | None:
        before = (ranges[bisect_right(ranges, start, key=lambda one: one.start) - 1] for ranges in self.held)
        return next((one for one in before if one.start <= start and stop <= one.stop), None)

    def fill(self, buffer: memoryview, offset: int) -> None:
        held = self.find(offset, offset + len(buffer))
        for at in range(0, len(buffer), REQUEST_BYTES):
            piece = buffer[at : at + REQUEST_BYTES]
            if held:
                piece[:] = os.pread(held.file, len(piece), held.position + offset - held.start + at)
            else:
                piece[:] = self.fetch(offset + at, len(piece))


@contextmanager
def prefetched(tensors: Iterable[LazyTensor], progress: Progress, task: str = "Downloading") -> Iterator[None]:
    """Holds these in a temporary file for as long as the block lasts. Tensors that are on disk need nothing."""
    wanted: dict[RemoteShard, list[tuple[int, int]]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, Stored) and isinstance(shard := tensor.shard.remote, RemoteShard):
            start = tensor.shard.data_start + tensor.offset
            if (stop := start + byte_size(tensor.dtype, tensor.shape)) > start and not shard.find(start, stop):
                wanted[shard].append((start, stop))
    with ExitStack() as stack:
        if wanted:
            file, size = stack.enter_context(tempfile.TemporaryFile()).fileno(), 0
            planned: dict[RemoteShard, list[_Held]] = defaultdict(list)
            for shard, ranges in wanted.items():
                for start, stop in _merged(ranges):
                    planned[shard].append(_Held(start, stop, file, size))
                    size += stop - start
            _download(planned, lambda done: progress(task, done, size))
            for shard, held in planned.items():
                shard.held.append(held)
                stack.callback(shard.held.remove, held)
        yield


def layer_of(layer: int | None, *checkpoints: Checkpoint) -> list[LazyTensor]:
    return [one.tensors[name] for one in checkpoints for name in one.layer_tensors.get(layer, ())]


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1] + GAP_BYTES:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def _download(planned: dict[RemoteShard, list[_Held]], report: Callable[[int], None]) -> None:
    def fetch(shard: RemoteShard, held: _Held, start: int) -> int:
        piece = shard.fetch(start, min(REQUEST_BYTES, held.stop - start))
        if os.pwrite(held.file, piece, held.position + start - held.start) < len(piece):
            raise OSError(f"{tempfile.gettempdir()} is full. Set TMPDIR to a folder with room for one layer")
        return len(piece)

    pool, done = ThreadPoolExecutor(REQUESTS_AT_ONCE), 0
    try:
        pieces = (
            (shard, one, at) for shard in planned for one in planned[shard] for at in range(*one[:2], REQUEST_BYTES)
        )
        for request in [pool.submit(fetch, *piece) for piece in pieces]:
            report(done := done + request.result())
    finally:
        pool.shutdown(cancel_futures=True)
