"""NVIDIA ModelOpt: one algorithm with excluded globs, or one algorithm per listed module."""

from dataclasses import replace

from workbench.checkpoint.modules import Module
from workbench.checkpoint.packing import Packing
from workbench.formats.fp4 import NVFP4
from workbench.formats.fp8 import BLOCK, CHANNEL, MXFP8, STATIC
from workbench.formats.scheme import Scheme, Storage, unchecked
from workbench.formats.unquantized import PLAIN
from workbench.intent.record import Decision, Intent, Settings

_NVFP4 = replace(NVFP4, storage=Storage(Packing.BYTES, global_scale="weight_scale_2"))
WEIGHT_ONLY = {"NVFP4": "W4A16_NVFP4"}
_ALGORITHMS = {
    "": PLAIN,
    "FP8": STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL,
    "FP8_PB_WO": BLOCK,
    "FP8_BLOCK_SCALES": BLOCK,
    "MXFP8": MXFP8,
    "NVFP4": replace(_NVFP4, activations="static"),
    "W4A16_NVFP4": _NVFP4,
}
_UNLISTED = Decision(PLAIN, "not in `quantized_layers`")


def read(settings: Settings, config: Settings) -> Intent:
    lists = settings.ignore_lists("exclude_modules", "ignore")
    if settings.get("quant_algo", str) != "MIXED_PRECISION":
        everything = Decision(_scheme(settings), "`quant_algo`, and no ignore list covers it")
        return Intent("modelopt", settings.values, everything.scheme, lambda module: everything, lists)

    layers = settings.section("quantized_layers")
    listed = {
        name: Decision(_scheme(layers.section(name)), f"`{name}` in `quantized_layers`") for name in layers.values
    }

    def target(module: Module) -> Decision:
        return listed.get(module.name) or listed.get(module.place.group, _UNLISTED)

    default = next((decision.scheme for decision in listed.values() if decision.scheme.format.quantized), STATIC)
    singly = any(".experts." in name for name in listed)
    others = tuple(dict.fromkeys(decision.scheme for decision in listed.values()))
    return Intent("modelopt", settings.values, default, target, lists, targets_single_experts=singly, others=others)


def _scheme(settings: Settings) -> Scheme:
    return algorithm_scheme(settings.get("quant_algo", str, "").upper())


def algorithm_scheme(algorithm: str) -> Scheme:
    return _ALGORITHMS.get(algorithm) or unchecked(algorithm)
