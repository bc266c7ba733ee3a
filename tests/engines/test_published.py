"""The real vLLM on published checkpoints at full size."""

import pytest

import workbench
from tests import needs
from tests.checkpoint.listings import error, problems
from tests.diagnosis.test_published import LISTED, QWEN3_30B, rebuilt
from workbench.checkpoint.sources import open_checkpoint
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
