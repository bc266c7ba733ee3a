"""The Python that does what was clicked, with the public API alone."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from workbench.jobs.command import COMMANDS
from workbench.options import RUNNING, Options
from workbench.views.dashboard.state import MODEL, REFERENCE, Check, DashboardState, Variable

if TYPE_CHECKING:
    from workbench.jobs.loaded.inspecting import ModuleInspection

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


def reporting(state: DashboardState, check: Check | None) -> str:
    """The whole script for the page's report: of a tab's own check, or of the diagnosis with its fixes and answers."""
    if state.subject is None or state.stage is None:
        return ""
    more = {}
    if check:
        code = check.code.removesuffix("\nresult")
        if check.revision and check.revision.applied:
            more["fixes"] = "[*fixed.fixes, *result.fixes]"
    else:
        code, more = script(state, _with_fixes(state) if state.stage.plan_file else diagnosing(state)), _as_shown(state)
    if more:
        fields = "".join(f"    {name}={value},\n" for name, value in more.items())
        code = f"import dataclasses\n{code}\nresult = dataclasses.replace(\n    result,\n{fields})"
    return f"{code}\nhtml, summary = result.to_html(), result.to_markdown()"


def _with_fixes(state: DashboardState) -> str:
    """`fix` takes no recording, so the comparison with one is made apart."""
    if not (state.measures and state.session and state.session.recording):
        return "result = fixed"
    return f"{diagnosing(state)}\nresult = dataclasses.replace(result, command='fix', fixes=fixed.fixes)"


def _as_shown(state: DashboardState) -> dict[str, str]:
    """The fields of the page's result that one command does not fill in, each as Python."""
    subject, stage, session, more = state.subject, state.stage, state.session, {}
    if subject is None or stage is None or session is None:
        return {}
    options = subject.options
    if stage.plan_file and state.measures and session.reference is None:  # `fix` then runs no layer of the original
        more["before"] = COMMANDS["compare"].python(options, model=OPENED, reference=REFERENCE)
    # No command dequantizes a model, which is what speaks for a reference that was not given.
    speakers = {"reference": session.reference and REFERENCE, "broken": OPENED if stage.plan_file else MODEL}
    speakers |= {"fixed": MODEL}
    if state.question and (asked := {m.label: one for m in stage.answers if (one := speakers[m.label])}):
        prompt, length = state.question
        call = COMMANDS["generate"].python(options, model=Variable("one"), prompt=prompt, max_tokens=length)
        more["generations"] = f"[dataclasses.replace({call}, label=label) for label, one in {asked}.items()]"
    return more


def inspecting(state: DashboardState, seen: ModuleInspection, before: bool = False) -> list[str]:
    """The lines that give this module's tensors, and its Inspector."""
    if state.subject is None or state.session is None:
        return []
    options, recording = state.subject.options, state.session.recording
    changed = [name for name in (*RUNNING, "tp") if getattr(options, name) != getattr(Options, name)]
    given = [(OPENED if before else MODEL).name, *([] if recording else [REFERENCE.name])]
    given += [f"{name}={getattr(options, name)!r}" for name in changed]
    lines = [f"loaded = workbench.load_model({', '.join(given)})"]
    lines += [f"weight = loaded.weight({seen.name!r})"] if seen.weight else []
    if not seen.input_of or seen.layers_to_run:
        return [*lines, f"loaded.inspect({seen.name!r}, input=False)"]
    prompts = os.fspath(options.prompts) if isinstance(options.prompts, os.PathLike) else options.prompts
    if recording:
        prompts = recording.tokens.sequences
    lines.append(f"prompts, tokens = {prompts!r}, {recording.tokens.count if recording else options.tokens}")
    if seen.input:
        lines.append(f"seen = loaded.activations(prompts, {seen.input_of!r}, tokens=tokens)[{seen.input_of!r}]")
    return [*lines, f"loaded.inspect({seen.name!r}, prompts, tokens=tokens)"]
