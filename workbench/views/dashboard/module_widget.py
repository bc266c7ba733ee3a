"""The Inspector alone, for one module of a loaded model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets

from workbench.errors import WorkbenchError
from workbench.views.dashboard.widgets import StyledPane, labelled, row
from workbench.views.words import printable

if TYPE_CHECKING:
    from workbench.jobs.loaded.inspecting import ModuleInspection


def module_widget(seen: ModuleInspection, inspect: Callable[[str], ModuleInspection]) -> Any:
    """A container has a list of its weights, each of which `inspect` opens in its place."""
    pane = StyledPane("inspection", seen, "", [])
    widget = ipywidgets.VBox([pane])

    def show(change: Any) -> None:
        pane.show("working", "Inspecting", 0, 0)
        try:
            pane.show("inspection", seen if change.new == seen.name else inspect(change.new), "", [])
        except (WorkbenchError, OSError) as error:
            pane.show("failure", str(error), "")

    if len(seen.weights) > 1:
        options = [(printable(name), name) for name in (seen.name, *seen.weights)]
        choice = labelled(ipywidgets.Dropdown, "This module, or one of its weights", options=options)
        choice.observe(show, "value")
        widget.children = row(choice), pane
    for name in ("fp8", "fp8-dashboard", "tex2jax_ignore", "mathjax_ignore"):
        widget.add_class(name)
    return widget
