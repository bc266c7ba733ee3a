"""What earlier runs computed, kept on disk under a digest of everything that it depends on.

It only saves time: an entry that is absent, damaged or cannot be written is computed again. Entries appear whole, by a
rename, so runs at once need no lock.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from workbench.sizes import parse_size

SIZE, DEFAULT_SIZE = "FP8_WORKBENCH_CACHE_SIZE", "4GB"
DISK_SHARE = 0.1  # of the free space
_DIGEST_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}(\w+\.partial)?")


def folder() -> Path:
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")  # noqa: PTH111 (never raises)
    return Path(home, "fp8-workbench", "computed").absolute()


def size_limit() -> int:
    """In bytes. At 0 nothing is kept or recalled."""
    return parse_size(os.environ.get(SIZE) or DEFAULT_SIZE, SIZE)


@cache
def source_digest() -> str:
    """Of our own code, since any change to it may change an answer."""
    root = Path(__file__).parent
    return _digest(path.read_bytes() for path in sorted(root.rglob("*.py"))).hex()


def key_of(*parts: str | bytes) -> str:
    encoded = (part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts)
    return _digest([source_digest().encode(), *encoded]).hex()


def recall(key: str) -> bytes | None:
    if not size_limit():
        return None
    try:
        with (folder() / key).open("rb", buffering=0) as file:
            checksum, content = file.read(_DIGEST_BYTES), file.readall()
    except OSError:
        return None
    if checksum != _digest([key.encode(), content]):
        return None
    with suppress(OSError):
        os.utime(folder() / key)
    return content


def room() -> int:
    """The bytes that it may hold: a small share of the disk's space, since the run's own output needs that."""
    with suppress(OSError):
        disk = shutil.disk_usage(next(place for place in (folder(), *folder().parents) if place.exists()))
        return min(size_limit(), int(DISK_SHARE * (disk.free + sum(status.st_size for status, _ in _entries()))))
    return 0


def keep(key: str, content: bytes) -> None:
    if not size_limit():
        return
    limit, size = room(), _DIGEST_BYTES + len(content)
    shrink_to(limit - size if size <= limit else limit)
    if size > limit:
        return
    with suppress(OSError), ExitStack() as undo:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", key, folder())  # a killed run's is removed in its turn
        undo.callback(Path(partial).unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            file.write(_digest([key.encode(), content]))
            file.write(content)
        Path(partial).replace(folder() / key)


def shrink_to(size: int) -> None:
    """What was used longest ago goes first."""
    for status, path in sorted(_entries(), key=lambda entry: -entry[0].st_mtime_ns):
        if (size := size - status.st_size) < 0:
            with suppress(OSError):
                path.unlink()


def give_way(place: Path, size: int) -> None:
    """Frees up to this many bytes, if it is on the same disk as `place`."""
    device = place.stat().st_dev
    if held := sum(status.st_size for status, _ in _entries() if status.st_dev == device):
        shrink_to(held - size)


def _entries() -> Iterator[tuple[os.stat_result, Path]]:
    with suppress(OSError):
        for path in filter(lambda path: _ENTRY.fullmatch(path.name), folder().iterdir()):
            with suppress(FileNotFoundError):  # another run has removed it
                yield path.stat(), path


def _digest(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()
