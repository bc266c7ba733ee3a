"""The real trained MoE, from end to end."""

import json
import random
import shutil
import subprocess
import sys

import pytest
import torch

import workbench
from benchmarks.accuracy import play_round
from benchmarks.granite import with_values
from benchmarks.process import measure
from benchmarks.speed import BASELINES
from tests import needs
from tests.hub import point_at, serving
from tests.models import decoder, problems
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.writer import write_checkpoint

QUICK = {"engine": "rules", "tokens": 256, "device": "cpu"}
HEALTHY_KL = (0.01, 0.045)


@pytest.fixture(scope="module")
def bf16():
    return needs.granite()


@pytest.fixture
def room(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep gigabytes


@pytest.fixture(scope="module")
def fp8(bf16, tmp_path_factory):
    out = tmp_path_factory.mktemp("granite") / "fp8"
    assert measure(sys.executable, "-m", "workbench", "quantize", bf16, "--no-pow2-scales", "--out", out).peak < 2**30
    yield out
    shutil.rmtree(out)


@pytest.fixture(scope="module")
def compared(fp8, bf16):
    saved = fp8.with_name("result.json")
    options = ("--tokens", 512, "--engine", "rules", "--device", "cpu", "--json", saved)
    usage = measure(sys.executable, "-m", "workbench", "compare", fp8, "--reference", bf16, *options)
    return workbench.load_result(saved), usage


def test_quantized_model_is_healthy_and_never_whole_in_memory(compared):
    result, usage = compared
    assert problems(result) == {}
    assert usage.peak < 1.5 * 2**30
    assert len(result.layers) == 24
    for layer in result.layers:
        assert 0.02 < layer.moe_error < 0.06 and 0.04 < layer.routing_changed < 0.3
        assert layer.weight_error == pytest.approx(0.0264, abs=0.002)
    assert HEALTHY_KL[0] < result.output.kl < HEALTHY_KL[1] and 0.9 < result.output.top1_agreement < 0.97


def test_a_sample_of_2_percent_through_the_hub_finds_a_layers_experts(fp8, bf16, room, monkeypatch):
    model = open_checkpoint(fp8)
    scales = [name for name in model.tensors if ".layers.17." in name and "experts" in name and "scale" in name]
    write_checkpoint(with_values(model, {name: model.tensors[name].read() * 1.25 for name in scales}), room / "broken")
    whole = sum(file.stat().st_size for folder in (fp8, bf16) for file in folder.glob("*.safetensors"))
    for name in ("fp8", "broken"):
        with serving(fp8, bf16=bf16, broken=room / "broken") as hub:
            point_at(hub, monkeypatch, room / f"{name}-client")
            result = workbench.compare(f"org/{name}", "org/bf16", sample="2%", engine="rules")
        assert result.bytes_read == sum(hub.sent) <= 0.02 * whole
        blamed = {name.split(".")[2] for names in problems(result).values() for name in names}
        assert (result.status, blamed) == (("sound", set()) if name == "fp8" else ("broken", {"17"}))


def test_a_recording_gives_the_same_kl_and_a_rerun_passes_the_gate(fp8, bf16, compared, room):
    workbench.record(bf16, room / "reference.kl", tokens=512, device="cpu")
    result = workbench.compare(fp8, room / "reference.kl", baseline=fp8.with_name("result.json"), **QUICK)
    assert problems(result) == {} and result.output.kl == pytest.approx(compared[0].output.kl, rel=0.02)


def test_no_alarm_without_a_reference(fp8):
    assert problems(workbench.compare(fp8, **QUICK | {"tokens": 16})) == {}


@torch.no_grad()
def test_streamed_logits_equal_the_whole_models(bf16, ordered_sums):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(bf16)("The tide came in, and the boats rose with it.").input_ids
    whole = AutoModelForCausalLM.from_pretrained(bf16, dtype=torch.bfloat16)(torch.tensor([ids])).logits[0]
    assert torch.equal(decoder(bf16).logits(ids), whole)


def test_fp8_model_answers(fp8):
    assert "Paris" in workbench.generate(fp8, "What is the capital of France?", max_tokens=10, engine="rules").text


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "FP8_DYNAMIC"])
def test_llm_compressors_output_is_healthy(bf16, room, scheme):
    measure(needs.tool("llmcompressor/bin/python"), BASELINES, "llm_compressor", bf16, room / "fp8", scheme)
    assert problems(workbench.audit(room / "fp8", values=True, engine="rules")) == {}
    ((code, dropped),) = problems(workbench.audit(room / "fp8", engine="transformers")).items()
    assert code == "tensor-not-loaded" and len(dropped) == 24 * 32 * 3
    result = workbench.compare(room / "fp8", bf16, **QUICK)
    assert problems(result) == {}
    assert HEALTHY_KL[0] < result.output.kl < HEALTHY_KL[1]


