"""The routed experts' forward pass, as a fused-MoE kernel computes it.

This is the definition. Generation runs it, and property tests hold the comparison's faster `experts.py` to it.
Letters: T tokens, K experts a token, R = T × K rows, H hidden width, I intermediate width.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.checkpoint.names import PROJECTIONS
from workbench.formats.quantize import quantize_activations
from workbench.formats.weight import Weight
from workbench.runners.emulation.linear import multiply


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@dataclass(frozen=True, eq=False)
class ExpertFunction:
    """All that a layer's experts compute with, besides their matrices."""

    activation: Callable[..., Tensor] = swiglu  # of gate and up, or of up alone
    gated: bool = True
    biases: Mapping[str, Tensor] = field(default_factory=dict)  # by projection, a row for each expert
    weights_inputs: bool = False  # the routing weight multiplies an expert's input, and not its output

    @property
    def projections(self) -> tuple[str, ...]:
        return PROJECTIONS if self.gated else PROJECTIONS[1:]

    @property
    def is_swiglu(self) -> bool:
        """With no bias, clamp or other order, as a stock fused kernel computes it."""
        if not self.gated or self.biases or self.weights_inputs:
            return False
        x = torch.linspace(-300, 300, 1201)
        return torch.allclose(self.activation(x, x.flip(0)), swiglu(x, x.flip(0)))


def moe_forward(
    x: Tensor,  # [T, H], BF16
    topk_ids: Tensor,  # [T, K]
    topk_weights: Tensor,  # [T, K]
    expert_weight: Callable[[str, int], Weight],  # by projection and expert: gate and up are [I, H], down is [H, I]
    function: ExpertFunction,
) -> Tensor:  # [T, H]
    """For each token, the sum over its experts of routing weight × down(activation(gate(x), up(x)))."""
    expert_ids = topk_ids.flatten()  # [R]
    order = expert_ids.argsort(stable=True)
    experts, counts = expert_ids[order].unique_consecutive(return_counts=True)
    rows_by_expert = dict(zip(experts.tolist(), order.split(counts.tolist()), strict=True))

    def project(projection: str, inputs: Tensor, factor: Tensor) -> Tensor:
        """[R, in] to [R, out]: each row through its own expert's matrix, times its `factor` [R, 1]."""
        batch_amax = inputs.abs().amax()  # a dynamic per-tensor scale covers all experts' rows
        outputs = []
        for expert, rows in rows_by_expert.items():
            weight = expert_weight(projection, expert).served()
            bias = function.biases[projection][expert] if projection in function.biases else 0
            if weight.scale is None:  # unquantized experts are computed as transformers computes them
                outputs.append((multiply(inputs[rows], weight.data.to(x.dtype)) + bias) * factor[rows])
            else:
                rounded = quantize_activations(inputs[rows], weight.scheme, weight.input_scale, batch_amax)
                product = multiply(rounded, weight.values()) + bias  # summed in float32
                outputs.append((product * factor[rows]).to(x.dtype))  # and rounded once
        return torch.cat(outputs)[order.argsort()]

    hidden = x.repeat_interleave(topk_ids.shape[1], dim=0)  # [R, H]
    ones, shares = hidden.new_ones(len(hidden), 1), topk_weights.reshape(-1, 1)
    if function.weights_inputs:
        hidden, shares = (hidden * shares).to(x.dtype), ones
    inner = function.activation(*(project(name, hidden, ones) for name in function.projections[:-1]))  # [R, I]
    down = project("down", inner, shares)  # [R, H]
    return down.unflatten(0, topk_ids.shape).double().sum(1).float().to(x.dtype)  # float64 is exact in any order
