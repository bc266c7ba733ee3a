"""A process in the engine's Python, from the outside: started once, and ended at exit.

Questions and answers are small files. Tensors are too large for a disk, and cross through a socket.
"""

import atexit
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from workbench.checkpoint.parsing import Json
from workbench.engines.installs import Package
from workbench.engines.worker.dependencies import IMPORTED, unchanged
from workbench.engines.worker.tensor_stream import receive_tensors, send_tensors
from workbench.errors import WorkbenchError
from workbench.progress import Progress

SILENCE_SECONDS = 300.0  # importing an engine from a cold disk can take minutes
POLL_SECONDS = 0.02
PROGRESS_SECONDS = 0.2
ENDING_SECONDS = 5.0
_ROOT = Path(__file__).parents[1]
# Our packages are left empty, so that the worker's imports run nothing else of ours and need none of our libraries.
# This is `workbench.py` in the process's folder, where the processes that it spawns find it too.
_PACKAGES = """
import os, sys, types
for parts in ([], ["engines"], ["engines", {engine!a}]):
    package = types.ModuleType(".".join(["workbench", *parts]))
    package.__path__ = [os.path.join({root!a}, *parts)]
    sys.modules[package.__name__] = package
"""
_BOOTSTRAP = """
import importlib, os, sys
engine, job, *arguments = sys.argv[1:]
sys.path.insert(0, os.getcwd())
importlib.import_module(f"workbench.engines.{engine}.worker.{job}").serve(*arguments)
"""


class ProbeError(WorkbenchError):
    """The probe failed, or the process that runs the kernel. That says nothing about the checkpoint."""

    def __init__(self, name: str, cause: str, log: Path | None = None) -> None:
        said = f"{name} failed, which says nothing about the checkpoint: {cause.rstrip('.')}"
        said += f". Its log is {log}" if log else ""
        super().__init__(f"The {said}.")
        self.log, self.cause, self.clause = log, cause, f"the {said}"


class CannotDrive(ProbeError):
    """The engine is there, and the probe did not get it through this model: it raised, crashed or hung."""

    def __init__(self, name: str, cause: str, log: Path, version: str) -> None:
        super().__init__(name, cause, log)
        self.version = version


