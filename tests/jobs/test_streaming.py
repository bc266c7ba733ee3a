"""Answers from a hub id, before or without a download."""

import os
import shutil

import pytest
import torch

import workbench
from tests.hub import point_at, serving
from tests.models import edited, problems

QUICK = {"engine": "rules", "tokens": 128, "device": "cpu"}
SCALE = "model.layers.1.mlp.experts.3.down_proj.weight_scale_inv"


def size_of(*folders):
    return sum(file.stat().st_size for folder in folders for file in folder.glob("*.safetensors"))


def swap_gate_and_up(tensors, config):
    for gate in [name for name in tensors if ".layers.1." in name and "gate_proj" in name]:
        up = gate.replace("gate_proj", "up_proj")
        tensors[gate], tensors[up] = tensors[up], tensors[gate]


@pytest.fixture
def hub(demo_fp8, demo_bf16, tmp_path, monkeypatch):
    swapped = edited(demo_fp8, tmp_path / "swapped", swap_gate_and_up)
    nan = edited(demo_fp8, tmp_path / "nan", lambda tensors, _: tensors[SCALE].fill_(torch.nan))
    monkeypatch.setenv("FP8_WORKBENCH_HOME", str(tmp_path / "home"))
    with serving(demo_fp8, bf16=demo_bf16, swapped=swapped, nan=nan) as server:
        point_at(server, monkeypatch, tmp_path)
        yield server


def test_a_bad_scale_is_told_before_the_weights_are_fetched(hub):
    told = []
    result = workbench.audit(
        "org/nan", values=True, engine="rules", on_finding=lambda found: told.append((found, sum(hub.sent)))
    )
    ((found, sent),) = told
    assert result.errors == [found] and found.modules == [SCALE.rpartition(".")[0]]
    assert sent < size_of(hub.folder) / 10 and result.bytes_read == sum(hub.sent) < 1.1 * size_of(hub.folder)


def test_a_streamed_comparison_equals_a_local_one_and_keeps_no_shard(hub, demo_fp8, demo_bf16, tmp_path):
    streamed, local = workbench.compare("org/fp8", "org/bf16", **QUICK), workbench.compare(demo_fp8, demo_bf16, **QUICK)
    assert (streamed.output, streamed.layers, streamed.digests) == (local.output, local.layers, local.digests)
    assert streamed.bytes_read == sum(hub.sent) < 1.1 * size_of(demo_fp8, demo_bf16)
    assert not [*(tmp_path / "cache").rglob("*.safetensors"), *(tmp_path / "home").rglob("*.safetensors")]


def test_findings_come_as_their_layer_is_done_and_an_interrupted_run_resumes(hub, demo_bf16):
    told = []

    def interrupt(task, done, total):
        if task == "Downloading layer 2":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        workbench.compare("org/swapped", "org/bf16", **QUICK, progress=interrupt, on_finding=told.append)
    assert [found.code for found in told] == ["gate-up-swapped"]
    resumed = workbench.compare("org/swapped", "org/bf16", **QUICK)
    assert any("resumed at layer 2" in note for note in resumed.notes)
    whole = workbench.compare(hub.others["swapped"], demo_bf16, **QUICK)
    assert (resumed.output, resumed.layers, problems(resumed)) == (whole.output, whole.layers, problems(whole))


def test_a_local_model_that_was_edited_under_its_old_time_is_not_resumed(hub, demo_fp8, tmp_path):
    def interrupt(task, done, total):
        if task == "Downloading layer 2":
            raise KeyboardInterrupt

    shard = edited(demo_fp8, tmp_path / "local", lambda *_: None) / "model.safetensors"
    with pytest.raises(KeyboardInterrupt):
        workbench.compare(shard.parent, "org/bf16", **QUICK, progress=interrupt)
    before = shard.stat()
    shard.write_bytes((hub.others["swapped"] / shard.name).read_bytes())
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(problems(workbench.compare(shard.parent, "org/bf16", **QUICK))) == ["gate-up-swapped"]


def test_a_like_run_that_ends_first_and_removes_the_saved_layers_does_no_harm(hub, tmp_path):
    def remove(*_):
        shutil.rmtree(tmp_path / "home/runs", ignore_errors=True)

    assert workbench.compare("org/model", "org/bf16", **QUICK, progress=remove).status == "sound"


def test_a_sample_finds_a_layers_fault_within_its_budget_and_says_what_it_cannot_see(hub, demo_bf16):
    result = workbench.compare("org/swapped", "org/bf16", sample="15%", engine="rules")
    ((code, modules),) = problems(result).items()
    assert code == "gate-up-swapped" and all(".layers.1." in name for name in modules)
    assert result.bytes_read == sum(hub.sent) <= 0.15 * size_of(hub.folder, demo_bf16)
    assert result.output is None and any("A fault was seen if" in line for line in result.coverage.checked)
    assert any("only a sample" in gap.why for gap in result.coverage.unchecked)


@pytest.mark.parametrize("name", ["fp8-block", "fp8-dynamic", "nvfp4", "mxfp4", "w4a16", "smoothquant-fp8"])
def test_a_sample_of_a_producers_output_raises_no_alarm(name):
    from tests import needs

    model, reference = needs.shared(f"produced/{name}"), needs.shared("produced/bf16")
    assert problems(workbench.compare(model, reference, sample="30%", engine="rules")) == {}


def test_too_small_a_sample_says_what_is_needed(demo_fp8, demo_bf16):
    with pytest.raises(workbench.WorkbenchError, match="--sample needs about"):
        workbench.compare(demo_fp8, demo_bf16, sample="1KB", engine="rules")


@pytest.mark.parametrize(("layers", "found"), [("1", True), ("0,2", False), ("0-1", True)])
def test_only_the_chosen_layers_are_read(hub, demo_bf16, layers, found):
    result = workbench.compare("org/swapped", "org/bf16", layers=layers, **QUICK)
    assert bool(result.errors) == found and result.output is None
    assert sum(hub.sent) < 0.8 * size_of(hub.folder, demo_bf16)
    assert any("other layers" in gap.what for gap in result.coverage.unchecked)


@pytest.mark.parametrize("layers", ["3", "2-1", "x", "", "-1"])
def test_bad_layers_are_refused(demo_fp8, layers):
    with pytest.raises(workbench.WorkbenchError, match="--layers"):
        workbench.audit(demo_fp8, layers=layers, engine="rules")


def test_a_mirror_that_ignores_ranges_is_not_downloaded_for_a_sample(hub, tmp_path):
    hub.ranges = False
    with pytest.raises(workbench.WorkbenchError, match="only whole files"):
        workbench.compare("org/fp8", "org/bf16", sample="10%", engine="rules")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
