"""Each header and config fault, planted in a healthy checkpoint, names its modules and no others."""

import subprocess
import sys

import pytest

import workbench
from tests.checkpoint.listings import DIALECTS, EXPERTS, FP8, LAYERS, bf16_moe, blocks, error, fp8_moe, problems

ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS)]
ATTENTION = "model.layers.1.self_attn"
OUT, QUERY = f"{ATTENTION}.o_proj", f"{ATTENTION}.q_proj"
EXPERT = "model.layers.2.mlp.experts.3.down_proj"
FUSED = "model.layers.2.mlp.experts.down_proj"
WITH_EXPERTS = [dialect for dialect in DIALECTS if dialect != "fbgemm"]
FUSED_DIALECTS = ["block", "compressed-block", "compressed-channel"]
UNKNOWN = "warning", "unknown-architecture", []
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
both_layouts = pytest.mark.parametrize(
    ("dialect", "fused"), [*((d, False) for d in WITH_EXPERTS), *((d, True) for d in FUSED_DIALECTS)]
)


@pytest.fixture
def found(tmp_path):
    return lambda listing, **options: problems(listing.audit(tmp_path, **options))


def unknown_family(listing):
    listing.config["architectures"] = ["NewMoeForCausalLM"]
    return listing


@every_dialect
def test_a_healthy_checkpoint_has_no_finding(dialect, tmp_path):
    result = fp8_moe(dialect).audit(tmp_path)
    assert result.findings == []
    assert {row.stored for row in result.modules} == {"FP8", "BF16"}


@pytest.mark.parametrize("dialect", FUSED_DIALECTS)
def test_healthy_fused_experts_have_no_finding(dialect, tmp_path):
    assert fp8_moe(dialect, fused=True).audit(tmp_path).findings == []


@pytest.mark.parametrize("fused", [False, True])
def test_bf16_has_no_finding(fused, tmp_path):
    assert bf16_moe(fused).audit(tmp_path).findings == []


@every_dialect
def test_unlisted_routers(dialect, found):
    listing = fp8_moe(dialect)
    listing.ignore_list().remove(ROUTERS[0])
    listing.ignore_list().remove(ROUTERS[2])
    assert found(listing) == [error("unquantized-in-fp8-module", ROUTERS[0], ROUTERS[2])]


@pytest.mark.parametrize(
    ("dialect", "spelling"),
    [
        ("block", "gate"),
        ("block", "mlp.gate"),
        ("block", r"re:.*mlp\.gate$"),
        ("block", ".*mlp.gate$"),
        ("block", "model.layers.*.mlp.gate"),
        ("block", "language_model.model.layers.{}.mlp.gate"),
        ("block", "model.layers.{}.mlp.gate.weight"),
        ("compressed-block", "mlp.gate"),
        ("compressed-block", "layers.{}.mlp.gate"),
    ],
)
def test_a_spelling_that_the_engine_does_not_match_is_quoted(dialect, spelling, tmp_path):
    listing = fp8_moe(dialect)
    listing.ignore_list()[:] = ["lm_head", *(spelling.format(layer) for layer in range(LAYERS))]
    result = listing.audit(tmp_path)
    assert problems(result) == [error("unquantized-in-fp8-module", *ROUTERS)]
    assert f"does not match: `{spelling.format(0)}`" in result.errors[0].message


@pytest.mark.parametrize(("dialect", "pattern"), [("compressed-block", r"re:.*mlp\.gate$"), ("modelopt", "*.mlp.gate")])
def test_a_pattern_that_the_engine_matches_is_healthy(dialect, pattern, found):
    listing = fp8_moe(dialect)
    listing.ignore_list()[:] = ["lm_head", pattern]
    assert found(listing) == []


def test_a_hidden_list_is_a_warning_and_its_damage_an_error(tmp_path):
    listing = fp8_moe()
    listing.settings["ignored_layers"] = ["lm_head"]
    result = listing.audit(tmp_path)
    assert problems(result) == [error("unquantized-in-fp8-module", *ROUTERS), ("warning", "shadowed-ignore-list", [])]
    assert "because `ignored_layers` is set" in result.errors[0].message


@pytest.mark.parametrize("same", [True, False])
def test_a_second_list_that_agrees_or_is_empty_hides_nothing(same, found):
    listing = fp8_moe()
    listing.settings["ignored_layers"] = listing.ignore_list()[::-1] if same else []
    assert found(listing) == []


