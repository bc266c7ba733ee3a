"""The weight-sync check."""

from dataclasses import replace

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.progress import Progress
from workbench.views.dashboard.checking import CheckPanel, Job, with_first_engine
from workbench.views.dashboard.snippets import MEASURING, keywords
from workbench.views.dashboard.state import DashboardState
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

    def job(self, subject: Subject, progress: Progress) -> Job:
        from workbench.jobs.sync import check_sync

        trainer = as_on_the_command_line(self.trainer.value.strip()) or subject.trainer or subject.reference
        if trainer is None:
            raise WorkbenchError("Enter the trainer's BF16 checkpoint: a folder or a hub id.")
        trained, sender = self.state.open_other(trainer, progress), self.sender.value
        options = replace(with_first_engine(subject.options), tp=1)
        line = f"result = workbench.sync(model, {trainer!r}, {sender!r}{keywords(options, MEASURING)})"
        return line, lambda model: check_sync(model, trained, sender, options, True, progress)

    def refresh(self) -> None:
        if subject := self.state.subject:
            default = "The demo's trainer, whose experts are fused" if subject.demo else "The reference"
            self.trainer.placeholder = default if subject.reference else "Folder or hub id"
        super().refresh()
