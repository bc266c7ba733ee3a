"""A second comparison recalls the reference's experts, and gives just what a first would."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import workbench
from tests.faults import LAYER, S, W, expert
from tests.models import edited, reconfigured, tensors_of, tiny_model, with_json
from workbench import cache
from workbench.engines.worker.dependencies import stamp
from workbench.measure.reference_cache import ReferenceCache

QUICK = {"engine": "rules", "tokens": 256, "device": "cpu"}
ALL, NONE = [0, 1, 2], []


@pytest.fixture
def compare(cache_folder, monkeypatch):
    """Gives the layers that were recalled, once the result has been held against that of a run with no cache."""
    recalled, recall = [], ReferenceCache.recall

    def spy(self, layer, inputs):
        tensors = recall(self, layer, inputs)
        recalled.extend([layer] if tensors else [])
        return tensors

    def run(model, reference, check=True, **options):
        recalled.clear()
        result = workbench.compare(model, reference, **QUICK | options)
        if check:
            with monkeypatch.context() as patch:
                patch.setenv(cache.SIZE, "0")
                fresh = workbench.compare(model, reference, **QUICK | options)
            assert (result.layers, result.output, result.findings) == (fresh.layers, fresh.output, fresh.findings)
        return recalled

    monkeypatch.setattr(ReferenceCache, "recall", spy)
    return run


@pytest.fixture
def reference(compare, demo_fp8, demo_bf16, tmp_path):
    """One that is in the cache."""
    folder = edited(demo_bf16, tmp_path / "reference", lambda *_: None)
    assert compare(demo_fp8, folder, check=False) == NONE
    return folder


def test_other_checkpoints_recall_it(compare, reference, demo_fp8, tmp_path):
    workbench.quantize(reference, tmp_path / "channel", scheme="channel")
    assert compare(tmp_path / "channel", reference) == ALL
    broken = edited(demo_fp8, tmp_path / "broken", lambda tensors, _: tensors[expert(3, "up") + S].mul_(2))
    assert compare(broken, reference) == [0, 1]  # from the fault on, every token is run


def test_other_tokens_do_not(compare, reference, demo_fp8):
    assert compare(demo_fp8, reference, tokens=257) == NONE


def test_another_activation_does_not(compare, reference, demo_fp8, tmp_path):
    with_json(reference / "config.json", hidden_act="gelu")
    assert compare(reconfigured(demo_fp8, tmp_path / "gelu", hidden_act="gelu"), reference) == NONE


def test_another_order_of_sums_does_not(compare, reference, demo_fp8, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "99")
        assert compare(demo_fp8, reference, check=False) == NONE
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert compare(demo_fp8, reference, check=False) == NONE


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_a_rewritten_reference_does_not(compare, reference, demo_fp8):
    rewrite(reference, lambda tensors: tensors[expert(0, "down") + W].mul_(1.01))
    assert compare(demo_fp8, reference) == NONE


def test_signs_that_flip_under_the_same_digest_and_time_do_not(compare, reference, demo_fp8):
    before = (reference / "model.safetensors").stat()
    rewrite(reference, lambda tensors: tensors[expert(0, "down") + W][:, 3].neg_())
    os.utime(reference / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compare(demo_fp8, reference, check=False) == NONE


def test_weights_that_change_unseen_by_the_file_system_are_found_by_digest(compare, reference, demo_fp8, monkeypatch):
    stamps = {str(path): stamp(str(path)) for path in reference.iterdir()}
    monkeypatch.setattr("workbench.measure.reference_cache.stamp", lambda path: stamps.get(path, ""))
    rewrite(reference, lambda tensors: tensors[expert(0, "down") + W].mul_(1.01))
    assert compare(demo_fp8, reference) == [0, 1]  # layer 1 is then run again, and layer 2 has another input
    assert compare(demo_fp8, reference, check=False) == ALL


def test_a_reference_that_is_fitted_to_the_model_is_not_recalled(compare, reference, tmp_path):
    def smooth(tensors, _):
        factors = torch.linspace(0.5, 2, 256)
        tensors[f"{LAYER}.post_attention_layernorm{W}"].div_(factors)
        for name, tensor in tensors.items():
            if name.startswith(f"{LAYER}.mlp") and "down_proj" not in name:
                tensor.mul_(factors)

    workbench.quantize(edited(reference, tmp_path / "smoothed", smooth), tmp_path / "fp8")
    assert compare(tmp_path / "fp8", reference) == [0]


def test_a_model_with_no_reference_keeps_nothing(compare, demo_fp8, cache_folder):
    assert compare(demo_fp8, None, check=False) == NONE and not cache_folder.exists()


def test_damaged_entries_are_computed_again(compare, reference, demo_fp8, cache_folder):
    for path in cache_folder.iterdir():
        path.write_bytes(path.read_bytes()[:-64] + bytes(range(64)))
    assert compare(demo_fp8, reference) == NONE
    assert compare(demo_fp8, reference, check=False) == ALL


def test_a_run_that_does_not_fit_keeps_its_first_layers(compare, reference, demo_fp8, cache_folder, monkeypatch):
    monkeypatch.setenv(cache.SIZE, str(sum(path.stat().st_size for path in cache_folder.iterdir()) * 5 // 6))
    shutil.rmtree(cache_folder)
    assert [list(compare(demo_fp8, reference, check=False)) for _ in range(3)] == [NONE, [0, 1], [0, 1]]


def test_it_holds_no_prompt(compare, demo_fp8, demo_bf16, cache_folder):
    compare(demo_fp8, demo_bf16, check=False, prompts=["The password of Ms Quillfeather is marmalade. " * 40])
    held = b"".join(path.read_bytes() for path in cache_folder.iterdir())
    assert held and b"Quillfeather" not in held


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_experts_with_biases_or_weighted_inputs_are_recalled(compare, family, tmp_path):
    tiny_model(family, tmp_path / "bf16", num_local_experts=4, num_experts_per_tok=2, intermediate_size_mlp=256)
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", scheme="channel")
    compare(tmp_path / "fp8", tmp_path / "bf16", check=False)
    assert compare(tmp_path / "fp8", tmp_path / "bf16") == [0, 1]
