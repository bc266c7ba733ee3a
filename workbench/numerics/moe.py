"""The routed experts' forward pass, as a fused-MoE kernel computes it.

This is the definition. Generation runs it, and property tests hold the comparison's faster `experts.py` to it.
Letters: T tokens, K experts a token, R = T × K rows, H hidden width, I intermediate width.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.formats.quantize import quantize_activations
from workbench.formats.weight import Weight
from workbench.numerics.linear import multiply


def moe_forward(
    x: Tensor,  # [T, H], BF16
    topk_ids: Tensor,  # [T, K]
    topk_weights: Tensor,  # [T, K]
    expert_weight: Callable[[str, int], Weight],  # by projection and expert: gate and up are [I, H], down is [H, I]
    activation: Callable[[Tensor], Tensor] = F.silu,
) -> Tensor:  # [T, H]
    """For each token, the sum over its experts of routing weight × down(activation(gate(x)) × up(x))."""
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
            if weight.scale is None:  # unquantized experts are computed as transformers computes them
                outputs.append(multiply(inputs[rows], weight.data.to(x.dtype)) * factor[rows])
            else:
                rounded = quantize_activations(inputs[rows], weight.scheme, weight.input_scale, batch_amax)
                product = multiply(rounded, weight.values())  # summed in float32
                outputs.append((product * factor[rows]).to(x.dtype))  # and rounded once
        return torch.cat(outputs)[order.argsort()]

    hidden = x.repeat_interleave(topk_ids.shape[1], dim=0)  # [R, H]
    ones = hidden.new_ones(len(hidden), 1)
    gate = project("gate", hidden, ones)  # [R, I]
    up = project("up", hidden, ones)  # [R, I]
    down = project("down", activation(gate) * up, topk_weights.reshape(-1, 1))  # [R, H]
    return down.unflatten(0, topk_ids.shape).double().sum(1).float().to(x.dtype)  # float64 is exact in any order
