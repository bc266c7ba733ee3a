"""Tiny random models of any of transformers' types. Each keeps its default config, with the sizes made small."""

import tempfile
from pathlib import Path

import torch
import transformers

import workbench
from workbench.inputs.tokens import random_ids

MOE_TYPES = [
    "afmoe",
    "axk1",
    "beam",
    "cohere2_moe",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "ernie4_5_moe",
    "exaone_moe",
    "flex_olmo",
    "flint",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "gpt_oss",
    "granitemoe",
    "granitemoe_swa",
    "granitemoehybrid",
    "granitemoeshared",
    "hunyuan_v1_moe",
    "hy_v3",
    "hy_v4",
    "inkling_text",
    "jamba",
    "kimi_linear",
    "kolibri1",
    "laguna",
    "llama4_text",
    "mellum",
    "minimax",
    "minimax_m2",
    "mixtral",
    "nemotron_h",
    "olmoe",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
]
DENSE_TYPES = ["llama", "gemma", "gemma2", "gemma3_text"]
_SIZES = {
    320: "vocab_size",
    256: "hidden_size",
    128: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size intermediate_size_mlp q_lora_rank kv_lora_rank o_lora_rank",
    64: "head_dim swa_head_dim mamba_d_head mamba_head_dim index_head_dim query_pre_attn_scalar",
    32: "qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim",
    16: "qk_rope_head_dim sliding_window sliding_window_size attention_chunk_size mamba_d_state ssm_state_size "
    "mamba_dt_rank mamba_chunk_size chunk_size block_size index_topk",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    4: "num_hidden_layers num_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads "
    "index_n_heads",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token "
    "moe_k moe_topk n_group n_groups o_groups eos_token_id",
    1: "topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
}
# So that four layers have every kind of layer that the type has.
_LAYERS = {
    "deepseek_v4": {
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"] * 2,
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "num_key_value_heads": 1,
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "inkling_text": {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "mlp_layer_types": ["dense"] + ["sparse"] * 3},
}


def tiny_config(model_type, **changes):
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    settings = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in defaults}
    if "kv_lora_rank" in settings:  # latent attention has a key and a value for each head
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    own = {key: value[:4] if isinstance(value, list) else value for key, value in _LAYERS.get(model_type, {}).items()}
    return transformers.AutoConfig.for_model(model_type, **(settings | own | changes))


def tiny_architecture(model_type, folder, **changes):
    """Saves it in BF16, and returns the whole model as transformers loads it again.

    The head is large, so that perplexity depends on every layer and is far from a uniform guess's.
    """
    torch.manual_seed(0)
    config = tiny_config(model_type, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():  # a table of experts by token
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, : tensor.shape[1]])
        elif tensor.ndim == 1 or name.endswith("bias") or not tensor.any():  # zeros or ones would hide a mix-up
            tensor += 0.05 * torch.randn(tensor.shape)
        elif "expert" in name or name.startswith("lm_head"):
            tensor.normal_(std=0.06)
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


@torch.no_grad()
def perplexity_of(whole):
    ids = torch.tensor(random_ids(96, 320))
    return torch.nn.functional.cross_entropy(whole(input_ids=ids).logits[0, :-1].float(), ids[0, 1:]).exp().item()


def measure(model_type, folder):
    """transformers' own perplexity, and the comparison of each quantized copy."""
    whole = tiny_architecture(model_type, folder / "bf16")
    results = {}
    for scheme in ("block", "mxfp4" if model_type == "gpt_oss" else "nvfp4"):
        workbench.quantize(folder / "bf16", folder / scheme, scheme=scheme, engine="rules")
        results[scheme] = workbench.compare(folder / scheme, folder / "bf16", engine="rules", tokens=96, device="cpu")
    return perplexity_of(whole), results


def table(measured):
    groups = {}
    for name in (*MOE_TYPES, *DENSE_TYPES):
        perplexity, results = measured(name)
        output = results["block"].output
        runs = output is not None and abs(output.reference_perplexity / perplexity - 1) < 0.01
        known = all(found.code != "unknown-architecture" for found in results["block"].findings)
        row = "Yes" if runs else "No", "The rules, or vLLM" if known else "vLLM"
        groups.setdefault(row, []).append(f"`{name}`")
    rows = [f"| {', '.join(names)} | {runs} | {who} |" for (runs, who), names in sorted(groups.items())]
    return "\n".join(["| `model_type` | Layer by layer | Loading is judged by |", "|---|---|---|", *rows])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as parent:
        print(table(lambda name: measure(name, Path(parent, name))))