def test_llm_compressors_nvfp4_is_sound_and_never_whole_in_memory(bf16, room):
    measure(needs.tool("llmcompressor/bin/python"), BASELINES, "llm_compressor", bf16, room / "nvfp4", "NVFP4A16")
    options = ("--tokens", 128, "--engine", "rules", "--device", "cpu", "--json", room / "result.json")
    usage = measure(sys.executable, "-m", "workbench", "compare", room / "nvfp4", "--reference", bf16, *options)
    result = workbench.load_result(room / "result.json")
    assert (result.status, problems(result)) == ("sound", {}) and usage.peak < 1.5 * 2**30
    assert all(layer.weight_error == pytest.approx(0.095, abs=0.01) for layer in result.layers)


def test_sample_of_the_accuracy_benchmark(fp8, bf16, compared):
    kinds = ["gain 1.25", "gain 0.8", "gain 1.25 on one block", "scales rounded to powers of two", "scales inverted"]
    kinds += ["square grid turned", "gate and up swapped", "experts exchanged", "zero scale", "scale missing"]
    load = [layer.experts.tokens for layer in compared[0].layers]
    scores, blamed_elsewhere = play_round(open_checkpoint(fp8), open_checkpoint(bf16), load, kinds, random.Random(7))
    assert [score.kind for score in scores if score.exact_modules and score.right_cause] == kinds
    assert not blamed_elsewhere


def test_sync_fault_shows_in_every_layer_and_our_sender_mends_it(fp8, bf16):
    broken = workbench.sync(fp8, bf16, "verl-0.9.0", **QUICK | {"tokens": 32})
    (found,) = broken.errors
    assert found.code == "sync-skips-tensor" and len(found.modules) == 2 * 24
    assert all(layer.moe_error > 0.5 for layer in broken.layers) and broken.output.kl > 1
    mended = workbench.sync(fp8, bf16, "workbench", **QUICK)
    assert problems(mended) == {}
    assert HEALTHY_KL[0] < mended.output.kl < HEALTHY_KL[1]


def test_an_independent_trace_of_vllm_loads_what_we_write(fp8, demo_bf16, demo_fp8, tmp_path):
    from workbench.jobs.demo import write_broken_model

    tool, python = needs.shared("tools/vllm_trace.py"), needs.vllm()
    workbench.fix(write_broken_model(tmp_path / "broken"), tmp_path / "fixed", engine="rules")
    for scheme in ("channel", "tensor"):
        workbench.quantize(demo_bf16, tmp_path / scheme, scheme=scheme)
    folders = [tmp_path / "broken", fp8, demo_fp8, *(tmp_path / name for name in ("fixed", "channel", "tensor"))]
    lines = subprocess.run([python, tool, *folders], capture_output=True, check=True, text=True).stdout.splitlines()
    broken, *sound = (json.loads(line) for line in lines if line.startswith('{"checkpoint"'))
    assert broken["cast"]
    assert [(trace["cast"], trace["dropped"], trace["unloaded"]) for trace in sound] == [([], [], [])] * 5
