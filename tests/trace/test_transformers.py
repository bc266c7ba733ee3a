"""`trace` of a live transformers model."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench
from benchmarks.planting_engines import KINDS, TransformersSite, plant, score
from benchmarks.trace import as_fp8
from tests.architectures import tiny_architecture
from tests.models import edited, tensors_of, tiny_model

LAYER = "model.layers.1"


def site(model, undo, layer=1):
    return TransformersSite(model.model.layers[layer], layer, random.Random(0), undo)


def only_error(model, **options):
    (found,) = workbench.trace(model, **{"tokens": 48} | options).errors
    return found


def hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


def test_a_healthy_model_is_sound_and_is_left_as_it_was(demo, undo):
    undo.callback(demo.eval)
    demo.train()
    before, count = {name: tensor.clone() for name, tensor in demo.state_dict().items()}, hooks(demo)
    result = workbench.trace(demo, tokens=48)
    assert result.status == "sound" and result.engine.name == "transformers"
    steps = {row.step for row in result.trace}
    assert steps >= {"embedding", "norm", "projection", "rope", "attention", "router", "routing", "experts", "head"}
    assert all(row.error <= row.limit for row in result.trace)
    assert sum(token.decoded for token in result.traced.tokens) == 4
    assert hooks(demo) == count and all(module.training for module in demo.modules())
    assert all(torch.equal(before[name], tensor) for name, tensor in demo.state_dict().items())


def test_a_model_that_fails_midway_gets_one_message_and_keeps_no_hook(demo, undo):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    site(demo, undo).output("self_attn", lambda x: 1 / 0)
    count = hooks(demo)
    with pytest.raises(workbench.WorkbenchError, match="failed while it was being traced.*ZeroDivisionError"):
        workbench.trace(demo, tokens=16)
    assert hooks(demo) == count and "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)


@pytest.mark.parametrize("first", [0, *(pytest.param(at, marks=pytest.mark.slow) for at in range(3, len(KINDS), 3))])
def test_each_kind_of_fault_is_located_and_gets_its_cause(demo, undo, first):
    kinds = dict(enumerate(list(KINDS)[first : first + 3]))
    modules = plant(TransformersSite, demo.model.layers, kinds, random.Random(first), undo)
    result = workbench.trace(demo, tokens=64)
    assert score(result, kinds, modules) == ([(kind, True, True) for kind in kinds.values()], [])
    assert {found.details["weights"] for found in result.errors} == {"right"}


def test_one_expert_is_named_with_its_gain(demo, undo):
    experts = demo.model.layers[1].mlp.experts
    forward = experts.forward
    site(demo, undo).set(experts, forward=lambda x, ids, weights: forward(x, ids, weights * (1 + 0.2 * (ids == 5))))
    found = only_error(demo, tokens=128)
    assert found.modules == [f"{LAYER}.mlp.experts.5.{part}_proj" for part in ("down", "gate", "up")]
    assert found.details["experts"] == [5] and found.details["value"] == pytest.approx(1.2, abs=0.02)


def test_a_fault_with_no_cause_has_its_tokens_and_channels(demo, undo):
    def spoil(x):
        x[7::32, 64:96] = 0
        return x

    site(demo, undo).output("self_attn.o_proj", spoil)
    found = only_error(demo)
    assert (found.modules, found.details["cause"]) == ([f"{LAYER}.self_attn.o_proj"], None)
    assert found.details["tokens"] == [7, 39] and "channels 64-95" in found.message


def test_wrong_weights_are_told_from_wrong_arithmetic(demo, undo):
    experts = demo.model.layers[1].mlp.experts
    site(demo, undo).set(experts.down_proj, data=experts.down_proj.data.clone())
    experts.down_proj.data[3] = experts.down_proj.data[3].flip(0)
    found = only_error(demo, tokens=128)
    assert (found.modules, found.details["weights"]) == ([f"{LAYER}.mlp.experts.3.down_proj"], "wrong")


def test_nan_is_blamed_where_it_starts_and_what_follows_is_unchecked(demo, undo):
    site(demo, undo).output("self_attn.v_proj", lambda x: x.index_fill(0, torch.tensor([len(x) // 2]), torch.nan))
    result = workbench.trace(demo, tokens=32)
    assert [found.modules for found in result.errors] == [[f"{LAYER}.self_attn.v_proj"]]
    assert any("model.layers.2" in gap.what or "1-2" in gap.what for gap in result.coverage.open_gaps)


@pytest.mark.parametrize(
    ("module", "step"),
    [("model.embed_tokens", "embedding"), ("model.norm", "norm"), ("lm_head", "head"), (LAYER, "residual")],
)
def test_what_is_outside_a_layers_modules_is_checked(demo, undo, module, step):
    undo.enter_context(demo.get_submodule(module).register_forward_hook(lambda _, __, made: made * 1.1))
    found = only_error(demo, tokens=24)
    assert (found.modules, found.details["step"], found.details["cause"]) == ([module], step, "gain")


def test_only_the_chosen_layers_are_claimed(demo, undo):
    site(demo, undo, layer=2).softmax_scale(2)
    result = workbench.trace(demo, tokens=32, layers="1")
    assert result.status == "sound" and {row.layer for row in result.trace} == {1, None}
    assert "layer 1" in result.verdict and any("Layers 0,2" in line for line in result.not_checked)
    assert workbench.trace(demo, tokens=32, layers="2").status == "broken"


def test_too_few_tokens_decide_nothing(demo):
    assert workbench.trace(demo, prompts=[[5]]).status == "undecided"


def test_what_is_no_engine_or_is_compiled_gets_one_message(demo, demo_bf16):
    with pytest.raises(workbench.WorkbenchError, match="takes a live engine"):
        workbench.trace(object())
    with pytest.raises(workbench.WorkbenchError, match="one of --launch"):
        workbench.trace(demo_bf16)
    with pytest.raises(workbench.WorkbenchError, match="hooks need eager mode"):
        workbench.trace(type("OptimizedModule", (), {})())


def test_float16_overflow_is_named(demo_bf16, tmp_path):
    def enlarge(tensors, _):
        tensors[f"{LAYER}.self_attn.v_proj.weight"] *= 2**10
        tensors[f"{LAYER}.self_attn.o_proj.weight"] *= 2**10

    folder = edited(demo_bf16, tmp_path / "large", enlarge)
    found = only_error(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16), tokens=24)
    assert (found.modules, found.details["cause"]) == ([f"{LAYER}.self_attn.o_proj"], "float16-overflow")
    assert "bfloat16" in found.fix


def test_a_checkpoint_that_gives_nan_is_not_sound_although_the_engine_agrees(demo_bf16, tmp_path):
    name = f"{LAYER}.self_attn.q_proj"
    folder = edited(demo_bf16, tmp_path / "nan", lambda tensors, _: tensors[f"{name}.weight"][0].fill_(torch.nan))
    found = only_error(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), tokens=24)
    assert (found.modules, found.details["cause"]) == ([name], "checkpoint")


@pytest.mark.slow
def test_another_honest_fp8_rounding_is_sound_and_a_misread_grid_is_not(demo_fp8, undo):
    model = AutoModelForCausalLM.from_pretrained(demo_fp8, dtype=torch.bfloat16)
    assert workbench.trace(model, tokens=64).status == "sound"
    for name, module in model.model.layers.named_modules():
        if name.endswith(("_proj", "experts")):
            module.register_forward_pre_hook(lambda _, args: (as_fp8(args[0]), *args[1:]))
    assert workbench.trace(model, tokens=64).status == "sound"

    name, stored = f"{LAYER}.self_attn.o_proj", tensors_of(demo_fp8)
    scales = stored[f"{name}.weight_scale_inv"][:1, :1].expand(256, 256)
    misread = (stored[f"{name}.weight"].float() * scales).bfloat16()
    site(model, undo).set(model.get_submodule(name), forward=lambda x: x @ misread.T)
    found = only_error(model, tokens=64)
    assert (found.modules, found.details["cause"], found.details["weights"]) == ([name], "scale-grid", "right")


@pytest.mark.slow
def test_deepseeks_bias_scaling_factor_and_shared_expert(tmp_path, undo):
    model = tiny_model("deepseek_v3", tmp_path)
    router = model.model.layers[1].mlp.gate
    assert workbench.trace(model, tokens=48).status == "sound"

    def without_bias(x, forward=router.forward):
        bias, router.e_score_correction_bias = router.e_score_correction_bias, 0 * router.e_score_correction_bias
        routed = forward(x)
        router.e_score_correction_bias = bias
        return routed

    faults = {
        ("mlp.gate", "routing-bias"): lambda at: at.set(router, forward=without_bias),
        ("mlp.gate", "routing-scaling"): lambda at: at.set(router, routed_scaling_factor=1),
        ("mlp.shared_experts", "gain"): lambda at: at.output("mlp.shared_experts", lambda x: 2 * x),
        ("self_attn", "softmax-scale"): lambda at: at.softmax_scale(8),
    }
    for (module, cause), make in faults.items():
        make(site(model, undo))
        found = only_error(model)
        undo.close()
        assert (found.modules, found.details["cause"]) == ([f"{LAYER}.{module}"], cause)


@pytest.mark.slow
def test_gpt_osss_alpha_and_limit(tmp_path, undo):
    model = tiny_architecture("gpt_oss", tmp_path, swiglu_limit=1.0)
    assert workbench.trace(model, tokens=48).status == "sound"
    site(model, undo, 1).set(model.model.layers[1].mlp.experts, alpha=1.0)
    site(model, undo, 2).set(model.model.layers[2].mlp.experts, limit=1e9)
    causes = {found.details["cause"]: found.modules for found in workbench.trace(model, tokens=48).errors}
    assert causes == {
        f"activation-{name}": [f"model.layers.{layer}.mlp.experts.{part}_proj" for part in ("down", "gate_up")]
        for layer, name in ((1, "alpha"), (2, "limit"))
    }
    undo.close()
    model.model.layers[1].mlp.experts.down_proj_bias.data += 1
    found = only_error(model)
    assert (found.modules, found.details["weights"]) == ([f"{LAYER}.mlp.experts.down_proj_bias"], "wrong")


def test_rows_of_q_and_k_that_were_permuted_at_load_are_wrong_weights(demo, undo):
    attention = demo.model.layers[1].self_attn
    for linear in (attention.q_proj, attention.k_proj):
        site(demo, undo).set(linear.weight, data=linear.weight.view(-1, 32, 2, 256).transpose(1, 2).reshape(-1, 256))
    found = only_error(demo, layers=[1])
    assert (found.modules, found.details["weights"]) == ([f"{LAYER}.self_attn.{x}_proj" for x in "kq"], "wrong")


def test_logits_in_the_wrong_rows_are_the_heads_fault(demo, undo):
    def shift(_, __, logits):
        return torch.cat([logits[:, :-1].roll(1, 1), logits[:, -1:]], 1)

    undo.enter_context(demo.lm_head.register_forward_hook(shift))
    assert only_error(demo, tokens=24, layers=[0]).modules == ["lm_head"]


@pytest.mark.slow
def test_a_model_whose_weights_have_all_moved_is_broken_and_not_refused(demo, undo):
    for weight in demo.parameters():
        site(demo, undo).set(weight, data=weight.data * (1 + 0.1 * torch.randn_like(weight)))
    result = workbench.trace(demo, tokens=24, layers=[0])
    assert result.errors and {found.details["weights"] for found in result.errors} == {"wrong"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_gate_of_one_number_is_sound_in_other_dtypes(tmp_path, dtype):
    tiny_model("qwen2_moe", tmp_path)
    assert workbench.trace(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)).status == "sound"
