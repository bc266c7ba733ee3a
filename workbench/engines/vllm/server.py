"""What a running vLLM states of itself. Only the launch line tells the size of a prefill chunk."""

import re

from workbench.engines.deployment import Deployment
from workbench.engines.gpus import Gpu
from workbench.engines.server import Server, version_in
from workbench.engines.serving import Serving
from workbench.intent.kv_cache import cache_dtype

CHUNK_FLAGS = ("--max-num-batched-tokens", "--long-prefill-token-threshold")
_CACHE_CONFIG = re.compile(r"(?m)^vllm:cache_config_info\{(.*)\}")
_BLOCK = 16


def read_server(server: Server, given: Deployment) -> None:
    line = _CACHE_CONFIG.search(server.page("metrics"))
    cache = dict(re.findall(r'(\w+)="([^"]*)"', line[1])) if line else {}
    dtype, block = cache.get("cache_dtype", "auto"), cache.get("block_size", "")
    stated = {"True": True, "False": False}.get(cache.get("enable_prefix_caching", ""))
    server.serving = Serving(
        version=version_in(server.document("version")),
        chunk=_chunk(given),
        usual_chunk=_usual_chunk(given.gpu),
        prefix_cache=_is_enabled(given, "prefix-caching") if stated is None else stated,
        block=int(block) if re.fullmatch(r"[1-9]\d{0,5}", block) else given.number_after("--block-size") or _BLOCK,
        quantized_cache=None if dtype == "auto" else bool(cache_dtype(dtype)),  # `auto` leaves it to the checkpoint
    )


def _is_enabled(given: Deployment, feature: str) -> bool | None:
    words = {f"--enable-{feature}": True, f"--no-enable-{feature}": False, f"--disable-{feature}": False}
    return next((words[word] for word in given.other_words if word in words), None)


def _chunk(given: Deployment) -> int | None:
    if _is_enabled(given, "chunked-prefill") is False:
        return 0
    return min(filter(None, map(given.number_after, CHUNK_FLAGS)), default=None)


def _usual_chunk(gpu: Gpu) -> int:
    """As `get_batch_defaults` gives it to a server. Of a card whose memory is not known, the largest."""
    if not gpu.memory or gpu.memory >= 160 << 30:
        return 16384
    return 8192 if gpu.memory >= 70 << 30 and gpu.name != "a100" else 2048
