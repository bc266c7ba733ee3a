"""Rounding weights and activations to a scheme. Letters: T tokens, K inputs."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from workbench.formats.exact import divide, next_power_of_two
from workbench.formats.fp8 import FP8, SMALLEST_E4M3
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight, as_blocks, from_blocks, row_tiles

AMAX_FLOOR = 1e-10  # keeps an all-zero block's scale above zero, as the kernels do
_GLOBAL_SCALE_SLACK = 1.02  # producers compute it in BF16


def scale_for(amax: Tensor, scheme: Scheme, by_reciprocal: bool = False, global_scale: Tensor | None = None) -> Tensor:
    """The scale that puts `amax` at the top of the format's range. Under a global scale, it is rounded to E4M3."""
    floored, largest = amax.float().clamp(min=AMAX_FLOOR), scheme.format.max_value
    scale = floored * (1 / largest) if by_reciprocal else divide(floored, largest)
    if global_scale is not None:
        return FP8.encode(divide(scale, global_scale).clamp_(min=SMALLEST_E4M3)).float() * global_scale
    return next_power_of_two(divide(scale, scheme.format.headroom)) if scheme.power_of_two else scale


def largest_value(scheme: Scheme) -> float:
    """What a tensor's one scale, global or static, is multiplied by at the most."""
    return scheme.format.max_value * (FP8.max_value if scheme.has_global_scale else 1)


def global_scale_for(values: Tensor, scheme: Scheme) -> Tensor:
    return divide(torch.maximum(values.amax(), -values.amin()).float().clamp(min=AMAX_FLOOR), largest_value(scheme))


def quantize(matrix: Tensor, scheme: Scheme, global_scale: Tensor | None = None) -> Weight:
    """Rounds to nearest, with each block's largest value at the top of the range. Works on the matrix's device."""
    block = scheme.block_of(tuple(matrix.shape))
    blocks = as_blocks(matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format), block)
    high, low = blocks.amax(-1).amax(-2), blocks.amin(-1).amin(-2)
    if scheme.has_global_scale and global_scale is None:
        global_scale = global_scale_for(torch.stack([high, low]), scheme)
    if scheme.symmetric:
        scale = scale_for(torch.maximum(high, -low), scheme, global_scale=global_scale)
        codes = scheme.format.encode_(blocks.div_(scale[..., :, None, :, None]))
    else:
        scale = scale_for((high.clamp(min=0) - low.clamp_(max=0)) / 2, scheme)
        shift = ((low / scale).round() - min(scheme.format.nibbles))[..., :, None, :, None]
        codes = scheme.format.encode(blocks.div_(scale[..., :, None, :, None]).sub_(shift)) + shift.to(torch.int8)
    return Weight(from_blocks(codes, matrix.shape).contiguous(), scale, block, scheme, global_scale=global_scale)


def is_in(weight: Weight, scheme: Scheme) -> bool:
    shape = tuple(weight.data.shape)
    sides = zip(weight.block, scheme.block_of(shape), shape, strict=True)
    alike = weight.scheme.format is scheme.format and (weight.scheme.symmetric or not scheme.symmetric)
    return alike and all(min(own, side) == min(new, side) for own, new, side in sides)


def convert(weight: Weight, scheme: Scheme, global_scale: Tensor | None = None) -> Weight:
    """The weight in this scheme, untouched if it is in it already."""
    if not scheme.format.quantized:
        return weight.dequantized()
    if is_in(weight, scheme):
        if global_scale is None or weight.scale is None:
            return weight
        # Only the scales are rounded again. Under their own global scale, they come out as they were.
        scale = FP8.encode(divide(weight.scale, global_scale)).float() * global_scale
        return replace(weight, scale=scale, global_scale=global_scale)
    values = weight.data if weight.scale is None else weight.values()
    if not scheme.block[0] or 128 % scheme.block[0]:  # a block would span two tiles
        return quantize(values, scheme)
    if scheme.has_global_scale and global_scale is None:
        global_scale = global_scale_for(values, scheme)
    spans = row_tiles(tuple(values.shape), on_cpu=values.is_cpu)
    tiles = [quantize(values[start:stop], scheme, global_scale) for start, stop in spans]
    if len(tiles) == 1:
        return tiles[0]
    scale = torch.cat([tile.scale for tile in tiles if tile.scale is not None])
    return replace(tiles[0], data=torch.cat([tile.data for tile in tiles]), scale=scale)


def shared_global_scale(weights: Iterable[Weight], scheme: Scheme) -> Tensor:
    """One for all the parts of a fused module. Parts that are in the scheme keep theirs, if that holds the others."""
    own, needed = [], []
    for weight in weights:
        if is_in(weight, scheme) and weight.global_scale is not None and 0 < weight.global_scale < math.inf:
            own.append(weight.global_scale)
        else:
            needed.append(global_scale_for(weight.data if weight.scale is None else weight.values(), scheme))
    slack = _GLOBAL_SCALE_SLACK if own else 1
    return torch.stack([*own, *(divide(scale, slack) for scale in needed)]).nan_to_num(0, 0).max().clamp(min=1e-30)


def needs_whole_batch(scheme: Scheme, input_scale: Tensor | None) -> bool:
    """Whether one token's rounding depends on the others."""
    return scheme.activations == "tensor" or (scheme.has_global_scale and input_scale is None)


def quantize_activations(
    x: Tensor, scheme: Scheme, input_scale: Tensor | None = None, batch_amax: Tensor | None = None
) -> Tensor:
    """[T, K] as the kernel sees it: rounded and scaled back, in float32.

    Where `x` is part of a batch, a dynamic per-tensor scale needs the whole batch's largest magnitude, `batch_amax`.
    """
    if scheme.activations == "none" or not x.numel():
        return x.float()
    groups, scale = activation_groups(x.to(torch.float32, copy=True), scheme, input_scale, batch_amax)
    format = (scheme.inputs or scheme).format
    return from_blocks(format.round_(groups.div_(scale.to(x.device))).mul_(scale), x.shape)


def activation_groups(
    values: Tensor, scheme: Scheme, input_scale: Tensor | None, batch_amax: Tensor | None
) -> tuple[Tensor, Tensor]:
    """[T, K] in float32 as the groups that share a scale, and the scales that the kernel divides them by."""
    scheme = scheme.inputs or scheme
    grouped = scheme.activations == "group" or scheme.has_global_scale
    groups = as_blocks(values, (1, scheme.block[1] if grouped else values.shape[-1]))
    if scheme.has_global_scale:  # only that is static; each group's own scale is made as it runs
        if input_scale is None:
            input_scale = global_scale_for(values if batch_amax is None else batch_amax, scheme)
        scale = scale_for(groups.abs().amax(-1, keepdim=True), scheme, global_scale=input_scale)
    elif scheme.activations == "static" and input_scale is not None:
        scale = input_scale
    else:
        if scheme.activations == "tensor":
            amax = values.abs().amax() if batch_amax is None else batch_amax.float()
        else:
            amax = groups.abs().amax(-1, keepdim=True)
        amax = amax.clamp(max=scheme.activation_limit or math.inf)
        # Group kernels multiply by the reciprocal. That last bit matters, since BF16 inputs often fall on ties.
        scale = scale_for(amax, scheme, by_reciprocal=scheme.activations == "group")
    return groups, scale
