"""A layer's routed experts through the engine's own kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.names import PROJECTIONS
from workbench.engines.moe_kernel import ExpertWeights
from workbench.formats.quantize import scale_for
from workbench.intent.weights import Weights
from workbench.runners.emulation.experts import ExpertBatch, ExpertGroup, read_group
from workbench.runners.runtime import Runtime

_BUDGET_SHARE = 1 / 8  # for one group of experts, which is copied on its way to the kernel
_OTHER_FUNCTION = "The engine's kernel is run only on experts that are plain SwiGLU, so these are emulated."


def run_kernel(weights: Weights, layer: int, batches: Sequence[ExpertBatch], runtime: Runtime) -> list[Tensor] | None:
    """The kernel's output for each finished batch; None where the emulation's must stand."""
    count, first = len(batches[0].pairs.counts), Key(layer, "up", 0)
    kernel, scheme = runtime.kernel, weights.scheme(first)
    if kernel is None or not scheme.format.quantized:
        return None
    if not batches[0].function.is_swiglu:
        kernel.notes += [] if _OTHER_FUNCTION in kernel.notes else [_OTHER_FUNCTION]
        return None
    if not kernel.supports(weights, layer, count):
        return None
    # Batches share a call, unless each has its own scale for all of its inputs.
    per_tensor = scheme.activations == "tensor"
    calls = [[batch] for batch in batches] if per_tensor else [list(batches)]
    totals = {batch: torch.zeros(batch.x.shape, device=batch.x.device) for batch in batches}
    size = max(int(runtime.memory * _BUDGET_SHARE) // (3 * math.prod(weights.slots[first].shape)), 1)
    for experts in (range(start, min(start + size, count)) for start in range(0, count, size)):
        matrices = ExpertWeights(*(read_group(weights, layer, ExpertGroup(part, experts)) for part in PROJECTIONS))
        for call in calls:
            tokens, *columns = zip(*(_rows(batch, experts) for batch in call), strict=True)
            x, topk_ids, topk_weights = map(torch.cat, columns)
            if not len(x):
                continue
            output = kernel.run(
                x, topk_ids, topk_weights, _with_batch_scales(matrices, call[0]) if per_tensor else matrices
            )
            if output is None:
                return None
            for batch, token, rows in zip(call, tokens, output.split(list(map(len, tokens))), strict=True):
                totals[batch].index_add_(0, token, rows.to(totals[batch]))
    return [totals[batch].to(batch.x.dtype) for batch in batches]


def _rows(batch: ExpertBatch, experts: range) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token-expert pair as a token of its own, so that experts can be split up. Gives token, x, id, weight."""
    pairs, span = batch.pairs, batch.pairs.span(experts)
    token, expert, weight = (field[span][pairs.counted[span]] for field in (pairs.token, pairs.expert, pairs.weight))
    return token, batch.x[token], expert[:, None] - experts.start, weight[:, None]


def _with_batch_scales(matrices: ExpertWeights, batch: ExpertBatch) -> ExpertWeights:
    """The kernel sees only a part of the batch. Scales found from that would round every input differently."""
    assert batch.intermediate is not None
    inputs = zip(matrices, (batch.x, batch.x, batch.intermediate), strict=True)
    return ExpertWeights(*(replace(w, input_scale=scale_for(x.abs().amax(), w.scheme)) for w, x in inputs))
