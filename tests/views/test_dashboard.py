"""The dashboard's behaviour, through its widgets and with no browser."""

import json
import shlex
import shutil
import subprocess
import sys
import threading

import ipywidgets
import pytest

import workbench
from tests.faults import FAULTS, expert
from tests.models import edited, tensors_of
from tests.needs import sglang, vllm
from tests.views.board import Board
from tests.views.lab_server import PATIENCE
from workbench.fixes.plan import Fix
from workbench.jobs.session import Session
from workbench.options import DEFAULT_TOKENS
from workbench.progress import silent

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def held(monkeypatch):
    return hold_next_comparison(monkeypatch)


def hold_next_comparison(monkeypatch):
    """Keeps it reporting progress until it is cancelled."""
    reached, compare = threading.Event(), Session.compare

    def hold(session, progress, server):
        reached.set()
        monkeypatch.setattr(Session, "compare", compare)
        for _ in range(PATIENCE * 100):
            progress("Comparing", 1, 4)
            threading.Event().wait(0.01)

    monkeypatch.setattr(Session, "compare", hold)
    return reached


def test_the_audit_shows_while_the_numerics_run_and_cancel_keeps_it(broken, demo_bf16, held):
    board = Board(broken, demo_bf16)
    assert held.wait(PATIENCE)
    assert "3 routers are stored as BF16" in board.text and "headers only so far" in board.text
    assert board.start.diagnose.disabled and board.fixes.apply.disabled
    board.start.cancel.click()
    assert "Cancelled. The weights have not been measured." in board.settled().text
    assert not board.result.layers

    fixed = board.press(board.fixes.apply).result
    assert fixed.ok and not fixed.layers and "Nothing is left" not in board.text
    assert len(board.press(board.start.resume).result.layers) == 3
    assert "Nothing is left to fix" in board.text


def test_fixes_whose_measurement_was_cancelled_are_not_proven(demo_fp8, demo_bf16, tmp_path, monkeypatch):
    def plant(*given):
        for name in ("scales_doubled", "gate_and_up_swapped"):
            FAULTS[name].plant(*given)

    board = Board(edited(demo_fp8, tmp_path / "model", plant), demo_bf16).settled()
    for choice in board.fixes.choices:
        choice.tick.value = choice.applied.fix.action == "swap-gate-up"
    reached = hold_next_comparison(monkeypatch)
    board.fixes.apply.click()
    assert reached.wait(PATIENCE)
    board.start.cancel.click()
    board.press(board.fixes.export).press(board.report.save)
    assert board.result.status == workbench.load_result("fp8-report/result.json").status == "undecided"
    assert "Fixed" not in board.text + (tmp_path / "fp8-report/summary.md").read_text()
    assert "Nothing is left" not in board.text and "not proven Wrote fp8-fixed." in board.text
    assert not board.page.select(".verdict[data-tone=ok]") and "compare(" in board.python(board.findings)
    assert [found.code for found in board.press(board.start.resume).result.errors] == ["scale-gain"]


@pytest.mark.parametrize(
    "mistake", [{}, {"gpu": "A10"}, {"model": ""}, {"launch": "vllm serve 'm --api-key sk-secret"}]
)
def test_a_key_is_never_in_widget_state(demo_fp8, mended, monkeypatch, mistake):
    synced, send = [], ipywidgets.Widget._send
    monkeypatch.setattr(
        ipywidgets.Widget,
        "_send",
        lambda widget, message, buffers=None: (synced.append(message.get("state")), send(widget, message, buffers)),
    )
    monkeypatch.setattr("workbench.views.dashboard.state.connect", lambda url, _, options: (None, options))
    url, line = "http://me:sk-secret@127.0.0.1:8000/v1?key=sk-secret", "vllm serve m --api-key sk-secret"
    board = Board(mended, server=url, launch=line)
    for name, value in ({"model": str(demo_fp8), "launch": line} | mistake).items():
        getattr(board.start, name).value = value
    assert bool(board.press(board.start.diagnose).page.find(role="alert")) == bool(mistake)
    state = ipywidgets.Widget.get_manager_state(widgets=board.widgets())
    assert "Launch line" in str(state) and "sk-secret" not in str([state, synced])
    assert board.start.server.value == "http://127.0.0.1:8000/v1"
    assert "launch" in mistake or "sk-secret" not in board.start.launch.value


