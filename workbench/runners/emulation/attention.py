"""Attention, with a place to round what the KV cache holds, and in bounded memory for MLA.

MLA's values are narrower than its keys. Torch has no fused CPU kernel for that, and would hold every head's float32
scores at once: gigabytes for DeepSeek. Tensors here are [batch, heads, length, width].
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

MOST_SCORES = 1 << 23

CacheHook = Callable[[Tensor, str], Tensor]  # is given keys with `k` and values with `v`, and gives them back


@contextmanager
def hooked_attention() -> Iterator[None]:
    """Under transformers' own two names, since some models build another mask for a name that they do not know."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    overrides = ALL_ATTENTION_FUNCTIONS._local_mapping
    earlier = dict(overrides)
    overrides.update(
        sdpa=partial(_attend, ALL_ATTENTION_FUNCTIONS._global_mapping["sdpa"]), eager=partial(_attend, _eager)
    )
    try:
        yield
    finally:
        overrides.clear()
        overrides.update(earlier)


def hook_cache(attention: nn.Module, hook: CacheHook) -> None:
    vars(attention)["cache_hook"] = hook
    if hasattr(attention, "kv_a_layernorm"):  # MLA caches the latent vector, from which keys and values are made
        attention.get_submodule("kv_a_layernorm").register_forward_hook(lambda _, __, latent: hook(latent, "k"))


def _eager(module: Any, *args: Any, **kwargs: Any) -> Any:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)


def _attend(
    attend: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Gives [batch, length, heads, width] first, as transformers' own does."""
    hook, latent = getattr(module, "cache_hook", None), hasattr(module, "kv_a_layernorm")
    if hook and latent:
        made, positional = key.split([key.shape[-1] - module.qk_rope_head_dim, module.qk_rope_head_dim], -1)
        key = torch.cat([made, hook(positional, "k")], -1)
    elif hook:
        key, value = hook(key, "k"), hook(value, "v")
    if attend is _eager or not latent or key.shape[1] != query.shape[1]:
        return attend(module, query, key, value, *args, **kwargs)
    heads = max(MOST_SCORES // (len(query) * query.shape[2] * key.shape[2]), 1)
    slices = zip(query.split(heads, 1), key.split(heads, 1), value.split(heads, 1), strict=True)
    return torch.cat([attend(module, *part, *args, **kwargs)[0] for part in slices], 2), None
