"""The Python that does what was clicked, with the public API alone. Whatever the user typed goes in by `repr`."""

import os
from dataclasses import fields
from pprint import pformat

from workbench.fixes.plan import plan_document
from workbench.jobs.options import Options
from workbench.views.dashboard.files import unused_name
from workbench.views.dashboard.state import DashboardState, Stage
from workbench.views.dashboard.subject import Subject

MOST_PLAN_CHARACTERS = 20_000
_PLAN_FILE = "fp8-plan.json"
_WRITE_PLAN = f"Path({_PLAN_FILE!r}).write_text(json.dumps(plan))"
_GENERATE = ("engine", "device", "memory", "gpu", "launch")
_SYNC = (*_GENERATE, "prompts", "tokens")
_COMPARE = (*_SYNC, "tp")


def python_for(state: DashboardState) -> str:
    subject, stage = state.subject, state.stage
    if subject is None or stage is None:
        return ""
    options, lines = subject.options, []
    if stage.measured:
        lines.append(f"result = workbench.compare(model, reference{_keywords(options, _COMPARE)})")
    else:
        lines.append(f"result = workbench.audit(model{_keywords(options, ('engine', 'tp', 'gpu', 'launch'))})")
    lines += _fixing(subject, stage)
    if state.question:
        prompt, length = state.question
        rest = f"{prompt!r}, max_tokens={length}{_keywords(options, _GENERATE)}"
        asked = ["model", "out"] if stage.result.fixes else ["model"]
        lines += ["", *(f"print(workbench.generate({name}, {rest}))" for name in asked)]
    return _script(subject, lines)


def python_for_sync(subject: Subject, stage: Stage, trainer: str, sender: str) -> str:
    served = "out" if stage.result.fixes else "model"
    call = f"synced = workbench.sync({served}, {trainer!r}, {sender!r}{_keywords(subject.options, _SYNC)})"
    return _script(subject, [*_fixing(subject, stage), call])


def _script(subject: Subject, lines: list[str]) -> str:
    imports = ["import json", "from pathlib import Path", ""] if _WRITE_PLAN in lines else []
    sources = [f"model = {subject.model!r}", f"reference = {subject.reference!r}"]
    return "\n".join([*imports, "import workbench", "", *sources, *lines])


def _fixing(subject: Subject, stage: Stage) -> list[str]:
    """Leaves the fixed checkpoint in the folder `out`."""
    if not stage.result.fixes:
        return []
    plan = pformat(plan_document([applied.fix for applied in stage.result.fixes]), width=100, sort_dicts=False)
    lines, source = [f"plan = {plan}", _WRITE_PLAN], _PLAN_FILE
    if len(plan) > MOST_PLAN_CHARACTERS:
        lines = ["# This plan is too long to show. Export writes it into the new folder."]
        source = stage.out or "fp8-fixed"
    keywords = _keywords(subject.options, _COMPARE)
    return [
        "",
        *lines,
        f"out = {unused_name('fp8-replayed')!r}  # must not exist yet",
        f"fixed = workbench.fix(model, out, reference=reference, plan={source!r}{keywords})",
    ]


def _keywords(options: Options, names: tuple[str, ...]) -> str:
    given = {
        f.name: value for f in fields(options) if f.name in names and (value := getattr(options, f.name)) != f.default
    }
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    return "".join(f", {name}={value!r}" for name, value in plain.items())
