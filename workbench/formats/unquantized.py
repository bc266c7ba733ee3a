"""BF16 and the other plain floats, which need no scales."""

from workbench.checkpoint.tensors import FLOAT_DTYPES, LazyTensor
from workbench.formats.format import Format, has_magnitude
from workbench.formats.fp8 import FP8
from workbench.formats.scheme import Scheme

# A value's width in bytes, and the bits of infinity. Anything larger is NaN.
_INFINITY = {"BF16": (2, 0x7F80), "F16": (2, 0x7C00), "F32": (4, 0x7F800000), "F64": (8, 0x7FF << 52)}


class Unquantized(Format):
    plain = True
    dtypes = FLOAT_DTYPES
    description = "unquantized"
    rounding_error = FP8.rounding_error  # a sound plain weight may have been dequantized from FP8

    def has_non_finite(self, tensor: LazyTensor) -> bool:
        return has_magnitude(tensor, *_INFINITY[tensor.dtype])


UNQUANTIZED = Unquantized("BF16")
PLAIN = Scheme(UNQUANTIZED)
