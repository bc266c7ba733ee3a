"""Imports vLLM once, then answers each question in a forked child.

vLLM keeps a model's settings in class attributes and environment variables, so a second model in the same process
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
import traceback
from pathlib import Path
from typing import Any

from . import fake_gpu
from .exchange import publish, questions, reporter, summary


def serve(capability: str) -> None:
    for name in [name for name in os.environ if name.startswith("VLLM_")]:  # only the launch line's count
        del os.environ[name]
    fake_gpu.install(json.loads(capability))
    from . import building, loading, post_load  # noqa: F401 (imported here, once, for every child)

    imported_by_child: list[str] = []
    for folder in questions():
        _preload(imported_by_child)
        imported_by_child = _answer_in_child(folder)


def _preload(modules: list[str]) -> None:
    """Import in the parent, so that each fork starts quickly."""
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()


def _answer_in_child(folder: Path) -> list[str]:
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            before = set(sys.modules)
            publish(folder / "answer.json", _answer(folder))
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


def _answer(folder: Path) -> dict[str, Any]:
    from . import building, loading, post_load

    report = reporter(folder)
    gc.disable()  # the child is short-lived, and collecting among its many tensors is slow
    try:
        question = json.loads((folder / "question.json").read_bytes())
        report("building the model", 0, 0)
        os.environ.update(question["variables"])
        build = building.build(folder / "model", question)
        entries = json.loads((folder / "model/model.safetensors").read_bytes()[8:])
        headers = [(name, question["dtypes"][entry["dtype"]], entry["shape"]) for name, entry in entries.items()]
        if build.model is None:
            return build.describe()
        loaded = loading.load(build, headers, report) if question["load"] else {}
        described = build.describe()  # before the next step, which rearranges the parameters
        report("preparing the kernels", 0, 0)
        return {**described, **loaded, "post_load": post_load.process(build)}
    except BaseException as error:
        traceback.print_exc()
        return {"failure": summary(error)}
