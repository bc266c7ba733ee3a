"""Tiny random models saved by transformers itself, and edits of saved checkpoints that use none of our code."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from workbench.checkpoint.sources import open_checkpoint
from workbench.intent.weights import Weights
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.generation import Decoder
from workbench.runners.emulation.meta_model import MetaModel

TEXT = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
TOP_2 = {"num_experts_per_tok": 2}
QWEN = TOP_2 | {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 64}
GROUPED = TOP_2 | {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
}
HYBRID = QWEN | {
    "shared_expert_intermediate_size": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
MLA = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
FAMILIES = {
    "qwen3_moe": QWEN,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 256},
    "granitemoe": TOP_2
    | {"num_local_experts": 4, "tie_word_embeddings": True, "embedding_multiplier": 12.0, "logits_scaling": 6.0},
    "mixtral": TOP_2 | {"num_local_experts": 4, "sliding_window": 16},
    "deepseek_v3": GROUPED | MLA | {"num_key_value_heads": 4},  # kv_a_proj has 144 rows: a ragged block
    "glm4_moe": GROUPED | {"head_dim": 64, "attention_bias": True},
    "qwen3_next": HYBRID,
    "qwen3_5_moe": HYBRID,
    "qwen3_vl_moe": QWEN,
    "minimax_m2": TOP_2 | {"num_local_experts": 4, "head_dim": 64, "use_routing_bias": True},
    "llama": {},
    "qwen3": {"head_dim": 64},
}
WITH_VISION = ("qwen3_5_moe", "qwen3_vl_moe")


def tiny_model(family, folder, **changes):
    """Saves it in BF16, and returns the whole model as transformers loads it again."""
    settings = TEXT | FAMILIES.get(family, {}) | changes
    auto = transformers.AutoModelForCausalLM
    if family in WITH_VISION:
        settings, auto = {"text_config": settings, "vision_config": VISION}, transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings), dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("gate.weight"):  # left as zeros or ones, they would hide a mix-up
            tensor += 0.05 * torch.randn(tensor.shape)
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, dtype=torch.bfloat16)


def decoder(folder):
    checkpoint, runtime = open_checkpoint(folder), make_runtime("cpu")
    weights = Weights.of(checkpoint)
    return Decoder(weights, MetaModel(weights, runtime.device), runtime)


def tensors_of(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def edited(source, out, change):
    """A copy of a checkpoint after `change(tensors, quantization_config)`."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor.clone() for name, tensor in tensors_of(source).items()}
    config = json.loads((source / "config.json").read_text())
    change(tensors, config.setdefault("quantization_config", {}))
    if not config["quantization_config"]:
        del config["quantization_config"]
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps(config))
    return out


def problems(result):
    """Errors and warnings, as code: modules."""
    found = {}
    for finding in result.findings:
        if finding.severity != "info":
            found.setdefault(finding.code, set()).update(finding.modules)
    return found


def with_json(path, **changes):
    """Sets keys of a JSON file; None removes one."""
    document = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: v for key, v in document.items() if v is not None or key not in changes}))


def reconfigured(source, out, **changes):
    with_json(shutil.copytree(source, out) / "config.json", **changes)
    return out
