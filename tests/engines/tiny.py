"""Header-only checkpoints of each family, named as published ones are. transformers supplies names and shapes."""

import copy
import re
from functools import cache

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import companion_name
from workbench.checkpoint.tensors import DTYPES, Computed

FP8 = "F8_E4M3"
EXPERTS = 4
_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = {"head_dim": 128}
_LOCAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
_QWEN = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_SHARED = {**_QWEN, "shared_expert_intermediate_size": 256}
_HYBRID = {**_SHARED, **_HEADS, "layer_types": ["linear_attention", "full_attention"]}
_ROUTED = {
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {**_ROUTED, "num_key_value_heads": 4, "q_lora_rank": 128, "moe_layer_freq": 1}
_BIASED = {**_LATENT, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_VISION = {"depth": 1, "hidden_size": 256, "intermediate_size": 256, "num_heads": 4, "out_hidden_size": 256}
FAMILIES = {
    "qwen3_moe": {**_QWEN, **_HEADS},
    "qwen2_moe": {**_SHARED, "num_attention_heads": 2},
    "granitemoe": {**_LOCAL, "num_attention_heads": 2},
    "mixtral": {**_LOCAL, **_HEADS},
    "minimax_m2": {**_LOCAL, **_HEADS, "rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "deepseek_v2": {**_LATENT, "q_lora_rank": None},
    "deepseek_v3": _BIASED,
    "deepseek_v32": _BIASED,
    "glm4_moe": {**_ROUTED, **_HEADS},
    "qwen3_next": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_5_moe": _HYBRID,
    "qwen3_vl_moe": {**_QWEN, **_HEADS, "norm_topk_prob": True},
    "llama": _HEADS,
    "qwen2": {"num_attention_heads": 2},
    "qwen3": _HEADS,
}
_PUBLISHED_NAMES = {
    "mixtral": {".mlp.": ".block_sparse_moe."},
    "minimax_m2": {".mlp.": ".block_sparse_moe."},
    "granitemoe": {"router.weight": "router.layer.weight"},
}
LAYOUTS = {
    "gate_proj": ("gate_proj", "up_proj", "down_proj"),
    "w1": ("w1", "w3", "w2"),
    "fused": ("experts.gate_up_proj", "experts.down_proj"),
    "granite": ("input_linear.weight", "output_linear.weight"),
}


def header(dtype, *shape):
    return Computed(dtype, shape, None)


def ones(tensor):
    import torch

    dtype = getattr(torch, DTYPES[tensor.dtype][1])
    return Computed(tensor.dtype, tensor.shape, lambda: torch.ones(tensor.shape).to(dtype))


@cache
def _skeleton(family, changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    sizes = _SIZES | FAMILIES[family] | dict(changes)
    if family in ("qwen3_5_moe", "qwen3_vl_moe"):
        vision = _VISION | {"deepstack_visual_indexes": []}
        config, auto = (
            AutoConfig.for_model(family, text_config=sizes, vision_config=vision),
            AutoModelForImageTextToText,
        )
    else:
        config, auto = AutoConfig.for_model(family, **sizes), AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config)
    written = config.to_diff_dict() | {"architectures": [type(model).__name__]}
    # Published configs hold the sizes under these names, which older releases of transformers need.
    (written.get("text_config") or written).update(sizes)
    return written, {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def plain(family, layout=None, **changes):
    """A BF16 checkpoint. Experts are stored one by one under the family's usual names, or in this layout."""
    config, shapes = _skeleton(family, tuple(changes.items()))
    names = LAYOUTS[layout or ("w1" if family in ("mixtral", "minimax_m2") else "gate_proj")]
    tensors = {}
    for name, shape in shapes.items():
        for ours, published in _PUBLISHED_NAMES.get(family, {}).items():
            name = name.replace(ours, published)
        block, fused, leaf = name.partition("experts.") if len(shape) == 3 else (name, "", "")
        if not fused:
            tensors[name] = header("BF16", *shape)
        elif len(names) == 2:
            turned = family == "qwen3_vl_moe"
            tensors[block + names[leaf == "down_proj"]] = header("BF16", shape[0], *shape[1:][:: -1 if turned else 1])
        else:
            parts = names[2:] if leaf == "down_proj" else names[:2]
            for expert in range(shape[0]):
                for part in parts:
                    tensors[f"{block}experts.{expert}.{part}.weight"] = header("BF16", shape[1] // len(parts), shape[2])
    return Checkpoint(family, copy.deepcopy(config), tensors)


def _compressed(weights, inputs):
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, **weights},
        "input_activations": {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True, **inputs},
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def _blocks(rows, columns):
    return -(-rows // 128), -(-columns // 128)


_NATIVE = {"quant_method": "fp8", "activation_scheme": "dynamic"}
# The config, its ignore key, and the companions of a weight of so many rows and columns.
DIALECTS = {
    "block": (
        _NATIVE | {"weight_block_size": [128, 128]},
        "modules_to_not_convert",
        lambda *sides: {"weight_scale_inv": ("F32", *_blocks(*sides))},
    ),
    "static": (
        _NATIVE | {"activation_scheme": "static"},
        "ignored_layers",
        lambda *sides: {"weight_scale": ("F32",), "input_scale": ("F32",)},
    ),
    "compressed-block": (
        _compressed({"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}),
        "ignore",
        lambda *sides: {"weight_scale": ("BF16", *_blocks(*sides))},
    ),
    "compressed-channel": (
        _compressed({"strategy": "channel"}, {"strategy": "token"}),
        "ignore",
        lambda rows, _: {"weight_scale": ("BF16", rows, 1)},
    ),
    "compressed-static": (
        _compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
        "ignore",
        lambda *sides: {"weight_scale": ("BF16", 1), "input_scale": ("BF16", 1)},
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        "ignore",
        lambda *sides: {"weight_scale": ("F32",), "input_scale": ("F32",)},
    ),
    "mxfp8": (
        {"quant_method": "mxfp8"},
        "ignored_layers",
        lambda rows, columns: {"weight_scale": ("U8", rows, columns // 32)},
    ),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        "modules_to_not_convert",
        lambda rows, _: {"weight_scale": ("F32", rows, 1)},
    ),
}
_ONE_SCALE, _STATIC_INPUTS = {"weight_scale": ("F32",)}, {"strategy": "tensor", "dynamic": False}
_WEIGHTS_ONLY = _compressed({"strategy": "channel"}, {})
_WEIGHTS_ONLY["config_groups"]["group_0"]["input_activations"] = None
# Rarer schemes, of which vLLM starts only some.
MORE_DIALECTS = {
    "tensor": (_NATIVE, "ignored_layers", lambda *sides: _ONE_SCALE),
    "blocks of 64": (
        _NATIVE | {"weight_block_size": [64, 64]},
        "ignored_layers",
        lambda rows, columns: {"weight_scale_inv": ("F32", -(-rows // 64), -(-columns // 64))},
    ),
    "channel weights, static inputs": (
        _compressed({"strategy": "channel"}, _STATIC_INPUTS),
        "ignore",
        lambda rows, _: {"weight_scale": ("BF16", rows, 1), "input_scale": ("BF16", 1)},
    ),
    "tensor weights, token inputs": (
        _compressed({"strategy": "tensor"}, {"strategy": "token"}),
        "ignore",
        lambda *_: _ONE_SCALE,
    ),
    "tensor weights, tensor inputs": (
        _compressed({"strategy": "tensor"}, {"strategy": "tensor"}),
        "ignore",
        lambda *_: _ONE_SCALE,
    ),
    "weights only": (_WEIGHTS_ONLY, "ignore", DIALECTS["compressed-channel"][2]),
    "modelopt-channel": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        "ignore",
        lambda rows, _: {"weight_scale": ("F32", rows)},
    ),
    "modelopt-block": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        "ignore",
        lambda *sides: {"weight_scale": ("F32", _blocks(*sides)[0], 1, _blocks(*sides)[1], 1)},
    ),
}


def usually_plain(module):
    place = module.place
    sensitive = re.search(r"conv|weights_proj|in_proj_(ba|a|b)$", place.part)
    return bool(sensitive) or place.tower == "vision" or place.role in ("router", "head", "embedding", "other")


def configured(checkpoint, dialect, entries, **more):
    settings, key, _ = (DIALECTS | MORE_DIALECTS)[dialect]
    config = checkpoint.config | {"quantization_config": settings | {key: list(entries)} | more}
    return Checkpoint(checkpoint.name, config, checkpoint.tensors)


def stored_as_fp8(checkpoint, dialect, modules):
    changes = {}
    for module in modules:
        shape = checkpoint.tensors[module.weight].shape
        changes[module.weight] = header(FP8, *shape)
        for leaf, (dtype, *grid) in (DIALECTS | MORE_DIALECTS)[dialect][2](*shape[-2:]).items():
            changes[companion_name(module, leaf)] = header(dtype, *shape[:-2], *grid)
    return checkpoint.with_tensors(changes)


def quantized(family, dialect="block", layout=None, keep=usually_plain, **changes):
    """As a careful producer writes it: what `keep` picks stays BF16, and is listed by its full name."""
    source = plain(family, layout, **changes)
    modules = source.modules.values()
    kept = [module for module in modules if keep(module) or (dialect == "fbgemm" and module.place.role == "expert")]
    listed = configured(source, dialect, [module.name for module in kept])
    return stored_as_fp8(listed, dialect, [module for module in modules if module not in kept])
