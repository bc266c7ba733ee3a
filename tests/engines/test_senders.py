"""The built-in senders against verl's own code, and our quantizer's stream against vLLM's own loader."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import workbench
from tests import needs
from tests.engines import tiny
from workbench.checkpoint.tensors import dtype_name
from workbench.engines import choose_engine
from workbench.weight_sync.senders import CRASHES, PASSES, QUANTIZES

pytestmark = pytest.mark.slow

RELEASES = ("verl-0.9.0", "verl-0.9.1")
# The family, and the layout of the trainer's experts.
CASES = [
    ("qwen3_moe", "gate_proj"),
    ("qwen3_moe", "fused"),
    ("qwen2_moe", "fused"),
    ("qwen3_next", "fused"),
    ("qwen3_5_moe", "gate_proj"),
    ("qwen3_5_moe", "fused"),
    ("deepseek_v3", "gate_proj"),
    ("glm4_moe", "fused"),
    ("mixtral", "w1"),
    ("granitemoe", "granite"),
    ("granitemoe", "fused"),
    ("llama", "gate_proj"),
]


@pytest.fixture(scope="module")
def really_sent(tmp_path_factory):
    """For each case and release: by tensor, what verl yields for it, or the error that it raises."""
    folders = {case: tmp_path_factory.mktemp("verl") for case in CASES}
    questions = []
    for (family, layout), folder in folders.items():
        (folder / "config.json").write_text(json.dumps(tiny.quantized(family).config))
        shapes = {name: tensor.shape for name, tensor in tiny.plain(family, layout).tensors.items()}
        questions.append({"folder": str(folder), "tensors": shapes})
    script = Path(__file__).with_name("run_verl.py")
    command = [needs.vllm(), script, needs.ROOT / "workbench", *map(needs.tool, RELEASES)]
    subprocess.run(command, input=json.dumps(questions), text=True, check=True)
    answers = {case: json.loads((folder / "sent.json").read_text()) for case, folder in folders.items()}
    return {case: dict(zip(RELEASES, sent, strict=True)) for case, sent in answers.items()}


def way(name, yielded):
    if isinstance(yielded, str):
        assert "Only 2d input tensor is supported" in yielded
        return CRASHES
    return QUANTIZES if yielded[name] == "torch.float8_e4m3fn" and len(yielded) == 2 else PASSES


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("family", "layout"), CASES)
def test_a_sender_does_what_its_release_does(really_sent, family, layout, release):
    served, trainer = tiny.quantized(family), tiny.plain(family, layout)
    result = workbench.sync(served, trainer, release, measure=False, engine="rules")
    real = {name: way(name, yielded) for name, yielded in really_sent[family, layout][release].items()}
    wanted = tiny.quantized(family, layout=layout).tensors
    wrong = {
        name.removesuffix(".weight"): how.format("FP8")
        for name, how in real.items()
        if how != (QUANTIZES if wanted[name].dtype == "F8_E4M3" else PASSES)
    }
    assert (QUANTIZES in real.values()) == (family != "qwen3_5_moe")  # whose names verl cannot follow
    assert {name: found.details["sent"] for found in result.errors for name in found.modules} == wrong


def test_verl_skips_or_crashes_on_exactly_the_fused_experts(really_sent):
    fused = {name for name in tiny.plain("qwen3_moe", "fused").tensors if ".experts." in name}
    for release, how in zip(RELEASES, (PASSES, CRASHES), strict=True):
        sent = really_sent["qwen3_moe", "fused"][release]
        assert {name: way(name, sent[name]) for name in fused} == dict.fromkeys(fused, how)


@pytest.mark.parametrize(
    ("family", "dialect", "served_layout", "trainer_layout"),
    [
        ("qwen3_moe", "block", None, None),
        ("qwen3_moe", "block", None, "fused"),
        ("qwen3_moe", "block", "fused", None),
        ("qwen3_moe", "compressed-channel", None, "fused"),
        ("qwen3_moe", "compressed-block", None, "fused"),
        ("qwen3_moe", "static", None, "fused"),
        ("qwen3_5_moe", "block", None, "fused"),
        ("qwen3_vl_moe", "block", "fused", "fused"),
        ("deepseek_v3", "block", None, "fused"),
        ("mixtral", "block", None, "fused"),
        ("granitemoe", "block", None, "granite"),
    ],
)
def test_our_stream_loads_whole(newest, family, dialect, served_layout, trainer_layout):
    served, trainer = tiny.quantized(family, dialect, served_layout), tiny.plain(family, trainer_layout)
    served = served.with_tensors({name: tiny.ones(tensor) for name, tensor in served.tensors.items()})
    pairs = ((name, torch.randn(tensor.shape).bfloat16()) for name, tensor in trainer.tensors.items())
    stream = workbench.SyncQuantizer(served, engine=newest)(pairs)
    sent = replace(served, tensors={name: tiny.header(dtype_name(t.dtype), *t.shape) for name, t in stream})
    report = choose_engine(newest).load(sent)
    assert report.basis == "observed"
    assert (report.cast, report.dropped, report.unloaded, report.refusals) == ((), (), (), ())
