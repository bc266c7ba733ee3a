"""What earlier runs computed, kept on disk under a digest of everything that it depends on.

It only saves time: an entry that is absent, damaged or cannot be written is computed again. Entries appear whole, by a
rename, so runs at once need no lock.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from workbench.sizes import parse_size

SIZE, DEFAULT_SIZE = "FP8_WORKBENCH_CACHE_SIZE", "4GB"
_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "fp8-workbench" / "computed"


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


def keep(key: str, content: bytes) -> None:
    """Makes room by removing what was used longest ago."""
    room = size_limit() - _DIGEST_BYTES - len(content)
    if room < 0:
        return
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _shrink_to(room)
        descriptor, partial = tempfile.mkstemp(dir=folder())  # one that a killed run leaves is removed in its turn
        with os.fdopen(descriptor, "wb") as file:
            file.write(_digest([key.encode(), content]))
            file.write(content)
        Path(partial).replace(folder() / key)


def _shrink_to(size: int) -> None:
    entries = []
    for path in folder().iterdir():
        with suppress(FileNotFoundError):  # another run has removed it
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        if (size := size - status.st_size) < 0:
            path.unlink(missing_ok=True)


def _digest(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()
