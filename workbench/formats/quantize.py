"""Rounding weights and activations to a scheme. Letters: T tokens, K inputs."""

import math

import torch
from torch import Tensor

from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight, as_blocks, from_blocks, row_tiles

AMAX_FLOOR = 1e-10  # keeps an all-zero block's scale above zero, as the kernels do


def scale_for(amax: Tensor, scheme: Scheme, by_reciprocal: bool = False) -> Tensor:
    """The scale that puts `amax` at the top of the format's range."""
    floored, largest = amax.float().clamp(min=AMAX_FLOOR), scheme.format.max_value
    scale = floored * (1 / largest) if by_reciprocal else floored / largest
    return scale.log2().ceil().exp2() if scheme.power_of_two else scale


def quantize(matrix: Tensor, scheme: Scheme) -> Weight:
    """Rounds to nearest, with each block's largest value at the top of the range. Works on the matrix's device."""
    block = scheme.block_of(tuple(matrix.shape))
    blocks = as_blocks(matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format), block)
    scale = scale_for(torch.maximum(blocks.amax(-1), -blocks.amin(-1)).amax(-2), scheme)
    scaled = from_blocks(blocks.div_(scale[..., :, None, :, None]), matrix.shape)
    return Weight(scheme.format.encode(scaled).contiguous(), scale, block, scheme)


def convert(weight: Weight, scheme: Scheme) -> Weight:
    """The weight in this scheme, untouched if it is in it already."""
    if not scheme.format.quantized:
        return weight.dequantized()
    shape = tuple(weight.data.shape)
    sides = zip(weight.block, scheme.block_of(shape), shape, strict=True)
    if weight.scheme.format is scheme.format and all(min(own, side) == min(new, side) for own, new, side in sides):
        return weight
    values = weight.data if weight.scale is None else weight.values()
    if not scheme.block[0] or 128 % scheme.block[0]:  # a block would span two tiles
        return quantize(values, scheme)
    tiles = [quantize(values[start:stop], scheme) for start, stop in row_tiles(shape, on_cpu=values.is_cpu)]
    if len(tiles) == 1:
        return tiles[0]
    scale = torch.cat([tile.scale for tile in tiles if tile.scale is not None])
    return Weight(torch.cat([tile.data for tile in tiles]), scale, tiles[0].block, scheme)


def quantize_activations(
    x: Tensor, scheme: Scheme, input_scale: Tensor | None = None, batch_amax: Tensor | None = None
) -> Tensor:
    """[T, K] as the kernel sees it: rounded and scaled back, in float32.

    Where `x` is part of a batch, a dynamic per-tensor scale needs the whole batch's largest magnitude, `batch_amax`.
    """
    values = x.float()
    if scheme.activations == "none" or not x.numel():
        return values
    groups = as_blocks(values, (1, scheme.block[1] if scheme.activations == "group" else x.shape[-1]))
    if scheme.activations == "static" and input_scale is not None:
        scale = input_scale
    else:
        if scheme.activations == "tensor":
            amax = values.abs().amax() if batch_amax is None else batch_amax.float()
        else:
            amax = groups.abs().amax(-1, keepdim=True)
        amax = amax.clamp(max=scheme.activation_limit or math.inf)
        # Group kernels multiply by the reciprocal. That last bit matters, since BF16 inputs often fall on ties.
        scale = scale_for(amax, scheme, by_reciprocal=scheme.activations == "group")
    decoded, factor = scheme.format.decode(scheme.format.encode(groups / scale))
    return from_blocks(decoded.mul_(factor).mul_(scale), x.shape)
