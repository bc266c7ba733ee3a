"""Tensors that the model has no parameter for. What the rules claim of each is held to the newest vLLM."""

import pytest

import workbench
from tests import needs
from tests.engines import tiny
from workbench.checkpoint.folder import open_folder
from workbench.engines import choose_engine

EXPERT, LINEAR = "model.layers.1.mlp.experts.2.up_proj", "model.layers.1.self_attn.o_proj"
LEAVES = ("bias", "weight_zero_point", "weight_shape", "g_idx", "v_scale", "e_score_correction_bias", "left_over")
MODELS = {
    "qwen3_moe": lambda: tiny.quantized("qwen3_moe", "modelopt", attention_bias=True),
    "qwen2_moe": lambda: tiny.quantized("qwen2_moe", "compressed-channel"),
    "deepseek_v3": lambda: tiny.quantized("deepseek_v3"),
    "glm4_moe": lambda: tiny.quantized("glm4_moe", attention_bias=True, use_qk_norm=True),
    "granitemoe": lambda: tiny.plain("granitemoe"),
    "llama": lambda: tiny.quantized("llama", "static", mlp_bias=True),
    "w4a16": lambda: open_folder(needs.shared("produced/w4a16")),
}


def beside(checkpoint, module, leaf):
    rows = checkpoint.tensors[checkpoint.modules[module].weight].shape[0]
    return {f"{module}.{leaf}": tiny.header("BF16", rows if leaf.endswith("bias") else 1)}


def fates(report):
    refused = {name: "refused" for refusal in report.refusals for name in refusal.tensors}
    return dict.fromkeys(report.dropped, "dropped") | refused


@pytest.mark.parametrize("model", MODELS)
def test_each_stray_meets_the_fate_that_the_rules_give_it(newest, model):
    healthy, strays = MODELS[model](), {}
    for module in {place.part: modules[-1].name for place, modules in healthy.places.items()}.values():
        for leaf in LEAVES:
            strays |= beside(healthy, module, leaf)
    checkpoint = healthy.with_tensors(strays | dict(healthy.tensors))
    predicted, observed = (choose_engine(engine).load(checkpoint) for engine in ("rules", newest))
    unknown = set(predicted.unknown_tensors)
    assert all(name.endswith(("v_scale", "lm_head.bias")) for name in unknown)
    assert fates(predicted) == {name: fate for name, fate in fates(observed).items() if name not in unknown}
    assert set(fates(predicted).values()) == {"dropped", "refused"}


@pytest.mark.parametrize(
    "module, leaf, code",
    [
        (EXPERT, "weight_packed", "engine-refuses"),
        (LINEAR, "qweight", "engine-refuses"),
        (EXPERT, "bias", "tensor-not-loaded"),
        (EXPERT, "weight_zero_point", "engine-refuses"),
        (EXPERT, "g_idx", None),
    ],
)
def test_one_stray_gets_vllm_s_verdict(newest, module, leaf, code):
    healthy = tiny.quantized("qwen3_moe")
    renamed = {f"{module}.weight": None, f"{module}.{leaf}": healthy.tensors[f"{module}.weight"]}
    checkpoint = healthy.with_tensors(
        renamed if leaf in ("weight_packed", "qweight") else beside(healthy, module, leaf)
    )
    for engine in ("rules", newest):
        result = workbench.audit(checkpoint, engine=engine)
        assert [found.code for found in result.findings] == ([code] if code else [])
        assert result.status == ("broken" if code else "sound")


@pytest.mark.parametrize("name", ["input_layernorm.bias", "self_attn.sinks", "mlp.experts.2.gain", "mlp.gate.k_scale"])
def test_a_tensor_that_the_rules_do_not_know_is_named_and_decides_nothing(name):
    checkpoint = tiny.quantized("qwen3_moe").with_tensors({f"model.layers.1.{name}": tiny.header("BF16", 256)})
    result = workbench.audit(checkpoint, engine="rules")
    assert (result.status, result.findings) == ("undecided", [])
    assert [name in gap.why for gap in result.coverage.open_gaps] == [True]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_rules_know_every_tensor_of_a_healthy_model(family):
    report = choose_engine("rules").load(tiny.quantized(family))
    assert not (report.unknown_tensors or fates(report))
