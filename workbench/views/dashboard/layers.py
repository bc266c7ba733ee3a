"""Error by layer and by expert."""

from collections.abc import Callable

from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.widgets import Pane, Panel, Picked
from workbench.views.dashboard.worker import Worker


class Layers(Panel):
    def __init__(self, state: DashboardState, worker: Worker, on_pick: Callable[[Picked], None]) -> None:
        super().__init__(state, worker)
        self.widget = Pane(on_pick=on_pick)

    def refresh(self) -> None:
        if (stage := self.state.stage) is None:
            return
        if stage.result.layers:
            self.widget.show("measurements", stage.result, self.state.subject is not None)
        elif stage.measured:
            self.widget.show("empty", "This result has no figures by layer.")
        else:
            self.widget.show("empty", "This fills in once the weights have been measured.")
