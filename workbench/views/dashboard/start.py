"""What to open, how the work is going, and the verdict."""

from dataclasses import replace
from functools import partial

import ipywidgets

from workbench.engines import ENGINES
from workbench.errors import WorkbenchError
from workbench.jobs.options import MAX_TOKENS, Options
from workbench.progress import Progress
from workbench.views.dashboard.state import DEMO_TOKENS, DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import Pane, Panel, StyledPane, button, labelled, row, set_visible
from workbench.views.dashboard.worker import Worker


class Start(Panel):
    def __init__(self, state: DashboardState, worker: Worker, given: Subject) -> None:
        super().__init__(state, worker)
        self._options = options = given.options
        text = partial(labelled, ipywidgets.Text, wide=True)
        self.model = text("Model", value=given.model, placeholder="Folder, hub id or saved result")
        self.reference = text("BF16 reference", value=given.reference or "", placeholder="Optional: folder or hub id")
        self._engines = ", ".join(options.engine_choices)
        choice = partial(labelled, ipywidgets.Combobox, placeholder="auto")
        # Left empty for auto, since a browser suggests only the options that match what is typed.
        self.engine = choice("Engine", value="" if self._engines == "auto" else self._engines)
        self.engine.options = ("auto", "rules", *ENGINES)
        self.device = choice("Device", value=options.device or "", options=("auto", "cpu", "cuda"))
        self.tokens = labelled(ipywidgets.BoundedIntText, "Tokens", value=options.tokens, min=1, max=MAX_TOKENS)
        self.diagnose = button("Diagnose", self.open, primary=True)
        self.demo = button("Demo", self.open_demo, tooltip="Open a tiny trained model whose routers are broken")
        self.cancel = button("Cancel", worker.cancel)
        self.resume = button("Measure", lambda: worker.start("Measuring", state.finish))
        self._status, self._failure, self._verdict = Pane(), Pane(), StyledPane()
        status = row(self._status, self.cancel, self.resume).add_class("fp8-status")
        fields = row(self.model, self.reference, self.engine, self.device, self.tokens, self.diagnose, self.demo)
        news = ipywidgets.VBox([status, self._failure]).add_class("fp8-news")
        self.widget = ipywidgets.VBox([fields, news, self._verdict])

    def open(self) -> None:
        model, reference = self.model.value.strip(), self.reference.value.strip() or None
        options = self._chosen_options()

        def job(progress: Progress) -> None:
            if not model:
                raise WorkbenchError("Enter a model's folder or hub id, or press Demo.")
            self.state.open(Subject(model, reference, options), progress)

        self.worker.start("Opening", job)

    def open_demo(self) -> None:
        options = replace(self._chosen_options(), tokens=min(self.tokens.value, DEMO_TOKENS))
        self.worker.start("Opening", partial(self.state.open_demo, options))

    def _chosen_options(self) -> Options:
        typed = self.engine.value.strip() or "auto"
        engine = self._options.engine if typed == self._engines else typed
        return replace(self._options, engine=engine, device=self.device.value.strip() or None, tokens=self.tokens.value)

    def refresh(self) -> None:
        stage, busy = self.state.stage, self.worker.busy
        self.diagnose.disabled = self.demo.disabled = busy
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
            words = ["Cancelled."] * worker.cancelled
            if stage and unfinished and not stage.measured:
                words.append(f"The weights have not been {'downloaded' if to_fetch else 'measured'}.")
            self._status.show("note", " ".join(words) or self._next_step())
        self.resume.description = "Download and measure" if to_fetch else "Measure"
        self.cancel.disabled = worker.cancelled
        set_visible(self.cancel, worker.busy)
        set_visible(self.resume, unfinished and not worker.busy)
        failure = worker.failure
        self._failure.show(*(("failure", failure.message, failure.trace) if failure else ()))

    def _next_step(self) -> str:
        stage, subject = self.state.stage, self.state.subject
        if stage is None:
            return "Enter a model and press Diagnose."
        if subject is None:
            return "This is a saved result. Enter the model above to inspect or fix it."
        if any(suggestion.fixes for suggestion in stage.suggestions or ()):
            demo = "This is the demo, a tiny trained MoE whose routers are broken. " if subject.demo else ""
            return f"{demo}The Fixes tab has a repair to try."
        if stage.result.fixes and not stage.out:
            return "The fixes are in memory only. Export them from the Fixes tab."
        return "The Report tab has what to attach to a bug thread."
