"""A quantization config for a scheme: the readers' inverse."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.packing import Packing
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import DTYPES
from workbench.errors import WorkbenchError
from workbench.formats.fp4 import MXFP4
from workbench.formats.fp8 import FP8
from workbench.formats.scheme import Scheme
from workbench.intent import read_intent
from workbench.intent.native import MXFP4_BLOCKS


def settings_for(scheme: Scheme) -> Json:
    """The `fp8` dialect cannot say "per channel". Input scales are never static, which would take calibration."""
    format, storage = scheme.format, scheme.storage
    if storage and storage.packing is Packing.BLOCKS:
        return {"quant_method": "mxfp4"}
    if format is FP8 and scheme.granularity != "channel":
        block = {"weight_block_size": list(scheme.block)} if scheme.granularity == "block" else {}
        exponents = {"scale_fmt": "ue8m0"} if scheme.power_of_two else {}
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", **block, **exponents}
    layout, group = _group(scheme)
    return _compressed_tensors(layout, {"group_0": {"targets": ["Linear"], **group}})


def _compressed_tensors(layout: str, groups: Json) -> Json:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": groups,
    }


def _group(scheme: Scheme) -> tuple[str, Json]:
    """In compressed-tensors' words: the format of its tensors, and its weights and inputs."""
    format, storage = scheme.format, scheme.storage
    numbers = {"num_bits": format.bits, "type": "float" if format.floats else "int", "symmetric": True}
    weights = numbers | {"strategy": scheme.granularity, "dynamic": False}
    if scheme.block[0] > 1:
        weights["block_structure"] = list(scheme.block)
    elif scheme.block[1]:
        weights |= {"strategy": "tensor_group" if scheme.has_global_scale else "group", "group_size": scheme.block[1]}
    layout = "pack" if storage else numbers["type"]
    if storage and format.floats:
        weights["scale_dtype"], layout = f"torch.{DTYPES[scheme.scale_dtype][1]}", f"{scheme.name.lower()}-pack"
    inputs: Json = numbers | {"strategy": scheme.activations, "dynamic": True}
    if scheme.activations == "static":
        inputs |= {"strategy": "tensor", "dynamic": False}
    if scheme.has_global_scale:
        inputs |= {"strategy": "tensor_group", "dynamic": "local"}
    if scheme.activations == "group" or scheme.has_global_scale:
        inputs["group_size"] = scheme.block[1]
    return f"{layout}-quantized", {
        "weights": weights,
        **({"input_activations": inputs} if scheme.activations != "none" else {}),
    }


def with_schemes(checkpoint: Checkpoint, schemes: Mapping[Module, Scheme]) -> Checkpoint:
    """Only compressed-tensors can say that modules differ. The commonest scheme is for every `Linear` not named."""
    modules: dict[str, list[Module]] = defaultdict(list)
    for module, scheme in schemes.items():
        modules[json.dumps(_group(scheme))].append(module)
    groups, layouts = {}, set()
    for number, (described, own) in enumerate(sorted(modules.items(), key=lambda item: -len(item[1]))):
        layout, group = json.loads(described)
        layouts.add(layout)
        groups[f"group_{number}"] = {
            "targets": _targets(checkpoint, own) if number else ["Linear"],
            "format": layout,
            **group,
        }
    old = read_intent(checkpoint)
    kept = {key: old.settings[key] for key in ("kv_cache_scheme", "transform_config") if old.settings.get(key)}
    settings = _compressed_tensors(layouts.pop() if len(layouts) == 1 else "mixed-precision", groups) | kept
    return _with_config(checkpoint, settings)


def _targets(checkpoint: Checkpoint, modules: list[Module]) -> list[str]:
    """One pattern stands for all of a layer's experts."""
    chosen, targets = set(modules), []
    for module in modules:
        group = module.place.group
        whole = module.place.role == "expert" and chosen.issuperset(checkpoint.groups[group])
        targets.append(rf"re:{re.escape(group)}\..*" if whole else module.name)
    return list(dict.fromkeys(targets))


def for_family(scheme: Scheme, source: Checkpoint) -> Scheme:
    """GPT-OSS has a dialect of its own, which is all that engines load its 4-bit experts from."""
    if not (scheme.storage and source.interleaves_gate_and_up):
        return scheme
    if scheme is not MXFP4:
        raise WorkbenchError(f"{source.name}: this family's 4-bit experts are written only with --scheme mxfp4.")
    return MXFP4_BLOCKS


def with_scheme(checkpoint: Checkpoint, scheme: Scheme, more: Json | None = None) -> Checkpoint:
    """With a new quantization config in place of any old one."""
    return _with_config(checkpoint, settings_for(scheme) | (more or {}))


def _with_config(checkpoint: Checkpoint, settings: Json) -> Checkpoint:
    return replace(checkpoint, config=checkpoint.config | {"quantization_config": settings}, side_config=None)
