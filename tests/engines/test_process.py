"""A probe that fails, hangs or is killed says nothing about the checkpoint."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest

import workbench
from tests import needs
from tests.engines import tiny
from workbench.engines import choose_engine, probe, process
from workbench.engines.gpus import H100
from workbench.engines.installs import Installed, Package
from workbench.engines.vllm import PACKAGE, worker
from workbench.engines.worker.no_gpu import is_our_failure

probe_process = partial(probe.probe_process, PACKAGE)
HEALTHY = tiny.quantized("qwen3_moe")


@pytest.fixture
def python(newest, tmp_path, monkeypatch):
    """The real vLLM by another path, so with a process of its own, and the only one that `auto` finds."""
    real = needs.vllm(newest)
    (tmp_path / "engine").symlink_to(real.parent.parent)
    python = tmp_path / "engine/bin" / real.name
    monkeypatch.setattr(Package, "installed", lambda _: [Installed(newest, python)])
    yield python
    probe_process(python, H100).close()


def signalling(python, how):
    """As soon as it has found vLLM, which is long before it has imported it."""

    def progress(*_):
        running = probe_process(python, H100)
        if running.pid and Path(psutil.Process(running.pid).cwd(), "version.json").exists():
            running.silence_seconds = 0.5 if how == signal.SIGSTOP else running.silence_seconds
            psutil.Process(running.pid).send_signal(how)

    return progress


def log_named_in(message):
    return Path(re.search(r"Its log is (\S+\.log)", message)[1])


MISHAPS = [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "no progress for 0.5 seconds")]


@pytest.mark.parametrize(("how", "words"), MISHAPS)
def test_a_probe_that_is_lost_leaves_the_run_undecided(python, how, words):
    result = workbench.audit(HEALTHY, engine="vllm", progress=signalling(python, how))
    assert (result.status, result.errors, result.engine.basis) == ("undecided", [], "observed")
    assert words in result.not_checked[0] and log_named_in(result.not_checked[0]).exists()
    assert probe_process(python, H100).pid is None


@pytest.mark.parametrize(("how", "words"), MISHAPS)
def test_auto_falls_back_to_the_rules_and_is_undecided(python, how, words):
    result = workbench.audit(HEALTHY, progress=signalling(python, how))
    assert (result.status, result.engine.basis, result.findings) == ("undecided", "predicted", [])
    assert words in result.not_checked[0] and "the built-in rules answered instead" in result.not_checked[0]
    assert log_named_in(result.not_checked[0]).exists()


def test_a_python_whose_vllm_cannot_be_imported_exits_with_2(demo_fp8, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    command = [sys.executable, "-m", "workbench", "audit", demo_fp8, "--engine", tmp_path / "bare"]
    ran = subprocess.run([*command, "--json", tmp_path / "out.json"], capture_output=True, text=True)
    assert ran.returncode == 2 and not (tmp_path / "out.json").exists()
    assert "says nothing about the checkpoint" in ran.stderr
    assert "PackageNotFoundError" in log_named_in(ran.stderr).read_text()


def shared_probe(version):
    workbench.audit(HEALTHY, engine=version)
    return psutil.Process(probe_process(needs.vllm(version), H100).pid)


def when_building(act):
    def progress(task, *_):
        if not task.endswith("starting"):
            act()

    return progress


@pytest.fixture(scope="module")
def slow():
    return tiny.quantized("qwen3_moe", num_hidden_layers=100)


def test_a_crash_in_one_question_costs_no_restart(newest, slow):
    probe = shared_probe(newest)
    crash = when_building(lambda: [child.kill() for child in probe.children()])
    result = workbench.audit(slow, engine=newest, progress=crash)
    assert result.status == "undecided" and "status -9" in result.not_checked[0]
    assert shared_probe(newest) == probe


def test_cancelling_keeps_the_probe_and_does_not_mix_up_answers(newest, slow):
    def cancel():
        raise KeyboardInterrupt

    probe = shared_probe(newest)
    with pytest.raises(KeyboardInterrupt):
        workbench.audit(slow, engine=newest, progress=when_building(cancel))
    result = workbench.audit(tiny.quantized("llama"), engine=newest)
    assert (result.engine.basis, result.findings) == ("observed", [])
    assert shared_probe(newest) == probe


def test_the_probe_holds_no_connection_and_no_card(newest, slow):
    probe, held = shared_probe(newest), []

    def look():
        for each in (probe, *probe.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                held.append(each.net_connections("inet") + [m for m in each.memory_maps() if "/dev/nvidia" in m.path])

    workbench.audit(slow, engine=newest, progress=when_building(look))
    assert held and not any(held)


def test_the_worker_imports_nothing_of_ours():
    sources = list(Path(process.__file__).parent.glob("**/worker/*.py"))
    ours = re.compile(r"^\s*(from|import) (workbench(?!\.engines\.worker)|\.\.)", re.MULTILINE)
    assert sources and not [source for source in sources if ours.search(source.read_text())]


def test_the_worker_switches_off_usage_reports_and_connections():
    code = """
