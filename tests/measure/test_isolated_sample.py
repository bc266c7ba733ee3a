"""Healthy layers are replayed on a sample of tokens. That must change no verdict, and no figure of a faulty layer."""

import pytest

import workbench
from tests.faults import LAYER, S, W, expert
from tests.models import edited
from workbench.measure.comparison import Comparison
from workbench.thresholds import ISOLATED_TOKENS

QUICK = {"engine": "rules", "tokens": 512, "device": "cpu"}


@pytest.fixture
def both(monkeypatch, ordered_sums):
    def compare(model, reference):
        sampled = workbench.compare(model, reference, **QUICK)
        monkeypatch.setattr(Comparison, "_sample", lambda self: None)
        whole = workbench.compare(model, reference, **QUICK)
        assert (sampled.status, sampled.findings) == (whole.status, whole.findings)
        assert sampled.output.kl == pytest.approx(whole.output.kl, rel=0.02)
        return sampled, whole

    return compare


def test_a_healthy_layers_figures_are_near_those_of_all_tokens(both, demo_fp8, demo_bf16):
    sampled, whole = both(demo_fp8, demo_bf16)
    for some, every in zip(sampled.layers, whole.layers, strict=True):
        assert (some.isolated_tokens, every.isolated_tokens) == (ISOLATED_TOKENS, None)
        assert some.moe_error == pytest.approx(every.moe_error, rel=0.15) and some.moe_expected == some.moe_error
        assert some.experts.output_error == pytest.approx(every.experts.output_error, rel=0.5)
        assert (some.experts.tokens, some.experts.weight_error) == (every.experts.tokens, every.experts.weight_error)
    assert sampled.status == "sound" and "on 128 tokens where nothing looks wrong" in sampled.to_html()


def test_a_faulty_layer_is_run_on_every_token(both, demo_fp8, demo_bf16, tmp_path):
    broken = edited(demo_fp8, tmp_path / "broken", lambda tensors, _: tensors[expert(3, "up") + S].mul_(1.25))
    sampled, whole = both(broken, demo_bf16)
    assert [layer.isolated_tokens for layer in sampled.layers] == [ISOLATED_TOKENS, None, None]
    assert sampled.status == "broken" and sampled.layers[1].experts.tokens == whole.layers[1].experts.tokens
    assert sampled.layers[1].experts.output_error == pytest.approx(whole.layers[1].experts.output_error, rel=0.01)


def test_so_is_one_whose_weights_are_right_and_whose_inputs_round_badly(both, demo_bf16, tmp_path):
    def one_huge_channel(tensors, _):
        tensors[f"{LAYER}.post_attention_layernorm{W}"][0] *= 1e6
        for name, tensor in tensors.items():
            if name.startswith(f"{LAYER}.mlp") and "down_proj" not in name:
                tensor[:, 0] = 0

    reference = edited(demo_bf16, tmp_path / "bf16", one_huge_channel)
    workbench.quantize(reference, tmp_path / "fp8", scheme="channel")
    layer = both(tmp_path / "fp8", reference)[0].layers[1]
    assert (layer.status, layer.isolated_tokens) == ("ok", None) and layer.moe_error > 0.2
