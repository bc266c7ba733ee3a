"""Size against KL, where a point applies its plan."""

from functools import partial

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.views.dashboard.checking import CheckPanel
from workbench.views.dashboard.state import MODEL, REFERENCE, DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import Picked, labelled
from workbench.views.dashboard.worker import Worker


class Plan(CheckPanel):
    name, title, action = "plan", "Precision plan", "Make a plan"
    question = "What is most worth keeping in BF16, for a given size?"

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        self.extra = labelled(ipywidgets.Text, "Extra size, such as 10% or 2GB", value="10%")
        super().__init__(state, worker, self.extra)

    def arguments(self, subject: Subject) -> dict[str, object]:
        if self.state.need_session().reference is None:
            raise WorkbenchError("A plan needs the BF16 weights. Give them as the reference, under More options.")
        return {"model": MODEL, "reference": REFERENCE, "extra": self.extra.value.strip()}

    def pick(self, picked: Picked) -> None:
        if self.state.session:
            self.worker.start("Applying the plan", partial(self.state.apply_plan, picked["plan"]))