import json, os, runpy, socket, sys
server = socket.create_server(("127.0.0.1", 0))
runpy.run_path(sys.argv[1])["go_offline"]()
try:
    socket.create_connection(server.getsockname())
except OSError as error:
    print(json.dumps([str(error), os.environ["VLLM_NO_USAGE_STATS"], os.environ["DO_NOT_TRACK"]]))
"""
    offline = Path(worker.__file__).parent / "offline.py"
    said = subprocess.check_output([sys.executable, "-c", code, offline], env={})
    assert json.loads(said) == ["this process opens no connections", "1", "1"]


def test_a_step_after_loading_that_fails_in_the_probe_decides_nothing(newest, monkeypatch):
    ask, failed = (
        process.EngineProcess.ask,
        {"refused": {}, "failed": {"model.layers.0.mlp.experts": "TypeError: meta"}},
    )
    monkeypatch.setattr(process.EngineProcess, "ask", lambda *given: ask(*given) | {"post_load": failed})
    for launch in (None, "-tp 2 --enable-expert-parallel"):
        result = workbench.audit(HEALTHY, engine=newest, launch=launch)
        assert (result.status, result.findings) == ("undecided", []) and "TypeError" in result.not_checked[0]


@pytest.mark.parametrize("flag", ["moe-backend", "linear-backend"])
def test_a_kernel_library_with_no_stand_in_is_not_vllms_refusal(newest, flag):
    report = choose_engine(newest, flags=((flag, "humming"),)).load(HEALTHY)
    assert not report.refusals and "no stand-in" in report.why_unknown


@pytest.mark.parametrize(
    ("file", "code", "ours"),
    [
        ("/x/workbench/engines/worker/loading.py", "{}['key']", True),
        ("/x/workbench/engines/vllm/worker/post_load.py", "None.shape", True),
        ("/x/vllm/models/qwen.py", "(lambda: None)(1)", True),
        ("/x/vllm/models/qwen.py", "import types; types.SimpleNamespace().uuid", True),
        ("/x/vllm/models/qwen.py", "{}['layers.0.stray.weight']", False),
        ("/x/workbench/engines/worker/origins.py", "def __torch_dispatch__(): [][1]\n__torch_dispatch__()", False),
    ],
)
def test_an_error_of_a_stand_in_is_told_from_the_engines(file, code, ours):
    with pytest.raises((LookupError, AttributeError, TypeError)) as raised:
        exec(compile(code, file, "exec"))
    assert is_our_failure(raised.value) == ours


def test_a_model_that_needs_its_own_code_is_not_run_and_not_blamed(newest):
    config = HEALTHY.config | {"architectures": ["HomeMade"], "model_type": "home_made"}
    config["auto_map"] = {"AutoConfig": "configuration.HomeMadeConfig"}
    result = workbench.audit(replace(HEALTHY, config=config), engine=newest)
    assert result.status == "undecided" and "without the model's code" in result.not_checked[0]
