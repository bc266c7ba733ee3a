"""Ways to put an untouched shard into an export."""

import errno
import os
import sys
from collections.abc import Generator, Iterator
from pathlib import Path

from workbench.checkpoint.tensors import CHUNK_BYTES

_FICLONE = 0x40049409  # Linux's; `fcntl` names it from Python 3.12


def hard_link(source: Path, target: Path) -> bool:
    """False across file systems."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        return False
    return True


def reflink(source: Path, target: Path) -> bool:
    """A copy that takes no space until either file is changed. False where the file system has none."""
    if sys.platform != "linux":
        return False
    import fcntl

    with source.open("rb") as original, target.open("wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            return False
    return True


def bytes_on_disk(path: Path) -> int:
    return sum(stop - start for start, stop in _data_ranges(path))


def copy_sparse(source: Path, target: Path) -> Generator[int, None, None]:
    """Copies a piece at a time and yields its size, so that the work can be shown and cancelled. Holes stay holes."""
    with source.open("rb") as original, target.open("wb") as copy:
        for start, stop in _data_ranges(source):
            original.seek(start)
            copy.seek(start)
            for at in range(start, stop, CHUNK_BYTES):
                yield copy.write(original.read(min(CHUNK_BYTES, stop - at)))
        copy.truncate(source.stat().st_size)
        copy.flush()
        os.fsync(copy.fileno())


def _data_ranges(path: Path) -> Iterator[tuple[int, int]]:
    if not hasattr(os, "SEEK_DATA"):
        yield 0, path.stat().st_size
        return
    with path.open("rb", buffering=0) as file:
        stop = 0
        while True:
            try:
                start = file.seek(stop, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:  # no data is left
                    return
                raise
            yield start, (stop := file.seek(start, os.SEEK_HOLE))
