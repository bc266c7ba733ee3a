"""Reading a shard by range requests. What is about to be needed is fetched ahead, merged and in parallel, to disk."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from workbench.checkpoint.fetched import DiskFull, Held, Scratch, Store, place_for_now
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import LazyTensor, Stored, byte_size
from workbench.progress import Progress, silent

REQUESTS_AT_ONCE = 12
REQUEST_BYTES = 1 << 24
GAP_BYTES = 256  # less than another request's headers, so it is fetched with its neighbours
FEWEST_REGIONS = 16  # in a shard. A region is at most what all requests fetch at once
MOST_MISSES = 3  # reads in one region that are fetched alone, before the rest of it is
RECENT_REGIONS = 6  # that stay on disk where they cannot be kept

Range = tuple[int, int]
# How the hub's values are read.
Access = Literal[
    "headers",  # not at all
    "part",  # exactly those that are asked for, so a hub that sends only whole files is refused
    "once",  # as they are needed
    "keep",  # the same, and they are kept for another pass while the disk has room
    "download",  # whole, for an engine that loads the folder
]


class Stream:
    """What the shards of one checkpoint share."""

    def __init__(self, keep_in: Path | None, reads_ahead: bool) -> None:
        self.store, self.reads_ahead = Store(keep_in), reads_ahead
        self._recent: OrderedDict[Scratch, None] = OrderedDict()
        self._lock = threading.Lock()

    def add_region(self, file: Scratch) -> None:
        with self._lock:
            self._recent[file] = None
            if len(self._recent) > RECENT_REGIONS:
                self.store.drop(self._recent.popitem(last=False)[0])

    def used(self, file: Scratch) -> None:
        with self._lock:
            if file in self._recent:
                self._recent.move_to_end(file)

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self.store.clear()


@dataclass
class _Region:
    misses: list[Range] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class RemoteShard:
    """Not every read is announced: a fix, for one, makes a tensor from others. So a run of reads is read ahead of."""

    def __init__(self, name: str, size: int, fetch: Callable[[int, int], bytes], stream: Stream) -> None:
        """`fetch` takes a start and a count."""
        self.name, self.size, self.fetch, self.stream = name, size, fetch, stream
        self._region_bytes = min(REQUESTS_AT_ONCE * REQUEST_BYTES, size // FEWEST_REGIONS + 1)
        self._regions = [_Region() for _ in range(size // self._region_bytes + 1)]
        self._next_region: int | None = None  # after the last that was read ahead

    def missing(self, start: int, stop: int) -> list[Range]:
        return self.stream.store.missing(self.name, start, stop)

    def fill(self, buffer: memoryview, offset: int) -> None:
        stop, step = offset + len(buffer), self._region_bytes
        if not (self.stream.reads_ahead and self.missing(offset, stop)):
            return self._fill(buffer, offset)
        for index in range(offset // step, (stop - 1) // step + 1):
            first, last = max(offset, index * step), min(stop, (index + 1) * step)
            self._read_ahead(index, first, last)
            self._fill(buffer[first - offset : last - offset], first)
        return None

    def copy(self, target: Path) -> Generator[int, None, None]:
        """The whole file, straight to its place. Yields each piece's size."""

        def copy_piece(start: int, stop: int) -> int:
            self._fill(buffer := memoryview(bytearray(stop - start)), start, keep=False)
            with target.open("r+b") as file:
                file.seek(start)
                return file.write(buffer)

        with target.open("wb") as whole:
            yield from _in_parallel([partial(copy_piece, *piece) for piece in _pieces(0, self.size)])
            os.fsync(whole.fileno())

    def _read_ahead(self, index: int, start: int, stop: int) -> None:
        region, step = self._regions[index], self._region_bytes
        with region.lock:
            if not self.missing(start, stop):
                return
            if len(region.misses) < MOST_MISSES and index != self._next_region:
                region.misses.append((start, stop))
                return
            wanted = self.missing(index * step, min((index + 1) * step, self.size))
            for done in region.misses:
                wanted = [left for one in wanted for left in _less(one, done)]
            region.misses, self._next_region = [], index + 1
            if file := _hold(self.stream, {self: _merged([*wanted, *self.missing(start, stop)])}, silent, ""):
                self.stream.add_region(file)

    def _fill(self, buffer: memoryview, offset: int, keep: bool = True) -> None:
        def fetch_piece(start: int, stop: int) -> int:
            buffer[start - offset : stop - offset] = piece = self.fetch(start, stop - start)
            if place := keep and store.place_to_keep(len(piece)):
                with suppress(DiskFull):
                    place[0].write(piece, place[1])
                    store.add(self.name, [Held(start, stop, *place)])
            return len(piece)

        store, requests = self.stream.store, []
        for first, last, held in store.parts(self.name, offset, offset + len(buffer)):
            for start, stop in _pieces(first, last):
                if held is None:
                    requests.append(partial(fetch_piece, start, stop))
                else:
                    buffer[start - offset : stop - offset] = held.read(start, stop - start)
                    self.stream.used(held.file)
        list(_in_parallel(requests))


