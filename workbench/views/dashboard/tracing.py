"""The tab that traces an engine: one that it starts, or one whose tensors are in a folder."""

from dataclasses import replace

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.jobs.command import COMMANDS
from workbench.options import Options
from workbench.paths import located
from workbench.result import JobResult
from workbench.views.dashboard.checking import CheckPanel
from workbench.views.dashboard.state import MODEL, DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import PrivateText, labelled, whole_number
from workbench.views.dashboard.worker import Worker


class Trace(CheckPanel):
    name, title, action = "trace", "Trace", "Trace it"
    question = (
        "Which module does an engine compute wrongly? Give a line to start it with, or a dump. "
        "For one in this notebook: `Workbench(workbench.trace(llm))`."
    )

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        hint = "Your launch line"
        self.launch = labelled(PrivateText, "Engine to start", True, placeholder=hint)
        self.dump = labelled(
            ipywidgets.Text, "Or a dump", True, placeholder="Folder from --save, or an engine's dumper"
        )
        self.layers = labelled(ipywidgets.Text, "Layers to trace", placeholder="all, or 0-3,60")
        tokens = COMMANDS[self.name].parameters["tokens"].default
        self.tokens = labelled(ipywidgets.Text, "Tokens to trace", value=str(tokens))
        super().__init__(state, worker, self.launch, self.dump, self.layers, self.tokens)

    def arguments(self, subject: Subject) -> dict[str, object]:
        line, dump, stage = self.launch.value.strip(), self.dump.value.strip(), self.state.stage
        if bool(line) == bool(dump):
            raise WorkbenchError("Enter either the line that you serve with or a dump's folder.")
        model: object = MODEL
        if stage and self.state.need_session().applied:
            if not stage.out:
                raise WorkbenchError("An engine cannot load fixes that are only in memory. Export them, or undo them.")
            model = stage.out
        return {"model": model} | ({"launch": line} if line else {"dump": located(dump)})

    def in_python(self, name: str, result: JobResult, given: dict[str, object]) -> dict[str, object]:
        """With the line as the engine was started, which has every flag that reached it and no secret."""
        started = "launch" in given and result.traced and result.traced.launch
        return super().in_python(name, result, given) | ({"launch": started} if started else {})

    def options(self, subject: Subject) -> Options:
        """The rules start no engine, and a dump has its own prompts."""
        options, layers = subject.options, self.layers.value.strip()
        options = replace(options, launch=None, layers=None if layers in ("", "all") else layers)
        if self.dump.value.strip():
            return replace(
                options, prompts=None, engine="auto", tokens=COMMANDS[self.name].parameters["tokens"].default
            )
        engines = [choice for choice in options.engine_choices if choice != "rules"]
        return replace(options, engine=engines or "auto", tokens=whole_number(self.tokens, 1))
