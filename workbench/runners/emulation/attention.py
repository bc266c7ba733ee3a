"""Attention, with a place to round what the KV cache holds, and in bounded memory for MLA.

MLA's values are narrower than its keys. Torch has no fused CPU kernel for that, and would hold every head's float32
scores at once: gigabytes for DeepSeek. Tensors here are [batch, heads, length, width].
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint.transformers_private import attention_replaced
from workbench.errors import NotRunnable

MOST_SCORES = 1 << 23
_NO_KV_CACHE = ("linear_attention", "mamba", "conv", "moe", "mlp")  # in transformers' `layer_types`
_NOT_ROUNDED = "so the KV cache's rounding cannot be emulated"

CacheHook = Callable[[Tensor, str], Tensor]  # is given keys with `k` and values with `v`, and gives them back
AttentionHook = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]  # the same for queries, keys and values at once
AS_ROPE, AFTER_ROPE, AFTER_CACHE = "as_rope_hook", "after_rope_hook", "after_cache_hook"  # in the order of running


def hooked_attention() -> AbstractContextManager[None]:
    """Under transformers' own two names, since some models build another mask for a name that they do not know."""
    return attention_replaced(lambda sdpa: {"sdpa": partial(_attend, sdpa), "eager": partial(_attend, _eager)})


@contextmanager
def attention_hook(attention: nn.Module | None, when: str, hook: AttentionHook) -> Iterator[None]:
    hooks = {} if attention is None else vars(attention)
    hooks[when] = hook
    try:
        yield
    finally:
        del hooks[when]


def keeps_cache(config: Any, layer: int) -> bool:
    types = getattr(config, "layer_types", None)
    return not types or types[layer] not in _NO_KV_CACHE


def hook_cache(attention: nn.Module | None, hook: CacheHook, config: Any) -> None:
    """Raises NotRunnable, now or as it runs, unless the hook gets what the engine would cache."""
    latent = hasattr(attention, "kv_a_layernorm")  # MLA caches that vector, from which keys and values are made
    if attention is None or (getattr(config, "kv_lora_rank", None) and not latent):
        raise NotRunnable(f"what its layers cache was not found in transformers' modules, {_NOT_ROUNDED}")
    calls = 0

    def counted(tensor: Tensor, kind: str) -> Tensor:
        nonlocal calls
        calls += 1
        return hook(tensor, kind)

    def require_calls(module: nn.Module, *_: Any) -> None:
        if calls < 2:  # keys and values, or MLA's latent vector and positional keys
            raise NotRunnable(f"{type(module).__name__} bypasses transformers' attention registry, {_NOT_ROUNDED}")

    vars(attention)["cache_hook"] = counted
    attention.register_forward_hook(require_calls)
    if latent:
        attention.get_submodule("kv_a_layernorm").register_forward_hook(lambda _, __, made: counted(made, "k"))


def _eager(module: Any, *args: Any, **kwargs: Any) -> Any:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)


def _hooked(module: nn.Module, when: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    return vars(module)[when](*tensors) if when in vars(module) else tensors


def _attend(
    attend: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Gives [batch, length, heads, width] first, as transformers' own does."""
    hook, latent = getattr(module, "cache_hook", None), hasattr(module, "kv_a_layernorm")
    query, key, value = _hooked(module, AFTER_ROPE, *_hooked(module, AS_ROPE, query, key, value))
    if hook and latent:
        made, positional = key.split([key.shape[-1] - module.qk_rope_head_dim, module.qk_rope_head_dim], -1)
        key = torch.cat([made, hook(positional, "k")], -1)
    elif hook:
        key, value = hook(key, "k"), hook(value, "v")
    query, key, value = _hooked(module, AFTER_CACHE, query, key, value)
    if attend is _eager or not latent or key.shape[1] != query.shape[1]:
        return attend(module, query, key, value, *args, **kwargs)
    heads = max(MOST_SCORES // (len(query) * query.shape[2] * key.shape[2]), 1)
    slices = zip(query.split(heads, 1), key.split(heads, 1), value.split(heads, 1), strict=True)
    return torch.cat([attend(module, *part, *args, **kwargs)[0] for part in slices], 2), None
