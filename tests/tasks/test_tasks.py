import json
import random
import shutil
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import workbench
from tests import hub
from tests.architectures import tiny_architecture
from workbench.checkpoint.sources import open_checkpoint
from workbench.cli import app
from workbench.inputs.requests import Requests
from workbench.intent.weights import Weights
from workbench.progress import silent
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.loglikelihood import budget_for, score_requests
from workbench.runners.emulation.runner import runnable

QUICKLY = {"engine": "rules", "tokens": 128, "device": "cpu"}
# At 1 no sequence is padded, which changes how attention rounds in BF16.
BATCH_TOKENS = "workbench.runners.emulation.streaming.BATCH_TOKENS"
slow = pytest.mark.slow


def loaded(model, words, limit=None, shots=None, chat=False):
    from workbench.inputs.tasks.harness import load_tasks

    return load_tasks(list(map(str, words)), [open_checkpoint(model)], limit, shots, chat, silent)


def scored(weights, requests, change=lambda budget: budget):
    runtime = make_runtime("cpu", "4GB")
    with runtime.computing():
        meta_model = runnable(weights, runtime)
        return score_requests(
            weights, meta_model, requests, change(budget_for(requests, meta_model, runtime)), silent, ""
        )


@pytest.fixture(scope="module")
def with_bos(demo_bf16, tmp_path_factory):
    from tokenizers import Tokenizer, processors

    out = shutil.copytree(demo_bf16, tmp_path_factory.mktemp("bos") / "model")
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    bos = tokenizer.id_to_token(510)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 510)])
    tokenizer.save(str(out / "tokenizer.json"))
    settings = json.loads((out / "tokenizer_config.json").read_text())
    (out / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": bos}))
    return out


@slow
@pytest.mark.parametrize(
    ("bos", "limit", "shots", "chat"), [(False, 30, None, False), (True, 3, 2, False), (True, 0.05, 1, True)]
)
def test_requests_and_accuracy_equal_those_of_lm_evals_transformers_back_end(
    folder, demo_bf16, with_bos, bos, limit, shots, chat, ordered_sums, monkeypatch
):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it takes seconds
    model = with_bos if bos else demo_bf16
    theirs = lm_eval.simple_evaluate(
        HFLM(str(model), device="cpu", softmax_dtype="float32"),
        tasks=["both", "last"],
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        limit=limit,
        num_fewshot=shots,
        apply_chat_template=chat,
        fewshot_as_multiturn=chat,
        bootstrap_iters=0,
    )
    tasks = loaded(model, [folder], limit, shots, chat)
    weights = Weights.of(open_checkpoint(model)).dequantized()
    batched = scored(weights, tasks.requests).answers
    monkeypatch.setattr(BATCH_TOKENS, 1)
    answers = scored(weights, tasks.requests).answers
    assert [one.loglikelihood for one in batched] == pytest.approx([one.loglikelihood for one in answers], abs=0.2)
    assert len(tasks.tasks) == 3 and bool(tasks.requests.cut) == (not bos)
    assert {sequence[0] == 510 for sequence in tasks.requests.sequences} == {bos} or chat
    for task in tasks.tasks:
        samples = theirs["samples"][task.name]
        wanted, greedy = zip(*(answer for sample in samples for answer in sample["filtered_resps"]), strict=True)
        assert [one.loglikelihood for one in answers[task.requests]] == pytest.approx(wanted, abs=1e-3)
        assert tuple(one.is_greedy for one in answers[task.requests]) == greedy
        for metric, marks in task.marks(answers).items():
            assert marks == [bool(sample[metric]) for sample in samples]
    if not bos:
        result = workbench.compare(model, model, tasks=folder, limit=limit, **QUICKLY)
        assert len(result.tasks) == 6
        for row in result.tasks:
            assert row.reference_accuracy == pytest.approx(theirs["results"][row.task][f"{row.metric},none"])


@slow
def test_choices_of_one_token_share_a_sequence(folder, demo_bf16):
    requests = loaded(demo_bf16, [folder / "letters.yaml"], 10).requests
    assert (len(requests.all), len(requests.sequences)) == (30, 10)


@slow
def test_the_callers_random_state_stays(folder, demo_bf16):
    loaded(demo_bf16, [folder / "letters.yaml"], 1)  # some libraries draw as they are imported
    random.seed(5)
    state = random.getstate()
    loaded(demo_bf16, [folder / "letters.yaml"], 1)
    assert random.getstate() == state


@slow
def test_chunks_on_disk_give_the_same_answers_and_read_a_layer_once(folder, demo_fp8, ordered_sums, monkeypatch):
    monkeypatch.setattr(BATCH_TOKENS, 1)
    requests, weights, reads = (
        loaded(demo_fp8, [folder / "words.yaml"], 3).requests,
        Weights.of(open_checkpoint(demo_fp8)),
        Counter(),
    )

    def read(key, rows=None):
        reads[key, rows] += 1
        return weights.read(key, rows)

    def in_three(size):
        return lambda budget: budget._replace(chunks=[budget.chunks[0][at::3] for at in range(3)], weight_bytes=size)

    whole = scored(weights, requests)
    for size, most in ((3_000_000, 1), (500_000, 3)):
        reads.clear()
        chunked = scored(replace(weights, read=read), requests, in_three(size))
        counts = {count for (key, _), count in reads.items() if key.expert is not None}
        assert chunked.reads == max(counts) == most and min(counts) == 1
        assert [one[0] for one in chunked.answers] == pytest.approx([one[0] for one in whole.answers], abs=1e-3)


@slow
def test_the_figures_reach_every_view(folder, demo_fp8, demo_bf16, tmp_path):
    files = {kind: tmp_path / f"out.{kind}" for kind in ("json", "html", "markdown", "card")}
    line = ["compare", demo_fp8, "--reference", demo_bf16, "--engine", "rules", "--tokens", "128", "--limit", "3"]
    line += ["--tasks", f"{folder / 'both.yaml'},{folder / 'last.yaml'}"]
    line += [word for kind, path in files.items() for word in (f"--{kind}", path)]
    done = CliRunner().invoke(app, list(map(str, line)))
    assert done.exit_code == 0, done.output
    result = workbench.load_result(files["json"])
    table, card = result.table("tasks"), files["card"].read_text()
    assert "tasks" in result.coverage.needs and "--tasks" in result.reproduce
    assert table[table.metric == "acc"][["task", "documents", "group"]].values.tolist() == [
        ["both", 6, ""],
        ["words", 3, "both"],
        ["letters", 3, "both"],
        ["last", 3, ""],
    ]
    assert ((table.low < table.difference) & (table.difference < table.high)).all()
    for text in (done.output, files["html"].read_text(), files["markdown"].read_text()):
        assert "flipped" in text and "first 6" in text
    assert f"lm-eval {result.versions['lm-eval']}" in card and "| `both` | acc, 0-shot | first 6 |" in card
    assert str(folder) not in card and str(demo_fp8) not in card


@slow
def test_a_damaged_variant_loses_accuracy_and_a_sound_one_does_not(folder, demo_fp8, demo_bf16):
    model, options = workbench.load_model(demo_fp8, demo_bf16, engine="rules"), {"tokens": 128}
    options["tasks"] = [folder / "words.yaml"]
    sound = model.compare(**options)
    assert sound.ok and "accuracy-drop" not in [found.code for found in sound.findings]
    assert "words.yaml" in sound.reproduce
    damaged = model.replace("lm_head", -model.weight("lm_head")).compare(**options)
    (found,) = (found for found in damaged.findings if found.code == "accuracy-drop")
    row = damaged.tasks[0]
    assert found.details["tasks"] == ["words"] and row.high < 0 and row.lost > row.gained
    assert row.reference_accuracy == sound.tasks[0].reference_accuracy
    assert row.accuracy - row.reference_accuracy == pytest.approx(row.difference)


@pytest.mark.parametrize(
    ("high", "has_cause", "severities"),
    [(0.001, False, []), (-0.001, False, ["warning"]), (-0.06, False, ["error"]), (-0.06, True, ["warning"])],
)
def test_a_drop_is_judged_by_the_end_of_its_interval(high, has_cause, severities):
    from workbench.diagnosis.accuracy import accuracy_drop
    from workbench.measure.accuracy import TaskAccuracy

    row = TaskAccuracy("t", "acc", 100, 0.6, 0.7, -0.1, -0.2, high, 0.95, 10, 10, 0, 0, False, False)
    assert [found.severity for found in accuracy_drop([row], has_cause)] == severities


@slow
def test_tasks_that_were_not_scored_leave_it_undecided(folder, demo_fp8, demo_bf16, monkeypatch):
    def full(*args):
        raise OSError

    monkeypatch.setattr(torch, "save", full)
    result = workbench.compare(demo_fp8, demo_bf16, tasks=folder / "words.yaml", memory="850MB", **QUICKLY)
    assert result.status == "undecided" and not result.tasks and result.output
    assert "TMPDIR" in result.coverage.open_gaps[0].why


@slow
def test_nan_gives_no_accuracy(folder, demo_fp8, demo_bf16):
    model = workbench.load_model(demo_fp8, demo_bf16, engine="rules")
    broken = model.replace("lm_head", model.weight("lm_head") * torch.nan)
    result = broken.compare(tasks=folder / "words.yaml", limit=1, tokens=128)
    assert result.status == "broken" and not result.tasks
    assert "accuracy on the tasks" in [gap.what for gap in result.coverage.open_gaps]


@pytest.fixture
def refused(demo_fp8, demo_bf16, monkeypatch):
    monkeypatch.setattr("workbench.jobs.job.Job.compare", lambda *args: pytest.fail("the slow work began"))

    def check(words, reference=demo_bf16, **options):
        with pytest.raises(workbench.WorkbenchError, match=words):
            workbench.compare(demo_fp8, reference, **QUICKLY | options)

    return check


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("give --reference", {"tasks": "piqa", "reference": None}),
        ("no --sample or --layers", {"tasks": "piqa", "layers": "0"}),
        ("no --sample or --layers", {"tasks": "piqa", "sample": "1MB"}),
        ("need --tasks", {"num_fewshot": 0}),
        ("names or paths", {"tasks": " ,"}),
        ("names or paths", {"tasks": ["piqa", 3]}),
        ("--limit must", {"tasks": "piqa", "limit": 2.5}),
        ("--num-fewshot must", {"tasks": "piqa", "num_fewshot": -1}),
    ],
)
def test_options_that_do_not_fit_are_refused(refused, words, options):
    refused(words, **options)


