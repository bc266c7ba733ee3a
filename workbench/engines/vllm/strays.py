"""What vLLM 0.35.0 does with a tensor that is no module's weight or scale, and that the family has no vector for."""

import re
from enum import Enum, auto

from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import FUSED_PARTS, Place
from workbench.checkpoint.packing import Packing
from workbench.engines.vllm.families import Family
from workbench.formats.scheme import Scheme
from workbench.intent.kv_cache import CACHE_TENSOR

_CACHE_TENSOR = re.compile(r"self_attn\.(?:(?:attn\.)?[qkv]_(?:scale|zero_point)|kv_scale|[kv]_proj\.[kv]_scale)$")
_OUTPUT_SCALE = re.compile(r"self_attn\.(?:[qkv]_proj\.|prob_)output_scale$")
_ROTARY = re.compile(r"rotary_(?:pos_)?emb\.inv_freq|rotary_emb\.(?:cos|sin)_cached")


class Fate(Enum):
    HARMLESS = auto()  # it is loaded, or skipped and of no use
    DROPPED = auto()
    REFUSED = auto()
    UNKNOWN = auto()


def is_expected(name: str, dialect: str) -> bool:
    """The KV cache's scales and the rotary tables, which it loads or has no use for."""
    if dialect != "none" and _CACHE_TENSOR.search(name):
        return True
    return bool(_ROTARY.search(name) or (dialect in ("fp8", "quark") and _OUTPUT_SCALE.search(name)))


def fate_beside(module: Module, leaf: str, scheme: Scheme, family: Family, dialect: str) -> Fate:
    """Of the tensor `leaf` of a module that is built in `scheme`."""
    storage = scheme.storage
    if leaf == "bias":
        return _fate_of_bias(module, family)
    if leaf in ((storage.weight, storage.zero_point, storage.shape) if storage else ("weight",)):
        return Fate.HARMLESS
    if leaf == "g_idx" and dialect != "none":
        return Fate.HARMLESS
    loaded_by_some = CACHE_TENSOR.search(f".{leaf}") or leaf == "input_scale_ub"
    if loaded_by_some or module.fused_experts or not _knows_every_parameter(scheme, dialect):
        return Fate.UNKNOWN
    return fate_of_spare(module.place, leaf, family)


def fate_of_spare(place: Place, leaf: str, family: Family) -> Fate:
    """Where the module is known to have no such parameter."""
    lone = place.role not in ("expert", "head") and place.group.rpartition(".")[2] not in FUSED_PARTS
    return Fate.DROPPED if lone and place.tower == "text" and leaf.endswith(family.drops_spare) else Fate.REFUSED


def _knows_every_parameter(scheme: Scheme, dialect: str) -> bool:
    """Other quant methods have more parameters than the scheme names, or map other names to them."""
    if scheme.storage:
        return dialect == "compressed-tensors"
    return scheme.format.floats and dialect != "quark"


def _fate_of_bias(module: Module, family: Family) -> Fate:
    role = module.place.role
    if role in family.refuses_biases:
        return Fate.REFUSED
    # Some of GPTQ's producers give each module a bias of zeros, and headers do not show values.
    if module.packing is Packing.GPTQ or module.fused_experts or (role == "head" and family.adds_head_bias):
        return Fate.UNKNOWN
    return Fate.DROPPED
