"""How questions come in and answers go out.

A question is a folder, named by a line on standard input. `progress` appears in it meanwhile, and `answer.json` at
the end.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

MAX_MESSAGE = 400
REPORT_SECONDS = 0.2


class Unsupported(Exception):
    """This release cannot be asked about this model."""


def summary(error: BaseException) -> str:
    text = str(error)
    if hasattr(error, "errors"):  # pydantic wraps what an engine's configs raise
        said = ((*map(str, item["loc"][-1:]), item["msg"].removeprefix("Value error, ")) for item in error.errors())
        text = "; ".join(": ".join(parts) for parts in said)
    text = " ".join(text.partition(" The available parameters")[0].split())[:MAX_MESSAGE]
    if isinstance(error, Unsupported):
        return text
    return f"{type(error).__name__}: {text or traceback.extract_tb(error.__traceback__)[-1].line}"


def questions() -> Iterator[Path]:
    with os.fdopen(0, "rb", buffering=0) as lines:  # unbuffered, so that `select` sees a cancelling line
        for line in lines:
            if line.strip() and (folder := Path(os.fsdecode(line.strip()))).is_dir():
                yield folder


def publish(path: Path, content: object) -> None:
    with contextlib.suppress(FileNotFoundError):  # the question was withdrawn
        partial = path.with_suffix(".part")
        partial.write_text(json.dumps(content))
        partial.replace(path)


def reporter(folder: Path) -> Callable[[str, int, int], None]:
    last_report = 0.0

    def report(task: str, done: int, total: int) -> None:
        nonlocal last_report
        if time.monotonic() - last_report > REPORT_SECONDS:
            last_report = time.monotonic()
            publish(folder / "progress", [task, done, total])

    return report
