"""Our fused-MoE emulation against vLLM's own Triton kernel, which Triton's interpreter runs on the CPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import workbench
from tests import needs
from tests.models import problems, tiny_model
from tests.runners.moe_cases import SCHEMES, random_case
from workbench.engines import choose_engine
from workbench.engines.process import ProbeError, process_for
from workbench.engines.vllm import PACKAGE
from workbench.engines.vllm.fused_moe import TritonKernel
from workbench.jobs.compare import choose_kernel
from workbench.runners.emulation import engine_kernel

QUICK = {"tokens": 8, "device": "cpu", "engine": "rules"}


@pytest.fixture(scope="module")
def python():
    yield (python := needs.vllm())
    process_for(PACKAGE, python, "kernel", "cpu").close()


def gap(ours, theirs):
    return ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()


@pytest.mark.parametrize("name", ["block", "channel", "tensor", "static"])
def test_the_emulation_agrees_with_the_kernel(python, name, record_property):
    case = random_case(SCHEMES[name])
    real = TritonKernel(python, "cpu", required=True).run(case.x, case.topk_ids, case.topk_weights, case.experts)
    record_property("gap", found := gap(case.plain(), real))
    assert real.dtype == torch.bfloat16 and found <= 1e-3 and gap(case.fast(), real) <= 1e-3
    # The bound is tight enough to notice one step left out.
    assert gap(case.fast(round_inputs=False), real) > 1e-2


def test_no_tensor_reaches_the_kernel_through_a_file(python, monkeypatch):
    written, write = [], Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: written.append(len(data)) or write(path, data))
    case = random_case(SCHEMES["block"], tokens=2)
    assert TritonKernel(python, "cpu", required=True).run(*case).shape == case.x.shape
    assert 0 < sum(written) < 200


def test_a_kernel_that_raises_leaves_nothing_for_the_next_question_to_misread(python):
    case, kernel = random_case(SCHEMES["block"], tokens=2), TritonKernel(python, "cpu", required=True)
    with pytest.raises(ProbeError, match="says nothing about the checkpoint"):
        kernel.run(*case._replace(x=case.x[:, :100]))
    assert gap(case.plain(), kernel.run(*case)) <= 1e-3


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    tiny_model("qwen3_moe", folder / "bf16", num_hidden_layers=1)
    for scheme in ("block", "channel", "tensor"):
        workbench.quantize(folder / "bf16", folder / scheme, scheme=scheme, pow2_scales=False)
    return folder


@pytest.mark.parametrize("scheme", ["block", "channel", "tensor"])
def test_compare_runs_the_kernel_and_reports_the_gap(python, models, scheme):
    real, ours = (workbench.compare(models / scheme, models / "bf16", kernel=k, **QUICK) for k in ("vllm", "torch"))
    assert problems(real) == {}
    assert real.output.kernel_gap <= 1e-3 and ours.output.kernel_gap is None
    assert real.layers[0].moe_error == pytest.approx(ours.layers[0].moe_error, rel=0.02)
    assert any("under Triton's interpreter" in note for note in real.notes)


@pytest.mark.parametrize("scheme", ["block", "tensor"])
def test_experts_sent_in_groups_give_the_same(python, models, scheme, monkeypatch):
    monkeypatch.setattr(engine_kernel, "_BUDGET_SHARE", 0)
    assert workbench.compare(models / scheme, models / "bf16", kernel="vllm", **QUICK).output.kernel_gap <= 1e-3


@pytest.mark.parametrize("damage", [1.1, torch.nan])
def test_a_faulty_kernel_is_blamed_and_the_checkpoint_is_not(python, models, damage, monkeypatch):
    run = TritonKernel.run

    def misreading_scales(self, *given):
        *routing, experts = given
        return run(self, *routing, experts._replace(down=replace(experts.down, scale=experts.down.scale * damage)))

    monkeypatch.setattr(TritonKernel, "run", misreading_scales)
    result = workbench.compare(models / "block", models / "bf16", kernel="vllm", **QUICK)
    assert problems(result) == {"kernel-mismatch": set()} and not result.ok
    assert result.output.kernel_gap == (pytest.approx(0.1, abs=0.01) if damage == 1.1 else 1)


def test_experts_that_the_kernel_does_not_take_are_emulated_with_a_note(python, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "bf16", num_hidden_layers=1, hidden_act="gelu")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", pow2_scales=False)
    result = workbench.compare(tmp_path / "fp8", tmp_path / "bf16", kernel="vllm", **QUICK)
    assert (problems(result), result.output.kernel_gap) == ({}, None)
    assert any("plain SwiGLU, so these are emulated" in note for note in result.notes)


def test_a_kernel_that_cannot_start_fails_if_asked_for_and_otherwise_gives_way(tmp_path):
    with pytest.raises(ProbeError, match="kernel failed, which says nothing about the checkpoint"):
        TritonKernel(tmp_path / "python", "cpu", required=True).run(*random_case(SCHEMES["block"]))
    optional = TritonKernel(tmp_path / "python", "cpu", required=False)
    assert optional.run(*random_case(SCHEMES["block"])) is None and "The emulation answered" in optional.notes[0]


def test_auto_uses_the_kernel_only_on_a_gpu_with_vllm(python):
    assert isinstance(choose_kernel("auto", choose_engine("auto"), "cuda:0"), TritonKernel)
    for choice, engine, device in (("auto", "auto", "cpu"), ("auto", "rules", "cuda:0"), ("torch", "vllm", "cuda:0")):
        assert choose_kernel(choice, choose_engine(engine), device) is None
