"""An engine's own fused-MoE kernel. Letters: T tokens, K experts a token, G experts, H hidden width."""

from typing import NamedTuple, Protocol

from torch import Tensor

from workbench.formats.weight import Weight
from workbench.intent.weights import Weights


class ExpertWeights(NamedTuple):
    """Each holds G matrices."""

    gate: Weight
    up: Weight
    down: Weight


class MoeKernel(Protocol):
    title: str  # the engine's name, for messages
    notes: list[str]  # where it ran, and why it did not

    def supports(self, weights: Weights, layer: int, expert_count: int) -> bool:
        """Whether it can run this layer's experts. If not, it adds a note."""

    def run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: ExpertWeights) -> Tensor | None:
        """[T, H] on the CPU, from [T, H], [T, K] and [T, K]. None if the emulation must answer instead."""
