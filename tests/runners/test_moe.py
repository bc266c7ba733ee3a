"""The comparison's fast path is held to `moe_forward`, and the kernel's tolerance to sound ways of computing that."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.runners.moe_cases import SCHEMES, random_case
from workbench.formats import quantize
from workbench.formats.fp8 import FP8
from workbench.measure.layers import gap_between, gap_limit
from workbench.measure.metrics import relative_error
from workbench.runners.emulation import moe


def drawn_case(name, draw):
    """With ragged blocks, single tokens, and experts that no token chose."""
    experts = draw.choice([1, 2, 5, 16])
    sizes = {side: draw.choice([32, 128, 160, 288]) for side in ("hidden", "intermediate")}
    top_k, tokens = draw.randint(1, min(experts, 4)), draw.choice([1, 3, 50])
    return random_case(SCHEMES[name], draw.randrange(1000), tokens, experts, top_k, **sizes)


def drawn_function(case, draw):
    biases = {name: torch.randn(weight.data.shape[:2]).bfloat16() for name, weight in case.experts._asdict().items()}
    activation, gated = draw.choice([(moe.swiglu, True), (lambda gate, up: F.gelu(gate) * up, True), (F.relu, False)])
    return moe.ExpertFunction(activation, gated, draw.choice([{}, biases]), weights_inputs=draw.random() < 0.3)


@pytest.mark.parametrize("name", SCHEMES)
def test_one_expert_at_a_time_on_several_threads_equals_the_plain_moe(name, ordered_sums):
    draw = random.Random(name)
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[1]) as pool:
        for _ in range(12):
            case = drawn_case(name, draw)
            function = drawn_function(case, draw)
            assert torch.equal(case.fast(function, at_once=1, map=pool.map), case.plain(function))


@pytest.mark.parametrize("name", SCHEMES)
def test_stacked_experts_and_borrowed_tokens_give_the_plain_moe(name):
    draw = random.Random(name)
    for _ in range(12):
        case = drawn_case(name, draw)
        # Borrowed tokens would share a dynamic per-tensor scale with the real ones.
        fast = case.fast(at_once=draw.choice([2, 3, 16]), at_least=0 if name == "tensor" else 4)
        assert relative_error(fast, case.plain()).mean() < 2e-3  # sums in another order; a step left out gives 3e-2


@pytest.mark.parametrize("name", SCHEMES)
def test_the_plain_moe_is_the_textbook_formula_to_within_rounding(name):
    case = random_case(SCHEMES[name])
    gate, up, down = (weight.values()[case.topk_ids] for weight in case.experts)  # [T, K, out, in]
    x = case.x.float()[:, None, :, None]
    exact = ((down @ (F.silu(gate @ x) * (up @ x)))[..., 0] * case.topk_weights[..., None]).sum(1)
    rounds_inputs = SCHEMES[name].activations != "none"
    error = relative_error(case.plain(), exact).median()
    assert (0.02 < error < (0.7 if name == "capped" else 0.08)) if rounds_inputs else error < 0.01


def short_accumulator(x, matrix):
    """FP8 tensor cores keep about 14 bits while they add each 32 products."""
    total = torch.zeros(len(x), len(matrix))
    for columns, weights in zip(x.split(32, 1), matrix.split(32, 1), strict=True):
        total = ((total + columns @ weights.T).view(torch.int32) & -(1 << 10)).view(torch.float32)
    return total


@pytest.mark.parametrize("name", ["block", "channel", "tensor", "static"])
def test_sound_kernels_are_within_the_limit_and_faulty_ones_are_not(name, monkeypatch, record_property):
    case = random_case(SCHEMES[name], tokens=64, hidden=1024, intermediate=512)
    emulated, limit = case.plain(), gap_limit(FP8)
    down = case.experts.down
    wrong_scale = case._replace(experts=case.experts._replace(down=replace(down, scale=down.scale * 1.04)))
    assert gap_between(wrong_scale.plain(), emulated, case.topk_ids) > limit
    assert gap_between(case.fast(round_inputs=False), emulated, case.topk_ids) > limit

    gaps = [
        gap_between(case._replace(x=case.x.float()).plain(), emulated, case.topk_ids)
    ]  # a fused kernel skips the BF16 steps
    monkeypatch.setattr(moe, "multiply", short_accumulator)
    gaps.append(gap_between(case.plain(), emulated, case.topk_ids))
    scale_for = quantize.scale_for
    monkeypatch.setattr(
        quantize, "scale_for", lambda amax, scheme, by_reciprocal: scale_for(amax, scheme, not by_reciprocal)
    )
    gaps.append(gap_between(case._replace(x=case.x.float()).plain(), emulated, case.topk_ids))  # all three at once
    record_property("gaps", gaps)
    assert min(gaps) > 0 and limit / 3 < max(gaps) < limit


def test_one_faulty_expert_among_many_is_beyond_the_limit():
    case = random_case(SCHEMES["block"], tokens=256, experts=128, top_k=8, hidden=128, intermediate=128)
    case = case._replace(topk_weights=torch.full_like(case.topk_weights, 1 / 8))
    emulated = case.plain()
    case.experts.down.scale[77] *= 1.5
    assert (
        relative_error(case.plain(), emulated).mean()
        < gap_limit(FP8)
        < gap_between(case.plain(), emulated, case.topk_ids)
    )
