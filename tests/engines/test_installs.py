"""The real uv installs a small wheel named vllm from a local folder. `make tools` installs the official ones."""

import os
import signal
import subprocess
import sys
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import workbench
from tests.engines import tiny
from workbench import WorkbenchError
from workbench.engines import choose_engine
from workbench.engines.installs import Package
from workbench.engines.vllm import PACKAGE

VERSIONS = ("9.2.0", "9.10.0")
choose_python, install_engine, list_engines = PACKAGE.python_for, PACKAGE.install, PACKAGE.installed
COMMAND = [sys.executable, "-m", "workbench", "engine"]


def write_wheel(folder, version, *requires):
    name = folder.name
    info, needs = f"{name}-{version}.dist-info", "".join(f"Requires-Dist: {need}\n" for need in requires)
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """A package index on this machine, which keeps its answers back while `open` is clear."""
    state = SimpleNamespace(asked=threading.Event(), open=threading.Event(), engines=tmp_path / "home/engines")
    state.open.set()
    (wheels := tmp_path / "index/vllm").mkdir(parents=True)
    for version in VERSIONS:
        write_wheel(wheels, version)

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=wheels.parent)

        def send_head(self):
            state.asked.set()
            state.open.wait()
            return super().send_head()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("FP8_WORKBENCH_HOME", str(tmp_path / "home"))
    yield state
    state.open.set()
    server.shutdown()
    server.server_close()


def installed():
    return [engine.version for engine in list_engines() if engine.python != Path(sys.executable)]


def test_an_install_is_isolated_listed_newest_first_and_chosen_by_version():
    tasks = set()
    engines = [install_engine(version, lambda task, *_: tasks.add(task)) for version in VERSIONS]
    assert tasks == {f"Installing vLLM {version}" for version in VERSIONS}
    assert installed() == ["9.10.0", "9.2.0"]
    assert choose_python("v9.2") == choose_python(str(engines[0].python.parent.parent)) == engines[0].python
    code = "import vllm, importlib.util as u; print(vllm.__version__, u.find_spec('torch'))"
    assert subprocess.check_output([engines[0].python, "-c", code], text=True).split() == ["9.2.0", "None"]
    assert f"9.10.0  {engines[1].python}" in subprocess.check_output([*COMMAND, "list"], text=True)


def test_installing_again_fetches_nothing(index):
    first = install_engine("9.2.0")
    index.asked.clear()
    assert install_engine("9.2.0") == install_engine("9.2") == first
    assert not index.asked.is_set()


def test_the_current_interpreter_s_vllm_comes_first(tmp_path, monkeypatch):
    install_engine("9.10.0")
    monkeypatch.syspath_prepend(tmp_path / "index/vllm/vllm-9.2.0-py3-none-any.whl")
    assert list_engines()[0] == ("9.2.0", Path(sys.executable))
    assert choose_python(None) == Path(sys.executable)


def test_with_no_vllm_auto_is_the_rules_and_vllm_fails(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    model = tiny.plain("llama")  # first, since importing transformers asks for versions
    monkeypatch.setattr(metadata, "version", absent)
    assert choose_engine("auto").load(model).basis == "predicted"
    with pytest.raises(WorkbenchError, match="engine install"):
        choose_engine("vllm")


@pytest.mark.parametrize(
    "choice", ["9.9.9", "sglang", "sglang==9.9.9", "tgi", "", "/no/such/python", "~nobody-at-all/python", "a\0b/c"]
)
def test_an_engine_that_is_not_there_is_refused(choice):
    with pytest.raises(WorkbenchError, match="not installed|expected auto"):
        choose_engine(choice)


@pytest.mark.parametrize("version", ["latest", "../9.2.0", "9.2.0 torch", "--help", ""])
def test_only_a_version_can_be_installed(version, index):
    with pytest.raises(WorkbenchError, match="not a vLLM version"):
        install_engine(version)
    assert not index.engines.exists()


def test_a_release_that_does_not_exist_leaves_only_its_log(index):
    with pytest.raises(WorkbenchError, match=r"9\.9\.9 failed.*the log is"):
        install_engine("9.9.9")
    assert not (index.engines / "9.9.9").exists()
    assert "vllm==9.9.9" in (index.engines / "9.9.9.log").read_text()


def interrupt_install(index, how):
    """Returns uv's process."""
    index.open.clear()
    # A shell's background job ignores Ctrl-C, and so would its children.
    with subprocess.Popen(["env", "--default-signal=INT", *COMMAND, "install", "9.2.0"]) as command:
        assert index.asked.wait(120)
        (uv,) = psutil.Process(command.pid).children()
        command.send_signal(how)
    assert command.returncode != 0
    assert installed() == []
    return uv


def test_ctrl_c_stops_uv_and_leaves_nothing(index):
    uv = interrupt_install(index, signal.SIGINT)
    assert not uv.is_running()
    assert not (index.engines / "9.2.0").exists()
    index.open.set()
    assert install_engine("9.2.0").version == "9.2.0"


def test_after_a_kill_the_next_install_waits_for_the_uv_left_behind(index):
    interrupt_install(index, signal.SIGKILL)
    tasks = []

    def progress(task, *_):
        tasks.append(task)
        index.open.set()

    install_engine("9.2.0", progress)
    assert tasks[0].endswith("waiting for another install")
    assert installed() == ["9.2.0"]


def test_another_engine_has_its_own_folder_and_leaves_out_its_kernels(tmp_path):
    write_wheel(tmp_path / "index/sglang", "9.2.0", "vllm==9.10.0", "sgl-kernel", "absent; extra == 'test'")
    said = subprocess.check_output([*COMMAND, "install", "sglang==9.2.0"], text=True)
    assert "--engine sglang==9.2.0" in said and installed() == []
    (found,) = Package("sglang", "", "").installed()
    subprocess.run([found.python, "-c", "import sglang, vllm"], check=True)


def test_a_release_that_cannot_be_driven_is_undecided_and_blames_nothing(demo_fp8):
    install_engine("9.2.0")
    for engine in ("9.2.0", "auto"):
        result = workbench.audit(demo_fp8, engine=engine)
        assert (result.status, result.engine.version) == ("undecided", "9.2.0")
        assert "says nothing about the checkpoint" in result.not_checked[0]
