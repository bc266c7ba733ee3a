"""Arithmetic on float32 scales that gives the same bits on every device. Their last bit decides codes at ties."""

import torch
from torch import Tensor

_MANTISSA = (1 << 23) - 1


def divide(values: Tensor, divisor: Tensor | float) -> Tensor:
    """CUDA multiplies by the reciprocal of a number that is on the host, so the divisor goes to the device."""
    return values / (divisor.to(values.device) if isinstance(divisor, Tensor) else values.new_full((), divisor))


def next_power_of_two(scale: Tensor) -> Tensor:
    """Rounds up. `log2` would not do, since each device rounds it in its own way."""
    rounded = ((scale.view(torch.int32) + _MANTISSA) & ~_MANTISSA).view(torch.float32)
    return torch.where(scale.isnan(), scale, rounded)