def test_an_sglang_launch_line_is_followed(demo_fp8):
    sglang()
    board = Board(demo_fp8, engine="auto", launch="python -m sglang.launch_server --model-path m --port 30000")
    assert (board.result.engine.name, board.result.status) == ("sglang", "sound")


def test_launch_lines_name_the_fixed_model_and_no_older_export(broken, tmp_path):
    def named():
        lines = [cell.launch for cell in board.dashboard._state.stage.checks["matrix"].result.matrix]
        (name,) = {shlex.split(line)[2] for line in (*lines, board.result.deployment.launch)}
        return name

    shutil.copytree(broken, tmp_path / "fp8-fixed")
    board = Board(broken)
    board.press(board.fixes.apply).press(board.deployments.check)
    assert not (tmp_path / named()).exists() and board.result.model == str(broken)
    board.fixes.folder.value = "my export"
    board.press(board.fixes.export)
    assert named() == "my export" and "unsaved" not in board.text
    board.press(board.deployments.check)
    assert named() == "my export"


def test_an_export_lists_the_files_that_it_left_out(broken, tmp_path):
    model = shutil.copytree(broken, tmp_path / "model")
    (model / ".env").write_text("KEY=1")
    board = Board(model)
    board.press(board.fixes.apply).press(board.fixes.export)
    assert ".env" in board.fixes._written.html and ".env" in str(board.result.notes)


def test_a_relative_path_means_one_folder_in_every_field(broken, tmp_path, monkeypatch):
    started = tmp_path / "started"
    shutil.copytree(broken, started / "fp8-fixed")
    monkeypatch.setenv("FP8_WORKBENCH_STARTED_IN", str(started))
    board = Board("fp8-fixed")
    board.press(board.fixes.apply)
    offered, board.fixes.folder.value = board.fixes.folder.value, "fp8-fixed"
    assert "already exists" in board.press(board.fixes.export).page.find(role="alert").get_text()
    board.fixes.folder.value = board.start.model.value = offered
    board.press(board.fixes.export).press(board.report.save).press(board.start.diagnose)
    assert (board.result.model, board.result.status) == (str(started / offered), "sound")
    assert (started / "fp8-report/report.html").exists() and list(tmp_path.iterdir()) == [started]


def test_the_real_engine_fills_in_behind_the_rules(broken, monkeypatch):
    seen, audit = [], Session.audit
    ready = threading.Event()

    def note_what_is_shown(session, **given):
        ready.wait(PATIENCE)
        seen.append(board.dashboard.result.engine.basis)
        return audit(session, **given)

    monkeypatch.setattr(Session, "audit", note_what_is_shown)
    monkeypatch.setattr(Session, "suggestions", lambda *_: [])  # each suggestion would be one more question for vLLM
    board = Board(broken, engine=str(vllm()))
    ready.set()
    assert board.result.engine.basis == "observed" and seen == ["predicted"]
    assert board.result.errors[0].code == "unquantized-in-fp8-module"


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("model", "", "Enter a model's folder"),
        ("model", "~nobody-here/x y", "no such folder"),
        ("reference", "no where", "no such folder"),
        ("device", "abacus", "'abacus' is not supported"),
        ("engine", "no such engine", "no such engine"),
    ],
)
def test_a_mistake_shows_in_words_and_can_be_put_right(demo_fp8, mended, field, value, words):
    board = Board(mended)
    board.start.model.value = str(demo_fp8)
    entry = getattr(board.start, field)
    right, entry.value = entry.value, value
    alert = board.press(board.start.diagnose).page.find(role="alert").get_text()
    assert words in alert and "Traceback" not in alert
    with pytest.raises(workbench.WorkbenchError):
        board.dashboard.wait()
    entry.value = right
    assert board.press(board.start.diagnose).result.ok and not board.page.find(role="alert")


def test_a_bug_of_ours_is_not_blamed_on_the_checkpoint(broken, monkeypatch):
    monkeypatch.setattr(Session, "compare", lambda *_: 1 / 0)
    text = Board(broken).settled().text
    assert "a bug in fp8-workbench" in text and "ZeroDivisionError" in text and "3 routers" in text


def test_rival_fixes_untick_each_other_and_undo_restores_the_result(broken, demo_bf16):
    board = Board(broken, demo_bf16)
    before = board.result
    config_only, quantize = board.fixes.choices
    assert config_only.tick.value and "+ config ignored_layers" in board.text
    quantize.tick.value = True
    assert not config_only.tick.value
    after = board.press(board.fixes.apply).result
    assert after.ok and [applied.fix for applied in after.fixes] == [quantize.applied.fix]
    assert board.press(board.fixes.undo).result == before


