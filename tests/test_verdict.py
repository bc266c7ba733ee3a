"""Each checkpoint gets the right status, in the first line of every view."""

import json
import runpy
import shutil

import pytest

import workbench
from tests import needs
from tests.models import edited, problems, reconfigured, tiny_model

QUICK = {"engine": "rules", "tokens": 256, "device": "cpu"}
PRODUCED = {
    **dict.fromkeys(("fp8-block", "fp8-dynamic", "fp8-static-kv", "smoothquant-fp8"), "sound"),
    **dict.fromkeys(("mxfp4", "nvfp4", "w4a16"), "sound"),
    "bf16": "undecided",  # it is its own reference
}


def test_every_produced_folder_is_covered():
    assert {path.parent.name for path in needs.shared("produced").glob("*/config.json")} == {*PRODUCED, "quip-w4a16"}


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
@pytest.mark.parametrize("name", PRODUCED)
def test_what_llmcompressor_made_gets_its_status_and_no_fix(name, engine):
    needs.vllm()
    options = QUICK | {"engine": engine, "reference": needs.shared("produced/bf16")}
    result = workbench.fix(needs.shared(f"produced/{name}"), dry_run=True, **options)
    assert (result.status, problems(result), result.fixes) == (PRODUCED[name], {}, [])
    assert result.output.kl is not None
    assert result.ok == (result.status == "sound") and json.loads(result.to_json())["status"] == result.status


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
def test_each_verdict_case_is_judged_and_fixed(tmp_path, engine):
    needs.vllm()
    options = QUICK | {"engine": engine, "reference": needs.shared("produced/bf16")}
    for name, build in runpy.run_path(needs.shared("tools/cases.py"))["CASES"]["verdict"].items():
        case = build()
        result = workbench.fix(case.write(tmp_path / name), tmp_path / f"{name}-fixed", **options)
        assert (result.before or result).status == ("sound" if case.blame is None else "broken"), name
        assert len(result.fixes) == (case.blame is not None), name
        assert workbench.compare(tmp_path / f"{name}-fixed", **options).status == "sound", name


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
def test_experts_that_quip_rotated_are_named_and_fixed(engine):
    needs.vllm()
    options = QUICK | {"engine": engine, "reference": needs.shared("produced/bf16")}
    result = workbench.fix(needs.shared("produced/quip-w4a16"), dry_run=True, **options)
    ((code, modules),) = problems(result.before).items()
    assert code == "rotation-not-undone" and len(modules) == 48 and all(".experts." in name for name in modules)
    assert result.status == "sound" and result.output.kl < result.before.output.kl


def test_undecided_opens_every_view(tmp_path):
    def three_bits(_, config):
        config["config_groups"]["group_0"]["weights"]["num_bits"] = 3

    model = edited(needs.shared("produced/w4a16"), tmp_path / "int3", three_bits)
    result = workbench.compare(model, needs.shared("produced/bf16"), **QUICK)
    assert result.verdict.startswith("Undecided") and "56 modules" in result.verdict
    assert "Undecided" in result.to_markdown().partition("\n")[0]
    assert "No error" not in result.to_html() + result.to_markdown()
    assert all({"what", "why"} <= set(gap) for gap in json.loads(result.to_json())["coverage"]["unchecked"])


def test_a_model_that_cannot_be_run_is_undecided(tmp_path):
    tiny_model("llama", tmp_path / "known")
    reconfigured(tmp_path / "known", tmp_path / "bf16", model_type="novel", architectures=["NovelForCausalLM"])
    result = workbench.compare(shutil.copytree(tmp_path / "bf16", tmp_path / "copy"), tmp_path / "bf16", **QUICK)
    assert result.status == "undecided" and "layer outputs and KL" in result.verdict


def test_the_same_folder_twice_or_the_two_swapped_is_said(demo_fp8, demo_bf16):
    for model, words in ((demo_fp8, "the same folder"), (demo_bf16, "swapped")):
        result = workbench.compare(model, demo_fp8, **QUICK)
        assert result.status == "undecided" and any(words in line for line in result.not_checked)


def test_a_misspelt_entry_is_the_cause_and_is_not_called_harmless(demo_fp8, tmp_path):
    def misspell(_, config):
        config["modules_to_not_convert"] = [
            n.replace("1.mlp.gate", "1.mlp.gat") for n in config["modules_to_not_convert"]
        ]

    (found,) = workbench.audit(edited(demo_fp8, tmp_path / "m", misspell), engine="rules").findings
    assert found.severity == "error" and "`model.layers.1.mlp.gat`" in found.message
