"""Edits of the quantization config."""

import copy
import re
from collections.abc import Collection, Iterable

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.engines.engine import Engine
from workbench.formats import format_of
from workbench.intent import read_intent, with_settings
from workbench.intent.kv_cache import CACHE_TENSOR
from workbench.intent.matching import NameList
from workbench.intent.transforms import online_rotations


def with_true_ignore_list(
    checkpoint: Checkpoint,
    readers: Iterable[tuple[type[Engine], str]],
    every_key: bool = False,
    only_needed: bool = False,
) -> Checkpoint:
    """One list under every key in use: all that is stored unquantized, by each engine's names, and nothing else."""
    intent = read_intent(checkpoint)
    if intent.dialect == "none":
        return checkpoint
    quantized = [module for module in checkpoint.modules.values() if format_of(module).quantized]
    kept = [entry for names in intent.ignore_lists for entry in _harmless(names, quantized) if not only_needed]
    quantized_groups = {module.place.group for module in quantized}
    plain = [
        modules[0]
        for place, modules in checkpoint.places.items()
        if format_of(modules[0]).plain and place.is_linear and place.group not in quantized_groups
    ]
    wanted = (entry for engine, version in readers for entry in engine.ignore_entries(checkpoint, plain, version))
    entries = list(dict.fromkeys([*kept, *wanted]))
    keys = {names.key for names in intent.ignore_lists}
    if intent.dialect == "compressed-tensors":
        keys.add("ignore")
    elif intent.dialect == "quark":
        keys.add("exclude")
    elif intent.dialect == "modelopt":
        keys |= {"exclude_modules", "ignore"} if checkpoint.side_config else keys or {"ignore"}
    elif every_key:
        keys |= {"modules_to_not_convert", "ignored_layers"}
    return with_settings(checkpoint, dict.fromkeys(sorted(keys or {"modules_to_not_convert"}), entries))


def _harmless(names: NameList, quantized: Collection[Module]) -> Iterable[str]:
    caught = {name for module in quantized if names.match(module) for name in (module.name, module.place.group)}
    return names.unused(caught | {module.place.group for module in quantized})


def with_unquantized_cache(checkpoint: Checkpoint) -> Checkpoint:
    unused = [name for name in checkpoint.outside_experts if CACHE_TENSOR.search(name)]
    edited = with_settings(checkpoint, {"kv_cache_scheme": None, "kv_cache_quant_algo": None})
    return edited.with_tensors(dict.fromkeys(unused))


def with_rotations_ignoring(checkpoint: Checkpoint, modules: Iterable[Module]) -> Checkpoint:
    """These modules are left out of every rotation that is undone as the model runs."""
    patterns = (re.escape(module.place.pattern).replace(r"\*", r"\d+") for module in modules)
    entries = [f"re:{pattern}$" for pattern in dict.fromkeys(patterns)]
    online = {rotation.suffix for rotation in online_rotations(checkpoint)}
    transforms = copy.deepcopy(read_intent(checkpoint).settings["transform_config"])
    for name, group in transforms["config_groups"].items():
        for step in group["apply"]:
            if f".{name}_{step['location'].removeprefix('weight_')}" in online:
                step["ignore"] = [*(step.get("ignore") or ()), *entries]
    return with_settings(checkpoint, {"transform_config": transforms})
