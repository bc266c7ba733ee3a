"""Attention, with a place to round what the KV cache holds, and in bounded memory for MLA.

MLA's values are narrower than its keys. Torch has no fused CPU kernel for that, and would hold every head's float32
scores at once: gigabytes for DeepSeek. Tensors here are [batch, heads, length, width].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

MOST_SCORES = 1 << 23
_NAME = "sdpa_with_cache_hook"

CacheHook = Callable[[Tensor, str], Tensor]  # is given keys with `k` and values with `v`, and gives them back


def implementation() -> str:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    return _NAME


def hook_cache(attention: nn.Module, hook: CacheHook) -> None:
    vars(attention)["cache_hook"] = hook
    if hasattr(attention, "kv_a_layernorm"):  # MLA caches the latent vector, from which keys and values are made
        attention.get_submodule("kv_a_layernorm").register_forward_hook(lambda _, __, latent: hook(latent, "k"))


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Gives [batch, length, heads, width], as transformers' own does."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    hook, latent = getattr(module, "cache_hook", None), hasattr(module, "kv_a_layernorm")
    if hook and latent:
        made, positional = key.split([key.shape[-1] - module.qk_rope_head_dim, module.qk_rope_head_dim], -1)
        key = torch.cat([made, hook(positional, "k")], -1)
    elif hook:
        key, value = hook(key, "k"), hook(value, "v")
    if not latent or key.shape[1] != query.shape[1]:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)[0], None
    heads = max(MOST_SCORES // (len(query) * query.shape[2] * key.shape[2]), 1)
    slices = zip(query.split(heads, 1), key.split(heads, 1), value.split(heads, 1), strict=True)
    return torch.cat([sdpa_attention_forward(module, *part, *args, **kwargs)[0] for part in slices], 2), None
