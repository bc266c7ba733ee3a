"""The arithmetic of each card, of quantization at load, and of an FP8 KV cache."""

from statistics import mean

import pytest
import torch

import workbench
from tests import needs
from tests.faults import FAULTS
from tests.models import edited, problems, tensors_of, tiny_model

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 256, "device": "cpu"}
K_SCALE = "model.layers.1.self_attn.k_scale"


def moe_error(model, reference, gpu, **more):
    result = workbench.compare(model, reference, gpu=gpu, **QUICK, **more)
    assert (result.status, problems(result)) == ("sound", {})
    return mean(layer.moe_error for layer in result.layers)


def test_the_experts_error_follows_the_cards_kernel(demo_fp8, demo_bf16, tmp_path):
    errors = {gpu: moe_error(demo_fp8, demo_bf16, gpu) for gpu in ("a100", "h100", "mi300x", "12.0")}
    assert errors["a100"] < 0.85 * errors["h100"] and errors["12.0"] > 1.1 * errors["h100"]
    assert errors["mi300x"] == errors["h100"]
    exact = moe_error(demo_fp8, demo_bf16, "12.0", launch="VLLM_USE_DEEP_GEMM_E8M0=0")
    assert exact == errors["h100"]

    workbench.quantize(demo_bf16, tmp_path / "pow2", pow2_scales=True)
    scales = [t for name, t in tensors_of(tmp_path / "pow2").items() if name.endswith("scale_inv")]
    assert scales and all(torch.equal(scale.log2(), scale.log2().round()) for scale in scales)
    assert moe_error(tmp_path / "pow2", demo_bf16, "12.0") < mean([errors["h100"], errors["12.0"]])
    assert problems(workbench.audit(tmp_path / "pow2", engine=str(needs.vllm()), gpu="h100")) == {}


def test_marlin_rounds_no_inputs_so_none_are_clipped(demo_fp8, demo_bf16, tmp_path):
    broken = edited(demo_fp8, tmp_path / "static", FAULTS["input_scale_too_small"].plant)
    assert set(problems(workbench.compare(broken, demo_bf16, gpu="h100", **QUICK))) == {"activation-clipping"}
    assert problems(workbench.compare(broken, demo_bf16, gpu="a100", **QUICK)) == {}


@pytest.mark.parametrize(
    ("flag", "scheme"), [("fp8_per_block", "block"), ("fp8_per_channel", "channel"), ("fp8", "tensor")]
)
def test_quantization_at_load_costs_what_the_same_scheme_costs_when_stored(demo_bf16, tmp_path, flag, scheme):
    workbench.quantize(demo_bf16, tmp_path / "stored", scheme=scheme)
    stored = moe_error(tmp_path / "stored", demo_bf16, "h100")
    for reference in (None, demo_bf16):
        assert moe_error(demo_bf16, reference, "h100", launch=f"-q {flag}") == pytest.approx(stored, rel=0.15)
    asked = "What is the capital of France?"
    assert "Paris" in workbench.generate(demo_bf16, asked, engine="rules", launch=f"-q {flag}").text


def test_a_declared_cache_is_part_of_kl_unless_the_line_turns_it_off():
    model, reference = needs.shared("produced/fp8-static-kv"), needs.shared("produced/bf16")
    on, off = (
        workbench.compare(model, reference, launch=f"--kv-cache-dtype {d}", **QUICK) for d in ("auto", "bfloat16")
    )
    assert (on.deployment.kv_cache, off.deployment.kv_cache, problems(on)) == ("fp8_e4m3", "", {})
    assert on.output.kl > 1.05 * off.output.kl


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_a_cache_asked_for_at_launch_is_rounded_and_its_lack_of_scales_is_a_warning(tmp_path, family):
    tiny_model(family, tmp_path)
    results = [
        workbench.compare(tmp_path, launch=f"--kv-cache-dtype {d}", **QUICK) for d in ("auto", "fp8", "fp8_e5m2")
    ]
    assert 0 == results[0].output.kl < results[1].output.kl < results[2].output.kl
    assert list(map(problems, results)) == [{}, {"kv-cache-unscaled": set()}, {}]


CACHE_FAULTS = {
    "missing-scale": lambda tensors, _: tensors.pop(K_SCALE),
    "bad-scale": lambda tensors, _: tensors[K_SCALE].fill_(torch.nan),
    "kv-cache-clipping": lambda tensors, _: tensors[K_SCALE].div_(50),
}


@pytest.mark.parametrize("code", CACHE_FAULTS)
def test_a_fault_in_the_caches_scales_is_named_and_either_fix_clears_it(tmp_path, code):
    broken, reference = (
        edited(needs.shared("produced/fp8-static-kv"), tmp_path / "m", CACHE_FAULTS[code]),
        needs.shared("produced/bf16"),
    )
    result = workbench.fix(broken, reference=reference, dry_run=True, **QUICK)
    assert problems(result.before) == {code: {K_SCALE}} and result.status == "sound"
    assert (
        problems(workbench.compare(broken, reference, launch=result.before.errors[0].details["launch"], **QUICK)) == {}
    )
