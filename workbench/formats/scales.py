"""Scales as files hold them: floats, E8M0 exponents, or the divisors that compressed-tensors calls global scales."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from workbench.checkpoint.tensors import FLOAT_DTYPES, LazyTensor, read_bytes

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Values = TypeVar("Values", "Tensor", "NDArray[np.floating]")

_E8M0_DTYPES = ("U8", "F8_E8M0")
_SMALLEST_NORMAL = {"F8_E4M3": 2**-6, "F16": 2**-14}
_E8M0_BIAS, _E8M0_NAN = 127, 255


def read_scale(tensor: LazyTensor, index: int | None = None) -> Tensor:
    """Float32 multipliers: all of them, or one expert's."""
    import torch

    scale = tensor.read() if index is None else tensor.read(index, index + 1)[0]
    if tensor.dtype in _E8M0_DTYPES:
        return (scale.view(torch.uint8).float() - _E8M0_BIAS).exp2()
    return scale.float()


def is_divisor(name: str) -> bool:
    return name.endswith("global_scale")


def as_multiplier(name: str, scale: Values) -> Values:
    """Of the tensor of this name. It is its own inverse."""
    return 1 / scale if is_divisor(name) else scale


def holds_exponents(dtype: str) -> bool:
    return dtype in _E8M0_DTYPES


def encode_scale(scale: Tensor, dtype: str) -> Tensor:
    """The numbers to store as `dtype`."""
    return scale.log2().round() + _E8M0_BIAS if dtype in _E8M0_DTYPES else scale


def scale_values(tensor: LazyTensor) -> NDArray[np.floating]:
    """Flat, and without torch, for checking."""
    import numpy as np

    raw = read_bytes(tensor)
    if tensor.dtype == "BF16":
        return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    if tensor.dtype in _E8M0_DTYPES:
        exponents = np.frombuffer(raw, np.uint8).astype(np.float64)
        # An exponent of 0 is how these formats mark an all-zero block.
        return np.where(exponents == _E8M0_NAN, np.nan, np.where(exponents == 0, 0, np.exp2(exponents - _E8M0_BIAS)))
    if tensor.dtype == "F8_E4M3":
        codes = np.arange(256, dtype=np.uint16)
        values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
        return np.where(codes & 0x7F == 0x7F, np.float32("nan"), values)[np.frombuffer(raw, np.uint8)]
    if tensor.dtype not in FLOAT_DTYPES:
        return np.ones(tensor.shape).ravel()  # packed integers: nothing to judge
    return np.frombuffer(raw, f"<f{int(tensor.dtype[1:]) // 8}")


def underflows(scales: NDArray[np.floating], dtype: str) -> bool:
    """Whether some are among the smallest that their dtype holds, so that zeros beside them may be honest."""
    return bool(((scales > 0) & (scales < _SMALLEST_NORMAL.get(dtype, 0))).any())
