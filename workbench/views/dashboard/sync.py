"""The weight-sync check."""

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.progress import Progress
from workbench.views.dashboard.snippets import python_for_sync
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.widgets import Pane, Panel, button, labelled, row, set_visible
from workbench.views.dashboard.worker import Worker
from workbench.weight_sync.senders import SENDERS


class Sync(Panel):
    def __init__(self, state: DashboardState, worker: Worker) -> None:
        super().__init__(state, worker)
        self.trainer = labelled(ipywidgets.Text, "Trainer's BF16 checkpoint", wide=True)
        self.sender = labelled(ipywidgets.Dropdown, "Sender", options=list(SENDERS))
        self.check = button("Check sync", self._check, primary=True)
        heading = Pane("heading", "Weight sync", "Does one update from an RL trainer arrive as the engine holds it?")
        self._controls = ipywidgets.VBox([heading, row(self.trainer, self.sender, self.check)])
        self._pane, self._python = Pane(), Pane()
        self._code: dict[int, str] = {}  # by the id of the result that it gives
        self.widget = ipywidgets.VBox([self._controls, self._pane, self._python])

    def _check(self) -> None:
        subject, stage, sender = self.state.subject, self.state.stage, self.sender.value
        if subject is None or stage is None:
            return
        trainer = self.trainer.value.strip() or subject.trainer or subject.reference

        def job(progress: Progress) -> None:
            if trainer is None:
                raise WorkbenchError("Enter the trainer's BF16 checkpoint: a folder or a hub id.")
            self.state.sync(sender, trainer, progress)
            self._code[id(stage.sync)] = python_for_sync(subject, stage, trainer, sender)

        self.worker.start("Checking the sync", job)

    def refresh(self) -> None:
        subject, stage = self.state.subject, self.state.stage
        synced = stage.sync if stage else None
        set_visible(self._controls, self.state.session)
        self.check.disabled = not self.ready
        if subject:
            default = "The demo's trainer, whose experts are fused" if subject.demo else "The reference"
            self.trainer.placeholder = default if subject.reference else "Folder or hub id"
        if synced:
            self._pane.show("sync", synced)
        elif self.state.session is None:
            self._pane.show("empty", self.why_no_weights)
        else:
            self._pane.show("empty", "Choose a sender. The model is checked as it now stands, with any fixes applied.")
        code = self._code.get(id(synced)) if subject else None
        self._python.show(*(("copyable", "Python", "", code) if code else ()))
