"""Runs jobs one at a time, off the kernel's thread, so that the page stays alive and Cancel is heard."""

import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar

from workbench.errors import WorkbenchError
from workbench.isolation import isolated
from workbench.progress import Cancelled, Progress

Job = Callable[[Progress], object]
Value = TypeVar("Value")
TICK_SECONDS = 0.15


@dataclass(frozen=True)
class Failure:
    task: str  # the title of the job
    message: str
    trace: str = ""  # only for a bug of ours


class Worker:
    def __init__(self, on_progress: Callable[[], None], on_change: Callable[[], None]) -> None:
        self.step = ("", 0, 0)
        self.failure: Failure | None = None
        self.busy = False
        self.cancelled = False
        self.beside: Worker | None = None  # for jobs that need not wait. It is cancelled and awaited with this one
        self._on_progress, self._on_change = on_progress, on_change
        self._waiting: dict[str, Job] = {}
        self._reported = 0.0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, title: str, job: Job) -> None:
        """Only when idle: the second half of a double click arrives before its button is disabled."""
        if not self.busy:
            self.submit(title, job)

    def is_waiting(self, title: str) -> bool:
        return title in self._waiting

    def submit(self, title: str, job: Job) -> None:
        """A job takes the place of a waiting one with the same title, so only the last of many clicks is answered."""
        with self._lock:
            self._waiting[title] = job
            if not self.busy:
                self.busy, self.cancelled, self.failure, self.step = True, False, None, (title, 0, 0)
                self._thread = threading.Thread(target=self._work, name="fp8-workbench", daemon=True)
                self._thread.start()
        self._on_change()

    def cancel(self) -> None:
        with self._lock:
            self._waiting.clear()
            self.cancelled = self.busy
        if self.beside:
            self.beside.cancel()
        self._on_progress()

    def wait(self, timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while (thread := self._thread) and thread.is_alive():
            thread.join(None if deadline is None else deadline - time.monotonic())
            if deadline is not None and time.monotonic() >= deadline:
                return not self.busy
        return not self.beside or self.beside.wait(None if deadline is None else max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while True:
            with self._lock:
                title = next(iter(self._waiting), None)
                if title is None:
                    self.busy = False
                    break
                job, self.cancelled, self.step = self._waiting.pop(title), False, (title, 0, 0)
            self._guarded(title, job)
        self._guarded("", lambda progress: None)  # draws the idle state

    def _guarded(self, title: str, job: Job) -> None:
        try:
            self._on_change()
            isolated(job)(self._progress)
        except Cancelled:
            pass
        except (WorkbenchError, OSError) as error:
            self.failure = Failure(title, str(error))
        except Exception as error:
            blame = "This is a bug in fp8-workbench, not a finding about the checkpoint"
            self.failure = Failure(title, f"{blame}: {type(error).__name__}: {error}", traceback.format_exc())
        self._on_progress()

    def _progress(self, task: str, done: int, total: int) -> None:
        if self.cancelled:
            raise Cancelled
        last, self.step = self.step, (task, done, total)
        if task != last[0] or time.monotonic() - self._reported > TICK_SECONDS:
            self._reported = time.monotonic()
            self._on_progress()


def abandonable(task: str, call: Callable[[], Value], progress: Progress) -> Value:
    """For a call that reports no progress, such as a download. Cancel stops the waiting, and the call runs out."""
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    progress(task, 0, 0)
    threading.Thread(target=run, daemon=True).start()
    while not wait([future], TICK_SECONDS).done:
        progress(task, 0, 0)
    return future.result()
