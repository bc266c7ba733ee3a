"""vLLM's whole real model, run on a CPU by `shared/tools/vllm_forward.py`, against our emulation."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench
from tests import needs
from tests.faults import make_static
from tests.models import edited
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines import choose_engine, read_launch
from workbench.engines.gpus import parse_gpu
from workbench.formats import SCHEMES
from workbench.formats.quantize import quantize
from workbench.inputs.tokenizer import Tokenizer
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.generation import Decoder
from workbench.runners.emulation.meta_model import MetaModel

TRITON = "--linear-backend triton --moe-backend triton"  # as that tool asks for them
TEXT = "The capital of France is Paris. What is the capital of Italy?"


def logits(folder, ids, gpu="h100", launch=TRITON):
    engine = choose_engine("rules", gpu=parse_gpu(gpu), **read_launch(launch)[1])
    checkpoint, runtime = open_checkpoint(folder), make_runtime("cpu")
    weights = engine.loader(checkpoint, engine.load(checkpoint)).weights
    with runtime.computing():
        return Decoder(weights, MetaModel(weights, runtime.device), runtime).logits(ids).float()


def kl(wanted, got):
    return torch.nn.functional.kl_div(
        got.log_softmax(-1), wanted.log_softmax(-1), log_target=True, reduction="batchmean"
    ).item()


def run_whole_model(jobs, tokenizer, folder):
    ids = Tokenizer.find(open_checkpoint(tokenizer)).encode(TEXT)
    (folder / "question.json").write_text(json.dumps({"ids": ids, "jobs": jobs}, default=str))
    save_file(
        {"values": torch.randn(256, 384, generator=torch.Generator().manual_seed(0))}, folder / "matrix.safetensors"
    )
    needs.shared("tools")
    subprocess.run([needs.vllm(), Path(__file__).with_name("run_forward.py"), folder], check=True)
    return ids, load_file(folder / "answer.safetensors")


@pytest.fixture(scope="module")
def real(demo_bf16, demo_fp8, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forward")
    workbench.quantize(demo_bf16, folder / "channel", scheme="channel")
    jobs = {
        "block": (demo_fp8, None),
        "channel": (folder / "channel", None),
        "static": (edited(demo_fp8, folder / "static", make_static), None),
        "at load": (demo_bf16, "fp8"),
    }
    ids, answers = run_whole_model(jobs, demo_bf16, folder)
    return ids, jobs, answers, load_file(folder / "matrix.safetensors")["values"]


@pytest.mark.parametrize("name", ["block", "channel", "static", "at load"])
def test_the_logits_agree(real, demo_bf16, name):
    ids, jobs, answers, _ = real
    folder, quantization = jobs[name]
    emulated = logits(folder, ids, launch=TRITON + (f" -q {quantization}" if quantization else ""))
    # Inputs that fall on the other side of an FP8 step keep any two implementations apart by some of FP8's own cost.
    assert kl(answers[name], emulated) < min(0.004, kl(answers[name], logits(demo_bf16, ids)))


def test_deepgemms_second_rounding_is_vllms_bit_for_bit(real):
    *_, answers, values = real
    weight = quantize(values, SCHEMES["block"])
    served = replace(weight, scheme=replace(weight.scheme, requantized=True)).served()
    assert torch.equal(served.scale, answers["deepgemm scales"])
    assert torch.equal(served.data.float(), answers["deepgemm codes"])


def test_vllms_change_to_fnuz_loses_nothing(real):
    *_, answers, values = real
    assert torch.equal(quantize(values, SCHEMES["block"]).values(), answers["fnuz values"])
