"""Published checkpoints raise no false alarm. Where only the config is at hand, transformers supplies the names."""

import json
import re
from dataclasses import replace

import pytest

import workbench
from tests import needs
from tests.checkpoint.listings import FP8, Listing, blocks, channels, error, problems, static
from workbench.checkpoint.sources import open_checkpoint

QWEN3_30B = "Qwen--Qwen3-30B-A3B-FP8"
LISTED = [
    "MiniMaxAI--MiniMax-M2.7",
    QWEN3_30B,
    "Qwen--Qwen3-Next-80B-A3B-Instruct-FP8",
    "deepseek-ai--DeepSeek-V3.2",
    "zai-org--GLM-4.5-FP8",
]


@pytest.mark.parametrize("name", LISTED)
def test_a_full_listing_has_no_finding(name, tmp_path):
    assert workbench.audit(needs.sparse_checkpoint(name, tmp_path), engine="rules").findings == []


@pytest.mark.parametrize("name", ["bf16", "fp8-block", "fp8-dynamic"])
def test_what_llm_compressor_wrote_has_no_finding(name):
    assert workbench.audit(needs.shared(f"produced/{name}"), engine="rules", values=True).findings == []


@pytest.fixture(scope="module")
def qwen3_30b(tmp_path_factory):
    return open_checkpoint(needs.sparse_checkpoint(QWEN3_30B, tmp_path_factory.mktemp("qwen")))


@pytest.mark.parametrize("how", ["unlisted", "hidden", "what-if"])
def test_qwen3_30b_names_exactly_its_48_routers(qwen3_30b, how):
    settings = dict(qwen3_30b.config["quantization_config"])
    if how == "unlisted":
        settings["modules_to_not_convert"] = [e for e in settings["modules_to_not_convert"] if not e.endswith(".gate")]
    elif how == "hidden":
        settings["ignored_layers"] = ["lm_head"]
    broken = replace(qwen3_30b, config=qwen3_30b.config | {"quantization_config": settings})
    result = workbench.audit(broken, engine="rules", hide_modules_to_not_convert=how == "what-if")
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(48)]
    shadowed = [("warning", "shadowed-ignore-list", [])] * (how == "hidden")
    assert problems(result) == [error("unquantized-in-fp8-module", *routers), *shadowed]
    assert result.errors[0].message.startswith("48 routers (`model.layers.{0-47}.mlp.gate`) are stored as BF16")


def fp8(companions):
    return lambda listing, modules: listing.quantize(modules, companions)


def packed(tensors):
    def pack(listing, modules):
        for module in modules:
            *experts, rows, columns = listing.tensors.pop(listing.weight(module))[1]
            for suffix, (dtype, *shape) in tensors(rows, columns).items():
                listing.tensors[module + suffix] = dtype, (*experts, *shape)

    return pack


