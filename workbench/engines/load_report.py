"""What an engine does with a checkpoint. The probe and the rules fill in the same record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import Place
from workbench.engines.reasons import Why
from workbench.formats import format_of
from workbench.formats.format import UNKNOWN, Format
from workbench.formats.scheme import Scheme

OBSERVED, PREDICTED = "observed", "predicted"  # in the engine's own code, or by the built-in rules


class EngineModule(NamedTuple):
    """What the engine makes for one of the checkpoint's modules."""

    format: Format = UNKNOWN
    prefix: str = ""  # the engine's name for it; modules fused into one share it
    method: str = ""  # the engine's quant method class
    scale_leaf: str = ""  # the name that it loads the scale by, `weight_scale_inv` or `weight_scale`
    served: bool = True  # otherwise it is no part of the served model
    basis: str = PREDICTED  # of the fields above; predicted if the engine refused to build it
    reason: str = ""  # a clause: "it never quantizes this family's routers"
    ignore_entry: str = ""  # the entry that keeps it unquantized
    kernel: str = ""  # the engine's name for what multiplies by it; empty if none does, or that is not known
    at_load: Scheme | None = None  # what it is quantized to once it is loaded
    why: Why | None = None  # what the engine's own matchers answered, which `reason` then puts in words

    def explained(self, why: Why) -> "EngineModule":
        return self._replace(reason=why.clause, ignore_entry=why.entry, why=why)


UNKNOWN_MODULE = EngineModule()
DRAFT_SKIPPED = EngineModule(served=False, reason="the main model leaves out the draft layers")
DEQUANTIZED = "dequantized"  # in place of a kernel, for a module that is turned into BF16 while it loads


class Advice(NamedTuple):
    explanation: str
    fix: str = ""
    config: Mapping[str, object] = {}  # the fields that the fix sets


class Refusal(NamedTuple):
    message: str  # the engine's own words where observed
    tensors: tuple[str, ...] = ()  # by checkpoint name: first the one being loaded; empty if none can be named
    advice: Advice | None = None  # where the engine knows the cause
    of_deployment: bool = False  # another card or other flags may do
    jointly: bool = False  # a fused module's tensors are all named, though a fault in one is enough
    when_run: bool = False  # it starts, and fails on its first tokens. This is always predicted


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
    basis: str  # of the casts, drops, gaps, refusals and misalignments. Each module states its own
    built: Mapping[str, EngineModule] = field(repr=False)  # for every module of the checkpoint
    knows_architecture: bool = True  # if not, every module is unknown and nothing below is claimed
    why_unknown: str = ""  # a clause, where the engine itself was asked
    cast: tuple[str, ...] = ()  # tensors cast from one format to another with no scaling
    dropped: tuple[str, ...] = ()  # tensors silently not loaded, less the harmless (draft layers, tied head)
    regrouped: frozenset[str] = frozenset()  # scales that the loader cuts up in a way of its own, and uses in full
    unloaded: tuple[Unloaded, ...] = ()  # less the harmless (vocabulary padding, KV-cache scales)
    refusals: tuple[Refusal, ...] = ()
    misalignments: tuple[TpMisalignment, ...] = ()
    lacks_quant_method: bool = False  # so the engine passed over the quantization config
    notes: tuple[str, ...] = ()
    unchecked: tuple[tuple[str, str], ...] = ()  # steps of starting up that were not followed, and why
    failed: tuple[tuple[str, str], ...] = ()  # those that our probe tried and could not run, so nothing is decided
    unfollowed: tuple[str, ...] = ()  # flags that change the model in ways that are not followed
    kv_cache: str = ""  # the cache's dtype where it is quantized: fp8_e4m3, fp8_e5m2, or the engine's name for another
    dropped_cache_scales: frozenset[str] = frozenset()  # not loaded, which matters only to a quantized cache
    unknown_arithmetic: str = ""  # a clause, if it chose a kernel that we do not know, so no layer can be emulated
    floors_tiny_scales: bool = False  # for the kernels that give NaN on them
    ignore_key: str = ""  # the ignore list that the engine reads
    unread_lists: Mapping[str, str] = field(default_factory=dict)  # each with the key that hides it, if one does
    # The rest are always predicted.
    unknown_tensors: tuple[str, ...] = ()  # the rules cannot tell what it does with these, so nothing is decided
    misread: frozenset[str] = frozenset()  # modules whose blocks it takes for another size than they have
    unrotated: frozenset[str] = frozenset()  # modules that are stored rotated, and whose activations it leaves alone
    mtp_modules: Mapping[str, EngineModule] = field(default_factory=dict, repr=False)  # under speculative decoding

    def held_format(self, module: Module) -> Format:
        """The format that the engine holds a module in. Where that is not known, the stored one."""
        built = self.built.get(module.name, UNKNOWN_MODULE).format
        return built if built.supported else format_of(module)


def unknown_report(checkpoint: Checkpoint, version: str, basis: str, why: str = "") -> LoadReport:
    built = dict.fromkeys(checkpoint.modules, UNKNOWN_MODULE)
    return LoadReport(version, basis, built, knows_architecture=False, why_unknown=why)


def is_cast(stored: Format, built: Format) -> bool:
    """Whether loading copies values into another format, with no scaling."""
    return stored is not built and stored.supported and built.supported


def unloaded_scale(place: Place) -> float:
    """What a scale holds if loading never writes to it, where that was not observed."""
    return 1.0 if place.role == "expert" else -3.4028234663852886e38
