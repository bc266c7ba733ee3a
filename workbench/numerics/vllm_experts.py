"""A layer's routed experts through vLLM's own kernel, a group of experts at a time."""

import torch
from torch import Tensor

from workbench.checkpoint.catalog import PROJECTIONS, Key
from workbench.numerics.experts import Rows, Step, read_group
from workbench.numerics.fp8 import Weight
from workbench.numerics.runtime import Runtime
from workbench.numerics.weights import Weights


def run_kernel(
    weights: Weights, layer: int, routings: list[tuple[Tensor, ...]], count: int, runtime: Runtime
) -> list[Tensor] | None:
    """The experts' output for each routing; None where the kernel does not take this layer's weights as they are."""
    first = Key(layer, "gate", 0)
    scheme, (inner, hidden) = weights.scheme(first), weights.slots[first].shape
    alike = all(weights.scheme(Key(layer, part, e)) == scheme for part in PROJECTIONS for e in range(count))
    ragged = scheme.granularity == "block" and any(size % side for size in (inner, hidden) for side in scheme.block)
    special = scheme.activations == "none" or scheme.power_of_two or scheme.activation_limit
    if runtime.kernel is None or scheme.kind != "fp8" or not alike or ragged or special:
        return None

    # All the routings go in one call, each token-expert pair as a token of its own, so that experts can be split up.
    x, choices, shares = (torch.cat(parts) for parts in zip(*routings, strict=True))
    rows = Rows.routed(choices, shares, count)
    total = torch.zeros(x.shape, device=x.device)
    size = max(runtime.memory // 8 // (3 * inner * hidden), 1)
    for experts in (range(start, min(start + size, count)) for start in range(0, count, size)):
        span = rows.span(experts)
        if span.start == span.stop:
            continue
        tensors = kernel_weights(*(read_group(weights, layer, Step(part, experts)) for part in PROJECTIONS))
        tensors |= {
            "x": x[rows.token[span]],
            "topk_ids": (rows.expert[span, None] - experts.start).int(),
            "topk_weights": rows.weight[span, None].float(),
        }
        options = {
            "block_shape": list(scheme.block) if scheme.granularity == "block" else None,
            "per_channel_quant": scheme.granularity == "channel",
        }
        total.index_add_(0, rows.token[span], runtime.kernel.run(tensors, options).to(total))
    return list(total.to(x.dtype).chunk(len(routings)))


def kernel_weights(gate: Weight, up: Weight, down: Weight) -> dict[str, Tensor]:
    """Named as vLLM's `fused_experts` takes them."""
    gate, up = gate.served(), up.served()
    assert gate.scale is not None and up.scale is not None and down.scale is not None
    scales = {"w1_scale": torch.cat([gate.scale, up.scale], 1), "w2_scale": down.scale}
    if gate.scheme.granularity == "tensor":
        scales = {name: scale[:, 0, 0] for name, scale in scales.items()}
    inputs = {"a1_scale": gate.input_scale, "a2_scale": down.input_scale}
    static = {name: scale.reshape(1) for name, scale in inputs.items() if scale is not None}
    return {"w1": torch.cat([gate.data, up.data], 1), "w2": down.data, **scales, **static}
