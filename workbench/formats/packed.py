"""Packed modules as if each code had a byte, and back. Letters: N outputs, K inputs, G groups.

In every byte and word the first code has the lowest bits, but for AWQ's order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from workbench.checkpoint.catalog import is_transposed, weight_shape
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.packing import Packing
from workbench.checkpoint.tensors import Computed, LazyTensor, Shape
from workbench.formats.format import Codes, split_nibbles
from workbench.formats.scheme import Scheme

if TYPE_CHECKING:
    from torch import Tensor

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of 8 outputs lies
_AWQ_INVERSE = [0, 2, 4, 6, 1, 3, 5, 7]
_MIDDLE = 8  # the zero point of symmetric INT4


@dataclass(frozen=True, eq=False)
class Unpacked:
    """A lazy int8 tensor of codes."""

    shape: Shape
    words: LazyTensor
    zero_points: LazyTensor | None
    packing: Packing
    scheme: Scheme
    transposed: bool
    dtype: str = "I8"

    def expert(self, index: int) -> Unpacked:
        zero_points = self.zero_points and self.zero_points.expert(index)
        return replace(self, shape=self.shape[1:], words=self.words.expert(index), zero_points=zero_points)

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        import torch

        if len(self.shape) > 2:
            return torch.stack([self.expert(index).read() for index in range(self.shape[0])[start:stop]])
        unpack = self.scheme.format.unpack
        if self.transposed:
            return _split(self.words.read().T, unpack).T[start:stop]
        if self.packing is Packing.AWQ:
            codes = _reordered(_split(self.words.read(), unpack), _AWQ_ORDER).T[start:stop].contiguous()
        elif self.packing is Packing.GPTQ:
            codes = _split(self.words.read().T[start:stop], unpack)
        else:
            codes = _split(self.words.read(start, stop).flatten(1), unpack)
        if self.zero_points is None:
            return codes
        shifts = self._shifts(self.zero_points.read())[start:stop]
        return codes - shifts.repeat_interleave(self.scheme.block_of(self.shape)[1], 1)[:, : self.shape[1]]

    def chunks(self) -> Iterator[memoryview]:
        return Computed(self.dtype, self.shape, self.read).chunks()

    def _shifts(self, words: Tensor) -> Tensor:
        """[N, G]: each zero point less the middle."""
        offset = self.scheme.storage.zero_offset if self.scheme.storage else 0
        table = tuple((nibble + offset) % 16 - _MIDDLE for nibble in range(16))
        shifts = _split(words if self.packing.inputs_first else words.T, partial(split_nibbles, table=table))
        return (_reordered(shifts, _AWQ_ORDER) if self.packing is Packing.AWQ else shifts).T[: self.shape[0]]


def codes_of(checkpoint: Checkpoint, module: Module, scheme: Scheme) -> Codes:
    """A module's weight, with the shape that it would have in BF16."""
    words = checkpoint.tensors[module.weight]
    if module.packing is None:
        return words
    shape, zero_points = weight_shape(checkpoint, module), checkpoint.tensors.get(module.zero_point or "")
    if scheme.symmetric or not zero_points or zero_points.shape != zero_point_shape(module.packing, scheme, shape):
        zero_points = None  # engines pass over those of a symmetric scheme
    return Unpacked(shape, words, zero_points, module.packing, scheme, is_transposed(checkpoint, module))


def scales_of(checkpoint: Checkpoint, module: Module) -> LazyTensor | None:
    """A module's scales, turned as `codes_of` turns its weight."""
    scales = checkpoint.tensors.get(module.scale or "")
    if scales is None or len(scales.shape) < 2 or not (module.packing and module.packing.inputs_first):
        return scales
    return Computed(scales.dtype, turned(scales.shape), lambda: scales.read().mT)


def turned(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[:-3:-1])


def zero_point_shape(packing: Packing, scheme: Scheme, weight: Shape) -> Shape:
    shape = (*weight[:-2], -(-weight[-2] // 8), scheme.grid_of(weight)[1])
    return turned(shape) if packing.inputs_first else shape


def pack_codes(codes: Tensor, scheme: Scheme, packing: Packing) -> tuple[Tensor, Tensor | None]:
    """The stored weight and zero points of [N, K]."""
    import torch

    zero_points = None
    if scheme.storage and scheme.storage.zero_point:
        table = scheme.format.nibbles
        groups = codes.unflatten(1, (-1, scheme.block_of(tuple(codes.shape))[1]))
        # Any zero point that keeps a group's codes within four bits gives the same values.
        shifts = torch.zeros_like(groups[..., 0]).clamp(min(table) - groups.amin(-1), max(table) - groups.amax(-1))
        codes = (groups + shifts[..., None]).flatten(1)
        nibbles = (shifts.T + _MIDDLE - scheme.storage.zero_offset) % 16
        zero_points = _joined(_reordered(nibbles, _AWQ_INVERSE) if packing is Packing.AWQ else nibbles, packing)
        zero_points = zero_points if packing.inputs_first else zero_points.T
    patterns = scheme.format.pack(codes)
    if packing is Packing.AWQ:
        return _joined(_reordered(patterns.T, _AWQ_INVERSE), packing), zero_points
    words = _joined(patterns, packing, scheme.format.bits)
    return words.T if packing is Packing.GPTQ else words, zero_points


def _split(words: Tensor, unpack: Callable[[Tensor], Tensor]) -> Tensor:
    """Along the last side."""
    import torch

    codes = unpack(words.contiguous().flatten().view(torch.uint8))
    return codes.view(len(words), len(codes) // max(len(words), 1))


def _joined(patterns: Tensor, packing: Packing, bits: int = 4) -> Tensor:
    import torch

    raw = patterns.to(torch.uint8)
    raw = (raw[:, ::2] | raw[:, 1::2] << 4 if bits == 4 else raw).contiguous()
    return raw if packing.dtype == "U8" else raw.flatten().view(torch.int32).view(len(raw), -1)


def _reordered(codes: Tensor, order: list[int]) -> Tensor:
    return codes.unflatten(1, (-1, 8))[..., order].flatten(1)
