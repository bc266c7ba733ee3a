"""Ways around static input scales that are absent or wrong."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import companion_name
from workbench.checkpoint.names import split_label
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import Computed, LazyTensor
from workbench.errors import WorkbenchError
from workbench.formats import SCHEMES, format_of
from workbench.formats.scales import as_multiplier, read_scale
from workbench.intent import read_intent, with_settings
from workbench.intent.modelopt import WEIGHT_ONLY
from workbench.intent.writing import with_scheme


def with_dynamic_activations(checkpoint: Checkpoint) -> Checkpoint:
    intent = read_intent(checkpoint)
    if intent.dialect == "compressed-tensors":
        groups = {name: _dynamic_group(group) for name, group in intent.settings["config_groups"].items()}
        edited = with_settings(checkpoint, {"config_groups": groups})
    elif intent.dialect == "modelopt":  # it has no dynamic per-tensor form, but the native dialect reads its weights
        if intent.settings.get("quant_algo") == "MIXED_PRECISION":
            raise WorkbenchError(f"{checkpoint.name} mixes formats, and ModelOpt has no dynamic form of its FP8.")
        ignored = [entry for names in intent.ignore_lists for entry in names.entries]
        edited = with_scheme(checkpoint, SCHEMES["tensor"], {"modules_to_not_convert": ignored})
    elif intent.dialect == "quark":
        layers = intent.settings.get("layer_quant_config") or {}
        changes = {"layer_quant_config": {glob: _dynamic_layer(layer) for glob, layer in layers.items()}}
        changes["global_quant_config"] = _dynamic_layer(intent.settings["global_quant_config"])
        edited = with_settings(checkpoint, changes)
    else:
        edited = with_settings(checkpoint, {"activation_scheme": "dynamic"})
    eight_bit = (module for module in checkpoint.modules.values() if format_of(module).quantized and not module.packing)
    return edited.with_tensors({module.input_scale: None for module in eight_bit if module.input_scale})


def _dynamic_group(group: Json) -> Json:
    inputs = group.get("input_activations")
    if not inputs or inputs.get("dynamic") or inputs.get("num_bits", 8) != 8:
        return group
    # Fused experts take per-tensor weights only with per-tensor inputs.
    strategy = "tensor" if (group.get("weights") or {}).get("strategy") == "tensor" else "token"
    return group | {"input_activations": inputs | {"dynamic": True, "strategy": strategy, "observer": None}}


def _dynamic_layer(layer: Json) -> Json:
    inputs = layer.get("input_tensors")
    return layer | {"input_tensors": inputs | {"is_dynamic": True}} if inputs else layer


def with_weights_only(checkpoint: Checkpoint) -> Checkpoint:
    """For the modules that have a global scale, which have no dynamic form."""
    intent = read_intent(checkpoint)

    def edited(settings: Json) -> Json:
        if "quant_algo" in settings:
            return settings | {"quant_algo": WEIGHT_ONLY.get(settings["quant_algo"], settings["quant_algo"])}
        weights = settings.get("weights") or {}
        return settings | {"input_activations": None} if weights.get("num_bits") == 4 else settings

    changes = {"quant_algo": edited(intent.settings)["quant_algo"]} if "quant_algo" in intent.settings else {}
    for key in intent.settings.keys() & {"config_groups", "quantized_layers"}:
        changes[key] = {name: edited(entry) for name, entry in intent.settings[key].items()}
    scales = (module.input_scale for module in checkpoint.modules.values() if module.global_scale)
    return with_settings(checkpoint, changes).with_tensors(dict.fromkeys(filter(None, scales)))


def with_borrowed(checkpoint: Checkpoint, labels: Collection[str]) -> Checkpoint:
    """These experts take the largest sound input scale that the same projection has in their layer."""
    intent = read_intent(checkpoint)
    changes: dict[str, LazyTensor] = {}
    for module in {checkpoint.modules[split_label(label)[0]] for label in labels}:
        storage, lenders = intent.quantized_scheme(module).storage, checkpoint.places[module.place]
        stored = {name: checkpoint.tensors[name] for other in lenders if (name := other.input_scale)}
        scales = torch.cat([torch.zeros(1), *(_multipliers(name, tensor).flatten() for name, tensor in stored.items())])
        if storage is None or not (largest := scales.max()) > 0:
            raise WorkbenchError(f"No other expert has a sound input scale for `{module.name}`.")
        name = module.input_scale or companion_name(module, storage.input_scale)
        like = stored.get(name) or next(iter(stored.values()))
        changes[name] = Computed(like.dtype, like.shape, partial(_filled, name, like, name in stored, largest))
    return checkpoint.with_tensors(changes)


def _multipliers(name: str, tensor: LazyTensor) -> Tensor:
    """0 where one is not a positive number."""
    return as_multiplier(name, read_scale(tensor)).nan_to_num(0, 0, 0).clamp(min=0)


def _filled(name: str, like: LazyTensor, is_own: bool, largest: Tensor) -> Tensor:
    scales = _multipliers(name, like) * is_own
    return as_multiplier(name, scales.where(scales > 0, largest))
