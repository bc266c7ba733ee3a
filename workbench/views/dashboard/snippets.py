"""The Python that does what was clicked, with the public API alone."""

from workbench.jobs.command import COMMANDS
from workbench.views.dashboard.state import MODEL, REFERENCE, DashboardState, Variable

OPENED = Variable("opened")


def script(state: DashboardState, *lines: str) -> str:
    """In `lines`, `model` is the checkpoint as it stands on the page, and `opened` is the one that was opened."""
    subject, stage = state.subject, state.stage
    if subject is None or stage is None:
        return ""
    start = ["import workbench", "", f"model = {subject.model!r}", f"reference = {subject.reference!r}"]
    if stage.plan_file:
        reference = None if state.session and state.session.recording else REFERENCE
        fix = COMMANDS["fix"].python(
            subject.options, model=OPENED, out=MODEL, reference=reference, plan=stage.plan_file
        )
        start = [
            "import tempfile",
            "",
            *start,
            "",
            "# The fixes that were applied, written to a new folder.",
            "opened, model = model, tempfile.mkdtemp(prefix='fp8-fixed-', dir='.') + '/model'",
            f"fixed = {fix}",
        ]
    return "\n".join([*start, "", *lines]).rstrip()


def diagnosing(state: DashboardState) -> str:
    """The line that gives `result`."""
    if state.subject is None or state.stage is None:
        return ""
    options, server = state.subject.options, state.stage.result.server
    if not state.measures:
        return f"result = {COMMANDS['audit'].python(options, model=MODEL)}"
    call = COMMANDS["compare"].python(options, model=MODEL, reference=REFERENCE, server=server and server.url)
    return f"result = {call}"
