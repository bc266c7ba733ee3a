"""A tab that runs a job of its own on the model as it stands."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets

from workbench.checkpoint.model import Checkpoint
from workbench.jobs.options import Options
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.views.dashboard.snippets import script
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import Outcome, Pane, Panel, Picked, button, on_enter, row, set_visible
from workbench.views.dashboard.worker import Worker

Job = tuple[str, Callable[[Checkpoint], JobResult]]  # as a line of Python, and as a function of the model


class CheckPanel(Panel):
    name: str  # of its check, and of the macro that draws the result
    title: str
    question: str
    action: str
    needs_weights = True

    def __init__(self, state: DashboardState, worker: Worker, *controls: Any) -> None:
        super().__init__(state, worker)
        self.check, self._fields = button(self.action, self._check, primary=True), controls
        self._controls = ipywidgets.VBox([Pane("heading", self.title, self.question), row(*controls, self.check)])
        self._pane, self._detail = Pane(on_pick=self.pick), Pane()
        self._outcome = Outcome(self.action, self._pane, self._detail, self._python)
        self.widget = ipywidgets.VBox([self._controls, self._outcome.widget])
        self.watch(*controls)
        on_enter(self._check, *controls)

    def job(self, subject: Subject, progress: Progress) -> Job:
        raise NotImplementedError

    def pick(self, picked: Picked) -> None:
        """Hears clicks on the result."""

    @property
    def _typed(self) -> list[str]:
        return [field.value.strip() for field in self._fields]

    def _check(self) -> None:
        self.worker.start(self.title, partial(self._run, self._typed))

    def _run(self, asked: object, progress: Progress) -> None:
        if self.state.subject and self.state.stage:
            self.state.stage.checks.pop(self.name, None)
            line, job = self.job(self.state.subject, progress)
            self.state.check(self.name, asked, script(self.state, line, "result"), job)

    def refresh(self) -> None:
        stage = self.state.stage
        live = bool(self.state.session if self.needs_weights else self.state.subject)
        check = stage.checks.get(self.name) if stage else None
        set_visible(self._controls, live)
        self.check.disabled = self.worker.busy
        if check:
            self._pane.show(self.name, check.result, live)
        else:
            self._pane.show(*(() if live else ("empty", self.why_no_weights)))
        self._outcome.mark(check and live and check.asked != self._typed)
        self.show_python(check.code if check else "")


def with_first_engine(options: Options) -> Options:
    """For the jobs that take one. The launch line may be another's, which says only how this one is split."""
    launch = options.launch
    if launch and len(options.engine_choices) > 1:
        first = options.engines[0]
        launch = first.launch_line(first.deployment, "MODEL") or (launch if first.deployment.overrides else None)
    return replace(options, engine=options.engine_choices[0], launch=launch)
