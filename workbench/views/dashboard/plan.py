"""Size against KL, where a point applies its plan."""

from functools import partial

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.progress import Progress
from workbench.views.dashboard.checking import CheckPanel, Job
from workbench.views.dashboard.snippets import MEASURING, keywords
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import Picked, labelled
from workbench.views.dashboard.worker import Worker


class Plan(CheckPanel):
    name, title, action = "plan", "Precision plan", "Make a plan"
    question = "What is most worth keeping in BF16, for a given size?"

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        self.extra = labelled(ipywidgets.Text, "Extra size, such as 10% or 2GB", value="10%")
        super().__init__(state, worker, self.extra)

    def job(self, subject: Subject, progress: Progress) -> Job:
        from workbench.jobs.plan import plan_precision
        from workbench.jobs.session import Session

        extra, reference, options = self.extra.value.strip(), self.state.need_session().reference, subject.options
        if reference is None:
            raise WorkbenchError("A plan needs the BF16 weights. Give them as the reference, under More options.")
        line = f"result = workbench.plan(model, reference, extra={extra!r}{keywords(options, (*MEASURING, 'tp'))})"
        return line, lambda model: plan_precision(Session(model, reference, options), extra, None, None, progress)

    def pick(self, picked: Picked) -> None:
        if self.state.session:
            self.worker.start("Applying the plan", partial(self.state.apply_plan, picked["plan"]))
