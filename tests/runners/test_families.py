import pytest
import torch

import workbench
from tests.models import FAMILIES, decoder, edited, problems, reconfigured, tensors_of, tiny_model
from workbench.inputs.tokens import random_ids

QUICK = {"engine": "rules", "tokens": 96, "device": "cpu"}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    whole = tiny_model(request.param, folder / "bf16")
    workbench.quantize(folder / "bf16", folder / "fp8")
    return whole, folder / "bf16", folder / "fp8"


@torch.no_grad()
def test_streamed_logits_equal_the_whole_models(family, ordered_sums):
    whole, bf16, _ = family
    ids = torch.randint(3, 300, (40,), generator=torch.Generator().manual_seed(0))
    assert torch.equal(decoder(bf16).logits(ids.tolist()), whole(ids[None]).logits[0])


@torch.no_grad()
def test_decoding_with_a_cache_follows_the_whole_model(family, ordered_sums):
    whole, bf16, _ = family
    expected = whole.generate(torch.tensor([[5, 17, 99]]), max_new_tokens=5, do_sample=False, eos_token_id=[319])
    assert decoder(bf16).generate([5, 17, 99], 5, stops=[]) == expected[0, 3:].tolist()


@torch.no_grad()
@pytest.mark.slow
def test_fp8_form_is_healthy_and_its_reference_stream_is_the_whole_model(family):
    whole, bf16, fp8 = family
    result = workbench.compare(fp8, bf16, **QUICK)
    assert problems(result) == {}
    assert all(0.01 < layer.moe_error < 0.08 for layer in result.layers if layer.experts)  # six roundings: 6.5%
    assert 0 < result.output.kl < 0.02
    ids = torch.tensor(random_ids(QUICK["tokens"], 320))
    loss = torch.nn.functional.cross_entropy(whole(ids).logits[0, :-1].float(), ids[0, 1:])
    assert result.output.reference_perplexity == pytest.approx(loss.exp().item(), rel=1e-3)


@pytest.mark.slow
def test_planted_gain_is_found(family, tmp_path):
    _, bf16, fp8 = family
    scales = sorted(name for name in tensors_of(fp8) if "layers.1." in name and name.endswith("_scale_inv"))
    scale = next((name for name in scales if ".experts.3." in name), scales[0])
    broken = edited(fp8, tmp_path / "broken", lambda tensors, _: tensors[scale].mul_(1.25))
    result = workbench.compare(broken, bf16, **QUICK)
    assert problems(result) == {"scale-gain": {scale.removesuffix(".weight_scale_inv")}}
    assert result.output.first_bad_layer == 1


def test_an_architecture_that_transformers_lacks_gets_the_weight_comparison(tmp_path):
    tiny_model("olmoe", tmp_path / "known", num_experts=4, num_experts_per_tok=2)
    bf16 = reconfigured(tmp_path / "known", tmp_path / "bf16", model_type="novel", architectures=["NovelForCausalLM"])
    workbench.quantize(bf16, tmp_path / "fp8", engine="rules")
    module = "model.layers.1.mlp.experts.2.up_proj"
    broken = edited(tmp_path / "fp8", tmp_path / "broken", lambda t, _: t[f"{module}.weight_scale_inv"].mul_(2))
    result = workbench.compare(broken, bf16, **QUICK)
    assert [(found.code, found.modules) for found in result.errors] == [("scale-gain", [module])]
    assert result.output is None
    assert any("Only weights were compared" in note for note in result.notes)


@torch.no_grad()
def test_mla_by_heads_gives_the_same_logits_from_smaller_products(tmp_path, monkeypatch, ordered_sums):
    whole, ids = tiny_model("deepseek_v3", tmp_path), torch.arange(3, 43)
    expected = whole(ids[None]).logits[0]
    heads, attend = set(), torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr("workbench.runners.emulation.attention.MOST_SCORES", len(ids) ** 2)
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda query, *args, **kwargs: heads.add(query.shape[1]) or attend(query, *args, **kwargs),
    )
    assert torch.equal(decoder(tmp_path).logits(ids.tolist()), expected)
    assert heads == {1} and whole.config.num_attention_heads > 1
