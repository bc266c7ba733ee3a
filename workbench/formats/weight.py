"""A matrix in memory, with its scales. Letters: N outputs, K inputs; leading dimensions are experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.formats.exact import divide, next_power_of_two
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN

TILE = 1 << 21  # values worked on at once, where a matrix may be huge
_REQUANTIZING_FLOOR = 1e-4  # of a block's largest value, as in DeepGEMM


def as_blocks(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """[..., N, K] as [..., n, rows, k, columns]: a view, unless ragged edges need zeros."""
    (rows, columns), (height, width) = block, matrix.shape[-2:]
    rows, columns = min(rows, height), min(columns, width)
    if height % rows or width % columns:
        matrix = F.pad(matrix, (0, -width % columns, 0, -height % rows))
    return matrix.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))


def from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


@dataclass(frozen=True, eq=False)
class Weight:
    data: Tensor  # [..., N, K]: codes, or plain values
    scale: Tensor | None = None  # [..., n, k] float32 multipliers
    block: tuple[int, int] = (1, 1)
    scheme: Scheme = PLAIN
    input_scale: Tensor | None = None
    shared_scale: Tensor | None = None  # the one scale that the engine keeps for all parts of a fused module
    global_scale: Tensor | None = None  # one number, which `scale` has been multiplied by already

    @property
    def is_rounded_again(self) -> bool:
        return self.shared_scale is not None or self.scheme.requantized

    def served(self, values: Tensor | None = None) -> Weight:
        """As it is multiplied: rounded again to a `shared_scale`, or to powers of two. It uses up its `values`."""
        if not self.is_rounded_again:
            return self
        values = self.values() if values is None else values
        if self.scheme.requantized:
            blocks, format = as_blocks(values, self.block), self.scheme.format
            amax = torch.maximum(blocks.amax(-1), -blocks.amin(-1)).amax(-2).clamp(min=_REQUANTIZING_FLOOR)
            scale = next_power_of_two(divide(amax, format.max_value))
            codes = format.encode(from_blocks(blocks.div_(scale[..., :, None, :, None]), self.data.shape))
            return replace(self, data=codes, scale=scale, scheme=replace(self.scheme, requantized=False))
        assert self.shared_scale is not None
        codes = self.scheme.format.encode(divide(values, self.shared_scale))
        return replace(self, data=codes, scale=self.shared_scale, shared_scale=None)

    def values(self) -> Tensor:
        """Dequantized, in float32."""
        if self.scale is None:
            return self.data.float()
        decoded, factor = self.scheme.format.decode(self.data)
        scale = self.scale * factor
        if factor != 1 and scale.isinf().any():  # an unloaded scale is near the end of float32's range
            decoded, scale = decoded.mul_(factor), self.scale
        return from_blocks(as_blocks(decoded, self.block).mul_(scale[..., :, None, :, None]), self.data.shape)

    def bf16(self) -> Tensor:
        if self.scale is None:
            return self.data.bfloat16()
        return torch.cat([tile.values().bfloat16() for tile in self.tiles()], -2)

    def dequantized(self) -> Weight:
        return self if self.scale is None else Weight(self.bf16())

    def rows(self, start: int, stop: int) -> Weight:
        return replace(self.regridded(start, stop), data=self.data[..., start:stop, :])

    def regridded(self, start: int, stop: int) -> Weight:
        """With the scales of rows `start:stop` only. Blocks are cut finer where `start` falls inside one."""
        if self.scale is None:
            return self
        rows, columns = self.block
        if start // rows == (stop - 1) // rows:
            return replace(self, scale=self.scale[..., start // rows, None, :], block=(stop - start, columns))
        finer = math.gcd(rows, start)
        scale = self.scale.repeat_interleave(rows // finer, -2) if finer != rows else self.scale
        return replace(self, scale=scale[..., start // finer : -(-stop // finer), :], block=(finer, columns))

    def tiles(self) -> Iterator[Weight]:
        for start, stop in row_tiles(self.data.shape, on_cpu=self.data.is_cpu):
            yield self.rows(start, stop)

    def to(self, device: torch.device) -> Weight:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

        if self.data.device.type == device.type:
            return self
        moves: dict[str, Any] = {name: moved(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **moves)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def row_tiles(shape: tuple[int, ...], on_cpu: bool = True) -> list[tuple[int, int]]:
    height, width = shape[-2:]
    step = max((TILE if on_cpu else 16 * TILE) // max(width, 1) // 128, 1) * 128
    return [(start, min(start + step, height)) for start in range(0, height, step)]