def test_a_missing_extra_is_named(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "workbench.inputs.tasks.harness", None)
    refused(r"pip install '\.\[lm-eval\]'", tasks="piqa")


@slow
def test_a_recording_is_refused(refused, demo_bf16, tmp_path):
    workbench.record(demo_bf16, out=tmp_path / "bf16.rec", tokens=64)
    refused("is a recording", tmp_path / "bf16.rec", tasks="piqa")


@slow
@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("it is generative", {"output_type": "generate_until"}),
        ("unsafe", {"unsafe_code": True}),
        ("not on the hub", {"dataset_kwargs": {"data_files": {"test": "http://127.0.0.1/data.json"}}}),
        ("could not be fetched", {"dataset_kwargs": {"data_files": "absent.json"}}),
        ("no `acc` or `acc_norm`", {"metric_list": [{"metric": "f1"}]}),
        ("is not the YAML of a task", {"more": "a: ["}),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused(refused, changed, words, settings):
    refused(words, tasks=changed(**settings))


@slow
def test_too_little_memory_and_wrong_paths_are_refused(refused, folder, tmp_path):
    refused("Raise --memory, or lower --limit", tasks=folder / "words.yaml", memory="600MB")
    twin = shutil.copytree(folder, tmp_path / "a" / "twin")
    refused("is named words too", tasks=[folder / "words.yaml", twin / "words.yaml"])
    shutil.rmtree(twin)
    refused("does not exist", tasks="absent.yaml")
    refused("holds no YAML", tasks=tmp_path)


