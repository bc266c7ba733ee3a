"""The findings, and the module map that they lead to."""

from collections.abc import Callable

import ipywidgets

from workbench.views.dashboard.snippets import diagnosing, script
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.widgets import Pane, Panel, Picked
from workbench.views.dashboard.worker import Worker


class Findings(Panel):
    def __init__(self, state: DashboardState, worker: Worker, on_pick: Callable[[Picked], None]) -> None:
        super().__init__(state, worker)
        self._diagnosis, self._coverage = Pane(on_pick=on_pick), Pane()
        self.widget = ipywidgets.VBox([self._diagnosis, self._coverage, self._python])

    def refresh(self) -> None:
        if stage := self.state.stage:
            self._diagnosis.show("diagnosis", stage.result, self.state.subject is not None)
            self._coverage.show("coverage", stage.result)
            self.show_python(script(self.state, diagnosing(self.state), "result"))
