"""One module up close, picked here or clicked elsewhere."""

import math
import re
from functools import partial

import ipywidgets

from workbench.checkpoint.catalog import EMBEDDING, HEAD, Catalog, Key
from workbench.checkpoint.names import PROJECTIONS, split_label
from workbench.diagnosis.finding import Finding, counted
from workbench.errors import WorkbenchError
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.views.dashboard.snippets import inspecting, script
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.widgets import (
    Outcome,
    Pane,
    Panel,
    Picked,
    button,
    labelled,
    row,
    set_visible,
    whole_number,
)
from workbench.views.dashboard.worker import Worker
from workbench.views.words import printable

TASK = "Inspecting"
_OUTSIDE = "none"  # of the layers, as the embedding, the final norm and the head are
_VERSIONS = (("with the fixes", False), ("before the fixes", True))


class Inspector(Panel):
    def __init__(self, state: DashboardState, worker: Worker) -> None:
        super().__init__(state, worker)
        self.version = labelled(ipywidgets.Dropdown, "Of the model", options=_VERSIONS)
        self.layer = labelled(ipywidgets.Dropdown, "Layer")
        self.part = labelled(ipywidgets.Dropdown, "Tensor", wide=True)
        self.expert = labelled(ipywidgets.Text, "Expert", value="0")
        self.inspect = button("Inspect", self._inspect, primary=True)
        self._controls, self._pane = row(self.version, self.layer, self.part, self.expert, self.inspect), Pane()
        self.run = button("Run", self._run_earlier)
        self._outcome = Outcome("Inspect", self._pane, row(self.run), self._python)
        self._catalog: Catalog | None = None
        self.widget = ipywidgets.VBox([self._controls, self._outcome.widget])
        self.layer.observe(lambda _: self._list_parts(), "value")
        self.watch(self.version, self.layer, self.part, self.expert, on_enter=self._inspect)

    def pick(self, picked: Picked) -> None:
        """From a click on a finding, the map or a plot."""

        def job(progress: Progress) -> None:
            self.version.value = bool(picked.get("before"))
            stage, clicked = self.state.stage, self.state.stage_of(self._before)
            if stage is None or clicked is None or clicked.catalog is None:
                return
            stage.inspection = None
            self.state.changed()  # lists that model's tensors
            key = _picked_key(picked, clicked.result, clicked.catalog)
            if key.tower != "text":
                raise WorkbenchError("Only the text model's modules can be inspected here. Use `load_model`.")
            self.layer.value = _OUTSIDE if key.layer is None else key.layer
            self.part.value, self.expert.value = key.part, str(key.expert or 0)
            self.state.inspect(key, progress, before=self._before)

        self.worker.submit(TASK, job)

    @property
    def _before(self) -> bool:
        return bool(self.version.value and self.state.stage and self.state.stage.result.fixes)

    @property
    def _chosen_layer(self) -> int | None:
        return None if self.layer.value == _OUTSIDE else self.layer.value

    def _inspect(self) -> None:
        def job(progress: Progress) -> None:
            if stage := self.state.stage:
                stage.inspection = None
            expert = whole_number(self.expert, 0) if self.part.value in PROJECTIONS else None
            self.state.inspect(Key(self._chosen_layer, self.part.value, expert), progress, before=self._before)

        self.worker.submit(TASK, job)

    def _run_earlier(self) -> None:
        if self.state.stage and (shown := self.state.stage.inspection):
            self.worker.submit(TASK, partial(self.state.inspect, shown[0], run_earlier=True, before=shown[2]))

    def _list_parts(self) -> None:
        keys = self._catalog.layers.get(self._chosen_layer, []) if self._catalog else []
        if EMBEDDING in keys and HEAD not in keys:  # a tied head has an input of its own
            keys = [*keys, HEAD]
        routed = {key.part for key in keys if key.expert is not None}
        parts = {f"an expert's {part} projection": part for part in PROJECTIONS if part in routed}
        parts |= {printable(key.part.removesuffix(".weight")): key.part for key in keys if key.expert is None}
        blocks = (key.part.partition(".")[0] for key in keys if key.layer is not None and key.part.count(".") > 1)
        parts |= {f"the input of {printable(block)}": block for block in blocks}
        chosen, self.part.options = self.part.value, tuple(parts.items())
        self.part.value = chosen if chosen in parts.values() else next(iter(parts.values()), None)

    def refresh(self) -> None:
        stage, listed = self.state.stage, self.state.stage_of(self._before)
        catalog = listed.catalog if listed else None
        if catalog and catalog is not self._catalog:
            self._catalog, layers = catalog, (*sorted(layer for layer in catalog.layers if layer is not None), _OUTSIDE)
            chosen, self.layer.options = self.layer.value, layers
            self.layer.value = chosen if chosen in layers else layers[0]
            self._list_parts()
        set_visible(self._controls, catalog)
        set_visible(self.version, stage and stage.result.fixes)
        set_visible(self.expert, self.part.value in PROJECTIONS)
        if stage is None or catalog is None:
            self._show_empty(self.why_no_weights)
        elif self.worker.is_waiting(TASK):
            self._show_empty("This follows the work in hand.")
        elif stage.inspection is None:
            self._show_empty("Pick a tensor, or click a finding's link or an expert under Layers.")
        else:
            key, seen, before = stage.inspection
            own = self.state.stage_of(before) or stage
            part = "" if key.expert is None else f"the {key.part} projection of expert {key.expert}"
            blaming, when = _blaming(own.result, own.catalog or catalog, key), "before the fixes" if before else ""
            self._pane.show("inspection", seen, part, blaming, when, own.result.wrong_reference)
            other_expert = key.expert is not None and self.expert.value.strip() != str(key.expert)
            self._outcome.mark(
                other_expert or (*key[:2], before) != (self._chosen_layer, self.part.value, self._before)
            )
            self.run.description = f"Run {counted(seen.layers_to_run, 'earlier layer')} for its input"
            set_visible(self.run, seen.layers_to_run)
            self.show_python(script(self.state, *inspecting(self.state, seen, before)))

    def _show_empty(self, words: str) -> None:
        self._pane.show("empty", words)
        set_visible(self.run, False)
        self._outcome.mark(False)
        self.show_python("")


