"""The Python that does what was clicked, with the public API alone. Whatever the user typed goes in by `repr`."""

import os
from dataclasses import fields

from workbench.jobs.options import Options
from workbench.views.dashboard.state import DashboardState

LOADING = ("engine", "gpu", "launch")
GENERATING = (*LOADING, "device", "memory")
MEASURING = (*GENERATING, "prompts", "tokens")


def script(state: DashboardState, *lines: str) -> str:
    """In `lines`, `model` is the checkpoint as it stands on the page, and `opened` is the one that was opened."""
    subject, stage = state.subject, state.stage
    if subject is None or stage is None:
        return ""
    start = ["import workbench", "", f"model = {subject.model!r}", f"reference = {subject.reference!r}"]
    if stage.plan_file:
        reference = "" if state.session and state.session.recording else ", reference=reference"
        settings = keywords(subject.options, (*MEASURING, "tp"))
        start = [
            "import tempfile",
            "",
            *start,
            "",
            "# The fixes that were applied, written to a new folder.",
            "opened, model = model, tempfile.mkdtemp(prefix='fp8-fixed-', dir='.') + '/model'",
            f"fixed = workbench.fix(opened, model{reference}, plan={stage.plan_file!r}{settings})",
        ]
    return "\n".join([*start, "", *lines]).rstrip()


def diagnosing(state: DashboardState) -> str:
    """The line that gives `result`."""
    if state.subject is None or state.stage is None:
        return ""
    options, server = state.subject.options, state.stage.result.server
    if not state.measures:
        return f"result = workbench.audit(model{keywords(options, (*LOADING, 'tp'))})"
    asked = f", server={server.url!r}" if server else ""
    return f"result = workbench.compare(model, reference{asked}{keywords(options, (*MEASURING, 'tp'))})"


def keywords(options: Options, names: tuple[str, ...]) -> str:
    given = {
        f.name: value for f in fields(options) if f.name in names and (value := getattr(options, f.name)) != f.default
    }
    plain = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    return "".join(f", {name}={value!r}" for name, value in plain.items())
