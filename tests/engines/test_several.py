"""Several engines at once."""

import pytest

import workbench
from tests import needs
from tests.engines import tiny
from tests.models import edited, tiny_model
from workbench.jobs.demo import write_broken_model


@pytest.fixture
def engines(newest):
    return [newest, needs.sglang(), "transformers"]


def test_the_demos_fault_is_shown_side_by_side(engines, tmp_path):
    result = workbench.audit(write_broken_model(tmp_path / "broken"), engine=engines)
    assert [(v.name, v.loads) for v in result.engines] == [("vllm", False), ("sglang", True), ("transformers", True)]
    (routers,) = result.disagreements
    assert (routers.modules, routers.stored) == ("model.layers.{0-2}.mlp.gate", "BF16")
    assert routers.held == ["FP8, scales unset", "BF16", "BF16"]
    assert result.errors[0].details["engines"] == [f"vLLM {engines[0]}"]
    assert all("Where the engines disagree" in view for view in (result.to_html(), result.to_markdown()))
    (tmp_path / "result.json").write_text(result.to_json())
    assert workbench.load_result(tmp_path / "result.json").table("disagreements").shape[0] == 1


def test_fix_writes_one_config_that_all_of_them_load_and_its_plan_needs_none(engines, oldest, demo_fp8, tmp_path):
    def short_names(_, config):
        config["modules_to_not_convert"] = ["lm_head", "gate", ".*o_proj"]

    broken = edited(demo_fp8, tmp_path / "broken", short_names)
    result = workbench.fix(broken, tmp_path / "fixed", engine=[*engines, oldest])
    assert [verdict.loads for verdict in result.before.engines] == [False, True, False, False]
    assert result.status == "sound" and result.disagreements == []
    workbench.fix(broken, tmp_path / "again", plan=tmp_path / "fixed/fp8-workbench-plan.json", engine="rules")
    assert (tmp_path / "again/config.json").read_text() == (tmp_path / "fixed/config.json").read_text()


def test_fix_says_why_no_checkpoint_suits_two_releases(oldest, newest, tmp_path):
    tiny_model("granitemoe", tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", engine=oldest)
    result = workbench.fix(tmp_path / "fp8", tmp_path / "fixed", engine=[oldest, newest])
    assert result.status == "broken" and not (tmp_path / "fixed").exists()
    assert any("No checkpoint suits" in note and f"would give vLLM {oldest}" in note for note in result.notes)


def test_the_matrix_has_a_row_for_each_installed_engine(engines, oldest):
    result = workbench.matrix(tiny.quantized("granitemoe", layout="gate_proj"), gpu="h100", tp=[1, 2])
    cells = {(cell.engine, cell.version if cell.engine == "vllm" else ""): cell.status for cell in result.matrix}
    wanted = {
        ("vllm", engines[0]): "sound",
        ("vllm", oldest): "broken",
        ("sglang", ""): "sound",
        ("transformers", ""): "broken",
    }
    assert wanted.items() <= cells.items() and result.ok and result.disagreements
    asked = workbench.matrix(tiny.quantized("qwen3_moe"), gpu="h100", tp=[1, 2], engine=engines[1:])
    assert [(cell.engine, cell.tp) for cell in asked.matrix] == [
        *(("sglang", tp) for tp in (1, 2, 2)),
        ("transformers", 1),
    ]
