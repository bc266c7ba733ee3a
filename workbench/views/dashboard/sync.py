"""The weight-sync check."""

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.views.dashboard.checking import CheckPanel
from workbench.views.dashboard.state import MODEL, DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import labelled
from workbench.views.dashboard.worker import Worker
from workbench.views.lab import as_on_the_command_line
from workbench.weight_sync.senders import SENDERS


class Sync(CheckPanel):
    name, title, action = "sync", "Weight sync", "Check sync"
    question = "Does one update from an RL trainer arrive as the engine holds it?"

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        self.trainer = labelled(ipywidgets.Text, "Trainer's BF16 checkpoint", wide=True)
        self.sender = labelled(ipywidgets.Dropdown, "Sender", options=list(SENDERS))
        super().__init__(state, worker, self.trainer, self.sender)

    def arguments(self, subject: Subject) -> dict[str, object]:
        trainer = as_on_the_command_line(self.trainer.value.strip()) or subject.trainer or subject.reference
        if trainer is None:
            raise WorkbenchError("Enter the trainer's BF16 checkpoint: a folder or a hub id.")
        return {"model": MODEL, "trainer": trainer, "sender": self.sender.value}

    def refresh(self) -> None:
        if subject := self.state.subject:
            default = "The demo's trainer, whose experts are fused" if subject.demo else "The reference"
            self.trainer.placeholder = default if subject.reference else "Folder or hub id"
        super().refresh()
