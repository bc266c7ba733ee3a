import shutil

import pytest

import workbench
from tests import needs
from tests.faults import FAULTS
from tests.models import edited, problems, reconfigured, with_json

QUICK = {"engine": "rules", "tokens": 128, "device": "cpu"}
EXPERT = "model.layers.1.mlp.experts.3.down_proj"


def named(result):
    return {found.code: found.modules or found.details.get("fields") for found in result.findings}


def test_a_copy_is_identical(demo_fp8, tmp_path):
    result = workbench.diff(demo_fp8, edited(demo_fp8, tmp_path / "copy", lambda *_: None), **QUICK)
    assert (result.identical, result.findings, result.output.kl) == (True, [], 0)
    assert "identical" in result.verdict


def test_one_expert_and_one_field_are_named_and_nothing_else(demo_fp8, tmp_path):
    new = edited(demo_fp8, tmp_path / "new", lambda tensors, _: tensors[f"{EXPERT}.weight_scale_inv"].mul_(1.5))
    with_json(new / "config.json", rms_norm_eps=1e-4)
    result = workbench.diff(demo_fp8, new, **QUICK)
    assert named(result) == {"tensor-changed": [EXPERT], "config-changed": ["rms_norm_eps"]}
    assert result.identical is False and result.output.kl > 0


def test_each_runs_with_its_own_config(demo_bf16, tmp_path):
    result = workbench.diff(demo_bf16, reconfigured(demo_bf16, tmp_path / "new", num_experts_per_tok=1), **QUICK)
    assert named(result)["config-changed"] == ["num_experts_per_tok"] and result.output.kl > 0.05


def test_a_ruinous_change_is_never_sound(demo_fp8, tmp_path):
    new = edited(demo_fp8, tmp_path / "new", lambda tensors, _: tensors["model.norm.weight"].neg_())
    result = workbench.diff(demo_fp8, new, **QUICK)
    assert (result.status, list(named(result))) == ("undecided", ["kl-out-of-range", "tensor-changed"])


def test_quantizing_changes_the_scheme_alone_and_gives_the_comparisons_kl(demo_bf16, demo_fp8):
    result = workbench.diff(demo_bf16, demo_fp8, **QUICK)
    assert {found.code for found in result.findings} == {"scheme-changed"}
    assert result.output.kl == pytest.approx(workbench.compare(demo_fp8, demo_bf16, **QUICK).output.kl, rel=0.1)


def test_added_and_dropped_tensors_are_named_where_the_two_cannot_be_run(demo_bf16, tmp_path):
    def change(tensors, _):
        tensors["model.extra.weight"] = tensors.pop(f"{EXPERT}.weight")

    result = workbench.diff(demo_bf16, edited(demo_bf16, tmp_path / "new", change), **QUICK)
    assert (named(result)["tensor-added"], named(result)["tensor-dropped"]) == (["model.extra"], [EXPERT])
    assert result.output is None and result.coverage.open_gaps


def test_a_changed_template_is_named(demo_fp8, tmp_path):
    (shutil.copytree(demo_fp8, tmp_path / "new") / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (found,) = workbench.diff(demo_fp8, tmp_path / "new", **QUICK).findings
    assert (found.code, found.details["files"]) == ("tokenizer-changed", ["chat_template.jinja"])


@pytest.mark.parametrize("fault", ["experts_named_as_mixtrals", "scale_in_another_dialect", "wrapper_prefix"])
def test_the_same_values_under_other_names_are_not_identical(demo_fp8, tmp_path, fault):
    result = workbench.diff(edited(demo_fp8, tmp_path / "old", FAULTS[fault].plant), demo_fp8, **QUICK)
    assert result.identical is False and "layout-changed" in named(result)


@pytest.mark.parametrize("fault", ["zero_scale", "nan_byte"])
def test_a_bad_value_in_the_new_one_is_an_error(demo_fp8, tmp_path, fault):
    result = workbench.diff(demo_fp8, edited(demo_fp8, tmp_path / "new", FAULTS[fault].plant), **QUICK)
    assert problems(result)[FAULTS[fault].code] == set(FAULTS[fault].modules) and not result.ok


@pytest.mark.parametrize(
    "name", ["preprocessor_config.json", "merges.txt", "additional_chat_templates/tools.jinja", "modeling_own.py"]
)
def test_any_file_that_the_model_reads_counts(demo_fp8, tmp_path, name):
    for side, content in (("old", "[1]"), ("new", "[2]")):
        path = shutil.copytree(demo_fp8, tmp_path / side) / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
    result = workbench.diff(tmp_path / "old", tmp_path / "new", **QUICK | {"tokens": 16})
    assert (result.identical, result.status, result.findings[0].details["files"]) == (False, "undecided", [name])


def test_documents_and_the_layout_of_json_do_not_count(demo_fp8, tmp_path):
    for side, content in (("old", '{"a": 1}'), ("new", '{\n  "a": 1\n}\n')):
        (shutil.copytree(demo_fp8, tmp_path / side) / "preprocessor_config.json").write_text(content)
        (tmp_path / side / "README.md").write_text(side)
    result = workbench.diff(tmp_path / "old", tmp_path / "new", **QUICK | {"tokens": 16})
    assert (result.identical, result.status) == (True, "sound")


def test_a_repair_is_not_called_broken(demo_fp8, tmp_path):
    result = workbench.diff(edited(demo_fp8, tmp_path / "old", FAULTS["scales_doubled"].plant), demo_fp8, **QUICK)
    assert result.status == "undecided" and "scale-gain" in result.not_checked[0]


@pytest.mark.parametrize("name", ["fp8-block", "fp8-static-kv", "smoothquant-fp8", "nvfp4", "w4a16"])
def test_a_producers_output_computes_what_its_original_does(name):
    result = workbench.diff(needs.shared("produced/bf16"), needs.shared(f"produced/{name}"), **QUICK)
    assert (result.status, problems(result)) == ("sound", {})
