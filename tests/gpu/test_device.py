"""The GPU path. Those marked `gpu` need a card, and no network, vLLM or Jupyter; their twins use a pretend one."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench
from tests import needs
from tests.faults import FAULTS
from tests.gpu import pretend
from tests.models import FAMILIES, edited, problems, tensors_of, tiny_model
from tests.rollouts import making
from workbench.engines import DEFAULT_ENGINE
from workbench.formats import MXFP8_INPUTS, SCHEMES
from workbench.formats.exact import next_power_of_two
from workbench.formats.kv_cache import KvCache
from workbench.formats.quantize import convert, quantize, quantize_activations, shared_global_scale
from workbench.formats.weight import Weight
from workbench.jobs.session import Session
from workbench.options import Options
from workbench.runners.devices import make_runtime

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 96}
REAL = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(params=[pytest.param(nullcontext, marks=REAL), pretend.pretend_card], ids=["real", "pretend"])
def card(request):
    return request.param


def assert_card_agrees_with_cpu(card, model, reference, **options):
    wanted = workbench.compare(model, reference, device="cpu", **QUICK)
    with card():
        got = workbench.compare(model, reference, device="cuda", **QUICK, **options)
    assert problems(got) == problems(wanted)
    for mine, theirs in zip(got.layers, wanted.layers, strict=True):
        assert mine.weight_error == pytest.approx(theirs.weight_error, rel=2e-3)
        assert (mine.moe_error or 0) == pytest.approx(theirs.moe_error or 0, rel=0.15)
    assert got.output.reference_perplexity == pytest.approx(wanted.output.reference_perplexity, rel=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(card, family, tmp_path):
    tiny_model(family, tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8")
    assert_card_agrees_with_cpu(card, tmp_path / "fp8", tmp_path / "bf16")


@pytest.mark.parametrize("scheme", ["block", "channel", "tensor"])
def test_each_scheme_with_experts_in_several_groups(card, scheme, demo_bf16, tmp_path):
    workbench.quantize(demo_bf16, tmp_path / "fp8", scheme=scheme)
    assert_card_agrees_with_cpu(card, tmp_path / "fp8", demo_bf16, memory="20MB")
    assert_card_agrees_with_cpu(card, tmp_path / "fp8", None)


@pytest.mark.parametrize("scheme", ["block", "channel", "tensor"])
def test_the_defaults_use_the_card_and_any_installed_kernel(card, scheme, tmp_path):
    if card is pretend.pretend_card:
        needs.vllm()
    tiny_model("qwen3_moe", tmp_path / "bf16", num_hidden_layers=1)
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", scheme=scheme, pow2_scales=False)
    with card():
        result = workbench.compare(tmp_path / "fp8", tmp_path / "bf16", tokens=8)
    assert problems(result) == {} and any("on cuda" in line for line in result.checked)
    assert (result.output.kernel_gap is not None) == bool(DEFAULT_ENGINE.package.installed()), result.notes


def test_static_input_scales(card, demo_bf16, tmp_path):
    def make_static(tensors, config):
        config["activation_scheme"] = "static"
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("weight_scale", "input_scale")] = torch.tensor(1e-4 if "1.self" in name else 1.0)

    workbench.quantize(demo_bf16, tmp_path / "fp8", scheme="tensor")
    static = edited(tmp_path / "fp8", tmp_path / "static", make_static)
    assert_card_agrees_with_cpu(card, static, demo_bf16)
    assert set(problems(workbench.compare(static, demo_bf16, **QUICK))) == {"activation-clipping"}


@pytest.mark.parametrize("name", ["list_hidden", "scale_lost", "nan_byte", "scales_doubled", "gate_and_up_swapped"])
def test_fault_is_found_inspected_and_fixed(card, name, demo_fp8, demo_bf16, tmp_path):
    fault = FAULTS[name]
    session = Session(edited(demo_fp8, tmp_path / "broken", fault.plant), demo_bf16, Options(device="cuda", **QUICK))
    with card():
        assert [set(found.modules) for found in session.compare().errors] == [set(fault.modules)]
        session.apply(session.choose())
        assert problems(session.compare()) == {}
        assert session.inspect(1, "up", expert=0).weight.worst_tokens
        assert "Paris" in session.generate("What is the capital of France?").text


def same_bits(one, other):
    return torch.equal(*(tensor.cpu().flatten().view(torch.uint8) for tensor in (one, other)))


@pytest.mark.parametrize("scheme", ["block", "channel", "tensor"])
def test_sync_quantizer_stays_on_the_card_and_sends_the_bits_that_quantize_wrote(card, scheme, demo_bf16, tmp_path):
    workbench.quantize(demo_bf16, tmp_path / "fp8", scheme=scheme)
    quantizer, served = workbench.SyncQuantizer(tmp_path / "fp8"), tensors_of(tmp_path / "fp8")
    with card():
        sent = dict(quantizer((name, tensor.to("cuda")) for name, tensor in tensors_of(demo_bf16).items()))
        assert sent.keys() == served.keys() and all(tensor.is_cuda for tensor in sent.values())
        assert [name for name, tensor in sent.items() if not same_bits(tensor, served[name])] == []


ROUNDINGS = SCHEMES | {
    "mxfp8": MXFP8_INPUTS,
    "static": replace(SCHEMES["tensor"], activations="static"),
    "powers of two": replace(SCHEMES["block"], power_of_two=True),
    "requantized": replace(SCHEMES["block"], requantized=True),
    "zero points": replace(SCHEMES["int4"], symmetric=False),
    "nvfp4 inputs": replace(SCHEMES["nvfp4"], activations="group"),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_scales_and_codes_are_the_same_bits_on_a_card(card, name):
    def rounded(matrix):
        scheme, on_host = ROUNDINGS[name], torch.tensor(0.0037)
        weight = quantize(matrix, scheme)
        yield from (*weight.tensors().values(), *weight.served().tensors().values())
        yield from (quantize_activations(matrix, scheme), quantize_activations(matrix, scheme, on_host))
        yield KvCache("fp8_e4m3", None).rounded(matrix.float(), "k")
        if scheme.has_global_scale:
            yield shared_global_scale([weight, Weight(matrix * 3)], scheme)
            yield from (convert(one, scheme, on_host).scale for one in (weight, Weight(matrix)))

    matrices = torch.randn(12, 128, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    wanted = [tensor for matrix in matrices for tensor in rounded(matrix)]
    with card():
        got = [tensor for matrix in matrices.to("cuda") for tensor in rounded(matrix)]
        assert all(same_bits(*pair) for pair in zip(got, wanted, strict=True))


def test_rounding_up_to_a_power_of_two_is_exact(card):
    powers = torch.tensor([2.0**exponent for exponent in range(-60, 60)])
    given = torch.cat([powers.nextafter(powers / 2), powers, powers.nextafter(powers * 2)])
    with card():
        assert same_bits(next_power_of_two(given.to("cuda")), torch.cat([powers, powers, powers * 2]))
        assert str(next_power_of_two(torch.tensor([torch.nan, torch.inf]).to("cuda")).tolist()) == "[nan, inf]"


def test_the_pretend_card_divides_by_a_number_as_a_card_does():
    values = torch.arange(1.0, 100)
    with pretend.pretend_card():
        there = values.to("cuda")
        for quotient in (there / 448, there / torch.tensor(448.0), there.clone().div_(448)):
            assert same_bits(quotient, values * (1 / 448)) and not same_bits(quotient, values / 448)
        assert same_bits(there / torch.tensor(448.0).to("cuda"), values / 448)


@pytest.mark.parametrize("card", [pytest.param(nullcontext, marks=REAL)])
def test_tf32_is_off_while_measuring_and_restored_after(card, demo_fp8, demo_bf16):
    exact = workbench.compare(demo_fp8, demo_bf16, device="cuda", **QUICK)
    torch.set_float32_matmul_precision("high")
    try:
        assert workbench.compare(demo_fp8, demo_bf16, device="cuda", **QUICK).output == exact.output
        assert torch.get_float32_matmul_precision() == "high"
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert workbench.compare(demo_fp8, demo_bf16, device="cuda", **QUICK).output == exact.output
    finally:
        torch.set_float32_matmul_precision("highest")


def test_fp8_crosses_as_fp8_and_waits_do_not_grow_with_experts(tmp_path):
    waits = []
    for count in (4, 16):
        tiny_model("qwen3_moe", tmp_path / f"bf16-{count}", num_experts=count)
        workbench.quantize(tmp_path / f"bf16-{count}", tmp_path / f"fp8-{count}")
        with pretend.pretend_card():
            workbench.compare(tmp_path / f"fp8-{count}", tmp_path / f"bf16-{count}", device="cuda", **QUICK)
        stored = tensors_of(tmp_path / f"fp8-{count}").values()
        assert pretend.calls[torch.float8_e4m3fn] == sum(t.nbytes for t in stored if t.dtype == torch.float8_e4m3fn)
        waits.append(pretend.calls["wait"])
    assert 0 < waits[1] == waits[0]


def test_mismatch(card, demo_bf16, tmp_path):
    workbench.quantize(demo_bf16, tmp_path / "fp8", scheme="channel")
    engine = making.as_engine(AutoModelForCausalLM.from_pretrained(demo_bf16))
    rows = making.sampled(engine, making.prompts(AutoTokenizer.from_pretrained(demo_bf16), 6), 24, top_p=0.8)
    with card():
        result = workbench.mismatch(tmp_path / "fp8", demo_bf16, rows, engine="rules", device="cuda")
    assert making.causes(result) == ["truncation"] and result.mismatch.parts["inputs"] > 0


def test_a_loaded_model_and_a_trace(card, demo_fp8, demo_bf16, tmp_path):
    name = "model.layers.1"
    workbench.trace(AutoModelForCausalLM.from_pretrained(demo_bf16), tokens=24, device="cpu", save=tmp_path / "trace")
    with card():
        model = workbench.load_model(demo_fp8, demo_bf16, engine="rules", device="cuda")
        seen = model.activations([[5, 6, 7]], name, f"{name}.mlp.experts.*", "lm_head")
        assert torch.allclose(model.layer(1)(seen[name].input), seen[name].output, rtol=0.05, atol=0.05)
        assert workbench.trace(demo_bf16, dump=tmp_path / "trace", device="cuda").ok


def test_one_copy_stream_serves_every_layer_and_every_run(demo_fp8, demo_bf16):
    with pretend.pretend_card():
        for _ in range(2):
            workbench.compare(demo_fp8, demo_bf16, device="cuda", **QUICK)
        assert torch.cuda.Stream.call_count == 1


def test_memory_that_torch_has_cached_stays_in_the_budget():
    for cached in (0, 6 << 30):
        with pretend.pretend_card(cached):
            assert make_runtime("cuda").memory == int(0.8 * pretend.MEMORY)


@pytest.mark.parametrize("card", [pytest.param(nullcontext, marks=REAL)])
def test_the_budget_is_the_same_after_a_run(card):
    first = make_runtime("cuda").memory
    torch.empty(first // 2, dtype=torch.uint8, device="cuda")
    assert make_runtime("cuda").memory == pytest.approx(first, rel=0.05)


def test_the_pretend_card_refuses_mixed_devices():
    with pretend.pretend_card(), pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
