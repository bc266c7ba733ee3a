"""Imports the engine once, then answers each question in a forked child.

An engine keeps a model's settings in class attributes and environment variables, so a second model in the same process
would be built differently. A child also takes its crashes and its memory with it, and can be stopped at once.

A question holds `question.json` and the model's configs and headers. Any further line on standard input cancels it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from .dependencies import IMPORTED, Dependencies
from .exchange import publish, questions, reporter, summary
from .offline import go_offline

Header = tuple[str, str, list[int]]  # name, torch's name for the dtype, shape


class Question(NamedTuple):
    model: Path  # its configs, and a safetensors file with no data
    settings: dict[str, Any]
    headers: list[Header]  # an answer knows a tensor by its position here
    report: Callable[[str, int, int], None]


Answerer = Callable[[Question], dict[str, Any]]


def serve(package: str, prepare: Callable[[list[int]], Answerer], capability: str) -> None:
    """`prepare` imports the engine, as on a card of that capability."""
    read = Dependencies()
    version = metadata.version(package)  # a Python that lacks it ends here
    publish(Path("version.json"), version)
    for name in [name for name in os.environ if name.startswith(f"{package.upper()}_")]:
        del os.environ[name]  # only the launch line's count
    # A real card stays untouched, and a pool of threads would not survive the fork.
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=Path.cwd())  # torch writes code, and imports it
    go_offline()
    try:
        answerer = prepare(json.loads(capability))
    except Exception as error:
        traceback.print_exc()
        publish(Path(IMPORTED), read.stamps())
        for folder in questions():
            publish(folder / "answer.json", {"failure": summary(error)})
        return

    def answer(folder: Path) -> dict[str, Any]:
        return {"version": version, **_answer(folder, answerer), "python": sys.executable, "read": read.stamps()}

    publish(Path(IMPORTED), read.stamps())
    imported_by_child: list[str] = []
    for folder in questions():
        _preload(imported_by_child)
        if imported_by_child:
            publish(Path(IMPORTED), read.stamps())
        imported_by_child = _answer_in_child(folder.resolve(), answer)


def _preload(modules: list[str]) -> None:
    """Import in the parent, so that each fork starts quickly."""
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()


def _answer_in_child(folder: Path, answer: Callable[[Path], dict[str, Any]]) -> list[str]:
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            before = set(sys.modules)
            publish(folder / "answer.json", answer(folder))
            with os.fdopen(writer, "w") as pipe:
                json.dump([name for name in list(sys.modules) if name not in before], pipe)
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        finished = reader in select.select([reader, 0], [], [])[0] or (folder / "answer.json").exists()
        if not finished:
            os.kill(child, signal.SIGKILL)
        imported = pipe.read() if finished else ""
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if finished and status:
        publish(folder / "answer.json", {"failure": f"it was ended with status {status}"})
    return json.loads(imported) if imported.endswith("]") else []


def _answer(folder: Path, answerer: Answerer) -> dict[str, Any]:
    report = reporter(folder)
    gc.disable()  # the child is short-lived, and collecting among its many tensors is slow
    try:
        settings = json.loads((folder / "question.json").read_bytes())
        report("building the model", 0, 0)
        os.environ.update(settings["variables"])
        entries = json.loads((folder / "model/model.safetensors").read_bytes()[8:])
        headers = [(name, settings["dtypes"][entry["dtype"]], entry["shape"]) for name, entry in entries.items()]
        return answerer(Question(folder / "model", settings, headers, report))
    except BaseException as error:
        traceback.print_exc()
        return {"failure": summary(error)}
