"""E4M3 arithmetic. Letters: N outputs, K inputs, T tokens; leading dimensions are experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.formats.scheme import PLAIN, Scheme

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
AMAX_FLOOR = 1e-10  # vLLM's; keeps an all-zero block's scale above zero
TILE = 1 << 21  # values worked on at once, where a matrix may be huge


def encode(values: Tensor) -> Tensor:
    return values.clamp(-LARGEST, LARGEST).to(E4M3)


def _decode(codes: Tensor) -> tuple[Tensor, float]:
    """Float32 values, and the factor that they are short by."""
    signed = codes.view(torch.int8)
    if not codes.is_cpu or not codes.numel() or signed.max() == 127 or codes.view(torch.uint8).max() == 255:
        return codes.float(), 1.0
    # Torch's CPU cast is slow. Moved up 7 bits, any code but NaN is the float16 for its value / 256.
    return signed.to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16).float(), 256.0


def as_blocks(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """[..., N, K] as [..., n, rows, k, columns]: a view, unless ragged edges need zeros."""
    (rows, columns), (height, width) = block, matrix.shape[-2:]
    rows, columns = min(rows, height), min(columns, width)
    if height % rows or width % columns:
        matrix = F.pad(matrix, (0, -width % columns, 0, -height % rows))
    return matrix.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def block_squares(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """Each block's sum of squares, [..., n, k]."""
    return torch.linalg.vector_norm(as_blocks(matrix, block), dim=-1).square_().sum(-2)


def _scale_for(amax: Tensor, power_of_two: bool, by_reciprocal: bool = False) -> Tensor:
    floored = amax.float().clamp(min=AMAX_FLOOR)
    scale = floored * (1 / LARGEST) if by_reciprocal else floored / LARGEST
    return scale.log2().ceil().exp2() if power_of_two else scale


@dataclass(frozen=True, eq=False)
class Weight:
    data: Tensor  # [..., N, K]: FP8 codes, or plain values
    scale: Tensor | None = None  # [..., n, k] float32 multipliers
    block: tuple[int, int] = (1, 1)
    scheme: Scheme = PLAIN
    input_scale: Tensor | None = None
    shared_scale: Tensor | None = None  # of a per-tensor scheme: the largest among the parts of its fused module

    def served(self) -> Weight:
        """As it is multiplied: after loading, vLLM rounds a fused module's parts again, to one scale."""
        if self.shared_scale is None:
            return self
        return replace(self, data=encode(self.values() / self.shared_scale), scale=self.shared_scale, shared_scale=None)

    def values(self) -> Tensor:
        """Dequantized, in float32."""
        if self.scale is None:
            return self.data.float()
        decoded, factor = _decode(self.data)
        scale = self.scale * factor
        if factor != 1 and scale.isinf().any():  # an unloaded scale is near the end of float32's range
            decoded, scale = decoded.mul_(factor), self.scale
        return _from_blocks(as_blocks(decoded, self.block).mul_(scale[..., :, None, :, None]), self.data.shape)

    def bf16(self) -> Tensor:
        if self.scale is None:
            return self.data.bfloat16()
        return torch.cat([tile.values().bfloat16() for tile in self.tiles()], -2)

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


def quantize(matrix: Tensor, scheme: Scheme) -> Weight:
    """Rounds to nearest, with each block's largest value at the top of the range. Works on the matrix's device."""
    block = scheme.block_of(tuple(matrix.shape))
    blocks = as_blocks(matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format), block)
    amax = torch.maximum(blocks.amax(-1), -blocks.amin(-1)).amax(-2)
    scale = _scale_for(amax, scheme.power_of_two)
    scaled = blocks.div_(scale[..., :, None, :, None]).clamp_(-LARGEST, LARGEST)
    return Weight(_from_blocks(scaled, matrix.shape).to(E4M3).contiguous(), scale, block, scheme)


def quantize_activations(x: Tensor, scheme: Scheme, input_scale: Tensor | None = None) -> Tensor:
    """[T, K] as the kernel sees it: rounded to FP8 and scaled back, in float32."""
    values = x.float()
    if scheme.activations == "none" or not x.numel():
        return values
    groups = as_blocks(values, (1, scheme.block[1] if scheme.activations == "group" else x.shape[-1]))
    if scheme.activations == "static" and input_scale is not None:
        scale = input_scale
    else:
        amax = groups.abs().amax(-1, keepdim=True) if scheme.activations != "tensor" else values.abs().amax()
        amax = amax.clamp(max=scheme.activation_limit or math.inf)
        # vLLM's group kernel multiplies. That last bit matters, since BF16 inputs often fall on FP8 ties.
        scale = _scale_for(amax, scheme.power_of_two, by_reciprocal=scheme.activations == "group")
    decoded, factor = _decode(encode(groups / scale))
    return _from_blocks(decoded.mul_(factor).mul_(scale), x.shape)


def multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """[T, K] by [N, K], giving [T, N]."""
    if x.dtype != torch.float32 or not x.is_cpu or len(x) < 32 or not torch.backends.mkldnn.is_available():
        return F.linear(x, matrix)
    # oneDNN is up to twice as fast as the default here, but compiles for each shape, so rows are padded to few shapes.
    return F.linear(F.pad(x, (0, 0, 0, -len(x) % 16)).to_mkldnn(), matrix.contiguous()).to_dense()[: len(x)]


def relative_error(values: Tensor, reference: Tensor) -> Tensor:
    """‖values − reference‖ / ‖reference‖ for each row."""
    reference = reference.float()
    return (values.float() - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-30)
