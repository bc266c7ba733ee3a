"""Tensors under other names than the model's: the difference is named, and `fix` gives the checkpoint back."""

import re

import pytest
import torch

import workbench
from tests import needs
from tests.models import edited, tensors_of, tiny_model

RENAMINGS = {
    "number last": (r"experts\.(\d+)\.(\w+)\.", r"experts.\2.\1."),
    "in one layer": (r"(layers\.1\.mlp\.experts)\.(\d+)\.(\w+)\.", r"\1.\3.\2."),
    "number joined to the block": (r"experts\.(\d+)", r"expert_\1"),
    "number joined to the projection": (r"experts\.(\d+)\.(\w+)\.", r"experts.\2_\1."),
    "counted from 1": (r"experts\.(\d+)", lambda match: f"experts.{int(match[1]) + 1}"),
    "another block": (r"mlp\.experts", "moe.experts"),
    "short projections": (r"(gate|up|down)_proj", r"\1"),
    "attention's block": (r"self_attn", "attn"),
    "attention's projections": (r"([qkvo])_proj", r"w\1"),
    "one norm": (r"input_layernorm", "ln_1"),
}


def renamed(source, out, old, new, lost=None):
    def rename(tensors, _):
        moved = {re.sub(old, new, name): tensor for name, tensor in tensors.items() if not lost or lost not in name}
        tensors.clear()
        tensors.update(moved)

    return edited(source, out, rename)


def assert_given_back(source, broken, out, engine):
    result = workbench.fix(broken, out, engine=engine)
    (found,) = result.before.errors
    assert found.code == "misnamed-tensor" and "download" not in found.message
    wanted, fixed = tensors_of(source), tensors_of(out)
    assert result.errors == [] and fixed.keys() == wanted.keys()
    assert all(torch.equal(fixed[name].float(), wanted[name].float()) for name in wanted)
    return found


@pytest.mark.parametrize("renaming", RENAMINGS)
@pytest.mark.slow
def test_a_systematic_difference_is_named_and_undone(demo_fp8, tmp_path, renaming):
    broken = renamed(demo_fp8, tmp_path / "broken", *RENAMINGS[renaming])
    found = assert_given_back(demo_fp8, broken, tmp_path / "fixed", "rules")
    old, new = re.search(r"`(\S+)` should be `(\S+)`", found.message).groups()
    assert re.sub(*RENAMINGS[renaming], f"{new}.") == f"{old}." and old in found.modules


def test_the_real_engine_gives_one_finding_and_takes_the_new_names(demo_fp8, tmp_path):
    needs.vllm()
    for name, renaming in {"last": RENAMINGS["number last"], "root": (r"^model\.", "net.")}.items():
        broken = renamed(demo_fp8, tmp_path / name, *renaming)
        assert_given_back(demo_fp8, broken, tmp_path / f"{name}-fixed", needs.NEWEST_VLLM)


def test_experts_take_their_own_familys_names(tmp_path):
    tiny_model("mixtral", tmp_path / "bf16")
    broken = renamed(tmp_path / "bf16", tmp_path / "broken", *RENAMINGS["number last"])
    assert_given_back(tmp_path / "bf16", broken, tmp_path / "fixed", "rules")


def test_names_that_could_be_either_of_two_are_not_guessed(demo_bf16, tmp_path):
    names = {"input_layernorm": "mix_norm", "post_attention_layernorm": "attention_norm"}
    broken = renamed(demo_bf16, tmp_path / "broken", "|".join(names), lambda match: names[match[0]])
    result = workbench.fix(broken, dry_run=True, engine="rules")
    (found,) = result.errors
    assert (found.code, len(found.modules), result.fixes) == ("misnamed-tensor", 6, [])


def test_what_is_truly_absent_is_still_missing(demo_bf16, tmp_path):
    lost = "model.layers.2.mlp.experts.5.up_proj"
    broken = renamed(demo_bf16, tmp_path / "broken", *RENAMINGS["number last"], lost=lost)
    errors = {found.code: found.modules for found in workbench.audit(broken, engine="rules").errors}
    assert errors.keys() == {"misnamed-tensor", "missing-tensor"} and errors["missing-tensor"] == [lost]


def test_a_left_over_tensor_of_another_shape_or_use_is_not_taken(demo_bf16, tmp_path):
    def plant(tensors, _):
        tensors["model.layers.0.ln_1.weight"] = tensors.pop("model.layers.0.input_layernorm.weight")[:100]
        del tensors["model.layers.1.self_attn.k_proj.weight"]  # v_proj has its shape

    errors = workbench.audit(edited(demo_bf16, tmp_path / "broken", plant), engine="rules").errors
    assert [found.code for found in errors] == ["missing-tensor"]
