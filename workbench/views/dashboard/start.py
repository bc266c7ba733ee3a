"""What to open, how the work is going, and the verdict."""

from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets

from workbench.engines import ENGINES
from workbench.engines.gpus import GPUS
from workbench.engines.server import base_url
from workbench.errors import WorkbenchError
from workbench.options import Options
from workbench.progress import Progress
from workbench.views.dashboard.checking import CheckPanel
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import (
    Outcome,
    Pane,
    Panel,
    PrivateText,
    StyledPane,
    button,
    labelled,
    row,
    set_visible,
    whole_number,
)
from workbench.views.dashboard.worker import Worker
from workbench.views.lab import as_on_the_command_line


class Start(Panel):
    def __init__(self, state: DashboardState, worker: Worker, given: Subject, below: Any) -> None:
        """`below` is the rest of the page, which answers these fields as the verdict does."""
        super().__init__(state, worker)
        self._options = options = given.options
        text, choice = partial(labelled, ipywidgets.Text), partial(labelled, ipywidgets.Combobox)
        self.model = text("Model", True, value=given.model, placeholder="Folder, hub id or saved result")
        self.reference = text(
            "BF16 reference", True, value=given.reference or "", placeholder="Folder, hub id or recording"
        )
        self.server = labelled(
            PrivateText, "Server", True, value=given.server or "", placeholder="The URL of one that serves this model"
        )
        # Left empty for the default, since a browser suggests only the options that match what is typed.
        engines = ", ".join(options.engine_choices) if options.engine_choices != ["auto"] else ""
        self.engine = choice("Engines", True, value=engines, placeholder="auto, or several with commas")
        self.engine.options = ("auto", "rules", *ENGINES, ", ".join(ENGINES))
        self.gpu = choice("GPU", value=options.gpu or "", placeholder="this one, or h100", options=tuple(GPUS))
        self.device = choice("Device", value=options.device or "", placeholder="auto", options=("auto", "cpu", "cuda"))
        self.tokens = text("Tokens", value=str(options.tokens))
        hint = "Paste the line that you serve with. It is only read, never run."
        self.launch = labelled(PrivateText, "Launch line", True, value=options.launch or "", rows=2, placeholder=hint)
        self.diagnose = button("Diagnose", self._open_again, primary=True)
        self.more = ipywidgets.ToggleButton(description="More options")
        self.demo = button("Demo", self.open_demo, tooltip="Open a tiny trained model whose routers are broken")
        self.cancel = button("Cancel", worker.cancel)
        self.resume = button("Measure", self._resume)
        self._status, self._failure, self._verdict = Pane(), Pane(), StyledPane()
        sources, settings = (self.reference, self.server), (self.engine, self.gpu, self.device, self.tokens)
        lines = row(*sources), row(*settings), row(self.launch, self.demo)
        self._more = ipywidgets.VBox(lines).add_class("fp8-options")
        status = row(self._status, self.cancel, self.resume).add_class("fp8-status")
        news = ipywidgets.VBox([status, self._failure]).add_class("fp8-news")
        self.outcome = Outcome("Diagnose", self._verdict, below)
        self.widget = ipywidgets.VBox(
            [row(self.model, self.diagnose, self.more), self._more, news, self.outcome.widget]
        )
        self._fields = self.model, *sources, *settings, self.launch
        self._asked = self._typed  # what the page answers
        self.watch(self.more, *self._fields, on_enter=self._open_again)

    @property
    def _typed(self) -> list[str]:
        return [field.value.strip() for field in self._fields]

    def open(self) -> None:
        def job(progress: Progress) -> None:
            model, reference = (as_on_the_command_line(field.value.strip()) for field in (self.model, self.reference))
            self._remove_keys()
            if not model:
                raise WorkbenchError("Enter a model's folder or hub id. The demo is under More options.")
            subject = Subject(model, reference or None, self._take_options(), server=self.server.value or None)
            self.state.open(subject, progress)

        self.worker.start("Opening", job)

    def open_demo(self) -> None:
        def job(progress: Progress) -> None:
            self.model.value = self.reference.value = self.server.value = ""
            self._remove_keys()
            self.state.open_demo(self._take_options(), progress)

        self.worker.start("Opening", job)

    def _resume(self) -> None:
        """What has been corrected since counts."""
        if self._typed == self._asked:
            self.worker.start("Measuring", self.state.finish)
        else:
            self._open_again()

    def _open_again(self) -> None:
        is_demo = self.state.subject and self.state.subject.demo and not self.model.value.strip()
        (self.open_demo if is_demo else self.open)()

    @property
    def _engines(self) -> list[str]:
        names = [name.strip() for name in self.engine.value.split(",") if name.strip()] or ["auto"]
        return [as_on_the_command_line(name) if "/" in name else name for name in names]

    def _remove_keys(self) -> None:
        """From the screen too, and before anything else can be refused."""
        url, line = self.server.value.strip(), self.launch.value.strip()
        try:
            self.server.value = url and base_url(url)
        finally:
            self.launch.value = Options(engine=self._engines, launch=line or None).launch or ""

    def _take_options(self) -> Options:
        engines = self._engines
        gpu, device, launch = (field.value.strip() or None for field in (self.gpu, self.device, self.launch))
        engine, tokens = engines if engines[1:] else engines[0], whole_number(self.tokens, 1)
        options = replace(self._options, engine=engine, tokens=tokens, gpu=gpu, device=device, launch=launch)
        self.state.reset()
        self._asked = self._typed
        return options

    def refresh(self) -> None:
        stage, busy = self.state.stage, self.worker.busy
        self.diagnose.disabled = self.demo.disabled = busy
        self.outcome.mark(stage and self._typed != self._asked)
        set_visible(self._more, self.more.value)
        if stage is None:
            self._verdict.show()
        else:
            pending = "" if stage.measured else "headers only so far" if busy else "headers only"
            self._verdict.show("verdict", stage.result, pending)
        self.show_progress()

    def show_progress(self) -> None:
        worker, stage, subject = self.worker, self.state.stage, self.state.subject
        unfinished = stage and subject and not (stage.measured and stage.suggestions is not None)
        to_fetch = subject and subject.is_on_hub and self.state.session is None
        if worker.busy:
            self._status.show("working", *(("Cancelling", 0, 0) if worker.cancelled else worker.step))
        else:
            words = ["Cancelled."] if worker.cancelled else []
            if stage and unfinished and not stage.measured:
                words.append(f"The weights have not been {'downloaded' if to_fetch else 'measured'}.")
            self._status.show("note", " ".join(words) or self._next_step())
        self.resume.description = "Download and measure" if to_fetch else "Measure"
        self.cancel.disabled = worker.cancelled
        set_visible(self.cancel, worker.busy)
        set_visible(self.resume, unfinished and not worker.busy)
        if failure := worker.failure:
            commands = {panel.title: panel.name for panel in CheckPanel.__subclasses__()}
            self._failure.show("failure", failure.message, failure.trace, command=commands.get(failure.task, ""))
        else:
            self._failure.show()

    def _next_step(self) -> str:
        stage, subject = self.state.stage, self.state.subject
        if stage is None:
            return "Enter a model and press Diagnose."
        if stage.result.traced:
            return "This is a trace of an engine. Enter the model above to check the checkpoint itself."
        if subject is None:
            return "This is a saved result. Enter the model above to inspect or fix it."
        if stage.result.wrong_reference:
            return "Correct or clear the BF16 reference under More options."
        if any(suggestion.fixes for suggestion in stage.suggestions or ()):
            demo = "This is the demo, a tiny trained MoE whose routers are broken. " if subject.demo else ""
            return f"{demo}The Fixes tab has a repair to try."
        if stage.result.fixes and subject.server and stage.out:
            return "The server has the old weights. Serve the export, and diagnose that."
        if stage.result.fixes and not stage.out:
            return "The fixes are in memory only. Export them from the Fixes tab."
        if stage.measured and not stage.result.outputs_compared:
            return "To check the weights too, give the BF16 reference under More options."
        return "The Report tab has what to attach to a bug thread."
