"""JSON files and safetensors headers, checked so that later code can trust their structure."""

import json
import stat
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.checkpoint.tensors import DTYPES, Shape, Shard, Stored, byte_size
from workbench.errors import WorkbenchError

Json = dict[str, Any]

MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
MAX_INDEX_BYTES = 500_000_000
MAX_CONFIG_BYTES = 50_000_000
MAX_NESTING = 64
MAX_NAME_LENGTH = 1000
MAX_DIMENSIONS = 16
UNKNOWN_SIZE = sys.maxsize  # of a file whose server does not say
_LFS_POINTER = b"version https://git-lfs"


def parse_json(raw: bytes, origin: object) -> Json:
    if raw.startswith(_LFS_POINTER):
        raise WorkbenchError(f"{origin} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not raw or raw.isspace():
        raise WorkbenchError(f"{origin} is empty.")
    try:
        parsed = json.loads(raw)
    except json.JSONDecodeError as error:
        raise WorkbenchError(
            f"{origin}: broken JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        ) from None
    except RecursionError:
        raise WorkbenchError(f"{origin}: JSON is nested past the limit of {MAX_NESTING} levels.") from None
    except ValueError as error:
        raise WorkbenchError(f"{origin}: not readable as JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise WorkbenchError(f"{origin}: expected a JSON object, found {type(parsed).__name__}.")
    return parsed


def read_json(path: Path) -> Json:
    return parse_json(read_limited(path), path)


def read_limited(path: Path, limit: int = MAX_INDEX_BYTES) -> bytes:
    try:
        if _file_size(path) > limit:
            raise WorkbenchError(f"{path} is larger than the limit of {limit // 10**6} MB.")
        return path.read_bytes()
    except OSError as error:
        raise WorkbenchError(f"{path}: {error.strerror}.") from None


def _file_size(path: Path) -> int:
    if path.is_symlink() and not path.exists():
        raise WorkbenchError(f"{path} is a link to a file that is gone. Download it again.")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise WorkbenchError(f"{path} is not a regular file.")
    return status.st_size


def read_config(path: Path) -> Json:
    return parse_config(read_limited(path, MAX_CONFIG_BYTES), path)


def parse_config(raw: bytes, origin: object) -> Json:
    config = parse_json(raw, origin)
    level: list[Any] = [config]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list)]
    if level:
        raise WorkbenchError(f"{origin}: JSON is nested past the limit of {MAX_NESTING} levels.")
    return config


def read_header(path: Path) -> dict[str, Stored]:
    try:
        size = _file_size(path)
        with path.open("rb") as file:

            def read(start: int, count: int) -> bytes:
                file.seek(start)
                return file.read(count)

            return parse_header(read, size, path, path.name, path)
    except OSError as error:
        raise WorkbenchError(f"{path}: {error.strerror}.") from None


def parse_header(
    read: Callable[[int, int], bytes], size: int, origin: object, name: str, path: Path | None = None
) -> dict[str, Stored]:
    """The tensors of a safetensors file of `size` bytes. `read` takes a start and a count."""
    length = _header_length(origin, read(0, len(_LFS_POINTER)), size)
    header = parse_json(raw := read(8, length), f"The header of {origin}")
    metadata = header.pop("__metadata__", None) or {}
    shard = Shard(name, path, 8 + length, len(header))
    tensors, end = _parse_entries(header, shard, origin)
    if json.detect_encoding(raw) != "utf-8":
        shard.defect = "its header is not plain UTF-8"
    elif not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        shard.defect = "its `__metadata__` holds more than strings"
    elif 8 + length + end < size < UNKNOWN_SIZE:
        shard.defect = f"it has {size - 8 - length - end:,} bytes after its last tensor"
    if 8 + length + end > size:
        raise WorkbenchError(
            f"{origin} is cut short: it has {size:,} of {8 + length + end:,} bytes. Download it again."
        )
    return tensors


def _header_length(origin: object, start: bytes, size: int) -> int:
    if not start:
        raise WorkbenchError(f"{origin} is empty. Download it again.")
    if start == _LFS_POINTER:
        raise WorkbenchError(f"{origin} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    (length,) = struct.unpack("<Q", start[:8].ljust(8, b"\0"))
    if length > MAX_HEADER_BYTES:
        raise WorkbenchError(
            f"{origin} claims a header of {length:,} bytes, past the limit of {MAX_HEADER_BYTES // 10**6} MB. "
            "It is damaged or not a safetensors file."
        )
    if 8 + length > size:
        raise WorkbenchError(f"{origin} is cut short inside its header. Download it again.")
    return length


def _parse_entries(header: Json, shard: Shard, origin: object) -> tuple[dict[str, Stored], int]:
    """A header's tensors, and the length of the data that they need."""
    tensors: dict[str, Stored] = {}
    checked: dict[tuple[Any, ...], tuple[str, Shape, int]] = {}  # few dtypes and shapes recur over many tensors
    make = tuple.__new__  # half the cost of calling the class
    end, in_order = 0, True
    for name, entry in header.items():
        try:
            form = entry["dtype"], tuple(entry["shape"])
            start, stop = entry["data_offsets"]
            dtype, shape, size = checked.get(form) or checked.setdefault(form, (*form, _checked_size(*form)))
            if stop - start != size or type(start) is not int or start < 0:
                raise ValueError("its offsets do not fit its dtype and shape")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise WorkbenchError(f"{origin}: the header entry for {name[:200]!r} is damaged: {cause}.") from None
        tensors[name] = make(Stored, (dtype, shape, shard, start, name))
        if start != end:
            in_order = False
        end = stop
    if max(map(len, header), default=0) > MAX_NAME_LENGTH:
        raise WorkbenchError(f"{origin}: a tensor's name is past the limit of {MAX_NAME_LENGTH} characters.")
    return tensors, end if in_order else _end_without_overlap(header, shard, origin)


def _end_without_overlap(header: Json, shard: Shard, origin: object) -> int:
    end = 0
    for start, stop in sorted(tuple(entry["data_offsets"]) for entry in header.values()):
        if start < end:
            raise WorkbenchError(f"{origin}: the header is damaged: two tensors overlap at byte {start:,}.")
        if start > end:
            shard.defect = f"it has {start - end:,} unused bytes between its tensors"
        end = stop
    return end


def _checked_size(dtype: str, shape: tuple[Any, ...]) -> int:
    if dtype not in DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}")
    if len(shape) > MAX_DIMENSIONS or not all(type(side) is int and 0 <= side < 2**40 for side in shape):
        raise ValueError("its shape is not a short list of sizes")
    return byte_size(dtype, shape)
