"""The commands that read a hub model several times or export it, on a disk with room for it and on one without."""

import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

import workbench
from tests.engines.mock_server import mocked
from tests.engines.test_forward import TRITON
from tests.faults import FAULTS
from tests.hub import COMMIT, Disk, point_at, serving
from tests.models import edited, problems
from tests.views.board import Board
from workbench.checkpoint import writer
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.tensors import read_bytes
from workbench.progress import Cancelled
from workbench.views.dashboard.worker import Worker

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 64, "device": "cpu"}


def size_of(*folders):
    return sum(file.stat().st_size for folder in folders for file in folder.glob("*.safetensors"))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def figures(result):
    return result.status, problems(result), result.output, result.layers, result.fixes, result.trade_offs


@pytest.fixture(scope="module")
def models(demo_fp8, demo_bf16, tmp_path_factory):
    """In several shards, so that a fix leaves some untouched."""
    folder = tmp_path_factory.mktemp("models")
    sources = {"fp8": demo_fp8, "broken": edited(demo_fp8, folder / "whole", FAULTS["scales_inverted"].plant)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SHARD_BYTES", size_of(demo_fp8) // 4)
        for name, source in sources.items():
            checkpoint = open_checkpoint(source)
            moved = {name: tensor._replace(name="") for name, tensor in checkpoint.tensors.items()}
            writer.write_checkpoint(replace(checkpoint, tensors=moved), folder / name)
            (folder / name / "modeling.py").write_text("# no check reads this\n")
    return SimpleNamespace(fp8=folder / "fp8", broken=folder / "broken", bf16=demo_bf16)


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_WORKBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with serving(models.fp8, **vars(models)) as server:
        point_at(server, monkeypatch, tmp_path)
        (tmp_path / "out").mkdir()
        server.disk = Disk(10**10, tmp_path / "out", monkeypatch)
        server.cached_shards = lambda: list((tmp_path / "cache").rglob("*.safetensors"))
        yield server


def on_each_disk(hub, run, *read):
    """Gives each answer. With room, nothing is fetched twice; without, the disk is smaller than what is `read`."""
    whole = size_of(*read)
    headers = 2**17 * sum(1 + len(list(folder.glob("*.safetensors"))) for folder in read)  # and the small files
    for name, hub.disk.size in {"large": 10 * whole, "small": int(0.9 * whole)}.items():
        hub.sent.clear()
        yield name, (result := run(name))
        assert result.bytes_read == sum(hub.sent) and (name == "small" or sum(hub.sent) < whole + headers)
        assert not hub.cached_shards() and hub.disk.used == 0 and len(hub.sent) < 400


def test_fix(hub, models, tmp_path):
    local = workbench.fix(models.broken, "out/local", reference=models.bf16, **QUICK)
    expected = files_of(tmp_path / "out/local")
    assert local.ok and local.fixes and "modeling.py" in expected
    untouched = {raw for name, raw in files_of(models.broken).items() if name.endswith(".safetensors")}
    assert 0 < len(untouched & set(expected.values())) < len(untouched)

    def run(name):
        return workbench.fix("org/broken", f"out/{name}", reference="org/bf16", **QUICK)

    for name, result in on_each_disk(hub, run, models.broken, models.bf16):
        assert figures(result) == figures(local) and files_of(tmp_path / "out" / name) == expected


def test_plan(hub, models, tmp_path):
    plan = partial(workbench.plan, extra="20%", scheme="channel", **QUICK, prompts=["One, two, three.", "A cat sat."])
    local = plan(models.fp8, models.bf16, out="out/local")
    assert local.fixes
    for name, result in on_each_disk(
        hub, lambda name: plan("org/fp8", "org/bf16", out=f"out/{name}"), models.fp8, models.bf16
    ):
        assert (figures(result), result.alternatives) == (figures(local), local.alternatives)
        assert files_of(tmp_path / "out" / name) == files_of(tmp_path / "out/local")


def test_a_server(hub, models):
    with mocked(models.fp8) as server:
        compare = partial(workbench.compare, server=server.url, **QUICK | {"tokens": 48}, gpu="h100", launch=TRITON)
        local = compare(models.fp8)
        assert local.server.agrees
        for _, result in on_each_disk(hub, lambda _: compare("org/fp8"), models.fp8):
            assert (figures(result), result.server.by_token) == (figures(local), local.server.by_token)


def test_the_dashboard_is_cancelled_within_a_fetch_and_then_measures_and_exports(hub, models, tmp_path, monkeypatch):
    def fixed(board, out):
        board.fixes.folder.value = out
        return board.press(board.fixes.apply).press(board.fixes.export).result

    def cancel_once(worker, task, done, total):
        if task.startswith("Downloading layer"):
            monkeypatch.setattr(Worker, "_progress", report)
            worker.cancel()
        report(worker, task, done, total)

    local, report = fixed(Board(models.broken, models.bf16), "out/local"), Worker._progress
    monkeypatch.setattr(Worker, "_progress", cancel_once)
    hub.disk.size = int(0.9 * size_of(models.broken, models.bf16))
    board = Board("org/broken", "org/bf16").settled()
    assert "Cancelled. The weights have not been measured." in board.text
    assert sum(hub.sent) < 0.8 * size_of(models.broken, models.bf16)
    assert figures(fixed(board.press(board.start.resume), "out/hub")) == figures(local) and local.fixes
    assert files_of(tmp_path / "out/hub") == files_of(tmp_path / "out/local") and not hub.cached_shards()
    assert hub.disk.used > 0
    board.start.state.reset()
    assert hub.disk.used == 0


def test_quantize_generate_and_sync(hub, models, tmp_path):
    hub.disk.size = size_of(models.fp8) // 2
    answers = []
    for name, (fp8, bf16) in {"local": (models.fp8, models.bf16), "hub": ("org/fp8", "org/bf16")}.items():
        workbench.quantize(bf16, f"out/{name}")
        made = workbench.generate(fp8, "Hello", max_tokens=2, engine="rules", device="cpu")
        answers.append((files_of(tmp_path / "out" / name), made, figures(workbench.sync(fp8, bf16, **QUICK))))
    assert answers[0] == answers[1] and not hub.cached_shards()


def test_generation_is_cancelled_within_its_first_token(hub, models):
    steps = []

    def cancel(task, done, total):
        steps.extend([done] if task == "Generating" else [])
        if len(steps) == 2:
            raise Cancelled

    with pytest.raises(Cancelled):
        workbench.generate("org/fp8", "Hello", engine="rules", device="cpu", progress=cancel)
    assert steps == [0, 0]


def test_mismatch(hub, models):
    ids = list(range(10, 34))
    rows = [{"prompt_ids": ids[:8], "response_ids": ids[8:], "rollout_logprobs": [-1.0] * 16}]
    hub.disk.size = size_of(models.bf16) * 3 // 4
    local, streamed = (
        workbench.mismatch(*pair, rows, engine="rules", device="cpu")
        for pair in ((models.fp8, models.bf16), ("org/fp8", "org/bf16"))
    )
    assert local.mismatch and (streamed.mismatch, problems(streamed)) == (local.mismatch, problems(local))
    assert not hub.cached_shards()


def test_an_engine_that_trace_starts_gets_whole_files(hub, models):
    with pytest.raises(workbench.WorkbenchError, match="starts a real engine"):
        workbench.trace("org/fp8", launch="vllm serve org/fp8", engine="rules")
    assert sum(shard.stat().st_size for shard in hub.cached_shards()) == size_of(models.fp8)


def test_an_interrupted_sync_is_not_resumed_as_a_comparison_of_the_served_model(hub):
    def interrupt(task, done, total):
        if (task, done) == ("Comparing layers", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        workbench.sync("org/broken", "org/bf16", **QUICK, progress=interrupt)
    result = workbench.compare("org/broken", "org/bf16", **QUICK)
    assert result.errors and not any("resumed" in note for note in result.notes)


@pytest.mark.parametrize("command", ["fix", "plan"])
def test_an_export_that_cannot_fit_is_refused_before_the_weights_are_fetched(hub, models, command):
    hub.disk.size = size_of(models.fp8) // 2
    with pytest.raises(workbench.WorkbenchError, match=r"of free space, and an export of org/fp8 takes"):
        getattr(workbench, command)("org/fp8", reference="org/bf16", out="new/folder", **QUICK)
    assert hub.disk.peak == 0 and sum(hub.sent) < size_of(models.fp8)


def test_shards_in_the_hubs_cache_are_read_from_there(hub, models, tmp_path):
    from huggingface_hub import hf_hub_download

    *cached, last = sorted(models.fp8.glob("*.safetensors"))
    for shard in cached:
        hf_hub_download("org/fp8", shard.name)
    checkpoint = open_checkpoint("org/fp8")
    hub.sent.clear()
    writer.write_checkpoint(checkpoint, tmp_path / "out/copy")
    assert files_of(tmp_path / "out/copy") == files_of(models.fp8)
    assert last.stat().st_size <= sum(hub.sent) < last.stat().st_size + 1000


def test_all_of_a_tokenizers_files_can_be_read(hub, models, tmp_path):
    hub.others["bf16"] = reference = shutil.copytree(models.bf16, tmp_path / "reference")
    (reference / "special_tokens_map.json").write_text("{}")
    assert open_checkpoint("org/bf16").read_file("special_tokens_map.json") == b"{}"


@pytest.fixture
def pushed(models, tmp_path):
    """Another commit, with other scales and another config."""
    folder = shutil.copytree(models.broken, tmp_path / "pushed")
    (folder / "config.json").write_text(json.dumps(open_checkpoint(folder).config | {"pushed": True}))
    return folder


def same(first, second):
    values = ({name: read_bytes(tensor) for name, tensor in one.tensors.items()} for one in (first, second))
    return first.config == second.config and next(values) == next(values)


def test_a_push_while_a_model_is_opened_mixes_no_commits(hub, models, pushed):
    hub.pushed = pushed
    first, second = open_checkpoint("org/fp8"), open_checkpoint("org/fp8")
    assert first.commit == COMMIT and same(first, open_checkpoint(models.fp8))
    assert second.commit != COMMIT and same(second, open_checkpoint(pushed))


def test_the_dashboard_measures_the_commit_that_it_audited(hub, models, pushed):
    hub.pushed = pushed
    board = Board("org/fp8").settled()
    board.press(board.start.resume)
    assert board.result.layers and same(board.start.state.session.original, open_checkpoint(models.fp8))


def test_a_hub_that_fails_while_a_fix_is_tried_ends_the_run(hub, monkeypatch):
    def failing(*arguments):
        tensors = open_checkpoint("org/bf16").tensors
        hub.cut, hub.most_cuts = "safetensors", 100
        try:
            read_bytes(max(tensors.values(), key=lambda tensor: tensor.offset))
        finally:
            hub.cut = ""

    monkeypatch.setattr("workbench.fixes.search.apply_fix", failing)
    with pytest.raises(workbench.WorkbenchError, match="broke off"):
        workbench.fix("org/broken", out="out/fixed", reference="org/bf16", **QUICK)
