"""Lazy tensors: dtype and shape are known at once, values are read when asked for."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]

# safetensors name: (bits, torch name)
DTYPES = {
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "U16": (16, "uint16"),
    "I16": (16, "int16"),
    "U32": (32, "uint32"),
    "I32": (32, "int32"),
    "U64": (64, "uint64"),
    "I64": (64, "int64"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "F32": (32, "float32"),
    "F64": (64, "float64"),
    "C64": (64, "complex64"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F4": (4, ""),
    "F6_E2M3": (6, ""),
    "F6_E3M2": (6, ""),
}
CHUNK_BYTES = 1 << 22
_COUNTING = threading.Lock()
FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


def torch_dtype(dtype: str) -> torch.dtype:
    import torch

    return getattr(torch, DTYPES[dtype][1])


def dtype_name(dtype: torch.dtype | str) -> str:
    """The safetensors name of a torch dtype, or of its `str`. Empty if it has none."""
    return next((name for name, (_, torch_name) in DTYPES.items() if f"torch.{torch_name}" == str(dtype)), "")


def byte_size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * DTYPES[dtype][0] // 8


@dataclass(eq=False)
class Traffic:
    """What has been read of one checkpoint, from a disk or from the hub."""

    bytes: int = 0

    def add(self, count: int) -> None:
        with _COUNTING:
            self.bytes += count


class Remote(Protocol):
    def fill(self, buffer: memoryview, offset: int) -> None: ...


@dataclass(eq=False)
class Shard:
    name: str
    path: Path | None  # None for one that is on the hub
    data_start: int
    tensor_count: int
    defect: str = ""  # why the safetensors library would refuse it, as a clause
    remote: Remote | None = None
    traffic: Traffic = field(default_factory=Traffic)
    counted: set[tuple[int, int]] = field(default_factory=set, repr=False)  # reading the same bytes again is free
    on_read: Callable[[Shard, int, memoryview], None] | None = field(default=None, repr=False)  # with its data offset


class Stored(NamedTuple):
    """A tensor in a file. A tuple, because a checkpoint has up to some hundred thousand of them."""

    dtype: str
    shape: Shape
    shard: Shard
    offset: int
    name: str = ""  # in the file; an edit may list it under another

    def read(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Rows `start:stop` of the first dimension. Copied, not mapped, so that memory use stays flat."""
        import torch

        rows = range(self.shape[0])[start:stop] if self.shape else range(1)
        row_bytes = byte_size(self.dtype, self.shape[1:])
        raw = torch.empty(len(rows) * row_bytes, dtype=torch.uint8, device="cpu")
        self._fill(raw.numpy().data, rows.start * row_bytes)
        return raw.view(torch_dtype(self.dtype)).view((len(rows), *self.shape[1:]) if self.shape else ())

    def expert(self, index: int) -> Stored:
        shape = self.shape[1:]
        return Stored(self.dtype, shape, self.shard, self.offset + index * byte_size(self.dtype, shape))

    def rows(self, start: int, stop: int) -> Stored:
        return self.expert(start)._replace(shape=(stop - start, *self.shape[1:]))

    def chunks(self) -> Iterator[memoryview]:
        """The bytes in pieces, without torch. A piece is valid until the next is asked for."""
        size = byte_size(self.dtype, self.shape)
        buffer = memoryview(bytearray(min(size, CHUNK_BYTES)))
        for start in range(0, size, CHUNK_BYTES):
            self._fill(buffer[: size - start], start)
            yield buffer[: size - start]

    def _fill(self, buffer: memoryview, start: int) -> None:
        self._read_into(buffer, self.shard.data_start + self.offset + start)
        if on_read := self.shard.on_read:
            on_read(self.shard, self.offset + start, buffer)

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        shard, path = self.shard, self.shard.path
        if path is None:
            if shard.remote is None:
                raise WorkbenchError(f"{shard.name}: only the header was fetched, so its values cannot be read.")
            return shard.remote.fill(buffer, offset)
        if (offset, len(buffer)) not in shard.counted:
            shard.counted.add((offset, len(buffer)))
            shard.traffic.add(len(buffer))
        try:
            with path.open("rb") as file:
                file.seek(offset)
                if file.readinto(buffer) != len(buffer):
                    raise WorkbenchError(f"{path}: the file became shorter while it was being read.")
        except OSError as error:
            raise WorkbenchError(f"{path}: {error.strerror}.") from None


@dataclass(frozen=True, eq=False)
class Computed:
    """A tensor made on demand. With `by_row`, `make(i)` gives row i, so fused experts are made one at a time."""

    dtype: str
    shape: Shape
    make: Callable[..., torch.Tensor]
    by_row: bool = False

    def read(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        import torch

        dtype = torch_dtype(self.dtype)
        if self.by_row:
            rows = range(self.shape[0])[start:stop]
            return torch.stack([self.make(row).to(dtype).reshape(self.shape[1:]) for row in rows])
        if self.shape and len(range(self.shape[0])[start:stop]) < self.shape[0]:
            return _made_whole(self)[start:stop].clone()  # a view would keep the whole alive
        return self.make().to(dtype).reshape(self.shape)

    def expert(self, index: int) -> Computed:
        return Computed(self.dtype, self.shape[1:], lambda: self.read(index, index + 1))

    def chunks(self) -> Iterator[memoryview]:
        import torch

        pieces = (self.read(row, row + 1) for row in range(self.shape[0])) if self.by_row else [self.read()]
        for piece in pieces:
            yield piece.contiguous().view(-1).view(torch.uint8).numpy().data


LazyTensor = Stored | Computed


@lru_cache(maxsize=2)
def _made_whole(tensor: Computed) -> torch.Tensor:
    """An embedding is read a row at a time, and a head a tile at a time."""
    return tensor.read()


def read_bytes(tensor: LazyTensor) -> bytes:
    return b"".join(map(bytes, tensor.chunks()))


def total_bytes(tensors: Mapping[str, LazyTensor]) -> int:
    forms = Counter(map(attrgetter("dtype", "shape"), tensors.values()))  # few, among very many tensors
    return sum(count * byte_size(*form) for form, count in forms.items())
