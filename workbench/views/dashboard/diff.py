"""What changed since an older checkpoint."""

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


class Diff(CheckPanel):
    name, title, action = "diff", "Diff", "Compare"
    question = "What changed since another checkpoint of this model?"

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        self.old = labelled(ipywidgets.Text, "Old checkpoint", wide=True, placeholder="Folder or hub id")
        super().__init__(state, worker, self.old)

    def job(self, subject: Subject, progress: Progress) -> Job:
        from workbench.jobs.diff import diff_checkpoints

        if not (source := as_on_the_command_line(self.old.value.strip())):
            raise WorkbenchError("Enter the old checkpoint: a folder or a hub id.")
        old, options = self.state.open_other(source, progress), replace(with_first_engine(subject.options), tp=1)
        line = f"result = workbench.diff({source!r}, model{keywords(options, MEASURING)})"
        return line, lambda model: diff_checkpoints(old, model, options, progress)
