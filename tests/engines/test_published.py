"""The real vLLM on published checkpoints at full size."""

import pytest

import workbench
from benchmarks.engines import first_layers
from tests import needs
from tests.checkpoint.listings import error, problems
from tests.diagnosis.test_published import LISTED, QWEN3_30B, rebuilt
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines import choose_engine
from workbench.engines.gpus import parse_gpu
from workbench.intent import with_settings


@pytest.mark.parametrize("name", LISTED)
def test_a_full_listing_is_observed_with_no_finding(newest, name, tmp_path):
    result = workbench.audit(needs.sparse_checkpoint(name, tmp_path), engine=newest)
    assert (result.engine.basis, result.findings) == ("observed", [])


@pytest.mark.parametrize("how", ["unlisted", "hidden"])
def test_qwen3_30b_names_exactly_its_48_routers(newest, how, tmp_path):
    healthy = open_checkpoint(needs.sparse_checkpoint(QWEN3_30B, tmp_path))
    key = {"unlisted": "modules_to_not_convert", "hidden": "ignored_layers"}[how]
    result = workbench.audit(with_settings(healthy, {key: ["lm_head"]}), engine=newest)
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(48)]
    assert result.engine.basis == "observed"
    assert [found for found in problems(result) if found[0] == "error"] == [
        error("unquantized-in-fp8-module", *routers)
    ]


@pytest.mark.parametrize("name", ["Qwen--Qwen3-VL-30B-A3B-Instruct-FP8", "zai-org--GLM-4.6V-FP8"])
def test_a_vision_language_model_builds(newest, name, tmp_path):
    result = workbench.audit(rebuilt(name).write(tmp_path), engine=newest)
    assert (result.engine.basis, problems(result)) == ("observed", [])
    assert {row.engine for row in result.modules if row.tower == "vision"} == {"BF16"}


@pytest.mark.parametrize("name", ["XiaomiMiMo--MiMo-V2-Flash", "meta-llama--Llama-4-Maverick-17B-128E-Instruct-FP8"])
def test_a_family_that_only_the_engine_knows_is_judged_by_what_the_engine_misses(newest, name, tmp_path):
    """Only some of MiMo's layers have an attention sink, and Llama 4 has no module called `mlp`."""
    listing = rebuilt(name)
    assert problems(workbench.audit(listing.write(tmp_path / "whole"), engine=newest)) == []
    (lost,) = listing.modules(r"^(language_model\.)?model\.layers\.3\.self_attn\.o_proj")
    listing.drop(lost)
    assert problems(workbench.audit(listing.write(tmp_path / "holed"), engine=newest)) == [
        error("missing-tensor", lost)
    ]


def test_a_config_with_no_quant_method_gets_that_key_and_nothing_else(newest, tmp_path):
    model = rebuilt("Qwen--Qwen3-32B-FP8-Static-PerTensor").write(tmp_path / "model")
    assert "has no `quant_method`" in workbench.audit(model, engine=newest).errors[0].message
    workbench.fix(model, tmp_path / "fixed", engine=newest)
    before, after = open_checkpoint(model), open_checkpoint(tmp_path / "fixed")
    assert after.config["quantization_config"]["quant_method"] == "modelopt"
    assert after.tensors.keys() == before.tensors.keys()
    assert workbench.audit(after, engine=newest).findings == []


def test_a_refusal_elsewhere_does_not_blame_scales_that_the_loader_renames(newest, tmp_path):
    listing = rebuilt("deepseek-ai--DeepSeek-V4-Flash-Base")
    listing.tensors["layers.3.attn.stray.weight"] = "BF16", (8,)
    result = workbench.audit(listing.write(tmp_path), engine=newest)
    assert problems(result) == [error("engine-refuses", "layers.3.attn.stray")]


@pytest.mark.parametrize(
    "name",
    [
        "QuantTrio--MiniMax-M2-AWQ",
        "Qwen--Qwen3.5-122B-A10B-GPTQ-Int4",
        "nvidia--Qwen3.6-35B-A3B-NVFP4",
        "openai--gpt-oss-20b",
        "deepseek-ai--DeepSeek-V4-Flash",
    ],
)
def test_a_4_bit_model_is_sound(newest, name, tmp_path):
    result = workbench.audit(rebuilt(name).write(tmp_path), engine=newest)
    assert result.status == "sound" and "probe" not in " ".join(result.not_checked)


@pytest.mark.parametrize(
    "name",
    ["nvidia--Qwen3-235B-A22B-NVFP4", "nvidia--Qwen3.6-35B-A3B-NVFP4", "openai--gpt-oss-20b", "amd--Kimi-K2.5-MXFP4"],
)
@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_the_step_after_loading_runs_for_4_bit_kernels(newest, name, gpu, tmp_path):
    model = first_layers(open_checkpoint(rebuilt(name).write(tmp_path)))
    report = choose_engine(newest, gpu=parse_gpu(gpu)).load(model)
    assert (report.knows_architecture, report.failed, report.refusals) == (True, (), ())


@pytest.mark.parametrize(("spare_rows", "status"), [(0, "sound"), (4, "broken"), (-4, "broken")])
def test_the_loader_decides_whether_scales_of_an_unusual_shape_are_right(newest, tmp_path, spare_rows, status):
    """MiMo stores q, k and v in four chunks, each with a grid of its own."""
    listing = rebuilt("XiaomiMiMo--MiMo-V2-Flash")
    for attention in [name.removesuffix("q_proj") for name in listing.modules(r"\.q_proj$")]:
        rows = sum(listing.tensors[f"{attention}{part}_proj.weight"][1][0] for part in "qkv")
        listing.drop(f"{attention}[qkv]_proj")
        listing.tensors[f"{attention}qkv_proj.weight"] = "F8_E4M3", (rows, 4096)
        listing.tensors[f"{attention}qkv_proj.weight_scale_inv"] = "F32", (4 * -(-rows // 512) + spare_rows, 32)
    assert workbench.audit(listing.write(tmp_path), engine=newest).status == status


@pytest.mark.parametrize("tower", ["visual", "mtp"])
def test_an_unlisted_tower_or_draft_layer_of_an_nvfp4_model_is_named(newest, tmp_path, tower):
    listing = rebuilt("nvidia--Qwen3.6-35B-A3B-NVFP4")
    listing.tensors |= {"mtp.layers.0.self_attn.o_proj.weight": ("BF16", (2048, 4096))}
    listing.tensors = {name: form for name, form in listing.tensors.items() if not name.startswith("lm_head.")}
    listing.tensors["lm_head.weight"] = listing.tensors["model.language_model.embed_tokens.weight"]
    listing.drop(r"attn\..*(weight|input)_scale$")
    listing.tensors = {n: ("BF16" if d == "F8_E4M3" and "attn" in n else d, s) for n, (d, s) in listing.tensors.items()}
    ignored = [entry for entry in ("lm_head", "*language*self_attn*", "model.visual*", "mtp*") if tower not in entry]
    listing.side_config = None
    listing.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    listing.settings["ignore"] = [*ignored, "*linear_attn*"]
    result = workbench.fix(listing.write(tmp_path / "model"), dry_run=True, values=False, engine=newest)
    ((_, code, modules),) = problems(result.before)
    assert code == "unquantized-in-fp8-module" and all(tower in name for name in modules)
    assert problems(result) == []