@slow
def test_lm_evals_own_names_are_known(refused, folder, monkeypatch):
    from lm_eval.tasks._index import TaskIndex

    from workbench.inputs.tasks.lookup import find_tasks

    def few(root):  # of its 13,000 files
        return sorted(path for name in ("arc", "gsm8k", "mmlu/default") for path in (root / name).glob("*.yaml"))

    monkeypatch.setattr(TaskIndex, "_iter_yaml_files", few)
    refused("no task or group 'arc_esy'. Did you mean arc_easy", tasks="arc_esy")
    refused("gsm8k cannot be scored: it is generative", tasks="arc_easy,gsm8k")
    assert find_tasks(["mmlu", "ai2_arc"])[1] == ["mmlu", "ai2_arc"]


@pytest.fixture
def mock_hub(folder, demo_bf16, demo_fp8, tmp_path, monkeypatch):
    """It is the only host that is allowed, under the name localhost."""
    with hub.serving(demo_bf16, fp8=demo_fp8) as server:
        server.endpoint = f"http://localhost:{server.server_port}"
        hub.point_at(server, monkeypatch, tmp_path)
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", server.endpoint)
        monkeypatch.setattr("workbench.inputs.tasks.hub_only._HUB_DOMAINS", ())
        for name in ("huggingface_hub.constants.HF_HUB_OFFLINE", "datasets.config.HF_HUB_OFFLINE"):
            monkeypatch.setattr(name, False)
        for name in ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield server