def _blaming(result: JobResult, catalog: Catalog, key: Key) -> list[Finding]:
    return [found for found in result.findings if found.severity != "info" and key in _keys_of(found, catalog)]


def _keys_of(found: Finding, catalog: Catalog) -> list[Key]:
    """Gate and up may share a name, and then its details say which is meant."""
    listed = found.details.get("matrices") or [(label, None) for label in found.modules]
    return [key for label, part, *_ in listed for key in catalog.keys_of(label) if part in (None, key.part)]


def _picked_key(picked: Picked, result: JobResult, catalog: Catalog) -> Key:
    blamed = [key for found in result.findings if found.severity != "info" for key in _keys_of(found, catalog)]
    if "label" in picked:
        # A row of the map may stand for many experts, as in `experts.{0-7}`.
        label = re.sub(r"\{(\d+)[\d,-]*\}", r"\1", picked["label"])
        if not (keys := catalog.keys_of(label)):
            raise WorkbenchError(f"The checkpoint has no matrix or norm `{split_label(label)[0]}` to inspect.")
        return next(filter(set(blamed).__contains__, keys), keys[0])
    layer, expert = next(one for one in result.layers if one.index == picked["layer"]), picked.get("expert")
    worst = Key(layer.index, layer.worst_weight.part, layer.worst_weight.expert) if layer.worst_weight else None
    if expert is None and "weight" not in picked and (own := [key for key in blamed if key.layer == layer.index]):
        return worst if worst and worst in own else own[0]
    if "weight" in picked or layer.experts is None:
        assert worst is not None  # only a saved result lacks it
        return worst
    expert = layer.experts.worst_output[0] if expert is None else expert
    errors = {Key(layer.index, part, expert): each[expert] for part, each in layer.experts.weight_error.items()}
    return max(errors, key=lambda key: (key in blamed, math.inf if errors[key] is None else errors[key]))
