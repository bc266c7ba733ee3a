"""What-ifs: each is measured as its own export is."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench
from tests import needs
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
        (lambda model: model.replace(DOWN, torch.zeros(256, 128, dtype=torch.int64)), "not torch.int64"),
        (lambda model: model.save(None), "not None"),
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


def test_a_folder_that_is_written_again_is_refused_and_not_judged_from_the_cache(demo_fp8, demo_bf16, tmp_path):
    folder = shutil.copytree(demo_fp8, tmp_path / "model")
    model = workbench.load_model(folder, demo_bf16, **DEPLOYMENT)
    variant, layer = model.keep_bf16(LAYER), model.layer(0)
    assert model.compare(**QUICK).ok
    write_scaled(folder, 64)
    for call in (model.compare, variant.compare, lambda: model[DOWN], lambda: layer(torch.ones(2, 256))):
        with pytest.raises(workbench.WorkbenchError, match="has changed since"):
            call()


def write_scaled(folder, factor):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[f"{DOWN}.weight_scale_inv"] *= factor
    save_file(tensors, path)


@pytest.mark.parametrize(("factor", "status"), [(1, "sound"), (1000, "undecided"), (-1, "broken")])
def test_with_no_reference_a_variant_inherits_the_faults_of_its_model(demo_fp8, tmp_path, factor, status):
    write_scaled(folder := shutil.copytree(demo_fp8, tmp_path / "model"), factor)
    model = workbench.load_model(folder, **DEPLOYMENT)
    variants = model, model.keep_bf16("*.0.self_attn"), model.requantize(f"{LAYER}.mlp", "channel")
    assert [one.compare(**QUICK).status for one in variants] == [status] * 3


def test_a_command_holds_a_bf16_models_variant_against_that_model(demo_bf16):
    variant = workbench.load_model(demo_bf16, **DEPLOYMENT).replace(DOWN, torch.ones(256, 128))
    results = variant.compare(**QUICK), workbench.compare(variant, **QUICK)
    assert results[0].status == results[1].status == "broken" and results[0].output.kl == results[1].output.kl


@pytest.mark.parametrize("made", ["fp8-block", "fp8-static-kv", "w4a16", "nvfp4"])
def test_values_that_are_put_back_are_not_rounded_again(made):
    model, name = workbench.load_model(needs.shared(f"produced/{made}"), **DEPLOYMENT), f"{LAYER}.self_attn.q_proj"
    values = model[name]
    assert torch.equal(model.replace(name, values)[name], values)
    edited = values.clone()
    edited[5, 5] = 0
    after = model.replace(name, edited)[name]
    assert after[5, 5] == 0 and torch.equal(after[128:], values[128:]) and torch.equal(after[:, 128:], values[:, 128:])


def test_a_rotation_is_not_requantized():
    model = workbench.load_model(needs.shared("produced/quip-w4a16"), needs.shared("produced/bf16"), **DEPLOYMENT)
    assert model.requantize("*.0.self_attn", "int4").names() == model.names()


def test_a_model_that_is_quantized_at_load_is_told_how_to_start(demo_bf16):
    with pytest.raises(workbench.WorkbenchError, match="quantizes .* while loading"):
        workbench.load_model(demo_bf16, launch="vllm serve x --quantization fp8", **DEPLOYMENT).keep_bf16(LAYER)
