"""What the probe says of `from_pretrained`, against really loading and running the model."""

import pytest
import torch
import transformers

import workbench
from tests import needs
from tests.engines import tiny
from tests.engines.test_forward import kl
from tests.models import problems, tensors_of, tiny_model
from workbench.intent import with_settings

pytestmark = pytest.mark.slow

ENGINE = {"engine": "transformers"}
EXPERT = "model.layers.1.mlp.experts.2.up_proj"


@torch.no_grad()
def distance(folder, reference):
    """Infinite where it raises."""
    ids = torch.arange(3, 43)[None]
    wanted = transformers.AutoModelForCausalLM.from_pretrained(reference)(ids).logits[0].float()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    except RuntimeError:
        return float("inf")
    return kl(wanted, model(ids).logits[0].float())


@pytest.mark.parametrize("name", ["fp8-dynamic", "mxfp4", "w4a16", "fp8-block"])
def test_it_refuses_what_it_is_said_to(name):
    folder = needs.shared(f"produced/{name}")
    result = workbench.audit(folder, **ENGINE)
    assert result.engine.basis == "observed"
    assert list(problems(result)) == ["engine-refuses"] * (name == "fp8-block")
    assert (distance(folder, needs.shared("produced/bf16")) < 0.01) == (result.status == "sound")


def test_granites_experts_are_dropped_with_no_exception(tmp_path):
    tiny_model("granitemoe", tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", scheme="channel")
    ((code, modules),) = problems(workbench.audit(tmp_path / "fp8", **ENGINE)).items()
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", output_loading_info=True)
    assert code == "tensor-not-loaded"
    assert modules == {name.rpartition(".")[0] for name in loading["unexpected_keys"]}


def test_a_global_scale_that_its_conversion_passes_over_is_seen(demo_bf16, tmp_path):
    workbench.quantize(demo_bf16, tmp_path / "nvfp4", scheme="nvfp4")
    (found,) = workbench.audit(tmp_path / "nvfp4", **ENGINE).errors
    assert all(name.endswith("weight_global_scale") for name in found.details["tensors"])
    assert "global scales" in found.message and "layout" not in found.message
    assert 1 < distance(tmp_path / "nvfp4", demo_bf16) < float("inf")


@pytest.mark.parametrize("gpu", ["h100", "a100"])
@pytest.mark.parametrize("scheme", ["tensor", "nvfp4"])
def test_quantize_does_not_call_sound_what_it_cannot_use(demo_bf16, tmp_path, scheme, gpu):
    result = workbench.quantize(demo_bf16, tmp_path / "out", scheme=scheme, gpu=gpu, **ENGINE)
    assert result.status == "broken"
    assert not any("no loader" in found.message or "layout" in found.message for found in result.errors)


def test_the_list_that_it_is_said_to_read_is_the_one_that_it_reads():
    model = tiny.quantized("qwen3_moe")
    model = with_settings(model, {"ignored_layers": ["lm_head", "model.layers.0.self_attn.o_proj"]})
    result = workbench.audit(model, **ENGINE)
    (found,) = result.findings
    assert result.status == "sound" and "transformers reads `modules_to_not_convert` alone" in found.message
    alone = workbench.audit(with_settings(model, {"modules_to_not_convert": None}), **ENGINE)
    assert problems(alone) == {"fp8-in-unquantized-module": {"model.layers.0.self_attn.o_proj"}}


def test_one_bad_expert_is_blamed_alone_though_all_are_stacked_together():
    broken = tiny.quantized("qwen3_moe").with_tensors({f"{EXPERT}.weight_scale_inv": None})
    assert problems(workbench.audit(broken, **ENGINE)) == {"missing-scale": {EXPERT}}


def test_an_ignore_entry_is_a_pattern_to_it_and_a_name_to_vllm():
    model = tiny.quantized("qwen3_moe")
    listed = tiny.configured(
        model, "block", [*model.config["quantization_config"]["modules_to_not_convert"], ".*o_proj"]
    )
    result = workbench.audit(listed, engine=["rules", "transformers"])
    assert [verdict.codes for verdict in result.engines] == [[], ["fp8-in-unquantized-module"]]


def test_blocks_that_it_misplaces_while_dequantizing_are_an_error_and_are_fixed(tmp_path):
    tiny_model("deepseek_v3", tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", pow2_scales=False)
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa"
    result = workbench.fix(tmp_path / "fp8", dry_run=True, gpu="a100", **ENGINE)
    assert name in problems(result.before)["scale-shape"] and result.status == "sound"
    assert workbench.audit(tmp_path / "fp8", gpu="h100", **ENGINE).status == "sound"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", dtype=torch.bfloat16)
    stored = tensors_of(tmp_path / "fp8")
    right = stored[f"{name}.weight"][100, :128].float() * stored[f"{name}.weight_scale_inv"][0, 0]
    assert not torch.allclose(loaded.get_parameter(f"{name}.weight")[100, :128].float(), right, rtol=0.01)


def test_compare_runs_the_weights_as_it_holds_them(demo_fp8, demo_bf16):
    kept, dequantized = (
        workbench.compare(demo_fp8, demo_bf16, gpu=gpu, tokens=32, device="cpu", **ENGINE) for gpu in ("h100", "a100")
    )
    assert (kept.status, dequantized.status) == ("sound", "sound")
    assert all(a.moe_error > 1.15 * b.moe_error for a, b in zip(kept.layers, dequantized.layers, strict=True))
