"""How packed weights are laid out, as far as names and shapes show it. Letters: N outputs, K inputs, G groups."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any

from workbench.checkpoint.tensors import DTYPES, LazyTensor, Shape

Widths = Sequence[tuple[int, int]]  # the bits and the group size of each kind of integer weight that a config declares


class Packing(Enum):
    """Headers cannot tell 4 bits from another width, so the config must agree before any value is read."""

    BYTES = "bytes"  # [N, K/2]
    BLOCKS = "blocks"  # [N, G, 16] bytes, as GPT-OSS has them
    WORDS = "words"  # [N, K·bits/32] int32, with zero points [N/8, G]. The only one whose codes vary in width
    GPTQ = "gptq"  # [K/8, N] int32, with scales [G, N] and zero points [G, N/8]
    AWQ = "awq"  # [K, N/8] int32, with scales and zero points as GPTQ's

    @property
    def inputs_first(self) -> bool:
        return self in (Packing.GPTQ, Packing.AWQ)

    @property
    def dtype(self) -> str:
        return "U8" if self in (Packing.BYTES, Packing.BLOCKS) else "I32"

    def unpacked(self, shape: Shape, bits: int, transposed: bool = False) -> Shape:
        """The shape that the weight would have in BF16. `transposed` fused experts stay [E, K, N]."""
        (*experts, rows, columns), per_word = shape, DTYPES[self.dtype][0] // bits
        if self is Packing.BLOCKS:
            return (*experts, rows * columns * 2)
        if self.inputs_first:
            return (*experts, columns * 8, rows) if self is Packing.AWQ else (*experts, columns, rows * 8)
        return (*experts, rows * per_word, columns) if transposed else (*experts, rows, columns * per_word)

    def packed(self, shape: Shape, bits: int, transposed: bool = False) -> Shape:
        (*experts, rows, columns), per_word = shape, DTYPES[self.dtype][0] // bits
        if self is Packing.BLOCKS:
            return (*experts, rows, columns // 32, 16)
        if self.inputs_first:
            return (*experts, columns, rows // 8) if self is Packing.AWQ else (*experts, columns // 8, rows)
        return (*experts, rows // per_word, columns) if transposed else (*experts, rows, columns // per_word)


def declared_widths(*configs: dict[str, Any]) -> Widths:
    """From compressed-tensors' groups. What is malformed there is left for `intent` to name."""

    def section(parent: Any, key: str) -> dict[str, Any]:
        return parent[key] if isinstance(parent, dict) and isinstance(parent.get(key), dict) else {}

    settings = (section(config, key) for key in ("quantization_config", "compression_config") for config in configs)
    weights = (section(group, "weights") for one in settings for group in section(one, "config_groups").values())
    return [
        (bits, size if type(size := one.get("group_size")) is int and size > 0 else 0)
        for one in weights
        if one and one.get("type") != "float" and type(bits := one.get("num_bits", 8)) is int and bits in (2, 4, 8)
    ]


def width_of(weight: LazyTensor, scale: LazyTensor | None, widths: Widths) -> int:
    """Of codes in `WORDS`. Where several are declared, the number of scales in a row tells them apart."""
    groups = scale.shape[-1] if scale and scale.shape else 0
    fitting = [bits for bits, size in widths if size and size * groups * bits == 32 * weight.shape[-1]]
    fitting += [bits for bits, size in widths if not size and groups == 1]
    return fitting[0] if fitting else widths[0][0] if widths else 4


def packing_of(
    name: str, weight: LazyTensor, scale: LazyTensor | None, zero: LazyTensor | None, widths: Widths
) -> Packing | None:
    if weight.dtype == "I32" and name.endswith(".qweight"):
        words = zero.shape[-1:] if zero else (scale.shape[-1] // 8,) if scale and scale.shape else ()
        return Packing.AWQ if words == weight.shape[-1:] else Packing.GPTQ
    if weight.dtype == "I32":
        return Packing.WORDS if name.endswith("_packed") else None
    if weight.dtype == "U8" and name.endswith("_blocks"):
        return Packing.BLOCKS if len(weight.shape) > 2 else None
    # Signed bytes with float scales, or under a config of integers, are whole codes,
    # and bitsandbytes stores one long column.
    signed_pairs = weight.dtype == "I8" and (scale.dtype in ("F8_E8M0", "U8") if scale else not widths)
    return Packing.BYTES if (weight.dtype == "U8" or signed_pairs) and weight.shape[-1] > 1 else None
