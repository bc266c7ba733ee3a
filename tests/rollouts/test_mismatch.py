"""`mismatch` on rollouts that transformers made."""

import copy
import json
import math
import random
import re
import shlex

import pytest
import torch
from typer.testing import CliRunner

import workbench
from tests import needs
from tests.architectures import tiny_architecture
from tests.rollouts.making import as_engine, by_row, causes, sampled, scored, without
from workbench import cli


def test_a_healthy_run_is_sound_and_its_parts_add_up(run):
    gap = run.healthy.mismatch
    assert (run.healthy.status, causes(run.healthy)) == ("sound", [])
    assert list(gap.parts) == ["weights", "inputs", "kv_cache", "routing", "unexplained"]
    assert sum(gap.parts.values()) == pytest.approx(gap.k3) and abs(gap.parts["unexplained"]) < gap.allowed
    assert gap.intervals["weights"][0] > 0 and gap.intervals["inputs"][0] > 0 and gap.parts["kv_cache"] == 0
    assert abs(gap.parts["unexplained"]) < 0.25 * gap.k3


def test_the_figures_equal_a_calculation_by_hand(run):
    rows, gap = scored(run.new, run.rows), run.healthy.mismatch
    logs = [[t - r for t, r in zip(row["trainer_logprobs"], row["rollout_logprobs"], strict=True)] for row in rows]
    every = sum(logs, [])
    assert (gap.tokens, gap.rows, gap.trainer_basis) == (len(every), 12, "observed")
    assert gap.k1 == pytest.approx(-sum(every) / len(every), rel=1e-9)
    assert gap.k3 == pytest.approx(sum(math.exp(x) - 1 - x for x in every) / len(every), rel=1e-9)
    assert gap.token_ratios.clipped == pytest.approx(sum(math.exp(x) > 2 for x in every) / len(every), rel=1e-3)
    assert gap.sequence_ratios.high == pytest.approx(max(math.exp(sum(row)) for row in logs), rel=1e-3)
    late = [x for row in logs for x in row[16:]]
    assert (gap.drift[-1].start, gap.drift[-1].k1) == (16, pytest.approx(-sum(late) / len(late), rel=1e-3))


def test_replaying_the_routing_buys_what_it_does_in_transformers(run):
    model, replayed = copy.deepcopy(run.new), []

    def given(layer, _, args, output):
        ids = torch.tensor(row["routed_experts"])[:, layer]
        ids = torch.cat([ids, output[2][-1:]])
        weights = (args[0].float().flatten(0, -2) @ model.model.layers[layer].mlp.gate.weight.float().T).gather(1, ids)
        return output[0], weights.softmax(1).to(output[1].dtype), ids

    for at, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(lambda *call, at=at: given(at, *call))
    for row in run.rows:
        replayed += scored(model, [row])
    after, before = run.mismatch(replayed), run.healthy.mismatch
    (remedy,) = (one for one in before.remedies if one.name == "routing-replay")
    assert remedy.basis == "observed" and remedy.saves == pytest.approx(before.k3 - after.mismatch.k3, rel=0.25)
    assert after.ok and abs(after.mismatch.parts["routing"]) < 0.2 * before.parts["routing"]
    assert "routing-replay" not in [one.name for one in after.mismatch.remedies] and "replayed" in after.notes[-1]


def with_experts(model, source, layers=(0, 1, 2)):
    """From another model, or silent."""
    model = copy.deepcopy(model)
    for at in layers:
        experts = model.model.layers[at].mlp.experts
        if source is None:
            experts.down_proj.data.zero_()
        else:
            experts.load_state_dict(source.model.layers[at].mlp.experts.state_dict())
    return model


def of(run, model, **sampling):
    return sampled(as_engine(model), run.prompts, 32, **sampling)


def sharper(run):
    model = copy.deepcopy(run.new)
    model.model.layers[1].self_attn.scaling *= 2
    return of(run, model)


def changed(rows, name, change):
    return [row | {name: change(row[name])} for row in rows]


def spiked(values):
    return [value - 6 * (at % 16 == 5) for at, value in enumerate(values)]


