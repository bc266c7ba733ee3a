"""Edits of the quantization config."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from workbench.checkpoint.model import Checkpoint, Json
from workbench.checkpoint.modules import Module
from workbench.engines.vllm.engine_names import ignore_entries
from workbench.formats.scheme import BLOCK, CHANNEL, TENSOR, Scheme
from workbench.intent import read_intent, with_settings
from workbench.intent.matching import NameList

SCHEMES = {"block": BLOCK, "channel": CHANNEL, "tensor": TENSOR}


def settings_for(scheme: Scheme) -> Json:
    """A quantization config for one scheme. Only compressed-tensors can say "per channel"."""
    if scheme.granularity != "channel":
        block = {"weight_block_size": list(scheme.block)} if scheme.granularity == "block" else {}
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", **block}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


def is_linear(module: Module) -> bool:
    place = module.place
    return place.role != "embedding" and not (place.role == "other" and ("conv" in place.part or "norm" in place.part))


def with_true_ignore_list(checkpoint: Checkpoint, version: str, every_key: bool = False) -> Checkpoint:
    """One list under every key in use: all that is stored unquantized, by the engine's names, and nothing FP8."""
    intent = read_intent(checkpoint)
    if intent.dialect == "none":
        return checkpoint
    fp8 = [module for module in checkpoint.modules.values() if module.kind == "fp8"]
    kept = [entry for names in intent.ignore_lists for entry in _harmless(names, fp8)]
    quantized_groups = {module.place.group for module in fp8}
    plain = [
        modules[0]
        for place, modules in checkpoint.places.items()
        if modules[0].kind == "plain" and is_linear(modules[0]) and place.group not in quantized_groups
    ]
    entries = list(dict.fromkeys([*kept, *ignore_entries(checkpoint, plain, version)]))
    keys = {names.key for names in intent.ignore_lists}
    if intent.dialect == "compressed-tensors":
        keys.add("ignore")
    elif intent.dialect == "modelopt":
        keys |= {"exclude_modules", "ignore"} if checkpoint.side_config else keys or {"ignore"}
    elif every_key:
        keys |= {"modules_to_not_convert", "ignored_layers"}
    return with_settings(checkpoint, dict.fromkeys(sorted(keys or {"modules_to_not_convert"}), entries))


def _harmless(names: NameList, fp8: Collection[Module]) -> Iterable[str]:
    caught = {name for module in fp8 if names.match(module) for name in (module.name, module.place.group)}
    return names.unused(caught | {module.place.group for module in fp8})


def with_dynamic_activations(checkpoint: Checkpoint) -> Checkpoint:
    intent = read_intent(checkpoint)
    if intent.dialect == "compressed-tensors":
        groups = {name: _dynamic_group(group) for name, group in intent.settings["config_groups"].items()}
        edited = with_settings(checkpoint, {"config_groups": groups})
    elif intent.dialect == "modelopt":  # it has no dynamic per-tensor form, but the native dialect reads its weights
        ignored = [entry for names in intent.ignore_lists for entry in names.entries]
        edited = with_scheme(checkpoint, TENSOR, {"modules_to_not_convert": ignored})
    else:
        edited = with_settings(checkpoint, {"activation_scheme": "dynamic"})
    scales = [module.input_scale for module in checkpoint.modules.values() if module.kind == "fp8"]
    return edited.with_tensors(dict.fromkeys(filter(None, scales)))


def _dynamic_group(group: Json) -> Json:
    inputs = group.get("input_activations")
    if not inputs or inputs.get("dynamic") or inputs.get("num_bits", 8) != 8:
        return group
    return group | {"input_activations": inputs | {"dynamic": True, "strategy": "token", "observer": None}}


def with_scheme(checkpoint: Checkpoint, scheme: Scheme, more: dict[str, Any] | None = None) -> Checkpoint:
    """With a new quantization config in place of any old one."""
    config = checkpoint.config | {"quantization_config": settings_for(scheme) | (more or {})}
    return replace(checkpoint, config=config, side_config=None)
