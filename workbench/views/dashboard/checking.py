"""A tab that runs a job of its own on the model as it stands."""

from functools import partial
from typing import Any

import ipywidgets

from workbench.jobs.command import COMMANDS
from workbench.options import Options
from workbench.progress import Progress
from workbench.views.dashboard.snippets import script
from workbench.views.dashboard.state import MODEL, Check, DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import Outcome, Pane, Panel, Picked, button, on_enter, row, set_visible
from workbench.views.dashboard.worker import Worker


class CheckPanel(Panel):
    name: str  # of its command, and of the macro that draws the result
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

    def arguments(self, subject: Subject) -> dict[str, object]:
        """The command's own. Its options are the page's."""
        return {"model": MODEL}

    def pick(self, picked: Picked) -> None:
        """Hears clicks on the result."""

    @property
    def _typed(self) -> list[str]:
        return [field.value.strip() for field in self._fields]

    def _check(self) -> None:
        self.worker.start(self.title, partial(self._run, self._typed))

    def _run(self, asked: object, progress: Progress) -> None:
        if (subject := self.state.subject) and (stage := self.state.stage):
            stage.checks.pop(self.name, None)  # first, so that no result outlives a failure
            self.state.changed()
            stage.checks[self.name] = self.checked(
                self.name, subject.options, progress, asked, **self.arguments(subject)
            )

    def checked(self, name: str, options: Options, progress: Progress, asked: object, **given: object) -> Check:
        state, command = self.state, COMMANDS[name]
        code = script(state, f"result = {command.python(options, **given)}", "result")
        result = state.run(command, options, progress, **given)
        return Check(result, asked, code, state.session.revisions[-1] if state.session else None)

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
