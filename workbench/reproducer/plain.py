"""Each step in plain torch, in float32. A reproducer's script is made of the source of the functions that it needs.

So they use only `torch`, `F` and each other. `t` has the reproducer's tensors, and `config` its settings.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, t: dict[str, Tensor], name: str) -> Tensor:
    weight = t[f"{name}.weight"].float()
    if f"{name}.weight_scale" in t:  # one for each block
        rows, columns = t[f"{name}.weight_block"].tolist()
        scale = t[f"{name}.weight_scale"].repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        weight = weight * scale[: weight.shape[0], : weight.shape[1]]
    return x.float() @ weight.T + t.get(f"{name}.bias", 0)


def projection(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    return linear(t["input"], t, "module")


def head(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    return linear(t["input"], t, "module")[:, : config["vocab_size"]] / config["logits_scaling"]


def rms_norm(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    weight = t["module.weight"].float() + config["weight_offset"]
    x = t["input"].float().unflatten(1, (-1, len(weight)))  # a norm of queries or keys is over each head
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + config["eps"]) * weight).flatten(1)


def rope(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    x = t["input"].float().unflatten(1, (-1, config["head_dim"]))  # [tokens, heads, head_dim]
    angles = t["positions"][:, None, None] * t["inv_freq"]
    cos, sin = angles.cos() * config["attention_factor"], angles.sin() * config["attention_factor"]
    before, rotary, after = x.tensor_split([config["rotary_start"], config["rotary_start"] + 2 * angles.shape[-1]], -1)
    x1, x2 = rotary.chunk(2, -1) if config["neox_input"] else (rotary[..., ::2], rotary[..., 1::2])
    pair = x1 * cos - x2 * sin, x2 * cos + x1 * sin
    rotary = torch.cat(pair, -1) if config["neox_output"] else torch.stack(pair, -1).flatten(-2)
    return torch.cat([before, rotary, after], -1).flatten(1)


def attention(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    heads, kv_heads = config["num_heads"], config["num_kv_heads"]
    q = t["query"].float().unflatten(1, (heads, -1))  # queries and keys are after RoPE
    k = t["key"].float().unflatten(1, (kv_heads, -1)).repeat_interleave(heads // kv_heads, 1)
    v = t["value"].float().unflatten(1, (kv_heads, -1)).repeat_interleave(heads // kv_heads, 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * config["scale"]
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~t["mask"], -torch.inf).softmax(-1), v).flatten(1)


def routing(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    """Each expert's weight, which is zero unless it is chosen."""
    logits = t["router_logits"].float()
    scores = logits.sigmoid() if config["scoring_func"] == "sigmoid" else logits.softmax(-1)
    topk_ids = scores.topk(config["top_k"]).indices
    topk_weights = scores.gather(1, topk_ids)
    if config["renormalize"]:
        topk_weights = topk_weights / topk_weights.sum(1, keepdim=True)
    return torch.zeros_like(scores).scatter(1, topk_ids, topk_weights * config["routed_scaling_factor"])


def grouped_routing(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    """Each expert's weight, which is zero unless it is chosen. The bias counts only for the choice."""
    scores = t["router_logits"].float().sigmoid()
    groups = (scores + t["e_score_correction_bias"]).unflatten(1, (config["n_group"], -1))
    best = groups.topk(2).values.sum(-1).topk(config["topk_group"]).indices
    allowed = torch.zeros(groups.shape[:2], dtype=torch.bool).scatter(1, best, True)
    topk_ids = groups.masked_fill(~allowed[..., None], -torch.inf).flatten(1).topk(config["top_k"]).indices
    topk_weights = scores.gather(1, topk_ids)
    if config["renormalize"]:
        topk_weights = topk_weights / topk_weights.sum(1, keepdim=True)
    return torch.zeros_like(scores).scatter(1, topk_ids, topk_weights * config["routed_scaling_factor"])


def experts(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    output = torch.zeros(t["input"].shape)
    for expert in t["topk_ids"].unique().tolist():
        tokens, slots = torch.where(t["topk_ids"] == expert)
        x, name = t["input"][tokens], f"experts.{expert}"
        hidden = F.silu(linear(x, t, f"{name}.gate")) * linear(x, t, f"{name}.up")
        output.index_add_(0, tokens, linear(hidden, t, f"{name}.down") * t["topk_weights"][tokens, slots, None])
    return output


def silu_and_mul(t: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    return F.silu(t["gate"].float()) * t["up"].float()


def relative_error(output: Tensor, reference: Tensor) -> float:
    """Of the median token."""
    return ((output - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)).median().item()


def channel_error(output: Tensor, reference: Tensor, channels: Tensor) -> float:
    """Of some channels, relative to each token's whole output: the root mean square over the tokens."""
    errors = (output - reference)[:, channels].norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)
    return errors.square().mean().sqrt().item()


def gain_error(output: Tensor, reference: Tensor, part: Tensor) -> float:
    """By what share `part` of the reference is too large or too small, by least squares. Rounding has no such bias."""
    size = reference.norm(dim=1, keepdim=True).clamp(min=1e-30)
    return (((output - reference) / size * part / size).sum() / (part / size).square().sum()).abs().item()