FAULTS = {
    "stale weights": (lambda run: of(run, run.old), "stale-weights", "as it is stored"),
    "a wrong temperature": (lambda run: of(run, run.new, temperature=0.8), "temperature", "at temperature 0.8,"),
    "experts never sent": (lambda run: of(run, with_experts(run.new, run.old)), "experts-skipped", "still those of"),
    "experts cast": (lambda run: of(run, with_experts(run.new, None)), "experts-skipped", "give nothing"),
    "one layer's experts": (lambda run: of(run, with_experts(run.new, None, [1])), "experts-skipped", "in layer 1"),
    "some rows stale": (lambda run: run.rows[:8] + of(run, run.old)[8:], "stale-weights", "In 4 of the 12 rows"),
    "top-p": (lambda run: of(run, run.new, top_p=0.9), "truncation", "top-p 0.9"),
    "raw logits": (
        lambda run: [row | {"temperature": 0.7} for row in of(run, run.new, temperature=0.7, raw=True)],
        "temperature",
        "not of the raw logits",
    ),
    "shifted": (lambda run: changed(run.rows, "rollout_logprobs", lambda x: [*x[1:], -1]), "shifted", "token after"),
    "routing shifted": (
        lambda run: changed(run.rows, "routed_experts", lambda x: x[1:] + x[:1]),
        "recorded-routing",
        "would harm",
    ),
    "no known cause": (sharper, None, "`trace`"),
    "one token in 16": (lambda run: changed(run.rows, "rollout_logprobs", spiked), None, "far beyond"),
    "one impossible token": (
        lambda run: [*run.rows[1:], *changed(run.rows[:1], "rollout_logprobs", lambda x: [*x[:-1], -9999])],
        None,
        "(row 12, token 32)",
    ),
    "three rows' last token": (
        lambda run: run.rows[3:] + changed(run.rows[:3], "rollout_logprobs", lambda x: [*x[:-1], x[-1] - 8]),
        None,
        "row 10, token 32",
    ),
    "another step's trainer": (lambda run: scored(run.old, run.rows), None, "The trainer's log-probabilities"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (at > 1)) for at, name in enumerate(FAULTS)]
)
def test_a_fault_is_an_error_with_its_cause(run, name):
    make, cause, words = FAULTS[name]
    result = run.mismatch(make(run))
    assert (result.status, causes(result)) == ("broken", [cause]) and words in result.errors[0].message


@pytest.mark.slow
def test_the_previous_step_is_named_even_if_the_engine_was_started_on_another(run, demo_bf16, tmp_path):
    workbench.quantize(run.folder / "trainer", tmp_path / "served", scheme="channel")
    given = tmp_path / "served", run.folder / "trainer", without(of(run, run.old), "routed_experts")
    blind, told = (workbench.mismatch(*given, engine="rules", previous=one) for one in (None, demo_bf16))
    assert not blind.ok and "--previous" in blind.to_markdown()
    assert causes(told) == ["stale-weights"] and str(demo_bf16) in told.errors[0].message


HONEST = {
    "no routing, and a previous step": (lambda run: without(run.rows, "routed_experts"), "", []),
    "one temperature on both sides": (
        lambda run: scored(run.new, of(run, run.new, temperature=0.7), 0.7),
        "Both sides",
        [],
    ),
    "weights only": (lambda run: sampled(as_engine(run.new, False), run.prompts, 32), "--gpu a100", []),
    "a trainer in FP8": (lambda run: scored(run.engine, run.rows), "the quantized model", []),
    "a copied column": (lambda run: [r | {"old_log_probs": r["rollout_logprobs"]} for r in run.rows], "a copy", []),
    "an engine in BF16": (lambda run: sampled(run.new, run.prompts, 32), "", ["rollout-unquantized"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HONEST)
def test_what_differs_honestly_is_sound_and_is_said(run, demo_bf16, name):
    make, words, warnings = HONEST[name]
    result = run.mismatch(make(run), previous=demo_bf16)
    assert (result.status, causes(result)) == ("sound", warnings) and words in " ".join(result.notes)


@pytest.mark.slow
def test_an_fp8_cache_is_a_part_and_has_its_remedy_and_named_layers_are_tried(run):
    gap = run.mismatch(run.rows, launch="vllm serve x --kv-cache-dtype fp8", bf16_layers="0-2").mismatch
    remedies = {one.name: one for one in gap.remedies}
    assert gap.parts["kv_cache"] > 0 and remedies["bf16-layers"].layers == [0, 1, 2]
    assert remedies.keys() == {"routing-replay", "bf16-cache", "weights-only", "bf16-layers"}


@pytest.mark.slow
def test_a_bad_row_that_is_not_drawn_is_run_too(run):
    rows = scored(run.new, run.rows) * 30
    (rows[200],) = changed(rows[200:201], "rollout_logprobs", lambda values: [value - 8 for value in values])
    result = run.mismatch(rows, tokens=200)
    assert result.errors[0].details["rows"] == [201] and "stands out: rows 201" in result.notes[-1]
    assert "Rows 201: their gap stands out" in " ".join(run.mismatch(rows, tokens=36).not_checked)


@pytest.mark.slow
def test_a_quantizer_that_is_not_known_raises_no_alarm(run):
    rows = sampled(as_engine(run.new, inputs=False, largest=300), run.prompts * 4, 32)
    result = run.mismatch(rows, gpu="a100")
    assert (result.status, causes(result)) == ("undecided", []) and "another quantizer" in result.not_checked[0]


@pytest.mark.slow
def test_a_sender_may_use_plain_scales_where_the_served_ones_are_powers_of_two(run, demo_bf16, tmp_path):
    workbench.quantize(demo_bf16, tmp_path / "served", pow2_scales=True)
    engine = copy.deepcopy(run.new)
    for name, weight in engine.model.layers.named_parameters():
        if "_proj" in name:
            blocks = weight.data.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)).transpose(-2, -3)
            blocks.copy_(by_row(blocks.flatten(-2)).view(blocks.shape))
    rows = sampled(engine, run.prompts, 32)
    result = workbench.mismatch(tmp_path / "served", run.folder / "trainer", rows, engine="rules", gpu="a100")
    assert result.ok and "sent with plain scales" in result.notes[-1]


