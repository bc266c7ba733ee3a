"""The tabs that show the diagnosis. A click on either leads to the Inspector."""

from collections.abc import Callable

import ipywidgets

from workbench.views.dashboard.snippets import diagnosing, script
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.widgets import Pane, Panel, Picked
from workbench.views.dashboard.worker import Worker


class Findings(Panel):
    """The findings, and the module map that they lead to."""

    def __init__(self, state: DashboardState, worker: Worker, on_pick: Callable[[Picked], None]) -> None:
        super().__init__(state, worker)
        self._diagnosis, self._coverage = Pane(on_pick=on_pick), Pane()
        self.widget = ipywidgets.VBox([self._diagnosis, self._coverage, self._python])

    def refresh(self) -> None:
        if stage := self.state.stage:
            self._diagnosis.show("diagnosis", stage.result, self.state.subject is not None)
            self._coverage.show("coverage", stage.result)
            self.show_python(script(self.state, diagnosing(self.state), "result"))
        else:
            self._diagnosis.show()  # so that the next model's map starts with no filter


class Layers(Panel):
    """Error by layer and by expert."""

    def __init__(self, state: DashboardState, worker: Worker, on_pick: Callable[[Picked], None]) -> None:
        super().__init__(state, worker)
        self._pane = Pane(on_pick=on_pick)
        self.widget = ipywidgets.VBox([self._pane, self._python])

    def refresh(self) -> None:
        if (stage := self.state.stage) is None:
            return
        self.show_python(script(self.state, diagnosing(self.state), "result.table('layers')") if stage.measured else "")
        if stage.result.layers:
            self._pane.show("measurements", stage.result, self.state.subject is not None)
        elif stage.result.traced:
            self._pane.show("empty", "This compares a checkpoint with its original. A trace's layers are under Trace.")
        elif stage.measured:
            why = " ".join(map(str, stage.result.coverage.open_gaps))
            self._pane.show("empty", f"This result has no figures by layer. {why}")
        else:
            self._pane.show("empty", "This fills in once the weights have been measured.")
