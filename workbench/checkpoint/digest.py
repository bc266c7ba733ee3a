"""Checksums that tell one set of weights from another. They guard against mix-ups, not against forgery.

A tensor's checksum is a polynomial in its 64-bit words, so it can be put together from pieces that were read anyway,
in any order. No library's hash allows that, and results, plans and recordings of every release hold these.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import LazyTensor, Shard, Stored, byte_size

_BASE, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64
_WORDS = 512  # in a row of the product below


def _powers(base: int, count: int) -> np.ndarray:
    """From the first on. numpy's integers wrap around at the modulus."""
    return np.full(count, base, "<u8").cumprod()


def _checksum(piece: memoryview) -> int:
    whole = len(piece) - len(piece) % (8 * _WORDS)
    within = _powers(_BASE, _WORDS)
    rows = np.frombuffer(piece[:whole], "<u8").reshape(-1, _WORDS) @ within
    rows = np.append(rows, np.frombuffer(bytes(piece[whole:]).ljust(8 * _WORDS, b"\0"), "<u8") @ within)
    return int(rows @ _powers(int(within[-1]), len(rows)))


class Digester:
    """While it is `listening`, what others read of a tensor need not be read again."""

    def __init__(self) -> None:
        self._pieces: dict[tuple[Shard, int], tuple[int, int]] = {}  # by offset: a length and a checksum

    @contextmanager
    def listening(self, *checkpoints: Checkpoint) -> Iterator[Self]:
        shards = {tensor.shard for one in checkpoints for tensor in one.tensors.values() if isinstance(tensor, Stored)}
        for shard in shards:
            shard.on_read = self._note
        try:
            yield self
        finally:
            for shard in shards:
                shard.on_read = None

    def _note(self, shard: Shard, offset: int, piece: memoryview) -> None:
        if len(piece) > self._pieces.get((shard, offset), (0, 0))[0]:
            self._pieces[shard, offset] = len(piece), _checksum(piece)

    def of_layer(self, checkpoint: Checkpoint, layer: int | None) -> str:
        """Empty if any of its tensors is only made on demand."""
        names = checkpoint.layer_tensors.get(layer, ())
        return self.of(checkpoint, names) if all(isinstance(checkpoint.tensors[name], Stored) for name in names) else ""

    def of(self, checkpoint: Checkpoint, names: Iterable[str], tick: Callable[[], None] = lambda: None) -> str:
        digest = hashlib.sha256()
        for name in sorted(names):
            tick()
            tensor, total, at = checkpoint.tensors[name], 0, 0
            for length, checksum in self._pieces_of(tensor):
                total, at = total + checksum * pow(_BASE, at // 8, _MODULUS), at + length
            digest.update(f"{name} {tensor.dtype} {tensor.shape} {total % _MODULUS} ".encode(errors="replace"))
        return digest.hexdigest()

    def _pieces_of(self, tensor: LazyTensor) -> Iterator[tuple[int, int]]:
        """All but the last are whole words."""
        if isinstance(tensor, Stored):
            at, end = tensor.offset, tensor.offset + byte_size(tensor.dtype, tensor.shape)
            while at < end and (piece := self._pieces.pop((tensor.shard, at), None)):
                if at + piece[0] > end or (at + piece[0] < end and piece[0] % 8):
                    break
                yield piece
                at += piece[0]
            tensor = Stored("U8", (end - at,), tensor.shard, at)
        left = b""
        for chunk in tensor.chunks():
            chunk = memoryview(left + chunk) if left else chunk
            whole = len(chunk) - len(chunk) % 8
            yield whole, _checksum(chunk[:whole])
            left = bytes(chunk[whole:])
        if left:
            yield len(left), _checksum(memoryview(left))


def joined(digests: Iterable[str]) -> str:
    parts = list(digests)
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32] if all(parts) else ""
