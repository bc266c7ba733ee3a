"""JSON files and safetensors headers, checked so that later code can trust their structure."""

import json
import math
import struct
from pathlib import Path
from typing import Any

from workbench.checkpoint.model import Json
from workbench.checkpoint.tensors import DTYPES, Shard, Stored
from workbench.errors import WorkbenchError

MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
MAX_INDEX_BYTES = 500_000_000
MAX_CONFIG_BYTES = 50_000_000
MAX_NESTING = 64
MAX_NAME_LENGTH = 1000
MAX_DIMENSIONS = 16
_LFS_POINTER = b"version https://git-lfs"


def parse_json(raw: bytes, origin: object) -> Json:
    if raw.startswith(_LFS_POINTER):
        raise WorkbenchError(f"{origin} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not raw.strip():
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


def read_json(path: Path, limit: int = MAX_INDEX_BYTES) -> Json:
    try:
        if path.stat().st_size > limit:
            raise WorkbenchError(f"{path} is larger than the limit of {limit // 10**6} MB.")
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise WorkbenchError(f"{path}: {error.strerror}.") from None


def read_config(path: Path) -> Json:
    config = read_json(path, MAX_CONFIG_BYTES)
    level: list[Any] = [config]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list)]
    if level:
        raise WorkbenchError(f"{path}: JSON is nested past the limit of {MAX_NESTING} levels.")
    return config


def read_header(path: Path) -> dict[str, Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = _header_length(path, file.read(len(_LFS_POINTER)), size)
            file.seek(8)
            header = parse_json(file.read(length), f"The header of {path}")
    except OSError as error:
        raise WorkbenchError(f"{path}: {error.strerror}.") from None
    header.pop("__metadata__", None)
    tensors, end = parse_entries(header, Shard(path.name, path, 8 + length, len(header)), path)
    if 8 + length + end > size:
        raise WorkbenchError(f"{path} is cut short: it has {size:,} of {8 + length + end:,} bytes. Download it again.")
    return tensors


def _header_length(path: Path, start: bytes, size: int) -> int:
    if not start:
        raise WorkbenchError(f"{path} is empty. Download it again.")
    if start == _LFS_POINTER:
        raise WorkbenchError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    (length,) = struct.unpack("<Q", start[:8].ljust(8, b"\0"))
    if length > MAX_HEADER_BYTES:
        raise WorkbenchError(
            f"{path} claims a header of {length:,} bytes, past the limit of {MAX_HEADER_BYTES // 10**6} MB. "
            "It is damaged or not a safetensors file."
        )
    if 8 + length > size:
        raise WorkbenchError(f"{path} is cut short inside its header. Download it again.")
    return length


def parse_entries(header: Json, shard: Shard, origin: object) -> tuple[dict[str, Stored], int]:
    """A header's tensors, and the length of the data that they need."""
    tensors: dict[str, Stored] = {}
    checked: dict[tuple[Any, ...], int] = {}  # few dtypes and shapes recur over many tensors
    spans = []
    for name, entry in header.items():
        try:
            dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            size = checked.get((dtype, shape))
            if size is None:
                size = checked[dtype, shape] = _checked_size(dtype, shape)
            if stop - start != size or type(start) is not int or start < 0:
                raise ValueError("its offsets do not fit its dtype and shape")
            if len(name) > MAX_NAME_LENGTH:
                raise ValueError(f"its name is past the limit of {MAX_NAME_LENGTH} characters")
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise WorkbenchError(f"{origin}: the header entry for {name[:200]!r} is damaged: {cause}.") from None
        tensors[name] = Stored(dtype, shape, shard, start, name)
        spans.append((start, stop))
    end = 0
    for start, stop in sorted(spans):
        if start < end:
            raise WorkbenchError(f"{origin}: the header is damaged: two tensors overlap at byte {start:,}.")
        end = stop
    return tensors, end


def _checked_size(dtype: str, shape: tuple[Any, ...]) -> int:
    if dtype not in DTYPES:
        raise ValueError(f"unknown dtype {dtype!r}")
    if len(shape) > MAX_DIMENSIONS or not all(type(side) is int and 0 <= side < 2**40 for side in shape):
        raise ValueError("its shape is not a short list of sizes")
    return math.prod(shape) * DTYPES[dtype][0] // 8