class EngineProcess:
    def __init__(self, worker: Package, python: Path, job: str, arguments: tuple[str, ...]) -> None:
        """`job` is the module of the engine's `worker` that serves, with these arguments: such as `probe`."""
        self.worker, self.python, self.job, self.arguments = worker, python, job, arguments
        self._name = f"{worker.title} {job}"
        self.silence_seconds = SILENCE_SECONDS
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._folder = Path()
        self._variables: dict[str, str] = {}
        self._keep_log = False
        self._lock = threading.Lock()
        atexit.register(self.close)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def variables(self) -> dict[str, str]:
        """The environment that it has, or that it would be started with."""
        return self._variables if self._runs_as_set_up() else dict(os.environ)

    def ask(self, files: dict[str, bytes], progress: Progress, tensors: dict[str, Any] | None = None) -> Json:
        """Hands over these files, and waits for the answer. With `tensors`, those that come back are its `received`."""
        while not self._lock.acquire(timeout=PROGRESS_SECONDS):
            progress(f"Waiting for {self.worker.title}", 0, 0)
        try:
            if not self._runs_as_set_up() or self._is_outdated():
                self._start()
            with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as name:
                for file, content in files.items():
                    (Path(name) / file).parent.mkdir(exist_ok=True)
                    (Path(name) / file).write_bytes(content)
                self._send(name)
                try:
                    if tensors:
                        self._upload(tensors)
                    answer = self._wait(Path(name), progress)
                except BaseException:
                    self._send("")
                    raise
            if tensors and "failure" not in answer:
                try:
                    with self._stream() as stream:
                        answer["received"] = receive_tensors(stream)
                except OSError as error:
                    raise self.failure(str(error)) from None
        except OSError as error:
            raise ProbeError(self._name, f"{error.filename or self.python}: {error.strerror or error}") from None
        finally:
            self._lock.release()
        if "failure" in answer:
            raise self.failure(answer["failure"])
        return answer

    def failure(self, cause: str) -> ProbeError:
        """A probe's first act is to write down the release that it found."""
        self._keep_log, found = True, self._folder / "version.json"
        if found.exists():
            return CannotDrive(self._name, cause, self._log, json.loads(found.read_bytes()))
        return ProbeError(self._name, cause, self._log)

    def end(self) -> None:
        """Closes it, after a moment in which a process that ignores SIGHUP can clean up after the others."""
        try:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if process := self._process:
                    os.killpg(process.pid, signal.SIGHUP)
                    deadline = time.monotonic() + ENDING_SECONDS
                    while time.monotonic() < deadline:
                        process.poll()
                        os.killpg(process.pid, 0)  # raises once all are gone
                        time.sleep(POLL_SECONDS)
        finally:
            self.close()

    def close(self) -> None:
        process, self._process = self._process, None
        if self._socket:
            self._socket.close()
        if process is None:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with process:  # closes its input and waits for it
            if not self._keep_log:
                shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _log(self) -> Path:
        return self._folder / f"{self.job}.log"

    def _runs_as_set_up(self) -> bool:
        """Whether it is alive, and Python's own variables, such as PYTHONPATH, are still those that it was given."""
        process, names = self._process, (name for name in {*os.environ, *self._variables} if name.startswith("PYTHON"))
        is_alive = process is not None and process.poll() is None
        return is_alive and all(os.environ.get(name) == self._variables.get(name) for name in names)

    def _is_outdated(self) -> bool:
        """It outlives a notebook's cell, and the engine may be edited or upgraded meanwhile."""
        imported = self._folder / IMPORTED
        return imported.exists() and not unchanged(json.loads(imported.read_bytes()))

    def _upload(self, tensors: dict[str, Any]) -> None:
        try:
            with contextlib.suppress(ConnectionError), self._stream() as stream:  # it died, and `_wait` says why
                send_tensors(tensors, stream)
        except TimeoutError:
            raise self.failure(f"it read nothing for {self.silence_seconds:g} seconds") from None

    def _stream(self) -> BufferedIOBase:
        assert self._socket
        return self._socket.makefile("rwb")

    def _start(self) -> None:
        self.close()
        self._folder, self._keep_log = Path(tempfile.mkdtemp(prefix=f"fp8-workbench-{self.job}-")), False
        (self._folder / "workbench.py").write_text(_PACKAGES.format(root=str(_ROOT), engine=self.worker.name))
        command = [str(self.python), "-u", "-c", _BOOTSTRAP, self.worker.name, self.job, *self.arguments]
        self._variables = dict(os.environ)
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(self.silence_seconds)
        far_end.setblocking(True)  # whatever default timeout the caller has set
        try:
            with self._log.open("wb") as log, far_end:
                self._process = subprocess.Popen(
                    command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=self._folder,
                    env=self._variables | {"FP8_WORKBENCH_SOCKET": str(far_end.fileno())},
                    pass_fds=[far_end.fileno()],
                    start_new_session=True,  # so that Ctrl-C cancels the question and keeps the imported engine
                )
        except OSError:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    def _send(self, line: str) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):  # noticed while waiting
                self._process.stdin.write(os.fsencode(line) + b"\n")

    def _wait(self, question: Path, progress: Progress) -> Json:
        answer, news = question / "answer.json", question / "progress"
        state: list[Any] = ["starting", 0, 0]
        changed, reported = time.monotonic(), -PROGRESS_SECONDS
        while not answer.exists():
            now = time.monotonic()
            if now - reported >= PROGRESS_SECONDS:
                if news.exists() and (latest := json.loads(news.read_bytes())) != state:
                    state, changed = latest, now
                progress(f"Asking {self.worker.title}: {state[0]}", state[1], state[2])
                reported = now
            if cause := self._why_lost(now - changed):
                error = self.failure(cause)
                self.close()
                raise error
            time.sleep(POLL_SECONDS)
        return json.loads(answer.read_bytes())

    def _why_lost(self, silent_for: float) -> str:
        status = self._process.poll() if self._process else -signal.SIGKILL
        if status is None:
            hung = silent_for > self.silence_seconds
            return f"it made no progress for {self.silence_seconds:g} seconds and was stopped" if hung else ""
        if status < 0:
            return f"it was killed by signal {-status}"
        last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
        return f"{self.python} ended with status {status}" + (f": {last_words}" if last_words else "")


_PROCESSES: dict[tuple[Package, Path, str, tuple[str, ...]], EngineProcess] = {}


def process_for(worker: Package, python: Path, job: str, *arguments: str) -> EngineProcess:
    # Not resolved: a virtual environment's Python is a link to one that lacks its packages.
    key = worker, python.absolute(), job, arguments
    return _PROCESSES.get(key) or _PROCESSES.setdefault(key, EngineProcess(*key))
