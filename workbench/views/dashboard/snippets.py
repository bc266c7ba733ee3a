"""The Python that does what was clicked, with the public API alone. Whatever the user typed goes in by `repr`."""

import os
from dataclasses import fields
from pprint import pformat

from workbench.fixes.plan import plan_document
from workbench.jobs.options import Options
from workbench.views.dashboard.bench import Bench
from workbench.views.dashboard.subject import Subject

MOST_PLAN_CHARACTERS = 20_000
_GENERATE = ("engine", "device", "memory")
_SYNC = (*_GENERATE, "prompts", "tokens")
_COMPARE = (*_SYNC, "tp")


def python_for(bench: Bench) -> str:
    subject, stage = bench.subject, bench.stage
    if subject is None or stage is None:
        return ""
    options, fixes = subject.options, [applied.fix for applied in stage.result.fixes]
    lines = ["import workbench", "", f"model = {subject.model!r}", f"reference = {subject.reference!r}"]
    if stage.measured:
        lines.append(f"result = workbench.compare(model, reference{_keywords(options, _COMPARE)})")
    else:
        lines.append(f"result = workbench.audit(model{_keywords(options, ('engine', 'tp'))})")
    asked = ["model"]
    if fixes:
        plan = pformat(plan_document(fixes), width=100, sort_dicts=False)
        if len(plan) > MOST_PLAN_CHARACTERS:
            lines += ["", "# This plan is too long to show. Export writes it into the new folder."]
            source, out = stage.out or "fp8-fixed", "fp8-fixed-again"
        else:
            lines = ["import json", "from pathlib import Path", "", *lines, "", f"plan = {plan}"]
            lines.append("Path('fp8-plan.json').write_text(json.dumps(plan))")
            source, out = "fp8-plan.json", stage.out or "fp8-fixed"
        lines.append(f"out = {out!r}  # must not exist yet")
        lines.append(
            f"fixed = workbench.fix(model, out, reference=reference, plan={source!r}{_keywords(options, _COMPARE)})"
        )
        asked.append("out")
    if bench.question:
        prompt, length = bench.question
        rest = f"{prompt!r}, max_tokens={length}{_keywords(options, _GENERATE)}"
        lines += ["", *(f"print(workbench.generate({name}, {rest}))" for name in asked)]
    return "\n".join(lines)


def python_for_sync(subject: Subject, model: str, trainer: str, sender: str) -> str:
    return f"import workbench\n\nworkbench.sync({model!r}, {trainer!r}, {sender!r}{_keywords(subject.options, _SYNC)})"


def _keywords(options: Options, names: tuple[str, ...]) -> str:
    given = {
        f.name: value for f in fields(options) if f.name in names and (value := getattr(options, f.name)) != f.default
    }
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    return "".join(f", {name}={value!r}" for name, value in plain.items())
