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
from tests.models import tensors_of
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.tensors import dtype_name
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines import choose_engine
from workbench.fixes.quantizing import quantized
from workbench.formats import SCHEMES
from workbench.weight_sync.senders import CRASHES, PASSES, QUANTIZES, REFUSES, SENDERS
from workbench.weight_sync.update import Update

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
# Served models of other kinds than block FP8, for which verl's vLLM sender does not quantize, or cannot.
OTHER_KINDS = ("nvfp4", "compressed-block", "tensor")
# Ignore lists, in the forms that verl's SGLang sender reads.
LISTS = {
    "parts": {"modules_to_not_convert": ["O_proj", "layers.1.mlp", "model.layers.0.self_attn.q", ".k_proj.weight"]},
    "patterns": {"ignored_layers": [r"re:.*\.down_proj$", r"re:.*\.v_proj\.weight$", "re:self_attn"]},
}


def served_as(kind):
    if kind in LISTS:
        return tiny.configured(tiny.quantized("qwen2_moe"), "block", [], **LISTS[kind])
    if kind in SCHEMES and SCHEMES[kind].storage:
        return quantized(tiny.plain("qwen3_moe"), choose_engine("rules"), needs.NEWEST_VLLM, kind)
    return tiny.quantized("qwen3_moe", kind)


def models(case):
    """The served one and the trainer's."""
    if case in CASES:
        return tiny.quantized(case[0]), tiny.plain(*case)
    return served_as(case), tiny.plain("qwen2_moe" if case in LISTS else "qwen3_moe")


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """For each case, engine and release: by tensor, what verl yields for it, or the error that it raises."""
    folders = {case: tmp_path_factory.mktemp("verl") for case in (*CASES, *OTHER_KINDS, *LISTS)}
    questions = []
    for case, folder in folders.items():
        served, trainer = models(case)
        (folder / "config.json").write_text(json.dumps(served.config))
        shapes = {name: tensor.shape for name, tensor in trainer.tensors.items()}
        questions.append({"folder": str(folder), "tensors": shapes, "vllm": case not in LISTS})
    script = Path(__file__).with_name("run_verl_senders.py")
    command = [needs.vllm(), script, needs.ROOT / "workbench", *map(needs.tool, RELEASES)]
    subprocess.run(command, input=json.dumps(questions), text=True, check=True)
    return {case: json.loads((folder / "sent.json").read_text()) for case, folder in folders.items()}


@pytest.fixture(scope="module")
def really_sent(answers):
    return {case: dict(zip(RELEASES, one["vllm"], strict=True)) for case, one in answers.items() if "vllm" in one}


def way(name, yielded):
    if isinstance(yielded, str):
        assert "Only 2d input tensor is supported" in yielded or "'NoneType' object is not subscriptable" in yielded
        return CRASHES if "Only 2d" in yielded else REFUSES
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


def by_rule(case, sender):
    served, trainer = models(case)
    update = Update(ModuleTable.load(served, choose_engine("rules")), trainer, SENDERS[sender])
    return {name: sent.how for name, sent in update.sent.items()}


def by_module(sent):
    return {name.removesuffix(".weight"): way(name, yielded) for name, yielded in sent.items()}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_verl_quantizes_only_block_fp8_in_its_own_dialect(really_sent, kind, release):
    real = by_module(really_sent[kind][release])
    assert by_rule(kind, release) == real and QUANTIZES not in real.values()


@pytest.mark.parametrize("case", [*CASES, *LISTS, "nvfp4"], ids=str)
def test_the_sglang_sender_does_what_both_releases_do(answers, case):
    older, newer = map(by_module, answers[case]["sglang"])
    made = "FP8 block 128x128" if case == "nvfp4" else QUANTIZES
    assert older == newer and QUANTIZES in newer.values()
    assert by_rule(case, "verl-sglang") == {name: made if how == QUANTIZES else how for name, how in newer.items()}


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


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "w4a16"])
def test_our_stream_of_4_bit_weights_loads_whole_and_bf16_does_not(newest, name):
    served, trainer = needs.shared(f"produced/{name}"), tensors_of(needs.shared("produced/bf16"))

    def faults(stream):
        headers = {name: tiny.header(dtype_name(t.dtype), *t.shape) for name, t in stream}
        report = choose_engine(newest).load(replace(open_checkpoint(served), tensors=headers))
        assert report.basis == "observed"
        return [*report.cast, *report.dropped, *report.unloaded, *report.refusals]

    assert faults(workbench.SyncQuantizer(served, engine=newest)(trainer.items())) == []
    assert faults(trainer.items())