def test_the_python_shown_writes_the_same_checkpoint_whatever_was_typed(demo_fp8, demo_bf16, tmp_path, capsys):
    model = edited(demo_fp8, tmp_path / "it's \"<b>\\n{x}", FAULTS["gate_and_up_swapped"].plant)
    board = Board(model, demo_bf16).settled()
    board.fixes.prompt.value = prompt = '\'); raise SystemExit # \\ <i>"""'
    board.press(board.fixes.ask).press(board.fixes.apply).press(board.fixes.export)
    assert [(made.label, made.prompt) for made in board.result.generations] == [
        (label, prompt) for label in ("reference", "broken", "fixed")
    ]
    exec(board.python(board.fixes), ran := {})
    assert capsys.readouterr().out == "".join(f"{made.text}\n" for made in board.result.generations[1:])
    clicked, replayed = tensors_of(tmp_path / "fp8-fixed"), tensors_of(tmp_path / ran["model"])
    assert ran["fixed"].ok and clicked.keys() == replayed.keys()
    assert all(tensor.float().equal(replayed[name].float()) for name, tensor in clicked.items())


def test_a_click_on_the_map_or_a_plot_inspects_the_matrix_at_fault(demo_fp8, demo_bf16, tmp_path):
    board = Board(edited(demo_fp8, tmp_path / "model", FAULTS["scales_doubled"].plant), demo_bf16).settled()
    label = board.page.select_one(".module-details > :not([hidden]) [data-inspect]")["data-inspect"]
    for picked in ({"label": label}, {"layer": 1}, {"layer": 1, "expert": 4}):
        board.dashboard._inspect({"layer": 0, "expert": 2})
        assert "layers.0.mlp.experts.2." in board.settled().page.select_one(".inspected").get_text()
        board.dashboard._inspect(picked)
        assert f"{expert(4, 'down')} ✕ error" in board.settled().text and "Worst tokens" in board.text


def test_nothing_is_exported_over_a_folder_or_into_the_checkpoint(broken, tmp_path):
    model = shutil.copytree(broken, tmp_path / "model")
    board, files = Board(model), sorted(model.iterdir())
    board.press(board.fixes.apply)
    for panel, button in ((board.fixes, board.fixes.export), (board.report, board.report.save)):
        for folder, words in ((model, "already exists"), (model / "new", "inside the source")):
            panel.folder.value = str(folder)
            assert words in board.press(button).page.find(role="alert").get_text()
    assert sorted(model.iterdir()) == files


def test_the_sync_tab_tells_senders_apart_and_reports_on_them(tmp_path, demo_fp8):
    board = Board()
    board.press(board.fixes.apply)
    board.sync.sender.value = "workbench"
    assert "sync-skips-tensor" not in board.press(board.sync.check).text and "What arrives" in board.text
    board.sync.sender.value = "verl-0.9.0"
    assert "sync-skips-tensor" in board.press(board.sync.check).text
    board.report.about.value = "the sync check"
    board.press(board.report.save)
    assert workbench.load_result("fp8-report/result.json").errors[0].code == "sync-skips-tensor"

    exec(board.python(board.sync), ran := {})
    assert [found.code for found in ran["result"].errors] == ["sync-skips-tensor"]

    board.sync.sender.value, board.sync.trainer_fp8.value = "verl-0.9.1", str(demo_fp8)  # it crashes, so nothing is run
    assert "What both sides hold alike" in board.press(board.sync.check).text
    assert "trainer_fp8=" in board.python(board.sync)


def test_a_saved_result_opens_with_no_model_at_hand(broken, demo_bf16, tmp_path):
    model = shutil.copytree(broken, tmp_path / "model")
    result = workbench.compare(model, demo_bf16, tokens=64, engine="rules")
    (tmp_path / "saved.json").write_text(result.to_json())
    shutil.rmtree(model)
    board = Board("saved.json")
    assert json.loads(board.result.to_json()) == json.loads(result.to_json())
    assert "This is a saved result" in board.text and board.page.select(".plot") and board.page.select(".cell")
    assert not board.page.select("[data-inspect]") and board.fixes.apply not in board.shown()


