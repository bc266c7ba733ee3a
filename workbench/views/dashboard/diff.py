"""What changed since an older checkpoint."""

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.views.dashboard.checking import CheckPanel
from workbench.views.dashboard.state import MODEL, DashboardState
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

    def arguments(self, subject: Subject) -> dict[str, object]:
        if not (source := as_on_the_command_line(self.old.value.strip())):
            raise WorkbenchError("Enter the old checkpoint: a folder or a hub id.")
        return {"old": source, "new": MODEL}
