"""Where the dashboard writes: always into a new folder."""

import itertools
import os
import re

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.writer import check_destination
from workbench.paths import real_path, user_path
from workbench.views.privacy import shareable
from workbench.views.result import Result


def unused_name(wanted: str) -> str:
    stem = re.sub(r"(-\d{1,2})?/*$", "", wanted, count=1)
    names = itertools.chain([wanted], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(os.path.expanduser(name)))  # noqa: PTH111


def write_report(result: Result, out: str, *sources: Checkpoint | None) -> None:
    folder = real_path(user_path(out))
    check_destination(folder, *sources)
    files = {"report.html": result.to_html(), "summary.md": result.to_markdown()}
    files["result.json"] = shareable(result).to_json()  # the whole folder is for attaching
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
