"""vLLM's own fused-MoE kernel, run in the engine's Python."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Kernel(Protocol):
    notes: list[str]

    def run(self, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor: ...


def choose_kernel(kernel: str, engine: str, device: str) -> Kernel | None:
    return None
