"""Known ways for a weight to be wrong. Each gives the weight as it would be with that fault undone."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.packing import Packing
from workbench.formats.weight import Weight, as_blocks
from workbench.intent.weights import Weights
from workbench.measure.metrics import block_squares
from workbench.measure.weights.expected_error import as_matrix

_OTHER_HALF = {"gate": "up", "up": "gate"}


def inverted(weights: Weights, key: Key) -> Weight | None:
    weight = weights.stored(key)
    if weight.scale is None:
        return None
    shared = 1 if weight.global_scale is None else weight.global_scale**2  # only the blocks' own scales are inverted
    return replace(weight, scale=shared / weight.scale)


def global_scale_inverted(weights: Weights, key: Key) -> Weight | None:
    """One producer's global scale is the inverse of the other's, and converters mix them up."""
    weight = weights.stored(key)
    if weight.scale is None or weight.global_scale is None:
        return None
    scale = weight.scale / weight.global_scale / weight.global_scale
    return replace(weight, scale=scale, global_scale=1 / weight.global_scale)


def nibbles_swapped(weights: Weights, key: Key) -> Weight | None:
    weight, module = weights.stored(key), weights.slots[key].module
    # AWQ's bytes hold neighbouring outputs, which have other scales.
    if module.packing in (None, Packing.AWQ) or module.bits != 4:
        return None
    return replace(weight, data=weight.data.unflatten(1, (-1, 2)).flip(2).flatten(1))


def transposed(weights: Weights, key: Key) -> Weight | None:
    """With the scale grid transposed. Gate and up in one tensor share one grid."""
    weight, half = weights.stored(key), weights.slots[key].half
    if weight.scale is None:
        return None
    grid = weight.scale
    if half is not None:
        grid = torch.cat([weights.stored(key._replace(part=part)).scale for part in _OTHER_HALF])  # type: ignore[misc]
    if min(grid.shape) == 1:
        return None
    grid = grid.reshape(grid.shape[::-1]).T
    return replace(weight, scale=grid if half is None else grid.chunk(2)[half])


def partner(weights: Weights, key: Key) -> Key | None:
    """Up for gate, and gate for up."""
    head, _, leaf = key.part.removesuffix("_proj.weight").rpartition(".")
    if leaf not in _OTHER_HALF:
        return None
    other = key._replace(part=f"{head}.{_OTHER_HALF[leaf]}_proj.weight" if head else _OTHER_HALF[leaf])
    return other if other in weights.slots and weights.slots[other].shape == weights.slots[key].shape else None


# Those that a repair can apply with no reference at hand.
REVERSIBLE: dict[str, Callable[[Weights, Key], Weight | None]] = {
    "scale-inverted": inverted,
    "scale-transposed": transposed,
    "global-scale-inverted": global_scale_inverted,
    "nibbles-swapped": nibbles_swapped,
}


def smoothed_with_other_offset(original: Tensor, smoothed: Tensor, offset: int) -> Tensor:
    """A norm that multiplies by `offset` + w, as a quantizer leaves it that takes the other offset."""
    factors = ((original + offset) / (smoothed + offset)).nan_to_num(1)
    return (original + 1 - offset) / factors - (1 - offset)


def fitted_gain(values: Tensor, reference: Tensor, block: tuple[int, int] | None = None) -> tuple[Tensor, Tensor]:
    """The values with one least-squares factor divided out of the whole, or out of each block; and the factors."""
    values, reference = as_matrix(values).double(), as_matrix(reference).double()  # a gain may be 1e30
    block = block or (values.shape[0], values.shape[1])
    size = block_squares(reference, block)
    gain = (as_blocks(values * reference, block).sum((-3, -1)) / size).where(size > 0, 1)
    undone = as_blocks(values, block) / gain.where(gain > 0, 1)[:, None, :, None]
    return undone.flatten(2).flatten(0, 1)[: values.shape[0], : values.shape[1]].float(), gain
