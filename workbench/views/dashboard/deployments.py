"""Every card and parallel size, where a cell opens its findings."""

from workbench.engines import ENGINES
from workbench.jobs.audit import audit_checkpoint
from workbench.jobs.matrix import check_matrix
from workbench.jobs.options import Options
from workbench.progress import Progress
from workbench.views.dashboard.checking import CheckPanel, Job
from workbench.views.dashboard.snippets import LOADING, keywords, script
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import Picked

_CELL = "deployment"


class Deployments(CheckPanel):
    name, title, action = "matrix", "Every GPU and size", "Try them all"
    question = "Where does it start, and on which kernels? This reads only headers."
    needs_weights = False

    def job(self, subject: Subject, progress: Progress) -> Job:
        if self.state.stage:
            self.state.stage.checks.pop(_CELL, None)
        options = Options(subject.options.engine, launch=subject.options.launch)
        line = f"result = workbench.matrix(model{keywords(options, LOADING)})"
        return line, lambda model: check_matrix(model, (), (), options, progress)

    def pick(self, picked: Picked) -> None:
        def job(progress: Progress) -> None:
            stage, subject = self.state.stage, self.state.subject
            if stage is None or subject is None or self.name not in stage.checks:
                return
            cell, own = stage.checks[self.name].result.matrix[picked[_CELL]], stage.checks[self.name].result.engine
            is_own = (cell.engine, cell.version) == (own.name, own.version)
            engine = subject.options.engine_choices[0] if is_own else ENGINES[cell.engine].package.choice(cell.version)
            options = Options(engine, gpu=cell.gpu, launch=cell.launch if ENGINES[cell.engine].is_parallel else None)
            code = script(self.state, f"result = workbench.audit(model{keywords(options, LOADING)})", "result")
            self.state.check(_CELL, None, code, lambda model: audit_checkpoint(model, options, False, progress))

        if self.state.subject:
            self.worker.submit("Auditing that deployment", job)

    def refresh(self) -> None:
        super().refresh()
        cell = self.state.stage and self.state.stage.checks.get(_CELL)
        self._detail.show(*((_CELL, cell.result, True) if cell else ()))
        if cell:
            self.show_python(cell.code)
