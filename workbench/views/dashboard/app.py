"""The panels, put together."""

from __future__ import annotations

import os
import threading
from typing import Any

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.options import MEASURING, Options, declared, taking
from workbench.result import JobResult
from workbench.views.dashboard.cells import keep_for_this_cell, stop_replaced
from workbench.views.dashboard.checking import Deployments, Diff, Plan, Sync
from workbench.views.dashboard.diagnosis import Findings, Layers
from workbench.views.dashboard.fixes import Fixes
from workbench.views.dashboard.inspector import Inspector
from workbench.views.dashboard.share import Share
from workbench.views.dashboard.start import Start
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.tracing import Trace
from workbench.views.dashboard.widgets import Picked, set_visible
from workbench.views.dashboard.worker import Worker
from workbench.views.result import Result

_OWN_TABS = {"trace": "Trace", "mismatch": "Sync"}


class Workbench:
    """The dashboard. Put it last in a cell; it works in the background.

    `model` is a folder, a hub id, a `Result` or a saved result's JSON file. With none, the demo opens.
    The other arguments are those of `workbench.compare`.
    """

    @taking(declared(*MEASURING, "tp"))
    def __init__(
        self,
        model: str | os.PathLike[str] | Result | None = None,
        reference: str | os.PathLike[str] | None = None,
        *,
        server: str | None = None,
        options: Options,
    ) -> None:
        named = "" if model is None or isinstance(model, Result) else os.fspath(model)
        self._drawing = threading.RLock()
        self._state = state = DashboardState(self._refresh)
        self._worker = worker = Worker(self._show_progress, self._refresh)
        stop_replaced()
        keep_for_this_cell(worker)
        self._shown: JobResult | None = None
        self._inspector = Inspector(state, worker)
        self._panels = {
            "Findings": Findings(state, worker, self._inspect),
            "Layers": Layers(state, worker, self._inspect),
            "Inspector": self._inspector,
            "Fixes": Fixes(state, worker),
            "Deployments": Deployments(state, worker),
            "Diff": Diff(state, worker),
            "Plan": Plan(state, worker),
            "Sync": Sync(state, worker),
            "Trace": Trace(state, worker),
            "Report": Share(state, worker),
        }
        self._tabs = ipywidgets.Tab([panel.widget for panel in self._panels.values()], titles=list(self._panels))
        given = Subject(named, os.fspath(reference) if reference else None, options, server=server)
        self._start = Start(state, worker, given, self._tabs)
        self._widget = self._start.widget
        for name in ("fp8", "fp8-dashboard", "tex2jax_ignore", "mathjax_ignore"):
            self._widget.add_class(name)
        self._refresh()
        if isinstance(model, Result):
            state.show_saved(model)
            self._refresh()
        elif model is None:
            self._start.open_demo()
        else:
            self._start.open()

    @property
    def result(self) -> Result | None:
        """What the page shows now, with any fixes applied. None until the headers have been read."""
        return self._state.result

    def wait(self, timeout: float | None = None) -> Result:
        """Blocks until the work in hand is done, and raises what stopped it. The page waits too."""
        try:
            if not self._worker.wait(timeout):
                raise TimeoutError(f"Still working after {timeout} seconds: {self._worker.step[0]}.")
        except KeyboardInterrupt:
            self._worker.cancel()
            raise
        failure, result = self._worker.failure, self.result
        if failure or result is None:
            raise WorkbenchError(f"{failure.message}\n{failure.trace}".strip() if failure else "It was cancelled.")
        return result

    def __repr__(self) -> str:
        return "<Workbench: run this cell in JupyterLab to see the dashboard>"

    def _repr_mimebundle_(self, **settings: Any) -> dict[str, Any]:
        keep_for_this_cell(self._worker)
        return self._widget._repr_mimebundle_(**settings) | {"text/plain": repr(self)}

    def _refresh(self) -> None:
        with self._drawing:
            for panel in self._panels.values():
                panel.refresh()
            stage = self._state.stage
            own_tab = stage and _OWN_TABS.get(stage.result.command)
            if stage and own_tab and stage.result is not self._shown:  # once, as it is opened
                self._shown, self._tabs.selected_index = stage.result, list(self._panels).index(own_tab)
            set_visible(self._tabs, stage)
            self._start.refresh()

    def _show_progress(self) -> None:
        with self._drawing:
            self._start.show_progress()

    def _inspect(self, picked: Picked) -> None:
        if self._state.subject is None:
            return
        with self._drawing:
            self._tabs.selected_index = list(self._panels).index("Inspector")
            if self._state.session or self._worker.busy:
                self._inspector.pick(picked)
