"""The pane that shows our templates, and Jupyter's controls as the panels use them."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import ipywidgets
import traitlets
from anywidget import AnyWidget

from workbench.errors import WorkbenchError
from workbench.views.dashboard.state import DashboardState
from workbench.views.dashboard.worker import Worker
from workbench.views.templating import fragment, plotly_script, static

Picked = dict[str, Any]  # what was clicked, as page.js words it


class Pane(AnyWidget):  # type: ignore[misc]
    """HTML with live maps and plots. A FigureWidget would send its own 5 MB of plotly for every plot."""

    _esm = static("filter.js", "trace.js", "page.js", "redraw.js", "pane.js")
    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, macro: str = "", *arguments: object, on_pick: Callable[[Picked], None] | None = None) -> None:
        super().__init__()
        self._on_pick = on_pick
        self._shown: tuple[object, ...] = ()
        self.on_msg(self._hear)
        self.show(macro, *arguments)

    def show(self, macro: str = "", *arguments: object, command: str = "") -> None:
        """Draws only what has changed, so that a selection or a zoom outlives other work. No macro empties it."""
        if (macro, *arguments) != self._shown:
            self._shown = (macro, *arguments)
            self.html = fragment(macro, *arguments, command=command) if macro else ""

    def download(self, name: str, text: str) -> None:
        self.send({"download": name}, [text.encode()])

    def _hear(self, _: object, message: Picked, buffers: object) -> None:
        if message.get("plotly"):
            self.send({"plotly": True}, [_plotly_bytes()])
        elif self._on_pick:
            self._on_pick(message)


class StyledPane(Pane):
    """One for each dashboard: it brings the style sheet for all."""

    _css = static("base.css", "controls.css", "map.css", "trace.css", "dashboard.css")


class PrivateText(AnyWidget):  # type: ignore[misc]
    """A field that may hold a key. Its text travels in messages, since a notebook may save every synced trait."""

    _esm = static("private_text.js")
    description, placeholder = traitlets.Unicode().tag(sync=True), traitlets.Unicode().tag(sync=True)
    rows = traitlets.Int(1).tag(sync=True)
    value = traitlets.Unicode()

    def __init__(self, **settings: Any) -> None:
        self._on_page = ""
        super().__init__(**settings)
        self.on_msg(self._hear)
        self.observe(self._tell, "value")

    def _hear(self, _: object, message: Picked, buffers: object) -> None:
        if "typed" in message:
            self._on_page = self.value = message["typed"]
        elif message.get("event") == "render":
            self._on_page = ""
            self._tell(None)

    def _tell(self, _: object) -> None:
        if self.value != self._on_page:  # an echo would overwrite what has been typed since
            self._on_page = self.value
            self.send({"text": self.value})


class Outcome:
    """Panes that answer some controls, and are marked while those no longer say what was asked."""

    def __init__(self, action: str, *panes: Any) -> None:
        self._action, self._note, self._panes = action, Pane(), ipywidgets.VBox(panes)
        self.widget = ipywidgets.VBox([self._note, self._panes])

    def mark(self, stale: object) -> None:
        self._note.show(*(("stale", self._action) if stale else ()))
        (self._panes.add_class if stale else self._panes.remove_class)("fp8-stale")


class Panel:
    """`refresh` is called after every change of state, from any thread but never from two at once."""

    widget: Any

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        self.state, self.worker = state, worker
        self._python = Pane()

    def watch(self, *controls: Any, on_enter: Callable[[], object] = lambda: None) -> None:
        """Redraws when one of them changes. Only text fields report Enter."""
        for control in controls:
            control.observe(lambda _: self.state.changed(), "value")
            control.on_msg(lambda _, message, buffers: message.get("event") == "submit" and on_enter())

    def show_python(self, code: str) -> None:
        self._python.show(*(("python", code) if code else ()))

    def refresh(self) -> None:
        raise NotImplementedError

    @property
    def ready(self) -> bool:
        return self.state.session is not None and not self.worker.busy

    @property
    def why_no_weights(self) -> str:
        if self.state.subject is None:
            return "This needs the model itself, and a saved result holds none. Enter its folder above."
        if self.worker.busy:
            return "This fills in once the weights are open."
        return "This needs the weights. Press the button above to open and measure them."


@cache
def _plotly_bytes() -> bytes:
    return plotly_script().encode()


def button(label: str, action: Callable[[], object], primary: bool = False, tooltip: str = "") -> Any:
    made = ipywidgets.Button(description=label, button_style="primary" if primary else "", tooltip=tooltip)
    made.on_click(lambda _: action())
    return made


def whole_number(field: Any, least: int) -> int:
    """From a text field, since Jupyter's number fields silently turn a mistake into another number."""
    typed = field.value.strip().replace(",", "")
    if not re.fullmatch(r"[0-9]{1,9}", typed) or int(typed) < least:
        raise WorkbenchError(f"{field.description} must be a whole number from {least} on, not {field.value!r}.")
    return int(typed)


def labelled(kind: Any, label: str, wide: bool = False, **settings: Any) -> Any:
    made = kind(description=label, **settings).add_class("fp8-field")
    return made.add_class("fp8-wide") if wide else made


def row(*children: Any) -> Any:
    return ipywidgets.HBox(children).add_class("fp8-row")


def set_visible(widget: Any, visible: object) -> None:
    widget.layout.display = None if visible else "none"
