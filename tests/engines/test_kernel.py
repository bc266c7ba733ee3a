"""Our fused-MoE emulation against vLLM's own Triton kernel, which Triton's interpreter runs on the CPU."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import workbench
from tests import needs
from tests.models import problems, tiny_model
from workbench.engines.process import ProbeError, process_for
from workbench.engines.vllm.fused_moe import VllmKernel, choose_kernel
from workbench.formats.scheme import BLOCK, CHANNEL, TENSOR
from workbench.formats.weight import quantize
from workbench.numerics import engine_kernel
from workbench.numerics.engine_kernel import kernel_weights
from workbench.numerics.experts import ExpertBatch, Rows, Step, advance

TOKENS, EXPERTS, HIDDEN, INNER = 24, 4, 256, 256
SCHEMES = {"block": BLOCK, "channel": CHANNEL, "tensor": TENSOR, "static": replace(TENSOR, activations="static")}
QUICK = {"tokens": 8, "device": "cpu", "engine": "rules"}


@pytest.fixture(scope="module")
def python():
    yield (python := needs.vllm())
    process_for(python, "kernel", "cpu").close()


def uneven(*shape):
    """Sizes that differ between rows, and between blocks, so that a scale in the wrong place shows."""
    blocks = torch.rand(*shape[:-1], shape[-1] // 128).add(0.25).repeat_interleave(128, -1)
    return (torch.randn(shape) * blocks * torch.rand(*shape[:-1], 1).add(0.25)).bfloat16()


def emulated(x, choices, routing, weights, round_inputs=True):
    expert_batch = ExpertBatch(x, Rows.routed(choices, routing, EXPERTS), F.silu, round_inputs)
    for projection, weight in zip(("gate", "up", "down"), weights, strict=True):
        advance([expert_batch], Step(projection, range(EXPERTS)), weight)
    return expert_batch.output()


def gap(ours, theirs):
    return ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()


@pytest.mark.parametrize("name", SCHEMES)
def test_the_emulation_agrees_with_the_kernel(python, name, record_property):
    torch.manual_seed(0)
    scheme, x = SCHEMES[name], uneven(TOKENS, HIDDEN)
    routing, choices = torch.randn(TOKENS, EXPERTS).softmax(-1).topk(2)
    shapes = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
    gate, up, down = (quantize(uneven(EXPERTS, *shape) / 8, scheme) for shape in shapes)
    if scheme.granularity == "tensor":
        gate, up = (replace(part, shared_scale=torch.maximum(gate.scale, up.scale)) for part in (gate, up))
    if name == "static":  # small enough to clip a few inputs
        gate, up, down = (replace(part, input_scale=torch.tensor(0.01)) for part in (gate, up, down))

    tensors = {"x": x, "topk_ids": choices.int(), "topk_weights": routing, **kernel_weights(gate, up, down)}
    options = {"block_shape": [128, 128] if name == "block" else None, "per_channel_quant": name == "channel"}
    real = VllmKernel(python, "cpu", required=True).run(tensors, options)

    record_property("gap", found := gap(emulated(x, choices, routing, (gate, up, down)), real))
    assert real.dtype == torch.bfloat16 and found <= 1e-3
    # The bound is tight enough to notice one step left out.
    assert gap(emulated(x, choices, routing, (gate, up, down), round_inputs=False), real) > 1e-2


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    tiny_model("qwen3_moe", folder / "bf16", num_hidden_layers=1)
    for scheme in ("block", "channel", "tensor"):
        workbench.quantize(folder / "bf16", folder / scheme, scheme=scheme)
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
    run = VllmKernel.run

    def misreading_scales(self, tensors, options):
        return run(self, tensors | {"w2_scale": tensors["w2_scale"] * damage}, options)

    monkeypatch.setattr(VllmKernel, "run", misreading_scales)
    result = workbench.compare(models / "block", models / "bf16", kernel="vllm", **QUICK)
    assert problems(result) == {"kernel-mismatch": set()} and not result.ok
    assert result.output.kernel_gap == (pytest.approx(0.1, abs=0.01) if damage == 1.1 else 1)


def test_experts_that_the_kernel_does_not_take_are_emulated_with_a_note(python, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "bf16", num_hidden_layers=1, hidden_act="gelu")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8")
    result = workbench.compare(tmp_path / "fp8", tmp_path / "bf16", kernel="vllm", **QUICK)
    assert (problems(result), result.output.kernel_gap) == ({}, None)
    assert any("not SiLU: those are emulated" in note for note in result.notes)


def test_a_kernel_that_cannot_start_fails_if_asked_for_and_otherwise_gives_way(tmp_path):
    with pytest.raises(ProbeError, match="kernel failed, which says nothing about the checkpoint"):
        VllmKernel(tmp_path / "python", "cpu", required=True).run({}, {})
    optional = VllmKernel(tmp_path / "python", "cpu", required=False)
    assert optional.run({}, {}) is None and "The emulation answered" in optional.notes[0]


def test_auto_uses_the_kernel_only_on_a_gpu_with_vllm(python):
    assert isinstance(choose_kernel("auto", "auto", "cuda:0"), VllmKernel)
    for options in (("auto", "auto", "cpu"), ("auto", "rules", "cuda:0"), ("torch", "vllm", "cuda:0")):
        assert choose_kernel(*options) is None
