"""Every architecture is run by transformers' own forward pass, and only once it has been proven."""

from functools import cache

import pytest
import torch
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import workbench
from tests import needs
from tests.architectures import DENSE_TYPES, MOE_TYPES, measure, perplexity_of, table, tiny_architecture, tiny_config
from tests.models import edited, tensors_of

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 96, "device": "cpu"}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return cache(lambda name: measure(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", [*MOE_TYPES, *DENSE_TYPES])
def test_the_reference_is_transformers_own_and_a_quantized_copy_raises_no_alarm(measured, name):
    perplexity, results = measured(name)
    for result in results.values():
        assert result.output, result.not_checked[0]
        assert result.output.reference_perplexity == pytest.approx(perplexity, rel=0.01)
        assert [f.message for f in result.findings if f.code != "unknown-architecture"] == [] and result.output.kl > 0
        assert len(result.layers) > 1 and any(layer.experts for layer in result.layers) == (name in MOE_TYPES)


def test_the_table_in_the_docs_is_what_was_measured(measured):
    assert table(measured) in (needs.ROOT / "docs/models.md").read_text(), "run `python -m tests.architectures`"


def test_experts_that_compute_something_else_leave_the_verdict_open(demo_fp8, demo_bf16, monkeypatch):
    forward = Qwen3MoeExperts.forward
    monkeypatch.setattr(Qwen3MoeExperts, "forward", lambda *args: forward(*args).tanh() * 1.1)
    result = workbench.compare(demo_fp8, demo_bf16, **QUICK)
    assert result.status == "undecided" and result.output is None
    assert "Qwen3MoeExperts" in result.not_checked[0]


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", "nemotron_h", "deepseek_v4"])
@pytest.mark.parametrize("scheme", ["block", "mxfp4"])
def test_a_fault_is_found_and_fixed_in_experts_of_any_form(tmp_path, name, scheme):
    tiny_architecture(name, tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "healthy", scheme=scheme, engine="rules")
    scales = [key for key in tensors_of(tmp_path / "healthy") if ".experts." in key and "scale" in key]
    scale = max(key for key in scales if "down" in key or "w2" in key)

    def double(tensors, _):
        values = tensors[scale][3] if tensors[scale].ndim == 3 else tensors[scale]
        values.copy_(values + 1 if values.dtype == torch.uint8 else values * 2)

    broken = edited(tmp_path / "healthy", tmp_path / "broken", double)
    result = workbench.fix(broken, reference=tmp_path / "bf16", dry_run=True, **QUICK)
    ((blamed,),) = (found.modules for found in result.before.errors)
    assert scale.startswith(blamed.removesuffix("[3]")) and result.before.errors[0].code == "scale-gain"
    assert result.output, result.not_checked[0]
    assert not result.errors and result.output.kl < result.before.output.kl


@pytest.mark.parametrize(
    ("name", "text"), [("llama4", "llama4_text"), ("gemma3", "gemma3_text"), ("kimi_k25", "deepseek_v3")]
)
def test_a_vision_language_model_is_compared_through_its_text_part(tmp_path, name, text):
    tower = transformers.AutoConfig.for_model(name).vision_config.to_dict() | {"num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(name, text_config=tiny_config(text).to_dict(), vision_config=tower)
    auto = transformers.AutoModelForImageTextToText
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "nvfp4", scheme="nvfp4", engine="rules")
    result = workbench.compare(tmp_path / "nvfp4", tmp_path / "bf16", **QUICK)
    wanted = perplexity_of(auto.from_pretrained(tmp_path / "bf16", dtype=torch.bfloat16))
    assert not result.errors and result.output.reference_perplexity == pytest.approx(wanted, rel=1e-3)
    assert any(row.tower == "vision" for row in result.modules)