def test_every_file_of_a_saved_report_is_free_of_the_home_path(broken, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    board = Board(shutil.copytree(broken, tmp_path / "model"))
    board.press(board.report.save).press(board.report.save)
    for name in ("report.html", "summary.md", "result.json"):
        text = (tmp_path / "fp8-report-2" / name).read_text()
        assert "~/model" in text and str(tmp_path) not in text


def test_a_recording_stands_in_for_the_reference(demo_fp8, demo_bf16):
    workbench.record(demo_bf16, "reference.kl", tokens=64)
    board = Board(demo_fp8, "reference.kl")
    assert board.result.output.kl > 0 and "KL from the reference" in board.text
    assert not board.page.select("[aria-label='Worst weight']")


def test_the_python_on_every_tab_runs_one_after_another(broken, demo_bf16, demo_fp8):
    board = Board(broken, demo_bf16, tokens=512)
    board.press(board.fixes.apply).press(board.inspector.inspect)
    board.diff.old.value = str(demo_fp8)
    checks = {"deployments": "matrix", "diff": "diff", "plan": "plan", "sync": "sync"}
    for name in checks:
        board.press(getattr(board, name).check)
    for name, panel in board.dashboard._panels.items():
        if name == "Trace":  # it needs an engine's tensors: see test_trace.py
            continue
        exec(board.python(panel), ran := {})
        if name == "Inspector":
            shown = board.dashboard._state.stage.inspection[1]
            assert ran["loaded"].inspect(shown.name, tokens=ran["tokens"]).input == shown.input
            assert ran["seen"].input.amax(0).tolist() == shown.input.high and ran["weight"].shape == shown.weight.shape
        elif name.lower() in checks:
            shown = board.dashboard._state.stage.checks[checks[name.lower()]].result
            assert (ran["result"].verdict, ran["result"].output) == (shown.verdict, shown.output)
        else:
            assert ran.get("result", ran["fixed"]).output == board.result.output
    board.deployments.pick({"deployment": 3})
    exec(board.settled().python(board.deployments), ran := {})
    assert ran["result"].deployment.tp == 8 and not ran["result"].ok


def test_a_long_plan_is_never_taken_from_another_models_export(demo_fp8, demo_bf16, broken, tmp_path):
    def invert(tensors, _):
        tensors.update({name: 1 / tensor for name, tensor in tensors.items() if name.endswith("scale_inv")})

    first = Board(broken)
    first.press(first.fixes.apply).press(first.fixes.export)
    board = Board(edited(demo_fp8, tmp_path / "inverted", invert), demo_bf16)
    exec(board.press(board.fixes.apply).python(board.fixes), ran := {})
    assert ran["fixed"].status == "sound" and [one.fix.action for one in ran["fixed"].fixes] == ["invert-scales"]
    with pytest.raises(workbench.WorkbenchError, match="was made for other values"):
        workbench.fix(demo_fp8, tmp_path / "harmed", plan=ran["model"], engine="rules")
    assert not (tmp_path / "harmed").exists()


def test_a_report_reproduces_the_fixes_that_were_ticked_and_no_others(demo_fp8, demo_bf16, tmp_path):
    def plant(*given):
        for name in ("scales_inverted", "gate_and_up_swapped", "list_catches_too_much"):
            FAULTS[name].plant(*given)

    board = Board(edited(demo_fp8, tmp_path / "model", plant), demo_bf16).settled()
    for choice in board.fixes.choices:
        choice.tick.value = choice.applied.fix.action == "swap-gate-up"
    board.press(board.fixes.apply).press(board.sync.check)
    synced = board.dashboard._state.stage.checks["sync"].result
    assert "with 1 fix in memory" in synced.model and synced.fixes == board.result.fixes
    for shown in (board.result, synced):
        for line in shown.reproduce.split(" && "):
            subprocess.run([sys.executable, "-m", "workbench", *shlex.split(line)[1:], "--json", "again.json"])
        assert workbench.load_result("again.json").verdict.replace(" left", "") == shown.verdict.replace(" left", "")


def test_the_demo_has_the_same_figures_in_a_terminal(tmp_path):
    from workbench.jobs.demo import run_demo

    board = Board(tokens=DEFAULT_TOKENS)
    assert board.press(board.fixes.apply).result.output == run_demo(tmp_path / "demo").output


def test_a_plan_is_gone_once_other_fixes_are_applied(demo_fp8, demo_bf16):
    board = Board(demo_fp8, demo_bf16, tokens=512)
    assert board.press(board.plan.check).page.select("[data-plan]")
    board.dashboard._state.apply([Fix("rewrite-ignore-list", "Merge", options={"version": "0.35.0"})], silent)
    assert not board.page.select("[data-plan]")
