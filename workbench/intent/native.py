"""Dialects with one scheme and an ignore list: fp8, mxfp8, mxfp4, fbgemm_fp8, and the formats that are only named."""

from dataclasses import replace

from workbench.checkpoint.modules import Module
from workbench.checkpoint.packing import Packing
from workbench.formats import format_of
from workbench.formats.fp4 import MXFP4
from workbench.formats.fp8 import CHANNEL, FP8, MXFP8
from workbench.formats.scheme import Scheme, Storage, unchecked
from workbench.formats.unquantized import PLAIN
from workbench.intent.modelopt import algorithm_scheme
from workbench.intent.record import Decision, Intent, Settings

IGNORE_KEYS = ("ignored_layers", "modules_to_not_convert")
MXFP4_EXPERTS = replace(MXFP4, storage=Storage(Packing.BYTES))
MXFP4_BLOCKS = replace(MXFP4, storage=Storage(Packing.BLOCKS, "blocks", "scales"))
LEFT_OUT = Decision(PLAIN, "left out by producers without being listed")


def read_fp8(settings: Settings, config: Settings) -> Intent:
    block = settings.block("weight_block_size")
    static = settings.get("activation_scheme", str, "dynamic") == "static"
    scheme = Scheme(
        FP8,
        block=block or (0, 0),
        activations="static" if static else "group" if block else "tensor",
        power_of_two=settings.get("scale_fmt", str) == "ue8m0",
    )
    intent = _uniform("fp8", settings, scheme, _four_bit_experts(settings, config))
    return replace(intent, scale_leaf="weight_scale_inv") if block else intent


def _four_bit_experts(settings: Settings, config: Settings) -> Decision | None:
    if algorithm := settings.get("moe_quant_algo", str):
        return Decision(algorithm_scheme(algorithm.upper()), "`moe_quant_algo`")
    for section in (settings, config, config.section("text_config")):
        for key in ("expert_dtype", "store_dtype"):
            if section.get(key, str) in ("fp4", "mxfp4"):
                return Decision(MXFP4_EXPERTS, f"`{key}`")
    return None


def read_mxfp8(settings: Settings, config: Settings) -> Intent:
    return _uniform("mxfp8", settings, MXFP8)


def read_mxfp4(settings: Settings, config: Settings) -> Intent:
    experts = Decision(MXFP4_BLOCKS, "`quant_method: mxfp4`, and no ignore list covers it")
    rest = Decision(PLAIN, "`quant_method: mxfp4` quantizes only the routed experts")

    def target(module: Module) -> Decision:
        return experts if module.place.role == "expert" else rest

    return Intent("mxfp4", settings.values, MXFP4_BLOCKS, target, settings.ignore_lists(*IGNORE_KEYS))


def read_fbgemm(settings: Settings, config: Settings) -> Intent:
    limit = settings.get("activation_scale_ub", int | float)
    return _uniform("fbgemm_fp8", settings, replace(CHANNEL, activation_limit=limit))


def read_unchecked(settings: Settings, config: Settings) -> Intent:
    method = settings.get("quant_method", str, "unknown")
    return _uniform(method, settings, unchecked(method.upper()))


def _uniform(dialect: str, settings: Settings, scheme: Scheme, experts: Decision | None = None) -> Intent:
    lists = settings.ignore_lists(*IGNORE_KEYS)
    unlisted = Decision(scheme, f"`quant_method: {dialect}`, and no ignore list covers it")
    never_listed = ("head",) if lists else ("head", "router")

    def target(module: Module) -> Decision:
        role = module.place.role
        if role == "expert":
            return experts if experts and (module.place.tower == "text" or module.packing) else unlisted
        return LEFT_OUT if role in never_listed and format_of(module).plain else unlisted

    return Intent(dialect, settings.values, scheme, target, lists)
