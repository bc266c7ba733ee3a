"""Where the dashboard writes: always into a new folder."""

import hashlib
import itertools
import json
import os
import re

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.writer import check_destination
from workbench.engines.installs import home
from workbench.fixes.plan import PLAN_FILE, Fix, plan_document
from workbench.paths import located, real_path, user_path
from workbench.views.privacy import shareable
from workbench.views.result import Result


def unused_name(wanted: str) -> str:
    stem = re.sub(r"(-\d{1,2})?/*$", "", wanted, count=1)
    names = itertools.chain([wanted], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(located(name)))


def write_report(result: Result, out: str, *sources: Checkpoint | None) -> None:
    folder = real_path(user_path(out))
    check_destination(folder, *sources)
    files = {"report.html": result.to_html(), "summary.md": result.to_markdown()}
    files["result.json"] = shareable(result).to_json()  # the whole folder is for attaching
    if result.fixes:
        files[PLAN_FILE] = json.dumps(plan_document([applied.fix for applied in result.fixes]), indent=1)
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")


def saved_plan(fixes: list[Fix]) -> str:
    """Under a name that follows from its content, so that code which names it always gets these very fixes."""
    text = json.dumps(plan_document(fixes), indent=1)
    path = home() / "plans" / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)