BLOCK, CHANNEL, STATIC = fp8(blocks("weight_scale_inv")), fp8(channels("BF16")), fp8(static("F32"))
SHORT_BLOCK = fp8(blocks("scale", "F8_E8M0"))
MISTRAL = fp8(lambda *_: {"weight_scale_inv": ("BF16",), "activation_scale": ("BF16",)})
MISTRAL_EXPERTS = fp8(lambda *_: {"weight_scale_inv": ("BF16", 1, 1), "activation_scale": ("BF16",)})
AWQ = packed(
    lambda n, k: {".qweight": ("I32", k, n // 8), ".qzeros": ("I32", k // 128, n // 8), ".scales": ("F16", k // 128, n)}
)
GPTQ = packed(lambda n, k: {".qweight": ("I32", k // 8, n), ".scales": ("F16", k // 128, n), ".g_idx": ("I32", k)})
INT4 = packed(
    lambda n, k: {
        ".weight_packed": ("I32", n, k // 8),
        ".weight_scale": ("BF16", n, k // 32),
        ".weight_shape": ("I32", 2),
    }
)
NVFP4 = packed(
    lambda n, k: {
        ".weight": ("U8", n, k // 2),
        ".weight_scale": (FP8, n, k // 16),
        ".weight_scale_2": ("F32",),
        ".input_scale": ("F32",),
    }
)
PACKED_NVFP4 = packed(
    lambda n, k: {
        ".weight_packed": ("U8", n, k // 2),
        ".weight_scale": (FP8, n, k // 16),
        ".weight_global_scale": ("F32", 1),
        ".input_global_scale": ("F32", 1),
    }
)
QUARK = packed(lambda n, k: {".weight": ("U8", n, k // 2), ".weight_scale": ("U8", n, k // 32)})
SHORT_FP4 = packed(lambda n, k: {".weight": ("I8", n, k // 2), ".scale": ("F8_E8M0", n, k // 32)})
BLOCKS_FP4 = packed(lambda k, n: {"_blocks": ("U8", n, k // 32, 16), "_scales": ("U8", n, k // 32)})

TEXT = r"^(?!.*(visual|vision))"
LINEAR = TEXT + r".*layers\..*(_proj|_proj_with_mqa|\.w[123]|in_proj_qkvz|indexer\.w\w+)$"
LINEAR = LINEAR.replace(TEXT, TEXT + r"(?!.*(weights|indexers)_proj)")
ROUTED = r"\.experts\."
V4_DENSE = r"attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)$|shared_experts"
DEEPSEEK_V4_NAMES = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc": "hc_head", r"attn\.norm": "attn.kv_norm"}
# For each config with no listing: which modules are stored how, and the 4-bit formats among them.
STORED = {
    "MiniMaxAI--MiniMax-M2": ({LINEAR: BLOCK}, []),
    "QuantTrio--MiniMax-M2-AWQ": ({LINEAR: AWQ}, ["AWQ"]),
    "Qwen--Qwen3-235B-A22B-FP8": ({LINEAR: BLOCK}, []),
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": ({LINEAR: STATIC}, []),
    "Qwen--Qwen3-Coder-Next-FP8": ({LINEAR: BLOCK}, []),
    "Qwen--Qwen3-VL-235B-A22B-Instruct-FP8": ({LINEAR: BLOCK}, []),
    "Qwen--Qwen3-VL-30B-A3B-Instruct-FP8": ({LINEAR: BLOCK}, []),
    "Qwen--Qwen3.5-122B-A10B-GPTQ-Int4": ({ROUTED: GPTQ}, ["GPTQ"]),
    "Qwen--Qwen3.8-2.4T-A95B-FP8": ({ROUTED: BLOCK}, []),
    "RedHatAI--DeepSeek-V4-Flash-NVFP4-FP8": (
        {"experts": PACKED_NVFP4, r"attn\.w\w+$": fp8(blocks("weight_scale", "BF16"))},
        ["NVFP4"],
    ),
    "RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": ({"expert": CHANNEL}, []),
    "XiaomiMiMo--MiMo-V2-Flash": ({LINEAR + "(?<!o_proj)": BLOCK}, []),
    "amd--Kimi-K2.5-MXFP4": ({ROUTED: QUARK}, ["MXFP4"]),
    "deepseek-ai--DeepSeek-R1": ({LINEAR: BLOCK}, []),
    "deepseek-ai--DeepSeek-V3": ({LINEAR: BLOCK}, []),
    "deepseek-ai--DeepSeek-V3.1": ({LINEAR: BLOCK}, []),
    "deepseek-ai--DeepSeek-V4-Flash": ({ROUTED: SHORT_FP4, V4_DENSE: SHORT_BLOCK}, ["MXFP4"]),
    "deepseek-ai--DeepSeek-V4-Flash-Base": ({f"{ROUTED}|{V4_DENSE}": SHORT_BLOCK}, []),
    "meta-llama--Llama-3.1-405B-Instruct-FP8": ({r"layers\.(?!0\.|125\.mlp).*_proj": fp8(channels("F32"))}, []),
    "meta-llama--Llama-4-Maverick-17B-128E-Instruct-FP8": ({ROUTED: CHANNEL}, []),
    "mistralai--Mistral-Small-4-119B-2603": ({ROUTED: MISTRAL_EXPERTS, f"^(?!.*{ROUTED}){LINEAR}": MISTRAL}, []),
    "moonshotai--Kimi-K2-Instruct": ({LINEAR: BLOCK}, []),
    "moonshotai--Kimi-K2.5": ({ROUTED: INT4}, ["INT4"]),
    "nvidia--DeepSeek-V4-Flash-NVFP4": ({ROUTED: NVFP4, V4_DENSE: SHORT_BLOCK}, ["NVFP4"]),
    "nvidia--Llama-3.1-70B-Instruct-FP8": ({LINEAR: STATIC}, []),
    "nvidia--Nemotron-H-47B-Reasoning-128K-FP8": ({LINEAR: STATIC}, []),
    "nvidia--Qwen3-235B-A22B-NVFP4": ({LINEAR: NVFP4}, ["NVFP4"]),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": (
        {r"expert.*_proj|lm_head": NVFP4, r"attn\.(\w+_proj|in_proj_qkv|in_proj_z)$": STATIC},
        ["NVFP4"],
    ),
    "openai--gpt-oss-120b": ({ROUTED: BLOCKS_FP4}, ["MXFP4"]),
    "openai--gpt-oss-20b": ({ROUTED: BLOCKS_FP4}, ["MXFP4"]),
    "poolside--Laguna-XS.2-FP8": ({r"mlp.*_proj": fp8(blocks("weight_scale", "BF16"))}, []),
    "rednote-hilab--dots.llm1.inst-FP8-dynamic": ({LINEAR: CHANNEL}, []),
    "tencent--Hunyuan-7B-Instruct-FP8": ({LINEAR: fp8(static("BF16", 1))}, []),
    "tencent--Hunyuan-7B-Instruct-GPTQ-Int4": ({LINEAR: GPTQ}, ["INT4 with reordered groups, not checked"]),
    "zai-org--GLM-4.6V-FP8": ({LINEAR: CHANNEL}, []),
    "zai-org--GLM-5-FP8": ({LINEAR: BLOCK}, []),
    "zai-org--GLM-5.1-FP8": ({LINEAR: BLOCK}, []),
}


def disk_shapes(config):
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    prefix = ""
    if config["model_type"] == "kimi_k25":
        config, prefix = config["text_config"], "language_model."
    if config["model_type"] == "kimi_k2":
        config = config | {"model_type": "deepseek_v3"}
    kind = getattr(transformers, config["architectures"][0], None)
    settings = transformers.AutoConfig.for_model(**{k: v for k, v in config.items() if k != "quantization_config"})
    with torch.device("meta"):
        model = kind(settings) if kind else transformers.AutoModelForCausalLM.from_config(settings)
    return {prefix + name: tuple(t.shape) for name, t in revert_weight_conversion(model, model.state_dict()).items()}


def rebuilt(name):
    """With every layer, but two experts in each."""
    folder = needs.shared(f"checkpoints/{name}")
    config, side = json.loads((folder / "config.json").read_text()), folder / "hf_quant_config.json"
    text = config.get("text_config", config)
    counts = "n_routed_experts", "num_local_experts", "num_experts", "num_experts_per_tok"
    text.update(
        {key: 2 for key in counts if key in text} | {key: 1 for key in ("n_group", "topk_group") if key in text}
    )
    shapes = disk_shapes(json.loads(json.dumps(config)))
    if "DeepSeek-V4" in name:
        for ours, published in DEEPSEEK_V4_NAMES.items():
            shapes = {re.sub(ours, published, key): shape for key, shape in shapes.items()}
    for key in [key for key in shapes if "Llama-4" in name and ".experts." in key]:  # published one by one
        (experts, inputs, outputs), (parent, _, leaf) = shapes.pop(key), key.rpartition(".")
        leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        shapes |= {f"{parent}.{e}.{x}.weight": (outputs // len(leaves), inputs) for e in range(experts) for x in leaves}
    if "Qwen3-VL" in name:  # published as [experts, inputs, outputs]
        shapes |= {key: (shape[0], shape[2], shape[1]) for key, shape in shapes.items() if ".experts." in key}
    tensors = {key: ("BF16", shape) for key, shape in shapes.items()}
    listing = Listing(config, tensors, json.loads(side.read_text()) if side.exists() else None)
    for modules, store in [(listing.modules(pattern), store) for pattern, store in STORED[name][0].items()]:
        assert modules
        store(listing, modules)
    if config.get("quantization_config", {}).get("kv_cache_scheme") and not listing.side_config:
        tensors |= {f"{m[:-5]}_scale": ("BF16", (1,)) for m in listing.modules(r"self_attn\.[kv]_proj$")}
    if listing.side_config:  # ModelOpt's KV-cache scales
        tensors |= {f"{m}.{m[-6]}_scale": ("F32", ()) for m in listing.modules(r"self_attn\.[kv]_proj$")}
    return listing


def test_every_published_config_is_covered():
    assert {path.parent.name for path in needs.shared("checkpoints").glob("*/config.json")} == {*LISTED, *STORED}


@pytest.mark.parametrize("name", STORED)
def test_a_published_config_gets_at_most_a_pointer_to_the_real_engine(name, tmp_path):
    result = rebuilt(name).audit(tmp_path)
    assert problems(result) in ([], [("warning", "unknown-architecture", [])])
    assert all("--engine vllm" in found.message for found in result.findings if found.severity == "warning")
    assert sorted({row.stored for row in result.modules} - {"BF16", "FP8"}) == STORED[name][1]
    assert all(row.intent != "BF16" for row in result.modules if row.stored == "FP8" and "RedHatAI--Deep" not in name)


def test_faults_that_need_no_knowledge_of_the_family_are_still_errors(tmp_path):
    listing = rebuilt("deepseek-ai--DeepSeek-V4-Flash-Base")
    listing.drop(r"^layers\.3\.ffn\.experts\.1\.w2\.scale|^layers\.4\.ffn\.experts\.0\.w1\.")
    listing.tensors["layers.5.attn.wkv.scale"] = "F8_E8M0", (1, 1)
    assert problems(listing.audit(tmp_path)) == [
        error("missing-scale", "layers.3.ffn.experts.1.w2"),
        error("missing-tensor", "layers.4.ffn.experts.0.w1"),
        error("scale-shape", "layers.5.attn.wkv"),
        ("warning", "unknown-architecture", []),
    ]