@both_layouts
def test_a_layer_of_bf16_experts(dialect, fused, found):
    listing = fp8_moe(dialect, fused)
    experts = listing.modules(r"layers\.1\.mlp\.experts")
    listing.unquantize(experts)
    assert found(listing) == [error("unquantized-in-fp8-module", *experts)]
    listing.ignore_list().append(
        r"re:model\.layers\.1\.mlp\.experts" if "compr" in dialect else "model.layers.1.mlp.experts"
    )
    assert found(listing) == []


def test_bf16_weights_beside_scales_are_not_said_to_lack_them(tmp_path):
    listing = fp8_moe()
    listing.tensors[f"{OUT}.weight"] = "BF16", (256, 512)
    result = listing.audit(tmp_path)
    assert problems(result) == [error("unquantized-in-fp8-module", OUT)]
    assert "Scales are stored too" in result.errors[0].message


def test_an_unlisted_draft_module_is_a_warning(found):
    listing = fp8_moe()
    listing.config |= {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
    listing.tensors["mtp.layers.0.self_attn.o_proj.weight"] = "BF16", (256, 512)
    assert found(listing) == [("warning", "unquantized-in-fp8-module", ["mtp.layers.0.self_attn.o_proj"])]
    listing.ignore_list().append("mtp.layers.0.self_attn.o_proj")
    assert found(listing) == []


@every_dialect
def test_a_list_that_catches_an_fp8_module(dialect, tmp_path):
    listing = fp8_moe(dialect)
    listing.ignore_list().append(OUT)
    result = listing.audit(tmp_path)
    assert problems(result) == [error("fp8-in-unquantized-module", OUT)]
    assert f"catches too much, as with `{OUT}`" in result.errors[0].message


@pytest.mark.parametrize("fused", [False, True])
def test_a_list_that_catches_fp8_experts(fused, found):
    listing = fp8_moe(fused=fused)
    listing.ignore_list().append("model.layers.1.mlp.experts")
    assert found(listing) == [error("fp8-in-unquantized-module", *listing.modules(r"layers\.1\.mlp\.experts"))]


def test_an_fp8_module_that_the_engine_never_quantizes(found):
    listing = fp8_moe()
    listing.ignore_list().remove("lm_head")
    listing.quantize(["lm_head"], blocks("weight_scale_inv"))
    assert found(listing) == [error("fp8-in-unquantized-module", "lm_head")]


def test_fp8_with_no_config(found):
    listing = fp8_moe()
    del listing.config["quantization_config"]
    assert found(listing) == [error("fp8-in-unquantized-module", *listing.modules("_proj"))]
    assert found(unknown_family(listing)) == [UNKNOWN]


@every_dialect
@pytest.mark.parametrize("fault", ["stored", "listed", "both"])
def test_one_of_q_k_and_v_differs(dialect, fault, found):
    listing = fp8_moe(dialect)
    listing.unquantize([QUERY] * (fault != "listed"))
    listing.ignore_list().extend([QUERY] * (fault != "stored"))
    assert found(listing) == [error("mixed-fused-module", QUERY)]


@every_dialect
def test_q_k_and_v_kept_in_bf16_together_are_healthy(dialect, found):
    listing = fp8_moe(dialect)
    kept = listing.modules(rf"{ATTENTION}\.[qkv]_proj")
    listing.unquantize(kept)
    listing.ignore_list().extend(kept)
    assert found(listing) == []


@both_layouts
def test_one_expert_projection_differs(dialect, fused, found):
    listing, module = fp8_moe(dialect, fused), FUSED if fused else EXPERT
    listing.unquantize([module])
    assert found(listing) == [error("mixed-fused-module", module)]


def test_dead_entries_are_only_noted(tmp_path):
    listing = fp8_moe()
    alive = ["model.norm", "model.layers.0.input_layernorm", "k_norm"]
    listing.ignore_list().extend([*alive, "model.layers.9.mlp.gate", "vision_tower"])
    (dead,) = listing.audit(tmp_path).findings
    assert (dead.code, dead.severity) == ("dead-ignore-entry", "info")
    assert dead.details["entries"] == ["model.layers.9.mlp.gate", "vision_tower"]


@both_layouts
def test_absent_scales(dialect, fused, found):
    listing, modules = fp8_moe(dialect, fused), [OUT, FUSED if fused else EXPERT]
    for module in modules:
        del listing.tensors[listing.scale(module)]
    assert found(listing) == [error("missing-scale", *modules)]


@pytest.mark.parametrize("dialect", ["static", "compressed-static", "modelopt"])
def test_a_cold_expert_with_no_input_scale(dialect, found):
    listing = fp8_moe(dialect)
    del listing.tensors[f"{EXPERT}.input_scale"]
    assert found(listing) == [error("missing-scale", EXPERT)]


@pytest.mark.parametrize(("dialect", "leaf"), [("block", "weight_scale"), ("compressed-block", "weight_scale_inv")])
@pytest.mark.parametrize("fused", [False, True])
def test_scales_spelt_for_another_dialect(dialect, leaf, fused, found):
    listing, modules = fp8_moe(dialect, fused), [OUT, QUERY, FUSED if fused else EXPERT]
    for module in modules:
        listing.tensors[listing.companion(module, leaf)] = listing.tensors.pop(listing.scale(module))
    assert found(listing) == [error("missing-scale", *modules)]


@both_layouts
def test_scales_of_the_wrong_shape(dialect, fused, found):
    listing, modules = fp8_moe(dialect, fused), [OUT, FUSED if fused else EXPERT]
    for module in modules:
        dtype, shape = listing.tensors[listing.scale(module)]
        listing.tensors[listing.scale(module)] = dtype, (*shape[:-2], 3, 2)
    assert found(listing) == [error("scale-shape", *modules)]


def test_a_wrong_block_size_is_one_finding(found):
    listing = fp8_moe()
    listing.settings["weight_block_size"] = [64, 64]
    assert found(listing) == [error("scale-shape", *listing.modules("_proj"))]


def test_block_counts_round_up(found):
    listing = fp8_moe()
    listing.tensors[f"{OUT}.weight"] = FP8, (256, 448)
    assert found(listing) == []
    listing.tensors[listing.scale(OUT)] = "F32", (2, 3)
    assert found(listing) == [error("scale-shape", OUT)]


@pytest.mark.parametrize(
    ("dropped", "fused"),
    [
        (rf"{EXPERT}\.weight$", False),
        (rf"{EXPERT}\.", False),
        (r"layers\.1\.mlp\.experts\.0\.", False),
        (r"experts\.3\.", False),
        (r"layers\.1\.mlp\.experts\.\d\.up_proj", False),
        (r"experts\.\d\.down_proj", False),
        (r"layers\.0\.mlp\.experts", False),
        (r"layers\.0\.mlp\.experts", True),
        (rf"{FUSED}$", True),
        (r"gate_up_proj", True),
        (rf"{OUT}\.weight$", False),
        (r"v_proj", False),
        (ATTENTION, False),
        (r"layers\.1\.mlp\.", False),
        (r"layers\.2\.", False),
        (r"layers\.1\.mlp\.gate\.", False),
        (r"mlp\.gate\.", False),
        (r"layers\.1\.self_attn\.k_norm", False),
        (r"layers\.0\.input_layernorm", False),
        (r"embed_tokens|model\.norm|lm_head", False),
    ],
)
def test_absent_weights(dropped, fused, found):
    listing = fp8_moe(fused=fused)
    whole = set(listing.tensors)
    listing.drop(dropped)
    lost = [name.removesuffix(".weight") for name in whole - set(listing.tensors) if "scale" not in name]
    assert found(listing) == [error("missing-tensor", *lost)]


def test_a_checkpoint_with_no_experts_at_all(tmp_path):
    listing = fp8_moe()
    listing.drop("experts")
    (absent,) = listing.audit(tmp_path).errors
    assert absent.code == "missing-tensor"
    assert "Layer {0-2} has no experts" in absent.message


def test_a_fused_tensor_with_too_few_experts(found):
    listing = bf16_moe(fused=True)
    listing.tensors[FUSED] = "BF16", (EXPERTS - 1, 256, 384)
    assert found(listing) == [error("missing-tensor", f"{FUSED}[{EXPERTS - 1}]")]


def test_a_tied_head_and_a_dense_layer_are_not_holes(tmp_path):
    listing = fp8_moe()
    listing.config |= {"tie_word_embeddings": True, "mlp_only_layers": [0]}
    listing.drop(r"lm_head|layers\.0\.mlp\.(gate|experts\.[1-9])")
    listing.ignore_list().remove(ROUTERS[0])
    listing.tensors = {name.replace("0.mlp.experts.0", "0.mlp"): form for name, form in listing.tensors.items()}
    assert listing.audit(tmp_path).findings == []


def test_an_indexed_tensor_that_no_shard_holds(tmp_path):
    listing = fp8_moe()
    index = (listing.write(tmp_path, shards=2) / "model.safetensors.index.json").read_text()
    del listing.tensors[f"{EXPERT}.weight"], listing.tensors[listing.scale(OUT)]
    (listing.write(tmp_path, shards=2) / "model.safetensors.index.json").write_text(index)
    assert problems(workbench.audit(tmp_path, engine="rules")) == [
        error("missing-scale", OUT),
        error("missing-tensor", EXPERT),
    ]


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_lost_shard_is_one_finding(number, tmp_path):
    shard = fp8_moe().write(tmp_path, shards=4) / f"model-0000{number}-of-00004.safetensors"
    shard.unlink()
    ((severity, code, _),) = problems(result := workbench.audit(tmp_path, engine="rules"))
    assert (severity, code) == ("error", "missing-tensor")
    assert shard.name in result.errors[0].message


@pytest.mark.parametrize(("dialect", "severity"), [("block", "warning"), ("compressed-block", "error")])
def test_slices_that_are_not_whole_blocks(dialect, severity, tmp_path):
    listing = fp8_moe(dialect)
    result = listing.audit(tmp_path, tp=2)
    assert problems(result) == [(severity, "block-vs-tp", sorted(listing.modules("experts")))]
    assert result.findings[0].details["working_sizes"] == [1]


def test_per_channel_scales_split_at_any_size(found):
    assert found(fp8_moe("compressed-channel"), tp=4) == []


def test_faults_side_by_side_do_not_hide_each_other(found):
    listing, experts = fp8_moe(), "model.layers.2.mlp.experts"
    listing.ignore_list().remove(ROUTERS[1])
    listing.ignore_list().append(OUT)
    listing.unquantize([f"{experts}.0.up_proj"])
    listing.drop(rf"{experts}\.1\.up_proj\.weight_scale_inv|{experts}\.2\.up_proj\.weight$")
    listing.tensors[listing.scale(f"{experts}.3.up_proj")] = "F32", (2, 3)
    assert found(listing) == [
        error("fp8-in-unquantized-module", OUT),
        error("missing-scale", f"{experts}.1.up_proj"),
        error("missing-tensor", f"{experts}.2.up_proj"),
        error("mixed-fused-module", f"{experts}.0.up_proj"),
        error("scale-shape", f"{experts}.3.up_proj"),
        error("unquantized-in-fp8-module", ROUTERS[1]),
    ]


def test_the_rows_mark_only_the_expert_at_fault(tmp_path):
    listing = fp8_moe()
    del listing.tensors[listing.scale(EXPERT)]
    rows = [row for row in listing.audit(tmp_path).modules if row.layer == 2 and row.part.endswith("down_proj")]
    assert [(row.name, row.stored, row.status) for row in rows] == [
        ("model.layers.2.mlp.experts.{0-2}.down_proj", "FP8", "ok"),
        (EXPERT, "FP8, no scale", "error"),
    ]


def test_in_an_unknown_family_an_unlisted_module_is_named_but_not_blamed(tmp_path):
    listing = unknown_family(fp8_moe())
    listing.ignore_list().remove(ROUTERS[0])
    result = listing.audit(tmp_path)
    assert problems(result) == [UNKNOWN]
    assert ROUTERS[0] in result.findings[0].message


@pytest.mark.parametrize("custom", [r"weight_scale_inv", r"layers\.1\.mlp\.experts\.3", r"[vo]_proj|norm"])
def test_what_may_be_an_unknown_familys_custom_is_no_error(custom, tmp_path):
    listing = unknown_family(fp8_moe())
    listing.drop(custom)
    result = listing.audit(tmp_path)
    assert result.status == "undecided"
    assert all("--engine vllm" in found.message for found in result.findings if found.severity == "warning")


def test_fp8_under_a_config_that_is_not_read_is_marked_unchecked(tmp_path):
    listing = fp8_moe("compressed-channel")
    listing.config["quantization_config"] = {"quant_method": "torchao"}
    (unchecked,) = listing.audit(tmp_path).findings
    assert (unchecked.code, set(unchecked.modules)) == ("not-checked", set(listing.modules("_proj")))


@pytest.mark.parametrize("values", [[], ["--values"]])
def test_an_audit_imports_neither_torch_nor_transformers(values, tmp_path):
    folder = fp8_moe().write(tmp_path / "model", filled=True)
    arguments = ["audit", folder, "--engine", "rules", "--json", tmp_path / "out.json", *values]
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "workbench", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in ran.stderr.splitlines()}
    assert ran.returncode == 0
    assert "workbench" in imported
    assert imported.isdisjoint({"torch", "transformers", "pandas", "plotly", "huggingface_hub"})
