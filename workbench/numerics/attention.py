"""Attention in bounded memory for MLA, whose values are narrower than its keys.

Torch has no fused CPU kernel for that, and would hold every head's float32 scores at once: gigabytes for DeepSeek.
"""

from typing import Any

import torch
from torch import Tensor

MOST_SCORES = 1 << 23
_NAME = "sdpa_by_heads"


def implementation_for(config: Any) -> str:
    from transformers import AttentionInterface, AttentionMaskInterface

    if not hasattr(config, "v_head_dim") or config.num_key_value_heads != config.num_attention_heads:
        return "sdpa"
    AttentionInterface.register(_NAME, _by_heads)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    return _NAME


def _by_heads(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Takes [B, heads, L, width] and gives [B, L, heads, width], as transformers' own does."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    heads = max(MOST_SCORES // (len(query) * query.shape[2] * key.shape[2]), 1)
    slices = zip(query.split(heads, 1), key.split(heads, 1), value.split(heads, 1), strict=True)
    return torch.cat([sdpa_attention_forward(module, *part, *args, **kwargs)[0] for part in slices], 2), None
