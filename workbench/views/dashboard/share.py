"""The report, and the summary to paste into an issue."""

import ipywidgets

from workbench.progress import Progress
from workbench.views.dashboard.files import unused_name, write_report
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.widgets import Pane, Panel, button, labelled, row, set_visible
from workbench.views.dashboard.worker import Worker
from workbench.views.result import Result, as_result


class Share(Panel):
    def __init__(self, state: DashboardState, worker: Worker) -> None:
        super().__init__(state, worker)
        self.about = labelled(ipywidgets.Dropdown, "About", options=("the diagnosis", "the sync check"))
        self.folder = labelled(ipywidgets.Text, "New folder", wide=True, value=unused_name("fp8-report"))
        self.save = button("Save report", lambda: worker.start("Saving the report", self._save), primary=True)
        self.download = button("Download HTML", lambda: worker.start("Drawing the report", self._download))
        heading = Pane("heading", "Report", "One HTML file that opens offline, with no access token or home path.")
        self._written, self._summary = Pane(), Pane()
        self._summed: Result | None = None
        controls = row(self.about, self.folder, self.save, self.download)
        self.widget = ipywidgets.VBox([heading, controls, self._written, self._summary])
        self.about.observe(lambda _: self.refresh(), "value")

    def _chosen(self) -> Result | None:
        stage = self.state.stage
        return as_result(stage.sync) if stage and stage.sync and self.about.index else self.state.result

    def _save(self, progress: Progress) -> None:
        session, folder = self.state.session, self.folder.value.strip() or unused_name("fp8-report")
        if result := self._chosen():
            write_report(result, folder, *((session.original, session.reference) if session else ()))
            self._written.show("done", f"Wrote `report.html`, `summary.md` and `result.json` in `{folder}`.")
            self.folder.value = unused_name(folder)

    def _download(self, progress: Progress) -> None:
        if result := self._chosen():
            self._summary.download("fp8-report.html", result.to_html())

    def refresh(self) -> None:
        stage, result = self.state.stage, self._chosen()
        set_visible(self.about, stage and stage.sync and self.state.subject)
        self.save.disabled = self.download.disabled = self.worker.busy
        if result and result != self._summed:
            self._summed = result
            self._written.show()
            self._summary.show("copyable", "Summary", "Markdown, to paste into an issue.", result.to_markdown())
