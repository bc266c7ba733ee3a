"""A trace, and the names of its tensors.

Each has a row for each token, sequence after sequence, and is there once for each tensor-parallel rank: whole, a slice
of the columns, or a partial sum. A layer's are named:

    layer.input                   the residual stream. The layer after the last one that was recorded has only this
    MODULE.input, MODULE.output   by the engine's name within the layer. A fused module goes by its parts
    query, key                    as attention is given them, after RoPE. MLA may have `positional_key` for `key`
    topk_ids, topk_weights        the routing, with any scaling factor in the weights

Those after the layers are `layer.input`, `norm.output`, and `logits` for the tokens that `logits.rows` numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from workbench.checkpoint.parsing import Json
from workbench.progress import Progress

if TYPE_CHECKING:
    from torch import Tensor

ByRank = dict[str, list["Tensor"]]


@dataclass(frozen=True)
class TracedEngine:
    """What it said of itself."""

    name: str
    version: str
    model: str  # the folder or hub id that it was started from
    ranks: int = 1
    dtype: str = "bfloat16"
    kv_cache: str = ""  # its dtype, if it is quantized
    quantization: str = ""
    overrides: str = ""  # of the config's keys, as JSON
    launch: str = ""  # with no secret
    kernels: dict[str, str] = field(default_factory=dict)  # by the engine's name for a module within its layer
    expert_ranks: list[int] = field(default_factory=list)  # under expert parallelism, the rank of each expert
    fused: list[str] = field(default_factory=list)  # tensors that exist only inside its kernels
    versions: dict[str, str] = field(default_factory=dict)
    unchecked: list[tuple[str, str]] = field(default_factory=list)  # what the run set out to follow and did not; why
    compiles: bool = False  # whether it serves with compiled code or CUDA graphs, which hooks cannot see
    assumes_defaults: bool = False  # it did not say whether it was told to quantize, or to override the config


@dataclass(frozen=True)
class TracedSequence:
    ids: list[int]
    prefilled: int  # the other tokens were computed one at a time, from the KV cache
    builtin: bool = False  # it is known to be from the built-in prompts
    greedy_from: int | None = None  # if the tokens from this one on should each be the likeliest


@dataclass(frozen=True)
class Trace:
    name: str  # for messages
    engine: TracedEngine
    sequences: list[TracedSequence]
    layers: list[int]  # those that were to be recorded
    read: Callable[[int | None], ByRank]  # a layer's tensors; None gives those after the layers
    digests: Callable[[], list[Json]] = list  # of each rank's weights, for `held.read_digests`

    @property
    def count(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)


class Request(NamedTuple):
    """What to record."""

    prompts: list[list[int]]
    layers: list[int]
    layer_count: int
    folder: Path  # an empty one, which lasts as long as the trace is read
    progress: Progress


class LiveEngine(NamedTuple):
    model: str  # the folder or hub id that it was started from
    record: Callable[[Request], Trace]
