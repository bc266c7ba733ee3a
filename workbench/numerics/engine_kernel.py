"""A layer's routed experts through vLLM's own kernel, a group of experts at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.checkpoint.catalog import PROJECTIONS, Key
from workbench.formats.weight import AMAX_FLOOR, LARGEST, Weight, relative_error
from workbench.intent.weights import Weights
from workbench.numerics.experts import ExpertBatch, Step, read_group
from workbench.numerics.runtime import Runtime

_BUDGET_SHARE = 1 / 8  # for one group of experts, which is copied several times on its way to the kernel


def run_kernel(
    weights: Weights, layer: int, expert_batches: Sequence[ExpertBatch], runtime: Runtime
) -> list[Tensor] | None:
    """The kernel's output for each finished batch; None where the emulation's must stand."""
    if (kernel := runtime.kernel) is None:
        return None
    count, first = len(expert_batches[0].rows.counts), Key(layer, "gate", 0)
    scheme, (inner, hidden) = weights.scheme(first), weights.slots[first].shape
    if scheme.kind != "fp8":
        return None
    if obstacle := _obstacle(weights, layer, count):
        if (
            note := f"vLLM's fused-MoE kernel was not run on experts {obstacle}: those are emulated."
        ) not in kernel.notes:
            kernel.notes.append(note)
        return None

    options = {
        "block_shape": list(scheme.block) if scheme.granularity == "block" else None,
        "per_channel_quant": scheme.granularity == "channel",
    }
    # Passages share a call, unless each has its own scale for all of its inputs.
    batches = (
        [[expert_batch] for expert_batch in expert_batches]
        if scheme.activations == "tensor"
        else [list(expert_batches)]
    )
    totals = {
        expert_batch: torch.zeros(expert_batch.x.shape, device=expert_batch.x.device) for expert_batch in expert_batches
    }
    size = max(int(runtime.memory * _BUDGET_SHARE) // (3 * inner * hidden), 1)
    for experts in (range(start, min(start + size, count)) for start in range(0, count, size)):
        matrices = kernel_weights(*(read_group(weights, layer, Step(part, experts)) for part in PROJECTIONS))
        for batch in batches:
            tokens, pairs = zip(*(_pairs(expert_batch, experts) for expert_batch in batch), strict=True)
            tensors = matrices | {name: torch.cat([each[name] for each in pairs]) for name in pairs[0]}
            if not len(tensors["x"]):
                continue
            if scheme.activations == "tensor":
                tensors |= _whole_batch_scales(batch[0])
            if (output := kernel.run(tensors, options)) is None:
                return None
            for expert_batch, token, rows in zip(batch, tokens, output.split(list(map(len, tokens))), strict=True):
                totals[expert_batch].index_add_(0, token, rows.to(totals[expert_batch]))
    return [totals[expert_batch].to(expert_batch.x.dtype) for expert_batch in expert_batches]


def gap_between(kernel: Tensor, emulated: Tensor) -> float | None:
    """The mean over tokens, since a median would hide one expert. 1 if the kernel alone gives NaN for any token."""
    sound = emulated.float().norm(dim=-1).isfinite()
    errors = relative_error(kernel[sound], emulated[sound])
    if not len(errors):
        return None
    return errors.mean().item() if errors.isfinite().all() else 1.0


def _obstacle(weights: Weights, layer: int, count: int) -> str:
    first = Key(layer, "gate", 0)
    scheme, shape = weights.scheme(first), weights.slots[first].shape
    if any(weights.scheme(Key(layer, part, expert)) != scheme for part in PROJECTIONS for expert in range(count)):
        return "that differ in scheme within a layer"
    if scheme.granularity == "block" and any(size % side for size in shape for side in scheme.block):
        return "that are not whole blocks"
    if weights.checkpoint.text_config.get("hidden_act", "silu") not in ("silu", "swish"):
        return "whose activation is not SiLU"
    taken = {"block": ("group",), "channel": ("token",), "tensor": ("tensor", "static")}[scheme.granularity]
    if scheme.activations not in taken or scheme.power_of_two or scheme.activation_limit:
        return "whose inputs are rounded in a way that it does not offer"
    return ""


def _pairs(expert_batch: ExpertBatch, experts: range) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token-expert pair as a token of its own, so that the experts can be split up; and the tokens' numbers."""
    rows, span = expert_batch.rows, expert_batch.rows.span(experts)
    token, expert, weight = (field[span][rows.counted[span]] for field in (rows.token, rows.expert, rows.weight))
    choices = (expert[:, None] - experts.start).int()
    return token, {"x": expert_batch.x[token], "topk_ids": choices, "topk_weights": weight[:, None].float()}


def _whole_batch_scales(expert_batch: ExpertBatch) -> dict[str, Tensor]:
    """The kernel sees only a part of the batch. Scales found from that would round every input differently."""
    assert expert_batch.inner is not None
    inputs = {"a1_scale": expert_batch.x, "a2_scale": expert_batch.inner}
    return {name: x.abs().amax().float().clamp(min=AMAX_FLOOR).reshape(1) / LARGEST for name, x in inputs.items()}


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
