from dataclasses import replace

import pytest
import torch

import workbench
from tests.faults import FAULTS, OUT, S, expert
from tests.models import edited, problems, tensors_of, tiny_model
from workbench.checkpoint.tensors import Stored
from workbench.inputs.tokens import random_ids
from workbench.jobs import compare
from workbench.jobs.session import Session
from workbench.options import Options
from workbench.progress import Cancelled
from workbench.runners.devices import make_runtime

QUICK = {"engine": "rules", "tokens": 128, "device": "cpu"}


@pytest.fixture(scope="module")
def healthy(demo_fp8, demo_bf16):
    return workbench.compare(demo_fp8, demo_bf16, **QUICK)


def test_a_model_against_itself_has_no_error_at_all(demo_bf16):
    result = workbench.compare(demo_bf16, demo_bf16, **QUICK)
    assert {(layer.moe_error, layer.hidden_error, layer.routing_changed) for layer in result.layers} == {(0, 0, 0)}
    assert (result.output.kl, result.output.top1_agreement) == (0, 1)


@torch.no_grad()
def test_output_metrics_equal_those_of_two_whole_models(tmp_path, monkeypatch, ordered_sums):
    monkeypatch.setattr("workbench.formats.weight.TILE", 1)  # the vocabulary in several slices
    first = tiny_model("llama", tmp_path / "first")
    name = "model.layers.1.mlp.down_proj.weight"
    second = type(first).from_pretrained(edited(tmp_path / "first", tmp_path / "second", lambda t, _: t[name].mul_(2)))
    output = workbench.compare(tmp_path / "second", tmp_path / "first", **QUICK).output
    ids = torch.tensor(random_ids(128, 320))
    wanted, got = (model(ids).logits[0].float().log_softmax(-1) for model in (first, second))
    assert output.kl == pytest.approx((wanted.exp() * (wanted - got)).sum(-1).mean().item(), rel=2e-3)
    assert output.top1_agreement == pytest.approx((wanted.argmax(-1) == got.argmax(-1)).float().mean().item(), abs=1e-3)
    assert output.perplexity == pytest.approx(got[:-1].gather(1, ids[0, 1:, None]).mean().neg().exp().item(), rel=2e-3)


def test_prompts_of_unlike_length_do_not_see_each_other(demo_fp8, demo_bf16):
    prompts = ["What is the capital of France?", "Which city is the capital of Australia?", "Hi there"]
    together, *alone = (
        workbench.compare(demo_fp8, demo_bf16, prompts=chosen, **QUICK).output
        for chosen in (prompts, *([prompt] for prompt in prompts))
    )
    assert together.tokens == sum(output.tokens for output in alone)
    loss = sum(torch.tensor(output.reference_perplexity).log() * (output.tokens - 1) for output in alone)
    assert together.reference_perplexity == pytest.approx((loss / (together.tokens - 3)).exp().item(), rel=0.02)


def test_experts_that_no_token_chose_are_exercised(demo_fp8, demo_bf16, tmp_path):
    options = QUICK | {"tokens": 1}
    cold = workbench.compare(demo_fp8, demo_bf16, **options).layers[1].experts.tokens.index(0)
    broken = edited(demo_fp8, tmp_path / "broken", lambda tensors, _: tensors[expert(cold, "up") + S].mul_(1.25))
    result = workbench.compare(broken, demo_bf16, **options)
    assert problems(result) == {"scale-gain": {expert(cold, "up")}}
    errors = result.layers[1].experts.projection_error
    assert errors["up"][cold] == pytest.approx(0.25, abs=0.04) and errors["gate"][cold] < 0.06


def test_broken_router_gives_nan_and_the_control_shows_what_is_expected(demo_fp8, demo_bf16, healthy, tmp_path):
    result = workbench.compare(edited(demo_fp8, tmp_path / "b", FAULTS["list_hidden"].plant), demo_bf16, **QUICK)
    assert (result.output.kl, result.output.first_non_finite) == (None, "layer 0, router")
    assert result.output.kl_expected == healthy.output.kl
    assert [layer.hidden_expected for layer in result.layers] == [layer.hidden_error for layer in healthy.layers]


def test_another_model_as_reference_blames_no_module(demo_fp8, demo_bf16, tmp_path):
    def fine_tune(tensors, config):
        for tensor in tensors.values():
            tensor += 0.2 * tensor.std() * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))

    tiny_model("qwen3_moe", tmp_path / "other")
    for reference in (edited(demo_bf16, tmp_path / "tuned", fine_tune), tmp_path / "other"):
        assert problems(workbench.compare(demo_fp8, reference, **QUICK)) == {"wrong-reference": set()}


def test_with_no_reference_an_outlier_among_siblings_is_a_warning(demo_fp8, tmp_path):
    assert problems(workbench.compare(demo_fp8, **QUICK)) == {}
    result = workbench.compare(edited(demo_fp8, tmp_path / "b", lambda t, _: t[expert(4, "down") + S].mul_(4)), **QUICK)
    assert result.status == "undecided" and problems(result) == {"stands-out": {expert(4, "down")}}
    assert any("no reference" in note for note in result.notes)


