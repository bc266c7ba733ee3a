"""How a server schedules and caches requests, and the kinds of request that it may get wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field

PREFILL, DECODING = "prefill", "decoding"  # of requests that are sent one at a time
LOAD, PREFIX, LONG = "load", "prefix", "long"  # many at once, on a repeated prefix, and past one prefill chunk
KV_CACHE = "kv-cache"  # where the cause is known to be in the quantized cache


@dataclass(frozen=True)
class Serving:
    """By the server's own word, or else by its launch line. None is not known."""

    version: str = ""
    chunk: int | None = None  # the most tokens of one prompt that are prefilled in a step; 0 where none is split
    usual_chunk: int = 0  # the engine's default on this card
    prefix_cache: bool | None = None
    block: int = 1  # tokens; a prefix is reused in whole blocks
    quantized_cache: bool | None = None
    flags: Mapping[str, str] = field(default_factory=dict)  # others that it states, by the engine's names

    @property
    def likely_chunk(self) -> int:
        return self.usual_chunk if self.chunk is None else self.chunk
