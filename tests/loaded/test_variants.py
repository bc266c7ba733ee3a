"""What-ifs: each is measured as its own export is."""

import pytest
import torch

import workbench
from tests.loaded.conftest import DEPLOYMENT
from tests.loaded.test_tensors import DOWN, LAYER
from tests.models import problems, tiny_model

QUICK = {"tokens": 48}


def layers_run(model, **options):
    done = set()
    model.compare(progress=lambda task, at, total: task == "Comparing layers" and done.add(at), **QUICK | options)
    return sorted(done - {3})


CHANGES = {
    "attention in BF16": lambda model: model.keep_bf16("*.self_attn.*"),
    "a layer in BF16": lambda model: model.keep_bf16(LAYER),
    "attention per channel": lambda model: model.requantize("*.self_attn", "channel"),
    "a layer's experts in NVFP4": lambda model: model.requantize(f"{LAYER}.mlp.experts", "nvfp4"),
    "all in INT4": lambda model: model.requantize("*", "int4"),
    "from BF16": lambda model: model.reference.requantize("*.mlp", "block"),
    "there and back": lambda model: model.keep_bf16("*.o_proj").requantize(LAYER, "block"),
    "a matrix from the reference": lambda model: model.replace(DOWN, model.reference[DOWN]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (at > 2)) for at, name in enumerate(CHANGES)]
)
def test_a_variant_is_sound_and_has_the_kl_of_its_export(model, demo_bf16, tmp_path, name):
    variant = CHANGES[name](model)
    result, saved = variant.compare(**QUICK), variant.save(tmp_path / "out")
    exported = workbench.compare(tmp_path / "out", demo_bf16, **QUICK, **DEPLOYMENT)
    assert (problems(result), problems(exported), saved.errors) == ({}, {}, [])
    assert result.status == exported.status == "sound" and result.output.kl == exported.output.kl > 0


def test_a_variant_leaves_its_model_as_it_was(model):
    before = model[DOWN]
    kept, per_channel = model.keep_bf16(f"{LAYER}.mlp"), model.requantize(f"{LAYER}.mlp", "channel")
    assert torch.equal(kept[DOWN], model.reference[DOWN]) and torch.equal(model[DOWN], before)
    rows = per_channel[DOWN].abs().amax(1)
    assert torch.allclose(rows, model.reference[DOWN].abs().amax(1)) and not torch.equal(per_channel[DOWN], before)
    assert torch.equal(per_channel[f"{LAYER}.mlp.gate"], model[f"{LAYER}.mlp.gate"])  # a router only by its own name


def test_a_variant_runs_again_only_from_its_first_changed_layer(demo_fp8, demo_bf16):
    model = workbench.load_model(demo_fp8, demo_bf16, **DEPLOYMENT)
    assert layers_run(model) == [0, 1, 2]
    assert layers_run(model.keep_bf16(LAYER)) == [1, 2]
    last = model.keep_bf16("model.layers.2")
    assert layers_run(last) == [2] and layers_run(last) == layers_run(model) == []
    assert layers_run(last, tokens=32) == layers_run(last, prompts=["Another text, of some length. " * 3]) == [0, 1, 2]


@pytest.mark.parametrize("pattern", [f"{LAYER}.mlp.experts.3", f"{LAYER}.self_attn.q_proj"])
def test_what_the_engine_cannot_load_is_still_measured_and_the_result_says_so(model, tmp_path, pattern):
    variant = model.keep_bf16(pattern)
    result = variant.compare(**QUICK)
    assert result.status == "broken" and any("cannot load this variant" in note for note in result.notes)
    assert all(name.startswith(pattern.rpartition(".")[0]) for found in result.errors for name in found.modules)
    assert result.output.kl == pytest.approx(model.compare(**QUICK).output.kl, rel=0.7)
    assert all(torch.equal(variant[name], model.reference[name]) for name in model.names(pattern))
    assert problems(variant.save(tmp_path / "out")) == problems(result)


def test_one_of_fused_experts_can_be_changed(tmp_path):
    tiny_model("granitemoe", tmp_path)
    name = f"{LAYER}.block_sparse_moe.experts.2.up_proj"
    model = workbench.load_model(tmp_path, **DEPLOYMENT)
    changed = model.replace(name, torch.ones(256, 256))
    assert changed[name].eq(1).all() and torch.equal(
        changed[name.replace("up", "gate")], model[name.replace("up", "gate")]
    )
    assert model.requantize("*.experts", "block").compare(**QUICK).ok


def test_replaced_values_are_copied_quantized_and_kept_by_later_changes(model):
    values, norm = 2 * model.reference[DOWN], f"{LAYER}.input_layernorm"
    variant = model.replace(DOWN, values).replace(norm, torch.ones(256))
    wanted = values.clone()
    values.zero_()
    assert torch.equal(variant[DOWN], 2 * model[DOWN]) and variant[norm].eq(1).all()
    assert torch.equal(variant.keep_bf16(LAYER)[DOWN], wanted)
    assert DOWN in problems(variant.compare(**QUICK))["scale-gain"]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda model: model.keep_bf16("*.input_layernorm"), "matches no quantized module"),
        (lambda model: model.keep_bf16("*.self_atn.*"), "The nearest are"),
        (lambda model: model.requantize(LAYER, "fp3"), "Choose from"),
        (lambda model: model.replace(DOWN, torch.zeros(128, 256)), r"shape \[256, 128\]"),
        (lambda model: model.save(model.checkpoint.folder / "inside"), "inside the source checkpoint"),
    ],
)
def test_bad_input_gets_one_message(model, call, said):
    with pytest.raises(workbench.WorkbenchError, match=said):
        call(model)


def test_commands_take_a_loaded_model_with_its_deployment_and_reference(demo_fp8, demo_bf16, tmp_path):
    model = workbench.load_model(demo_fp8, demo_bf16, gpu="a100", **DEPLOYMENT)
    variant = model.keep_bf16(LAYER)
    assert [workbench.audit(variant, **more).deployment.gpu for more in ({}, {"gpu": "b200"})] == ["a100", "b200"]
    assert workbench.compare(variant, **QUICK).output.kl == variant.compare(**QUICK).output.kl
    assert workbench.diff(model, variant, **QUICK).identical is False
    assert workbench.generate(variant, "What is the capital of France?", max_tokens=2).text
    assert workbench.quantize(model.reference, tmp_path / "again").ok
