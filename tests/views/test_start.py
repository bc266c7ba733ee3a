"""Opening a model: cells that are run again, fields in place of flags, and where paths start."""

import threading
from types import SimpleNamespace

import pytest
from bs4 import BeautifulSoup
from IPython.core.events import EventManager, available_events

import workbench
from tests.views.board import Board
from tests.views.lab_server import PATIENCE
from workbench.jobs.command import COMMANDS
from workbench.views.fields import FIELDS
from workbench.views.templating import fragment


@pytest.fixture(scope="module")
def audited(broken):
    return workbench.audit(broken, engine="rules")


@pytest.fixture
def run_cell(monkeypatch):
    """As a kernel does. test_screens.py has a real one."""
    requests = []
    shell = SimpleNamespace(get_parent=lambda: requests[-1])
    shell.events = EventManager(shell, available_events)
    monkeypatch.setattr("workbench.views.dashboard.cells.get_ipython", lambda: shell)

    def run(cell, code):
        requests.append({"metadata": {"cellId": cell}, "header": {"msg_id": str(len(requests))}})
        made = code()
        shell.events.trigger("post_run_cell", None)
        return made

    return run


def test_work_stops_once_no_cell_has_its_dashboard(run_cell, audited):
    workers = []

    def endless(progress):
        while True:
            progress("Comparing", 0, 0)
            threading.Event().wait(0.01)

    def start():
        dashboard = workbench.Workbench(audited)
        dashboard._worker.start("Comparing", endless)
        workers.append(dashboard._worker)
        return dashboard

    def stopped():
        return [worker.cancelled for worker in workers]

    try:
        first, _ = run_cell("a", start), run_cell("b", start)
        run_cell("c", first._repr_mimebundle_)
        run_cell("a", start)
        run_cell("c", first._repr_mimebundle_)
        assert stopped() == [False, False, False]
        run_cell("c", lambda: None)
        assert stopped() == [True, False, False]
        assert run_cell("b", lambda: (start(), stopped()))[1] == [True, True, False, False]  # before a `wait()`
    finally:
        for worker in workers:
            worker.cancel()
            assert worker.wait(PATIENCE)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("--gpu 'A10' is not known.", "GPU 'A10' is not known."),
        ("Raise --memory or lower --tokens.", "Raise memory= or lower Tokens."),
        ("not asked for (`compare --server URL`)", "not asked for (Server)"),
        ("`fp8-workbench engine install V`, then `--engine x`", "fp8-workbench engine install V, then Engines x"),
        ("--launch: --device needs a value.", "Launch line: --device needs a value."),
        ("the effect of `--device ...` and `--gpu-memory-utilization`", None),
        ("Run `fp8-workbench trace m --launch LINE`, or `serve --device cuda`.", None),
    ],
)
def test_our_flags_become_fields_and_commands_stay(message, shown):
    text = BeautifulSoup(fragment("note", message), "html.parser").get_text()
    assert text == (shown or message.replace("`", ""))


def test_the_page_names_fields_that_it_has_and_the_report_keeps_flags(demo_fp8, audited):
    board = Board(audited)
    labels = [getattr(widget, "description", "") for widget in board.widgets()]
    for command, fields in FIELDS.items():
        assert all(any(label.startswith(name) for label in labels) for name in fields.values()), command
        own = {flag.removeprefix("--").replace("-", "_") for flag in fields.keys() - FIELDS[""].keys()}
        assert own <= set(COMMANDS[command or "compare"].parameters)
    verdict = board.page.select_one(".verdict").get_text()
    assert "BF16 reference" in verdict and not any(flag in verdict for flag in FIELDS[""])
    assert "--reference" in audited.to_html()

    board.start.model.value, board.start.gpu.value = str(demo_fp8), "A10"
    assert "GPU 'A10' is not known" in board.press(board.start.diagnose).page.find(role="alert").get_text()
    board.start.gpu.value, board.trace.dump.value = "", "nowhere"
    board.press(board.start.diagnose).press(board.trace.check)
    assert board.page.find(role="alert").select_one(".field-name").get_text() == board.trace.dump.description


def test_a_launch_lines_config_is_looked_for_where_lab_was_started(demo_fp8, audited, tmp_path, monkeypatch):
    (tmp_path / "serve.yaml").write_text("kv-cache-dtype: fp8\n")
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.setenv("FP8_WORKBENCH_STARTED_IN", str(tmp_path))
    board = Board(audited)
    board.start.model.value, board.start.launch.value = str(demo_fp8), "vllm serve m --config serve.yaml"
    assert "KV cache fp8" in str(board.press(board.start.diagnose).result.deployment)
