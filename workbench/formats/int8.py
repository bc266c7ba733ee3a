"""Symmetric INT8: W8A8 with a signed byte for each weight, and W8A16 with four to an int32, each plus 128."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.checkpoint.packing import Packing
from workbench.formats.format import Integer
from workbench.formats.scheme import Scheme, Storage

if TYPE_CHECKING:
    from torch import Tensor


class Int8(Integer):
    dtypes = ("I8",)
    packings = (Packing.WORDS,)
    least_capability = 7, 5
    description = "INT8"
    max_value = 127.0  # as kernels round inputs. llm-compressor takes 127.5 for weights, and so uses -128 too
    rounding_error = 0.012  # where a row's largest value is five standard deviations
    follows_outliers = True

    def unpack(self, raw: Tensor) -> Tensor:
        import torch

        return (raw ^ 128).view(torch.int8)

    def pack(self, codes: Tensor) -> Tensor:
        import torch

        return codes.view(torch.uint8) ^ 128


INT8 = Int8("INT8")
W8A8 = Scheme(INT8, (1, 0), "token")
W8A16 = Scheme(
    INT8, (1, 128), scale_dtype="BF16", storage=Storage(Packing.WORDS, "weight_packed", shape="weight_shape")
)
