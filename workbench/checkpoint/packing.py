"""How 4-bit weights are laid out, as far as names and shapes show it. Letters: N outputs, K inputs, G groups."""

from __future__ import annotations

from enum import Enum

from workbench.checkpoint.tensors import LazyTensor, Shape


class Packing(Enum):
    """Headers cannot tell 4 bits from another width, so the config must agree before any value is read."""

    BYTES = "bytes"  # [N, K/2]
    BLOCKS = "blocks"  # [N, G, 16] bytes, as GPT-OSS has them
    WORDS = "words"  # [N, K/8] int32, with zero points [N/8, G]
    GPTQ = "gptq"  # [K/8, N] int32, with scales [G, N] and zero points [G, N/8]
    AWQ = "awq"  # [K, N/8] int32, with scales and zero points as GPTQ's

    @property
    def inputs_first(self) -> bool:
        return self in (Packing.GPTQ, Packing.AWQ)

    @property
    def dtype(self) -> str:
        return "U8" if self.per_word == 2 else "I32"

    @property
    def per_word(self) -> int:
        return 2 if self in (Packing.BYTES, Packing.BLOCKS) else 8

    def unpacked(self, shape: Shape, transposed: bool = False) -> Shape:
        """The shape that the weight would have in BF16. `transposed` fused experts stay [E, K, N]."""
        *experts, rows, columns = shape
        if self is Packing.BLOCKS:
            return (*experts, rows * columns * 2)
        if self.inputs_first:
            return (*experts, columns * 8, rows) if self is Packing.AWQ else (*experts, columns, rows * 8)
        return (*experts, rows * self.per_word, columns) if transposed else (*experts, rows, columns * self.per_word)

    def packed(self, shape: Shape, transposed: bool = False) -> Shape:
        *experts, rows, columns = shape
        if self is Packing.BLOCKS:
            return (*experts, rows, columns // 32, 16)
        if self.inputs_first:
            return (*experts, columns, rows // 8) if self is Packing.AWQ else (*experts, columns // 8, rows)
        return (*experts, rows // self.per_word, columns) if transposed else (*experts, rows, columns // self.per_word)


def packing_of(name: str, weight: LazyTensor, scale: LazyTensor | None, zero: LazyTensor | None) -> Packing | None:
    if weight.dtype == "I32" and name.endswith(".qweight"):
        words = zero.shape[-1:] if zero else (scale.shape[-1] // 8,) if scale and scale.shape else ()
        return Packing.AWQ if words == weight.shape[-1:] else Packing.GPTQ
    if weight.dtype == "I32":
        return Packing.WORDS if name.endswith("_packed") else None
    if weight.dtype == "U8" and name.endswith("_blocks"):
        return Packing.BLOCKS if len(weight.shape) > 2 else None
    # Signed bytes with float scales are INT8, and bitsandbytes stores one long column.
    signed_pairs = weight.dtype == "I8" and (scale is None or scale.dtype in ("F8_E8M0", "U8"))
    return Packing.BYTES if (weight.dtype == "U8" or signed_pairs) and weight.shape[-1] > 1 else None
