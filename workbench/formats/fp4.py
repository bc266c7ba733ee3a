"""FP4 E2M1: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign. In memory a code is twice its value, so it is an integer.

NVFP4 has an E4M3 scale for every 16 values, and one float32 global scale over those. MXFP4 has a power of two for
every 32.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.checkpoint.packing import Packing
from workbench.formats.format import Format
from workbench.formats.scheme import Scheme, Storage

if TYPE_CHECKING:
    from torch import Tensor

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)


class E2M1(Format):
    quantized = True
    packings = (Packing.BYTES, Packing.BLOCKS)
    bits = 4
    least_capability = 10, 0
    description = "FP4 (NVFP4, MXFP4)"
    aliases = ("NVFP4", "MXFP4")
    max_value = 6.0
    headroom = 7 / 6  # as llm-compressor and Quark round
    rounding_error = 0.095
    nibbles = (*_DOUBLED, *(-code for code in _DOUBLED))

    def encode(self, values: Tensor) -> Tensor:
        import torch

        doubled = values.float().clamp(-self.max_value, self.max_value).mul_(2)
        # The step is half of the power of two below a value, and 1 at the least. Ties go to the even code.
        step = (doubled.view(torch.int32) & 0x7F800000).view(torch.float32).mul_(0.5).clamp_(min=1)
        return doubled.div_(step).round_().mul_(step).to(torch.int8)

    def decode(self, codes: Tensor) -> tuple[Tensor, float]:
        return codes.float(), 0.5


FP4 = E2M1("FP4")
NVFP4 = Scheme(
    FP4,
    (1, 16),
    scale_dtype="F8_E4M3",
    name="NVFP4",
    storage=Storage(
        Packing.BYTES, "weight_packed", global_scale="weight_global_scale", input_scale="input_global_scale"
    ),
    worst_block_error=0.3,
)
MXFP4 = Scheme(
    FP4,
    (1, 32),
    power_of_two=True,
    scale_dtype="U8",
    name="MXFP4",
    storage=Storage(Packing.BYTES, "weight_packed"),
    usual_error=0.118,
    worst_block_error=0.42,
)
