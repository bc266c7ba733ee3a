"""The KV cache as a checkpoint declares it, and its scales."""

import re
from collections import defaultdict

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import locate
from workbench.formats.fp8 import CACHE_DTYPE
from workbench.intent.record import Intent

FP8_CACHE = CACHE_DTYPE
CACHE_TENSOR = re.compile(r"\.(?:[qkv]|kv|prob)_(?:proj\.output_)?(?:scale|zero_point)$")
_SCALE = re.compile(r"\.(k|v|kv)_(?:proj\.output_)?scale$")


def declared_cache(intent: Intent) -> str:
    """Its dtype, or empty where it is not quantized."""
    scheme = intent.settings.get("kv_cache_scheme") or intent.settings.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        kind, bits = scheme.get("type"), scheme.get("num_bits")
        return FP8_CACHE if (kind, bits) == ("float", 8) else f"{bits}-bit {kind}"
    return FP8_CACHE if str(scheme).upper() == "FP8" else str(scheme or "").lower().removesuffix("none")


def cache_scales(checkpoint: Checkpoint) -> dict[int, dict[str, str]]:
    """By layer of the text model, the tensor that holds the scale of `k` and of `v`."""
    scales: dict[int, dict[str, str]] = defaultdict(dict)
    for name in checkpoint.outside_experts:
        if match := _SCALE.search(name):
            place = locate(name, checkpoint.layer_count)[0]
            if place.tower == "text" and place.layer is not None:
                scales[place.layer].update(dict.fromkeys(match[1], name))
    return dict(scales)


def cache_dtype(name: str) -> str:
    """From an engine's option. Empty where the cache is not quantized."""
    return "" if name in ("auto", "bfloat16", "bf16", "float16") else FP8_CACHE if name == "fp8" else name
