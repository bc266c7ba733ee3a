"""SGLang's kernels share out the work of an MoE block in several ways, and a trace knows one."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.engines.sglang.dump_tensors import Calls
from workbench.engines.tracing.trace import ByRank
from workbench.engines.worker.recorder import TOPK_IDS, TOPK_WEIGHTS
from workbench.thresholds import BF16_STEP

_BLOCK_OUTPUT = re.compile(r"(?:mlp|block_sparse_moe|feed_forward)(?:\.down_proj)?\.output")


def fused_tensors(calls: Calls, model: Checkpoint) -> Iterator[str]:
    """Those of this layer's MoE block that its kernels keep to themselves. The block's output covers them."""
    if not (experts := calls.named("experts")):
        return
    ids = calls.routing(1)
    if routes := ids is not None and ids.is_floating_point():  # it is given the router's logits instead
        yield TOPK_IDS
    shares = ids is not None and not routes and _has_shared_expert(ids, model)
    block = experts.rpartition(".")[0]
    if shares or calls.named("shared_expert"):  # Qwen's gate is computed in the kernel that adds the shared expert
        yield f"{block}.shared_expert_gate.output"
    if shares:
        yield from (f"{block}.shared_expert.{part}_proj.output" for part in ("gate", "up", "down"))
    if shares or _factor(model) != 1:  # which may be applied in the kernel that adds the shared expert
        yield f"{experts}.output"


def settled(tensors: ByRank, model: Checkpoint, fused: list[str]) -> ByRank:
    """One layer's, for all tokens."""
    tensors = {name: ranks for name, ranks in tensors.items() if name not in fused}
    tensors |= {name: _summed_alike(ranks) for name, ranks in tensors.items() if _BLOCK_OUTPUT.fullmatch(name)}
    if TOPK_IDS not in tensors:
        return tensors
    top = model.size("num_experts_per_tok") if _has_shared_expert(tensors[TOPK_IDS][0], model) else None
    ids, weights = ([one[:, :top] for one in tensors[name]] for name in (TOPK_IDS, TOPK_WEIGHTS))
    logits = next((ranks[0] for name, ranks in tensors.items() if name.endswith(".gate.output")), None)
    if (factor := _factor(model)) != 1 and not _is_scaled(weights[0] / factor, ids[0], logits):
        weights = [one * factor for one in weights]
    return tensors | {TOPK_IDS: ids, TOPK_WEIGHTS: weights}


def _factor(model: Checkpoint) -> float:
    factor = model.text_config.get("routed_scaling_factor")
    return factor if isinstance(factor, int | float) and factor else 1


def _has_shared_expert(ids: Tensor, model: Checkpoint) -> bool:
    """Fused with the routed ones, it is a last choice of each token, numbered after them."""
    extra = ids[:, model.size("num_experts_per_tok") :]
    return bool(extra.numel() and (extra >= model.expert_count).all())


def _is_scaled(divided: Tensor, ids: Tensor, logits: Tensor | None) -> bool:
    """Whether the weights already have the factor. Most kernels apply it later, which the block's output shows."""
    plain = [torch.ones(len(ids))]
    if logits is not None:
        chosen = ids.clamp(0, logits.shape[1] - 1)
        plain += [scores.gather(1, chosen).sum(1) for scores in (logits.float().softmax(1), logits.float().sigmoid())]
    return any((divided.sum(1) / total - 1).abs().nanmedian() < 2 * BF16_STEP for total in plain)


def _summed_alike(ranks: list[Tensor]) -> list[Tensor]:
    """A block sums over the ranks in some passes, and leaves that to the next layer in others."""
    summed = torch.stack([(one == ranks[0]).all(1) for one in ranks]).all(0)
    if summed.all() or not summed.any():
        return ranks
    return [ranks[0], *(one.masked_fill(summed[:, None], 0) for one in ranks[1:])]
