"""Every card and parallel size, where a cell opens its findings."""

from workbench.engines import ENGINES
from workbench.options import Options
from workbench.progress import Progress
from workbench.views.dashboard.checking import CheckPanel
from workbench.views.dashboard.state import MODEL
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import Picked

_CELL = "deployment"


class Deployments(CheckPanel):
    name, title, action = "matrix", "Every GPU and size", "Try them all"
    question = "Where does it start, and on which kernels? This reads only headers."
    needs_weights = False

    def arguments(self, subject: Subject) -> dict[str, object]:
        if self.state.stage:
            self.state.stage.checks.pop(_CELL, None)
        return super().arguments(subject)

    def pick(self, picked: Picked) -> None:
        def job(progress: Progress) -> None:
            stage, subject = self.state.stage, self.state.subject
            if stage is None or subject is None or self.name not in stage.checks:
                return
            cell, own = stage.checks[self.name].result.matrix[picked[_CELL]], stage.checks[self.name].result.engine
            is_own = own and (cell.engine, cell.version) == (own.name, own.version)
            engine = subject.options.engine_choices[0] if is_own else ENGINES[cell.engine].package.choice(cell.version)
            launch = cell.launch if ENGINES[cell.engine].is_parallel else None
            stage.checks.pop(_CELL, None)
            self.state.changed()
            options = Options(engine=engine, gpu=cell.gpu, launch=launch)
            stage.checks[_CELL] = self.checked("audit", options, progress, None, model=MODEL)

        if self.state.subject:
            self.worker.submit("Auditing that deployment", job)

    def refresh(self) -> None:
        super().refresh()
        cell = self.state.stage and self.state.stage.checks.get(_CELL)
        self._detail.show(*((_CELL, cell.result, True) if cell else ()))
        if cell:
            self.show_python(cell.code)