@slow
def test_a_tasks_own_python_reaches_only_the_hub(refused, changed, tmp_path, mock_hub):
    request = f"HTTPConnection('127.0.0.1', {mock_hub.server_port}).request('GET', '/')"
    (tmp_path / "own.py").write_text(f"from http.client import HTTPConnection\ndef docs(given): {request}\n")
    refused("would contact 127.0.0.1", tasks=changed("process_docs: !function own.docs\n"))
    (tmp_path / "metric.py").write_text("import evaluate\ndocs = evaluate.load('f1')\n")
    refused("the code of the metric f1", tasks=changed("process_docs: !function metric.docs\n"))
    assert mock_hub.sent == []


@slow
def test_a_data_set_that_the_hub_lacks_is_refused(refused, changed, mock_hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    refused("could not be fetched.*org/absent", tasks=changed(dataset_path="org/absent", dataset_kwargs=None))


@slow
def test_models_on_the_hub_give_the_same_figures(folder, demo_fp8, demo_bf16, mock_hub):
    options = QUICKLY | {"tasks": folder / "words.yaml", "limit": 3}
    streamed = workbench.compare("org/fp8", "org/model", **options)
    assert streamed.tasks and streamed.tasks == workbench.compare(demo_fp8, demo_bf16, **options).tasks


@slow
@pytest.mark.parametrize("family", ["deepseek_v4", "glm_moe_dsa", "gemma2"])
def test_what_a_layer_hands_on_survives_the_disk(family, tmp_path, ordered_sums):
    whole, requests = tiny_architecture(family, tmp_path), Requests(64)
    pairs = [([5, 9, 14, 3, 8, 21], [7, 11]), ([4, 6], [12])]
    for pair in pairs:
        requests.add(*pair)
    weights = Weights.of(open_checkpoint(tmp_path)).dequantized()
    answers = scored(weights, requests, lambda budget: budget._replace(chunks=[[0], [1]])).answers
    for (context, ids), answer in zip(pairs, answers, strict=True):
        with torch.no_grad():
            logits = whole(torch.tensor([context + ids[:-1]])).logits[0, -len(ids) :].float()
        wanted = logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
        assert answer.loglikelihood == pytest.approx(wanted, abs=0.02)