@pytest.mark.parametrize("factors", [(0.2, 1.4, 1.4), (0.01, 0.02, 0.01)], ids=["offset", "dead"])
def test_experts_shaped_by_training_do_not_stand_out(demo_fp8, tmp_path, factors):
    def train(tensors, config):
        for projection, factor in zip(("gate", "up", "down"), factors, strict=True):
            tensors[expert(4, projection) + S].mul_(factor)

    assert problems(workbench.compare(edited(demo_fp8, tmp_path / "trained", train), **QUICK)) == {}


@pytest.mark.parametrize("memory", ["8GB", "470MB"])
def test_batched_experts_as_on_a_gpu_give_the_same_figures(demo_fp8, demo_bf16, healthy, monkeypatch, memory):
    monkeypatch.setattr(compare, "make_runtime", lambda *_: replace(make_runtime("cpu", memory), batch_experts=True))
    batched = workbench.compare(demo_fp8, demo_bf16, **QUICK)
    assert problems(batched) == {}
    for got, wanted in zip(batched.layers, healthy.layers, strict=True):
        assert got.moe_error == pytest.approx(wanted.moe_error, rel=0.03)
        assert got.experts.weight_error == wanted.experts.weight_error


def test_each_weight_is_read_about_once(demo_fp8, demo_bf16, monkeypatch):
    sizes, fill = [], Stored._fill
    monkeypatch.setattr(Stored, "_fill", lambda self, buffer, at: (sizes.append(len(buffer)), fill(self, buffer, at)))
    workbench.compare(demo_fp8, demo_bf16, **QUICK)
    stored = sum(tensor.nbytes for folder in (demo_fp8, demo_bf16) for tensor in tensors_of(folder).values())
    assert stored <= sum(sizes) < 1.2 * stored  # the rows that are sampled for smoothing count in a model this small


def test_after_a_fix_only_the_layers_from_the_first_change_are_run(demo_fp8, demo_bf16, healthy, tmp_path):
    broken = edited(demo_fp8, tmp_path / "broken", lambda tensors, _: tensors[OUT + S].mul_(2))
    session = Session(broken, demo_bf16, Options(**QUICK))
    session.compare()
    session.apply(session.choose())
    reported = set()
    fixed = session.compare(lambda task, done, total: task == "Comparing layers" and reported.add(done))
    assert min(reported) == 1
    assert (fixed.layers, fixed.output) == (healthy.layers, healthy.output)
    session.undo()
    assert problems(session.result) == {"scale-gain": {OUT}}


def test_cancelling_leaves_torch_as_it_was(demo_fp8, demo_bf16):
    calls = iter(range(10))

    def cancel(task, done, total):
        if next(calls, None) is None:
            raise Cancelled

    threads = torch.get_num_threads()
    with pytest.raises(Cancelled):
        workbench.compare(demo_fp8, demo_bf16, progress=cancel, **QUICK)
    assert torch.get_num_threads() == threads and torch.is_grad_enabled()


def test_too_little_memory_names_the_setting(demo_fp8, monkeypatch):
    with pytest.raises(workbench.WorkbenchError, match="Raise --memory or lower --tokens"):
        workbench.compare(demo_fp8, memory="100MB", **QUICK)
    monkeypatch.setattr("workbench.runners.emulation.experts.multiply", lambda *_: torch.empty(1 << 50))
    with pytest.raises(workbench.WorkbenchError, match="Out of memory.*--memory"):
        workbench.compare(demo_fp8, **QUICK)


def test_generation_is_the_same_when_nothing_stays_resident(demo_fp8):
    ask = {"prompt": "What is the capital of Kenya?", "engine": "rules", "device": "cpu"}
    assert workbench.generate(demo_fp8, memory=1, **ask).text == "The capital of Kenya is Nairobi."


def test_one_sensitive_matrix_is_kept_before_a_whole_layer(demo_bf16, tmp_path):
    rest = r"re:model\.layers\.(?!2\.|0\.self_attn\.o_proj).*"
    workbench.quantize(demo_bf16, tmp_path / "model", scheme="int4", ignore=rest)
    before, after = workbench.fix(
        tmp_path / "model", dry_run=True, reference=demo_bf16, keep_bf16=1, **QUICK
    ).trade_offs
    assert after.layers == [0] and after.kl < before.kl / 2


def test_layers_are_kept_in_the_order_of_plans_shares(demo_fp8, demo_bf16, monkeypatch):
    monkeypatch.setattr("workbench.jobs.plan.kl_shares", lambda _, units, *rest: {u: float(".1." in u) for u in units})
    result = workbench.fix(demo_fp8, dry_run=True, reference=demo_bf16, keep_bf16=1, **QUICK)
    assert result.trade_offs[-1].layers == [1] and result.fixes[0].fix.title == "Keep layer 1 in BF16"


@pytest.mark.slow
def test_costliest_layers_stay_in_bf16(demo_fp8, demo_bf16, healthy, tmp_path):
    result = workbench.fix(demo_fp8, tmp_path / "mixed", reference=demo_bf16, keep_bf16=3, **QUICK)
    assert [len(point.layers) for point in result.trade_offs] == [0, 1, 2, 3]
    assert (result.trade_offs[0].kl, result.trade_offs[-1].kl) == (healthy.output.kl, 0)
    assert problems(workbench.audit(tmp_path / "mixed", engine="rules")) == {}
