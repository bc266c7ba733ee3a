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
