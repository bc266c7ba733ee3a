"""One matrix up close, picked here or clicked elsewhere."""

import re
from functools import partial

import ipywidgets

from workbench.checkpoint.names import EXPERT_PROJECTIONS, PROJECTIONS, split_label
from workbench.diagnosis.module_table import ModuleRow
from workbench.result import JobResult
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.widgets import Pane, Panel, Picked, button, labelled, row, set_visible
from workbench.views.dashboard.worker import Worker
from workbench.views.words import printable

TASK = "Inspecting"


class Inspector(Panel):
    def __init__(self, state: DashboardState, worker: Worker) -> None:
        super().__init__(state, worker)
        self.layer = labelled(ipywidgets.Dropdown, "Layer")
        self.part = labelled(ipywidgets.Dropdown, "Matrix", wide=True)
        self.expert = labelled(ipywidgets.BoundedIntText, "Expert", min=0, max=0)
        self.inspect = button("Inspect", self._inspect, primary=True)
        self._controls = row(self.layer, self.part, self.expert, self.inspect)
        self._pane, self._rows = Pane(), list[ModuleRow]()
        self.widget = ipywidgets.VBox([self._controls, self._pane])
        self.layer.observe(lambda _: self._list_parts(), "value")
        self.part.observe(lambda _: set_visible(self.expert, self.part.value in PROJECTIONS), "value")

    def pick(self, picked: Picked) -> None:
        """From a click on a plot or on the map."""
        if (stage := self.state.stage) is None:
            return
        blamed = [one for one in self._rows if one.layer == picked.get("layer") and one.status == "error"]
        if "module" in picked:
            layer, part, expert = _matrix_of(stage.result.modules[picked["module"]], stage.result)
        elif blamed and "expert" not in picked:
            layer, part, expert = _matrix_of(blamed[0], stage.result)
        else:
            layer = picked["layer"]
            part, expert = _worst_matrix(stage.result, layer, picked.get("expert"))
        if layer in self.layer.options:
            self.layer.value = layer
            if part in dict(self.part.options).values():
                self.part.value = part
            self.expert.value = expert
            self._inspect()

    def _inspect(self) -> None:
        expert = self.expert.value if self.part.value in PROJECTIONS else None
        self.worker.submit(TASK, partial(self.state.inspect, self.layer.value, self.part.value, expert))

    def _list_parts(self) -> None:
        rows = [one for one in self._rows if one.layer == self.layer.value]
        sparse = any(one.role == "expert" for one in rows)
        parts = {f"an expert's {part} projection": part for part in PROJECTIONS if sparse}
        parts |= {printable(one.part): one.part for one in rows if one.role != "expert"}
        chosen, self.part.options = self.part.value, tuple(parts.items())
        self.part.value = chosen if chosen in parts.values() else next(iter(parts.values()), None)

    def refresh(self) -> None:
        stage, session = self.state.stage, self.state.session
        rows = [one for one in stage.result.modules if one.tower == "text" and one.layer is not None] if stage else []
        if rows != self._rows:
            self._rows, layers = rows, tuple(sorted({one.layer or 0 for one in rows}))
            chosen, self.layer.options = self.layer.value, layers
            self.layer.value = chosen if chosen in layers else next(iter(layers), None)
            self._list_parts()
        set_visible(self._controls, session and rows)
        if stage is None or session is None:
            self._pane.show("empty", self.why_no_weights)
            return
        self.expert.max = max(session.original.expert_count - 1, 0)
        if self.worker.is_waiting(TASK):
            self._pane.show("empty", "This follows the work in hand.")
        elif stage.inspection:
            self._pane.show("inspection", *stage.inspection, session.reference is not None)
        else:
            self._pane.show("empty", "Pick a matrix, or click an expert under Layers. Only its layer is loaded.")


def _matrix_of(module: ModuleRow, result: JobResult) -> tuple[int | None, str, int]:
    """A row may stand for many experts: this is the first one blamed, or else the first."""
    if module.role != "expert":
        return module.layer, module.part, 0
    part = EXPERT_PROJECTIONS.get(module.part.rpartition(".")[2], "gate").removesuffix("_up")
    if numbered := re.search(r"\.experts\.\{?(\d+)", module.name):
        return module.layer, part, int(numbered[1])
    labels = (split_label(label) for found in result.findings for label in found.modules)
    expert = next((number for name, number in labels if name == module.name and number is not None), 0)
    return module.layer, part, expert


def _worst_matrix(result: JobResult, layer: int, expert: int | None) -> tuple[str, int]:
    """Of this expert, or of the whole layer. A NaN is worst of all."""
    experts = next((one.experts for one in result.layers if one.index == layer), None)
    errors = {
        (part, number): float("inf") if error is None else error
        for part, by_expert in (experts.weight_error if experts else {}).items()
        for number, error in enumerate(by_expert)
        if expert in (None, number)
    }
    return max(errors, key=errors.__getitem__, default=("gate", expert or 0))
