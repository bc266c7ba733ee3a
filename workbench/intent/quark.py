"""AMD Quark: one global scheme, others for modules that match a glob, and an `exclude` list."""

from dataclasses import replace

from workbench.checkpoint.modules import Module
from workbench.formats.fp8 import FP8
from workbench.formats.scheme import Scheme, unchecked
from workbench.formats.unquantized import PLAIN
from workbench.intent.matching import NameList
from workbench.intent.native import MXFP4_EXPERTS
from workbench.intent.record import Decision, Intent, Settings


def read(settings: Settings, config: Settings) -> Intent:
    layers = settings.section("layer_quant_config")
    globs = NameList("layer_quant_config", tuple(layers.values), origin=settings.origin)
    listed = {
        glob: Decision(layer_scheme(layers.section(glob)), f"`{glob}` in `{globs.key}`") for glob in globs.entries
    }
    rest = Decision(layer_scheme(settings.section("global_quant_config")), "`global_quant_config`")

    def target(module: Module) -> Decision:
        return listed.get(globs.match(module) or "", rest)

    others = tuple(dict.fromkeys(decision.scheme for decision in listed.values()))
    default = next((scheme for scheme in (rest.scheme, *others) if not scheme.format.plain), PLAIN)
    lists, singly = settings.ignore_lists("exclude"), globs.names_single_experts
    return Intent("quark", settings.values, default, target, lists, targets_single_experts=singly, others=others)


def layer_scheme(layer: Settings) -> Scheme:
    if any(isinstance(layer.values.get(key), list) for key in ("weight", "input_tensors")):
        return unchecked("Quark's two-stage quantization")
    weight, inputs = layer.section("weight"), layer.section("input_tensors")
    dtype, input_dtype = weight.get("dtype", str, ""), inputs.get("dtype", str, "")
    blocks = {"per_tensor": (0, 0), "per_channel": (1, 0), "per_block": weight.block("block_size")}
    if not dtype:
        return PLAIN
    if input_dtype not in ("", dtype):
        return unchecked(f"{dtype} with {input_dtype} inputs".upper())
    if dtype == "fp4" and weight.get("group_size", int) == 32:
        return replace(MXFP4_EXPERTS, activations="group" if input_dtype else "none")
    if dtype != "fp8_e4m3" or not (block := blocks.get(weight.get("qscheme", str))):
        return unchecked(dtype.upper())
    if not input_dtype or not inputs.get("is_dynamic", bool):
        return Scheme(FP8, block, "static" if input_dtype else "none")
    return Scheme(FP8, block, {"per_tensor": "tensor", "per_group": "group"}.get(inputs.get("qscheme", str), "token"))
