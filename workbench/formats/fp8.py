"""FP8 E4M3: a sign, four exponent bits and three mantissa bits. It has no infinity, and 0x7F and 0xFF are NaN."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.checkpoint.tensors import LazyTensor
from workbench.formats.format import Codes, Format, has_magnitude
from workbench.formats.scheme import Scheme

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

_NAN = 0x7F
SMALLEST_E4M3 = 2**-9


class E4M3(Format):
    quantized = True
    dtypes = ("F8_E4M3",)
    description = "FP8 (E4M3)"
    aliases = ("MXFP8",)
    gain_causes = dict.fromkeys((0.5, 2.0), "E4M3 and its fnuz variant are mixed up")  # their biases differ by 1
    max_value = 448.0
    rounding_error = 0.0265  # no single value is off by more than 6.25%

    def encode(self, values: Tensor) -> Tensor:
        import torch

        # Not every release of torch saturates the cast.
        return values.clamp(-self.max_value, self.max_value).to(torch.float8_e4m3fn)

    def encode_(self, values: Tensor) -> Tensor:
        import torch

        return values.clamp_(-self.max_value, self.max_value).to(torch.float8_e4m3fn)

    def round_(self, values: Tensor) -> Tensor:
        import torch

        # Torch's CPU cast is slow. The step is an eighth of the power of two below a value. Ties go to the even code.
        bits = values.clamp_(-self.max_value, self.max_value).view(torch.int32)
        step = (bits & 0x7F800000).view(torch.float32).mul_(0.125).clamp_(min=SMALLEST_E4M3)
        return values.div_(step).round_().mul_(step)

    def decode(self, codes: Tensor) -> tuple[Tensor, float]:
        import torch

        signed = codes.view(torch.int8)
        if not codes.is_cpu or not codes.numel() or signed.max() == _NAN or codes.view(torch.uint8).max() == 0xFF:
            return codes.float(), 1.0
        # Torch's CPU cast is slow. Shifted up 7 bits, any code but NaN is the float16 for its value / 256.
        return signed.to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16).float(), 256.0

    def has_non_finite(self, tensor: LazyTensor) -> bool:
        return has_magnitude(tensor, 1, _NAN)

    def nonzero(self, tensor: Codes) -> NDArray[np.bool_]:
        import numpy as np

        return (np.frombuffer(b"".join(map(bytes, tensor.chunks())), np.uint8) & 0x7F) != 0


FP8 = E4M3("FP8")
CACHE_DTYPE = "fp8_e4m3"
BLOCK = Scheme(FP8, (128, 128), "group")
CHANNEL = Scheme(FP8, (1, 0), "token")
TENSOR = Scheme(FP8, activations="tensor")
STATIC = Scheme(FP8, activations="static")
MXFP8 = Scheme(FP8, (1, 32), "group", power_of_two=True, scale_dtype="U8", name="MXFP8")
