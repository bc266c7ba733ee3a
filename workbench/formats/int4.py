"""INT4 in groups. In memory a code is the stored number less its group's zero point, which is 8 where symmetric."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.checkpoint.packing import Packing
from workbench.formats.format import Format
from workbench.formats.scheme import Scheme, Storage

if TYPE_CHECKING:
    from torch import Tensor


class Int4(Format):
    quantized = True
    packings = (Packing.WORDS, Packing.GPTQ, Packing.AWQ)
    bits = 4
    floats = False
    description = "INT4"
    aliases = ("AWQ", "GPTQ")
    max_value = 7.5  # half of the range, as compressed-tensors has it
    signed_scales = True  # AutoRound gives a group's largest value the code -8
    rounding_error = 0.12
    nibbles = tuple(range(-8, 8))

    def encode(self, values: Tensor) -> Tensor:
        import torch

        return values.round().clamp_(-8, 7).to(torch.int8)


INT4 = Int4("INT4")
REORDERED_GROUPS = "INT4 with reordered groups"  # `g_idx` gives each input its group. It is only named
GROUPED = Scheme(
    INT4,
    (1, 128),
    scale_dtype="BF16",
    storage=Storage(Packing.WORDS, "weight_packed", shape="weight_shape"),
    worst_block_error=0.5,
)
