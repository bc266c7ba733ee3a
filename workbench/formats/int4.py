"""INT4 in groups. In memory a code is the stored number less its group's zero point, which is 8 where symmetric."""

from workbench.checkpoint.packing import Packing
from workbench.formats.format import Integer
from workbench.formats.scheme import Scheme, Storage


class Int4(Integer):
    packings = (Packing.WORDS, Packing.GPTQ, Packing.AWQ)
    bits = 4
    description = "INT4"
    aliases = ("AWQ", "GPTQ")
    max_value = 7.5  # half of the range, as compressed-tensors has it
    signed_scales = True  # AutoRound gives a group's largest value the code -8
    rounding_error = 0.12
    nibbles = tuple(range(-8, 8))


INT4 = Int4("INT4")
REORDERED_GROUPS = "INT4 with reordered groups"  # `g_idx` gives each input its group. It is only named
GROUPED = Scheme(
    INT4,
    (1, 128),
    scale_dtype="BF16",
    storage=Storage(Packing.WORDS, "weight_packed", shape="weight_shape"),
    worst_block_error=0.5,
)