@contextmanager
def prefetched(tensors: Iterable[LazyTensor], progress: Progress, task: str = "Downloading") -> Iterator[None]:
    """Holds these on disk for at least as long as the block lasts, if they fit. Local tensors need nothing."""
    wanted: dict[Stream, dict[RemoteShard, list[Range]]] = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        if isinstance(tensor, Stored) and isinstance(shard := tensor.shard.remote, RemoteShard):
            start = tensor.shard.data_start + tensor.offset
            wanted[shard.stream][shard] += shard.missing(start, start + byte_size(tensor.dtype, tensor.shape))
    merged = {stream: {shard: _merged(ranges) for shard, ranges in own.items()} for stream, own in wanted.items()}
    sizes = [_size_of(own) for own in merged.values()]
    passing: dict[Stream, Scratch] = {}
    try:
        for at, (stream, own) in enumerate(merged.items()):
            if file := _hold(stream, own, partial(_as_part, progress, sum(sizes[:at]), sum(sizes)), task):
                passing[stream] = file
        yield
    finally:
        for stream, file in passing.items():
            stream.store.drop(file)


def layer_of(layer: int | None, *checkpoints: Checkpoint) -> list[LazyTensor]:
    return [one.tensors[name] for one in checkpoints for name in one.layer_tensors.get(layer, ())]


def remote_shards(checkpoint: Checkpoint) -> set[RemoteShard]:
    remotes = {tensor.shard.remote for tensor in checkpoint.tensors.values() if isinstance(tensor, Stored)}
    return {remote for remote in remotes if isinstance(remote, RemoteShard)}


def free_disk(*checkpoints: Checkpoint | None) -> None:
    """Now, and not when they are collected. They can still be read."""
    for checkpoint in checkpoints:
        if checkpoint and checkpoint.hub_files:
            for stream in {shard.stream for shard in remote_shards(checkpoint)}:
                stream.clear()


def _hold(stream: Stream, wanted: Mapping[RemoteShard, list[Range]], progress: Progress, task: str) -> Scratch | None:
    """Fetches these to disk, if they fit. Gives their file if it is not kept, for the caller to drop."""

    def fetch_piece(shard: RemoteShard, held: Held, start: int, stop: int) -> int:
        held.file.write(shard.fetch(start, stop - start), held.position + start - held.start)
        return stop - start

    if not (size := _size_of(wanted)):
        return None
    kept = stream.store.place_to_keep(size)
    if not (place := kept or place_for_now(size)):
        return None
    (file, position), done = place, 0
    planned: dict[RemoteShard, list[Held]] = defaultdict(list)
    requests: list[Callable[[], int]] = []
    for shard, ranges in wanted.items():
        for start, stop in ranges:
            planned[shard].append(held := Held(start, stop, file, position))
            requests += [partial(fetch_piece, shard, held, *piece) for piece in _pieces(start, stop)]
            position += stop - start
    try:
        with closing(_in_parallel(requests)) as counts:  # so that Cancel stops the requests that wait
            for count in counts:
                progress(task, done := done + count, size)
    except BaseException as error:
        if not kept:  # the traceback would hold its room
            os.ftruncate(file.descriptor, 0)
        if isinstance(error, DiskFull):
            return None
        raise
    for shard, own in planned.items():
        stream.store.add(shard.name, own)
    return None if kept else file


def _in_parallel(requests: Sequence[Callable[[], int]]) -> Generator[int, None, None]:
    if len(requests) < 2:
        yield from (request() for request in requests)
        return
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        for future in [pool.submit(request) for request in requests]:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _as_part(progress: Progress, before: int, total: int, task: str, done: int, _: int) -> None:
    progress(task, before + done, total)


def _size_of(wanted: Mapping[RemoteShard, list[Range]]) -> int:
    return sum(stop - start for ranges in wanted.values() for start, stop in ranges)


def _pieces(start: int, stop: int) -> list[Range]:
    return [(at, min(at + REQUEST_BYTES, stop)) for at in range(start, stop, REQUEST_BYTES)]


def _less(whole: Range, part: Range) -> list[Range]:
    sides = (whole[0], min(whole[1], part[0])), (max(whole[0], part[1]), whole[1])
    return [(start, stop) for start, stop in sides if start < stop]


def _merged(ranges: list[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1] + GAP_BYTES:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged
