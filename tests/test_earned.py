"""No command says sound of a fault that its claim covers, and each says it of the healthy model."""

import json
import random
import shutil

import pytest
import torch

import workbench
from tests import needs
from tests.faults import FAULTS, OUT, S, expert
from tests.models import edited, problems, reconfigured, with_json
from workbench.diagnosis.coverage import Coverage, not_asked, ran
from workbench.jobs.session import Session
from workbench.options import Options

RULES = {"engine": "rules"}
QUICK = RULES | {"tokens": 96, "device": "cpu"}


def in_tensors(change):
    return lambda source, out, draw: edited(source, out, change)


def in_config(**changes):
    return lambda source, out, draw: reconfigured(source, out, **changes)


def all_nan(name):
    return in_tensors(lambda tensors, _: tensors[name].fill_(torch.nan))


def ids_exchanged(source, out, draw):
    definition = json.loads((shutil.copytree(source, out) / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    tokens = draw.sample(sorted(vocabulary), 200)
    vocabulary.update(zip(tokens, [vocabulary[token] for token in tokens[1:] + tokens[:1]], strict=True))
    (out / "tokenizer.json").write_text(json.dumps(definition))
    return out


def other_template(source, out, draw):
    (shutil.copytree(source, out) / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    return out


def other_stop_token(source, out, draw):
    with_json(shutil.copytree(source, out) / "generation_config.json", eos_token_id=draw.randrange(30, 90))
    return out


def in_file(name, **changes):
    def plant(source, out, draw):
        path = shutil.copytree(source, out) / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
        return out

    return plant


def any_scale_times_four(source, out, draw):
    name = expert(draw.randrange(8), draw.choice(["gate", "up", "down"])) + S
    return edited(source, out, lambda tensors, _: tensors[name].mul_(4))


def of_faults(*codes):
    return [in_tensors(fault.plant) for fault in FAULTS.values() if fault.code in codes]


KINDS = {
    "loading": of_faults("unquantized-in-fp8-module", "mixed-fused-module", "missing-tensor", "scale-shape"),
    "scales": of_faults("bad-scale"),
    "one value": of_faults("nan-weight"),
    "head": [all_nan("lm_head.weight")],
    "embedding": [all_nan("model.embed_tokens.weight")],
    "rope": [in_config(rope_parameters={"rope_type": "default", "rope_theta": 1e6})],
    "config": [in_config(num_experts_per_tok=1), in_config(norm_topk_prob=False), in_config(rms_norm_eps=0.01)],
    "class": [in_config(architectures=[f"{name}ForCausalLM"]) for name in ("Llama", "Mixtral", "Qwen2Moe")],
    "tying": [in_config(tie_word_embeddings=True)],
    "vocabulary": [ids_exchanged],
    "chat": [other_template, other_stop_token],
    "one scale": [any_scale_times_four],
    "one weight": of_faults("scale-inverted", "gate-up-swapped", "experts-permuted", "unexplained-error"),
    "a matrix": [in_tensors(lambda tensors, _: tensors[OUT + S].mul_(3))],
    "activations": of_faults("activation-clipping"),
}
SAMPLED = {"loading", "class", "scales", "head", "embedding"}
VALUES, SETTINGS = SAMPLED | {"one value"}, {"rope", "config", "class", "tying", "vocabulary", "chat"}
# Each command as a function of the model and what it is held against, and the kinds of fault that its claim covers.
COMMANDS = {
    "audit": (lambda model, _: workbench.audit(model, **RULES), {"loading", "class"}),
    "matrix": (lambda model, _: workbench.matrix(model, gpu="h100", tp=1, **RULES), {"loading", "class"}),
    "audit --values": (lambda model, _: workbench.audit(model, values=True, **RULES), VALUES),
    "audit --sample": (lambda model, _: workbench.audit(model, sample="20%", **RULES), SAMPLED),
    "compare alone": (lambda model, _: workbench.compare(model, **QUICK), VALUES | {"activations"}),
    "compare": (lambda model, other: workbench.compare(model, other["bf16"], **QUICK), set(KINDS)),
    "compare --layers": (
        lambda model, other: workbench.compare(model, other["bf16"], layers="1", **QUICK),
        SETTINGS | {"loading", "scales", "one value", "one scale", "a matrix"},
    ),
    "compare --sample": (
        lambda model, other: workbench.compare(model, other["bf16"], sample="20%", **RULES),
        SAMPLED | SETTINGS | {"a matrix"},
    ),
    "compare to a recording": (
        lambda model, other: workbench.compare(model, other["recording"], **QUICK),
        VALUES | SETTINGS | {"activations"},
    ),
    "diff": (lambda model, other: workbench.diff(other["fp8"], model, **QUICK), set(KINDS)),
    "plan": (
        lambda model, other: workbench.plan(model, other["bf16"], scheme=[], **QUICK | {"prompts": PROMPTS}),
        set(KINDS),
    ),
    "fix": (lambda model, other: as_found(workbench.fix(model, dry_run=True, **QUICK)), VALUES),
    "sync": (lambda model, other: workbench.sync(model, other["bf16"], **QUICK), SETTINGS | {"activations"}),
    "sync --no-measure": (lambda model, other: workbench.sync(model, other["bf16"], measure=False, **QUICK), SETTINGS),
}
PROMPTS = ["What is the capital of France? It is Paris.", "What is the capital of Italy? It is Rome, of course."]


def as_found(result):
    return result.before or result


@pytest.fixture(scope="module")
def others(demo_bf16, demo_fp8, tmp_path_factory):
    workbench.record(demo_bf16, recording := tmp_path_factory.mktemp("earned") / "bf16.kl", tokens=96, device="cpu")
    return {"bf16": demo_bf16, "fp8": demo_fp8, "recording": recording}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_sound_is_said_of_the_healthy_model_and_of_no_fault_within_the_claim(command, demo_fp8, others, tmp_path):
    (run, kinds), draw = COMMANDS[command], random.Random(command)
    healthy = run(demo_fp8, others)
    assert healthy.status == "sound" and healthy.ok
    passed = {check.name for check in healthy.coverage.checks if check.outcome == "passed"}
    assert set(healthy.coverage.needs) <= passed
    for kind in sorted(kinds):
        model = draw.choice(KINDS[kind])(demo_fp8, tmp_path / kind, draw)
        try:
            result = run(model, others)
        except workbench.WorkbenchError as refusal:
            assert command == "plan" and "cannot be planned for" in str(refusal), kind
        else:
            assert result.status != "sound" and not result.ok, kind


def test_a_check_that_is_needed_and_absent_is_not_passed():
    assert Coverage().status == Coverage().extended([not_asked("values", "no")], [], "all").status == "undecided"
    coverage = Coverage().extended([ran("loading", "Loading.")], ["loading", "values"], "all")
    assert coverage.status == "undecided" and "stored values" in coverage.open_gaps[0].what
    assert coverage.extended([ran("values", "Values.")], [], "").status == "sound"


def test_a_tokenizer_that_cannot_be_compared_is_not_passed(demo_fp8, demo_bf16, tmp_path):
    def with_other_vocabulary(source, name, content):
        (shutil.copytree(source, tmp_path / name) / "tokenizer.json").unlink()
        (tmp_path / name / "tokenizer.model").write_text(content)
        return tmp_path / name

    model, same, other = (
        with_other_vocabulary(*one) for one in ((demo_fp8, "m", "a"), (demo_bf16, "s", "a"), (demo_bf16, "o", "b"))
    )
    statuses = [workbench.compare(model, reference, **QUICK).status for reference in (same, other, demo_bf16)]
    assert statuses == ["sound", "undecided", "undecided"]


@pytest.mark.parametrize(
    "plant",
    [
        in_file("tokenizer.json", decoder=None),
        in_file("special_tokens_map.json", eos_token="."),
        in_file("tokenizer_config.json", split_special_tokens=True),
        in_file("tokenizer_config.json", tokenizer_class="Qwen2Tokenizer"),
        in_file("tokenizer_config.json", tokenizer_class="BertTokenizer"),
    ],
)
def test_a_tokenizer_is_judged_as_engines_load_it_and_is_restored(demo_fp8, demo_bf16, tmp_path, plant):
    result = workbench.fix(
        plant(demo_fp8, tmp_path / "m", None), reference=demo_bf16, dry_run=True, **QUICK | {"tokens": 16}
    )
    assert [found.code for found in result.before.errors] == ["tokenizer-mismatch"] and result.ok


def test_a_template_that_differs_where_no_sample_reaches_is_not_passed(demo_fp8, demo_bf16, tmp_path):
    with (shutil.copytree(demo_bf16, tmp_path / "bf16") / "chat_template.jinja").open("a") as template:
        template.write("{% if enable_thinking is false %}<think></think>{% endif %}")
    result = workbench.compare(demo_fp8, tmp_path / "bf16", **QUICK)
    assert result.status == "undecided" and "the chat template" in result.verdict


@pytest.mark.parametrize(
    "plant", [in_file("generation_config.json", max_new_tokens=1), in_config(max_position_embeddings=512)]
)
def test_a_diff_does_not_pass_changed_serving_defaults(demo_fp8, tmp_path, plant):
    assert workbench.diff(demo_fp8, plant(demo_fp8, tmp_path / "new", None), **QUICK).status == "undecided"


def test_a_size_that_is_no_size_and_a_cut_tokenizer_are_not_passed(demo_fp8, tmp_path):
    for field, value in (("hidden_size", "256"), ("num_attention_heads", 0)):
        (found,) = workbench.audit(reconfigured(demo_fp8, tmp_path / field, **{field: value}), **RULES).errors
        assert (found.code, list(found.details["fields"])) == ("size-mismatch", [field])
    (shutil.copytree(demo_fp8, tmp_path / "cut") / "tokenizer.json").write_text('{"version": "1.0", ')
    with pytest.raises(workbench.WorkbenchError, match="tokenizer.json"):
        workbench.audit(tmp_path / "cut", values=True, **RULES)


def test_a_reference_with_a_nan_in_an_idle_expert_is_not_recorded(demo_bf16, tmp_path):
    def plant(tensors, _):
        tensors[expert(7, "down") + ".weight"][0, 0] = torch.nan

    with pytest.raises(workbench.WorkbenchError, match=expert(7, "down")):
        workbench.record(edited(demo_bf16, tmp_path / "nan", plant), tmp_path / "nan.kl", tokens=1)
    assert not (tmp_path / "nan.kl").exists()


def test_a_matrix_with_no_cell_that_starts_is_broken_as_is_that_cells_audit(tmp_path):
    model = needs.sparse_checkpoint("deepseek-ai--DeepSeek-V3.2", tmp_path / "large")
    result = workbench.matrix(model, gpu="h100", tp=[1, 2], **RULES)
    assert [found.code for found in result.errors] == ["no-deployment"] and "do not fit" in result.errors[0].message
    cell = result.matrix[0]
    assert workbench.audit(model, gpu=cell.gpu, launch=cell.launch, **RULES).status == cell.status == "broken"


def test_without_a_reference_fix_claims_only_what_it_measured(demo_fp8, demo_bf16, tmp_path):
    def fixed(*names, **options):
        plant = lambda *saved: [FAULTS[name].plant(*saved) for name in names]  # noqa: E731
        return workbench.fix(
            edited(demo_fp8, tmp_path / f"{names}{len(options)}", plant), dry_run=True, **QUICK | options
        )

    listed = fixed("routers_unlisted")
    assert listed.ok and listed.verdict.startswith("Cleared 1 error, but the output was not measured")
    assert fixed("routers_unlisted", reference=demo_bf16).verdict.startswith("Fixed 1 error.")
    for names in (["oblong_grid_turned"], ["routers_unlisted", "scales_inverted"]):
        result = fixed(*names)
        assert result.status == "undecided" and "not proven" in result.verdict


def test_an_error_is_fixed_only_when_its_check_has_run_again(demo_fp8, demo_bf16, tmp_path):
    names = "scales_doubled", "scales_inverted", "gate_and_up_swapped"
    broken = edited(demo_fp8, tmp_path / "broken", lambda *saved: [FAULTS[name].plant(*saved) for name in names])
    session = Session(broken, demo_bf16, Options(**QUICK))
    assert len(session.compare().errors) == 3
    session.apply(session.choose()[:1])
    assert session.audit().status == "undecided" and "Fixed" not in session.result.verdict
    assert len(session.compare().errors) == 2


def with_lora(tensors, config):
    draw = torch.Generator().manual_seed(0)
    for name, weight in tensors.items():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            change = torch.randn(len(weight), 8, generator=draw) @ torch.randn(8, weight.shape[1], generator=draw)
            weight += (0.1 * weight.float().norm() / change.norm() * change).to(weight.dtype)


def test_a_merged_lora_is_not_taken_for_damage_and_undone(demo_bf16, tmp_path):
    workbench.quantize(edited(demo_bf16, tmp_path / "tuned", with_lora), tmp_path / "fp8")
    result = workbench.fix(tmp_path / "fp8", reference=demo_bf16, dry_run=True, **QUICK)
    assert (result.status, result.fixes, list(problems(result))) == ("undecided", [], ["wrong-reference"])
    assert "LoRA" in result.findings[0].message and "The config against" in " ".join(result.not_checked)


def test_nothing_is_taken_from_a_wrong_reference(demo_bf16, tmp_path):
    workbench.quantize(edited(demo_bf16, tmp_path / "tuned", with_lora), tmp_path / "fp8")
    scale = "model.layers.1.self_attn.o_proj.weight_scale_inv"
    broken = edited(tmp_path / "fp8", tmp_path / "broken", lambda tensors, _: tensors[scale].fill_(torch.nan))
    result = workbench.fix(broken, reference=demo_bf16, dry_run=True, **QUICK)
    assert (result.status, result.fixes) == ("broken", [])


def test_a_copy_of_the_model_is_no_original(demo_fp8, tmp_path):
    model = workbench.load_model(demo_fp8, engine="rules")
    model.keep_bf16("*").save(tmp_path / "dequantized")
    copy, dequantized = (
        workbench.compare(demo_fp8, one, **QUICK)
        for one in (shutil.copytree(demo_fp8, tmp_path / "copy"), tmp_path / "dequantized")
    )
    assert (copy.status, dequantized.status) == ("undecided", "sound")
    assert "same rounded values" in dequantized.verdict and "is not known from this reference" in dequantized.to_card()


def test_changed_serving_defaults_are_told(demo_fp8, demo_bf16, tmp_path):
    with_json(shutil.copytree(demo_fp8, tmp_path / "hot") / "generation_config.json", temperature=2, top_p=1.0)
    result = workbench.compare(tmp_path / "hot", demo_bf16, **QUICK)
    assert "Serving defaults differ from the reference's: `temperature` 2 against 1." in result.notes
