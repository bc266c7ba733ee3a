"""The report, and the summary to paste into an issue."""

import ipywidgets

from workbench.paths import located
from workbench.progress import Progress
from workbench.views.dashboard.files import unused_name, write_report
from workbench.views.dashboard.snippets import reporting
from workbench.views.dashboard.state import Check, DashboardState
from workbench.views.dashboard.widgets import Pane, Panel, button, labelled, row, set_visible
from workbench.views.dashboard.worker import Worker
from workbench.views.result import Result, as_result

_DIAGNOSIS = "the diagnosis"


class Share(Panel):
    def __init__(self, state: DashboardState, worker: Worker) -> None:
        super().__init__(state, worker)
        self.about = labelled(ipywidgets.Dropdown, "About", options=[_DIAGNOSIS])
        self.folder = labelled(ipywidgets.Text, "New folder", wide=True, value=unused_name("fp8-report"))
        self.save = button("Save report", self._start_saving, primary=True)
        self.download = button("Download HTML", lambda: worker.start("Drawing the report", self._download))
        heading = Pane("heading", "Report", "One HTML file that opens offline, with no access token or home path.")
        self._written, self._summary = Pane(), Pane()
        self._summed: Result | None = None
        controls = row(self.about, self.folder, self.save, self.download)
        self.widget = ipywidgets.VBox([heading, controls, self._written, self._summary, self._python])
        self.watch(self.about, self.folder, on_enter=self._start_saving)

    def _start_saving(self) -> None:
        self.worker.start("Saving the report", self._save)

    def _chosen(self) -> Result | None:
        check = self._checks.get(self.about.value)
        return as_result(check.result) if check else self.state.result

    @property
    def _checks(self) -> dict[str, Check]:
        stage = self.state.stage
        return {f"the {name} check": one for name, one in stage.checks.items()} if stage and self.state.subject else {}

    def _save(self, progress: Progress) -> None:
        session, folder = self.state.session, self.folder.value.strip() or unused_name("fp8-report")
        out = located(folder)
        self._written.show()
        if result := self._chosen():
            write_report(result, out, *((session.original, session.reference) if session else ()))
            self._written.show("saved", result, out)
            self.folder.value = unused_name(folder)

    def _download(self, progress: Progress) -> None:
        if result := self._chosen():
            self._summary.download("fp8-report.html", result.to_html())

    def refresh(self) -> None:
        if (subjects := (_DIAGNOSIS, *self._checks)) != tuple(self.about.options):
            chosen, self.about.options = self.about.value, subjects
            self.about.value = chosen if chosen in subjects else _DIAGNOSIS
        result, check = self._chosen(), self._checks.get(self.about.value)
        set_visible(self.about, subjects[1:])
        self.show_python(reporting(self.state, check))
        self.save.disabled = self.download.disabled = self.worker.busy
        if result and result != self._summed:
            self._summed = result
            self._written.show()
            self._summary.show("copyable", "Summary", "Markdown, to paste into an issue.", result.to_markdown())
