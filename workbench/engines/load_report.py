"""The engine's report of a checkpoint. The probe and the rules fill in the same record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from workbench.checkpoint.model import Checkpoint
from workbench.progress import Progress, silent


class EngineModule(NamedTuple):
    """What the engine makes for one of the checkpoint's modules."""

    kind: str  # fp8, plain, other (4-bit and integer forms), absent (no part of the served model) or unknown
    prefix: str = ""  # the engine's module; those fused into one share it
    method: str = ""  # the engine's quant method class
    reason: str = ""  # why, as a clause, where that is known: "it never quantizes this family's routers"
    scale_leaf: str = ""  # of FP8: the name that it loads the scale by, `weight_scale_inv` or `weight_scale`


UNKNOWN = EngineModule("unknown")
NO_QUANT_METHOD = "the quantization config has no `quant_method`, so it quantizes nothing"  # a `reason`


class Refusal(NamedTuple):
    message: str  # the engine's own words where observed
    tensors: tuple[str, ...] = ()  # by checkpoint name: first the one being loaded; empty if none can be named


class Unloaded(NamedTuple):
    """A parameter that loading leaves wholly or partly as it was made."""

    parameter: str  # the engine's name
    tensors: tuple[str, ...]  # the checkpoint names that would have filled the gaps: which expert, which shard
    fill: float | None = None  # what a scale holds meanwhile, where that is known


class TpMisalignment(NamedTuple):
    """Modules whose tensor-parallel slice is not whole blocks."""

    modules: tuple[str, ...]
    refused: bool  # otherwise this version refines or pads the blocks
    working_sizes: tuple[int, ...]
    detail: str = ""  # the engine's message, or what it does instead


@dataclass(frozen=True)
class LoadReport:
    version: str
    basis: str  # observed or predicted
    built: Mapping[str, EngineModule] = field(repr=False)  # for every module of the checkpoint
    knows_architecture: bool = True  # if not, every module is `unknown` and nothing below is claimed
    cast: tuple[str, ...] = ()  # tensors cast into or out of FP8 with no scaling
    dropped: tuple[str, ...] = ()  # tensors silently not loaded, less the harmless (draft layers, tied head)
    unloaded: tuple[Unloaded, ...] = ()  # less the harmless (vocabulary padding, KV-cache scales)
    refusals: tuple[Refusal, ...] = ()
    slicing: tuple[TpMisalignment, ...] = ()
    ignore_key: str = ""  # the ignore list that the engine read
    notes: tuple[str, ...] = ()
    # What speculative decoding would build for the draft layers that `built` calls absent. Always predicted.
    mtp_modules: Mapping[str, EngineModule] = field(default_factory=dict, repr=False)

    @property
    def title(self) -> str:
        return f"vLLM {self.version}"


class Engine(Protocol):
    def load(self, checkpoint: Checkpoint, tp: int = 1, progress: Progress = silent) -> LoadReport:
        """Reads the checkpoint's config and headers only. Raises WorkbenchError if the engine cannot be asked."""
