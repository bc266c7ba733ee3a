"""Where bytes from the hub wait on disk. The files have no name, so not even a killed run leaves one behind."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from workbench import cache

KEPT_SHARE = 0.5  # of a disk's free space, for all that this process keeps there
USABLE_SHARE = 0.9  # of the free space, for what is needed now
_LOCK = threading.RLock()
_STORES: weakref.WeakSet[Store] = weakref.WeakSet()
_START = attrgetter("start")


class DiskFull(Exception):
    """Another thread or program took the room. The bytes are then fetched when they are read."""


class Scratch:
    """Closed once nothing refers to it, so it is never taken from a thread that is reading it."""

    def __init__(self, folder: Path) -> None:
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.descriptor, self.size = file.fileno(), 0
        self.device = os.fstat(self.descriptor).st_dev

    def write(self, piece: bytes, position: int) -> None:
        with suppress(OSError):
            if os.pwrite(self.descriptor, piece, position) == len(piece):
                return
        raise DiskFull


class Held(NamedTuple):
    """A range of a shard, and its place."""

    start: int
    stop: int
    file: Scratch
    position: int

    def read(self, start: int, count: int) -> bytes:
        return os.pread(self.file.descriptor, count, self.position + start - self.start)


class Store:
    """What is on disk of one checkpoint.

    When room runs out, it keeps what it has and takes no more. Every pass reads the layers in one order, so dropping
    the oldest would drop each just before it is needed.
    """

    def __init__(self, folder: Path | None) -> None:
        """It keeps things in `folder`, or nowhere."""
        self._folder = folder
        self._kept: Scratch | None = None
        self._held: dict[str, list[Held]] = {}  # by shard: sorted, apart, and replaced instead of changed
        with _LOCK:
            _STORES.add(self)

    def parts(self, shard: str, start: int, stop: int) -> Iterator[tuple[int, int, Held | None]]:
        """The range, cut into what is held and what is not."""
        held = self._held.get(shard, [])
        for at in range(max(bisect_right(held, start, key=_START) - 1, 0), len(held)):
            if (one := held[at]).start >= stop:
                break
            if one.start > start:
                yield start, (start := one.start), None
            if one.stop > start:
                yield start, (start := min(one.stop, stop)), one
        if start < stop:
            yield start, stop, None

    def missing(self, shard: str, start: int, stop: int) -> list[tuple[int, int]]:
        return [(first, last) for first, last, held in self.parts(shard, start, stop) if held is None]

    def place_to_keep(self, size: int) -> tuple[Scratch, int] | None:
        """A file and a position in it, if there is room."""
        with _LOCK, suppress(OSError):  # such as a cache that is read-only
            if self._folder is not None:
                file = self._kept = self._kept or Scratch(self._folder)
                kept = _kept_on(file.device)
                if kept + size <= KEPT_SHARE * (kept + shutil.disk_usage(self._folder).free):
                    file.size += size
                    return file, file.size - size
        return None

    def add(self, shard: str, ranges: Iterable[Held]) -> None:
        with _LOCK:
            new = [
                Held(start, stop, one.file, one.position + start - one.start)
                for one in ranges
                for start, stop in self.missing(shard, one.start, one.stop)
            ]
            self._held[shard] = sorted([*self._held.get(shard, []), *new], key=_START)

    def drop(self, file: Scratch) -> None:
        with _LOCK:
            self._held = {shard: [one for one in held if one.file is not file] for shard, held in self._held.items()}

    def clear(self) -> None:
        with _LOCK:
            self._held, self._kept = {}, None


def place_for_now(size: int) -> tuple[Scratch, int] | None:
    """A file of its own in TMPDIR, if there is room."""
    with suppress(OSError):
        if size <= USABLE_SHARE * shutil.disk_usage(folder := Path(tempfile.gettempdir())).free:
            return Scratch(folder), 0
    return None


def make_room(folder: Path, size: int) -> int:
    """For an export, which matters more than what is kept on its disk. Gives the free space."""
    device, free = folder.stat().st_dev, shutil.disk_usage(folder).free
    with _LOCK:
        if size > (1 - KEPT_SHARE) * (free + _kept_on(device)):
            for store in _STORES:
                if store._folder and store._folder.exists() and store._folder.stat().st_dev == device:
                    store._folder = None
        if size > USABLE_SHARE * free:
            for store in _STORES:
                if store._kept and store._kept.device == device:
                    store.clear()
    if (short := size - int(USABLE_SHARE * shutil.disk_usage(folder).free)) > 0:
        cache.give_way(folder, short)
    return shutil.disk_usage(folder).free


def _kept_on(device: int) -> int:
    return sum(store._kept.size for store in _STORES if store._kept and store._kept.device == device)
