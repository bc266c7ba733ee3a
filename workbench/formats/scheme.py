"""How one module is quantized."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from workbench.checkpoint.packing import Packing
from workbench.checkpoint.tensors import Shape
from workbench.formats.format import UNSUPPORTED, Format


class Storage(NamedTuple):
    """How a dialect stores a packed module: the last part of each tensor's name, or empty where it has none."""

    packing: Packing
    weight: str = "weight"
    scale: str = "weight_scale"
    global_scale: str = ""
    input_scale: str = "input_scale"
    zero_point: str = ""
    shape: str = ""
    group_index: str = ""
    zero_offset: int = 0  # GPTQ's first format stores each zero point less 1


@dataclass(frozen=True)
class Scheme:
    format: Format
    block: tuple[int, int] = (0, 0)  # rows and columns that share a scale; 0 is the whole side
    activations: str = "none"  # group, token, tensor, static or none
    power_of_two: bool = False  # scales are UE8M0
    requantized: bool = False  # the kernel first quantizes the weights again, to scales that are powers of two
    activation_limit: float | None = None  # fbgemm's cap on a token's largest value
    scale_dtype: str = "F32"  # of the scales that we write
    name: str = ""  # where people call it something other than its format's name: MXFP8, NVFP4, AWQ
    storage: Storage | None = None  # of a packed format
    symmetric: bool = True  # otherwise each block has a zero point
    inputs: Scheme | None = None  # where activations are rounded to another format than the weights have
    usual_error: float = 0  # of a matrix, where these scales cost more than the format's `rounding_error`
    worst_block_error: float = 0  # where small blocks stray further from the usual than FP8's do

    @property
    def rounding_error(self) -> float:
        return self.usual_error or self.format.rounding_error

    @property
    def has_global_scale(self) -> bool:
        return bool(self.storage and self.storage.global_scale)

    @property
    def format_name(self) -> str:
        return self.name or self.format.name

    @property
    def granularity(self) -> str:
        return {(0, 0): "tensor", (1, 0): "channel"}.get(self.block, "block")

    def block_of(self, shape: Shape) -> tuple[int, int]:
        return self.block[0] or max(shape[-2], 1), self.block[1] or max(shape[-1], 1)

    def grid_of(self, shape: Shape) -> tuple[int, int]:
        rows, columns = self.block_of(shape)
        return -(-shape[-2] // rows), -(-shape[-1] // columns)

    def __str__(self) -> str:
        if not self.format.quantized:
            return self.format_name
        block = self.granularity == "block"
        if self.storage:
            groups = f"in groups of {self.block[1]}" if block else f"per {self.granularity}"
            return f"{self.format_name} {groups}" + (", weights only" if self.activations == "none" else "")
        scales = f"block {self.block[0]}x{self.block[1]}" if block else f"per {self.granularity}"
        return f"{self.format_name} {scales}" + (", static" if self.activations == "static" else "")


def unchecked(name: str) -> Scheme:
    return Scheme(UNSUPPORTED, name=name)