def test_another_model_is_no_previous_step(run, tmp_path):
    tiny_architecture("llama", tmp_path)
    with pytest.raises(workbench.WorkbenchError, match="is no earlier step of"):
        run.mismatch(run.rows, previous=tmp_path)


def test_too_few_tokens_are_undecided(run):
    result = run.mismatch(run.rows, tokens=24)
    assert result.status == "undecided" and (result.mismatch.rows, result.mismatch.tokens) == (1, 16)


def rows_of(model, count=6, length=24):
    """Not sampled, which nothing but k3's meaning needs."""
    draw = random.Random(0)
    ids = [[draw.randrange(3, 200) for _ in range(length + at)] for at in range(count)]
    rows = scored(model, [{"prompt_token_ids": one[:4], "response_token_ids": one[4:]} for one in ids])
    return [row | {"rollout_logprobs": row.pop("trainer_logprobs")} for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "gpt_oss", "llama4_text", "phimoe", "llama"])
def test_other_families_are_split(tmp_path, family):
    whole = tiny_architecture(family, tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", scheme="channel")
    rows = without(rows_of(whole), "trainer_logprobs")
    result = workbench.mismatch(tmp_path / "fp8", tmp_path / "bf16", rows, engine="rules", device="cpu")
    assert "rollout-mismatch" not in [found.code for found in result.findings] and result.mismatch.parts
    assert family == "phimoe" or not any("cannot be held" in line for line in result.not_checked)


@pytest.mark.slow
@pytest.mark.parametrize(("made", "status"), [("fp8-dynamic", "sound"), ("w4a16", "undecided")])
def test_llm_compressors_rounding_of_the_same_weights_is_not_called_stale(made, status):
    """GPTQ moves the weights as training them might."""
    from transformers import AutoModelForCausalLM

    served, trainer = needs.shared(f"produced/{made}"), needs.shared("produced/bf16")
    rows = without(rows_of(AutoModelForCausalLM.from_pretrained(served)), "trainer_logprobs")
    result = workbench.mismatch(served, trainer, rows, engine="rules", device="cpu")
    assert (result.status, causes(result)) == (status, [])


def test_every_view_shows_it_and_it_is_saved_whole(run, tmp_path):
    (tmp_path / "result.json").write_text(run.healthy.to_json())
    result = workbench.load_result(tmp_path / "result.json")
    assert result.mismatch == run.healthy.mismatch and len(result.table("parts")) == 5
    assert {"tokens", "k1", "k3", "parts"} <= json.loads(result.to_json())["mismatch"].keys()
    for text in (result.to_markdown(), result.to_html(), result._repr_html_()):
        assert all(words in text for words in ("weight rounding", "quantize weights only", "16 to 31"))


@pytest.mark.slow
def test_the_manuals_blocks_run(run, tmp_path, monkeypatch):
    page = (needs.ROOT / "docs/mismatch.md").read_text()
    (tmp_path / "served-fp8").symlink_to(run.folder / "served")
    (tmp_path / "trainer-bf16").symlink_to(run.folder / "trainer")
    (tmp_path / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in run.rows[:4]))
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(
        cli.app, [*shlex.split(re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1])[1:], "--engine", "rules"]
    )
    assert done.exit_code == 0 and "changed routing" in done.stdout and "k3 " in done.stdout
    names = {"prompts": "prompt_token_ids", "responses": "response_token_ids", "rollout_log_probs": "rollout_logprobs"}
    given = {"batch": {name: torch.tensor([row[ours] for row in run.rows[:4]]) for name, ours in names.items()}}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], given)
    assert workbench.mismatch("served-fp8", "trainer-bf16", "rollouts.pt", engine="rules").mismatch.tokens == 128
