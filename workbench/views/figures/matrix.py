"""One matrix up close."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.numerics.records import Figure
from workbench.views.figures.style import BLUE, GREY, Plot, Spec, as_grid, axis, counting_axis, figure, heatmap

if TYPE_CHECKING:
    from workbench.numerics.inspection import Inspection

_CALM_TOP = 0.1  # healthy rounding is then a quarter of the way up the colour scale


def matrix_plots(seen: Inspection) -> list[Plot]:
    block = "{} × {}".format(*seen.block)
    top = max([_CALM_TOP, *(error for row in seen.block_errors for error in row if error)])
    errors = _blocks(seen.block_errors, "error", ".1%", top)
    plots = [Plot("Block errors", f"Against the reference, in blocks of {block}.", errors), _values(seen)]
    if seen.scales:
        scales = _blocks(seen.scales, "scale", ".2~e")
        plots.insert(0, Plot("Block scales", "What the engine multiplies each block by.", scales))
    return plots


def _blocks(rows: list[list[Figure]], title: str, form: str, top: float | None = None) -> Spec:
    values = as_grid(rows)
    height, width = values.shape
    traces = heatmap(values, list(range(height)), title, form, "block row %{y}, column %{x}", top)
    if width > 4:
        traces[0].pop("texttemplate", None)  # these plots are half as wide as the page
    x = counting_axis("block column (inputs)", width, range=[-0.5, width - 0.5])
    return figure(traces, x, counting_axis("block row (outputs)", height, range=[height - 0.5, -0.5]))


def _values(seen: Inspection) -> Plot:
    pairs = [pair for pair in zip(seen.reference_values, seen.loaded_values, strict=True) if None not in pair]
    known = [value for value in seen.reference_values if value is not None] or [0]
    ends = [min(known), max(known)]
    traces: list[Spec] = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": "equal",
            "x": ends,
            "y": ends,
            "line": {"color": GREY, "width": 1},
        },
        {
            "type": "scatter",
            "mode": "markers",
            "name": "sampled weights",
            "x": [pair[0] for pair in pairs],
            "y": [pair[1] for pair in pairs],
            "marker": {"color": BLUE, "size": 4, "opacity": 0.6},
            "hovertemplate": "BF16 %{x}<br>loaded %{y}<extra></extra>",
        },
    ]
    caption = "Healthy values lie on the line, in small steps."
    if lost := len(seen.loaded_values) - len(pairs):
        caption = f"{lost:,} of {len(seen.loaded_values):,} sampled values are NaN or infinite, and cannot be drawn."
    drawn = figure(traces, axis("BF16 reference"), axis("as the engine loads it", exponentformat="e"))
    return Plot("FP8 against BF16", caption, drawn)
