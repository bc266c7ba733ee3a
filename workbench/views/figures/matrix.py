"""One matrix up close."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from workbench.views.figures import style
from workbench.views.figures.style import ColourScale, Grid, Plot, Spec, as_grid, axis, counting_axis, figure, scatter

if TYPE_CHECKING:
    from workbench.measure.weights.inspection import Inspection

_SCALE_SPREAD = 100  # either side of the median


def matrix_plots(seen: Inspection) -> list[Plot]:
    plots = []
    if seen.scales and not seen.never_loaded:
        scales = as_grid(seen.scales)
        usable = np.abs(scales[np.isfinite(scales) & (scales != 0)]).astype(np.float64)
        low, middle, high = np.quantile(usable, (0, 0.5, 1)).tolist() if usable.size else (1, 1, 1)
        ends = max(low, middle / _SCALE_SPREAD, 1e-37) / 1.5, min(min(high, middle * _SCALE_SPREAD) * 1.5, 3e38)
        drawn = _blocks(scales, "scale", ColourScale(ends[0], max(ends[1], 2 * ends[0]), "{:.2g}".format))
        plots.append(Plot("Block scales", "What the engine multiplies each block by.", drawn))
    if seen.against:
        errors, (row, column) = as_grid(seen.block_errors), seen.worst_block
        drawn = _blocks(errors, "error", style.error_scale(errors))
        if seen.faulty:
            row = row * seen.whole_block[0] // seen.block[0]
            box = {"type": "rect", "x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
            box |= {"name": "worst block", "showlegend": True, "line": {"color": style.RED, "width": 3}}
            drawn["layout"]["shapes"] = [box]
        rows, columns = map(min, seen.block, seen.shape)
        plots += [
            Plot("Block errors", f"Against {seen.against}, in blocks of {rows} × {columns}.", drawn),
            _values(seen),
        ]
    return plots


def _blocks(values: Grid, title: str, scale: ColourScale) -> Spec:
    height, width = values.shape
    traces = style.heatmap(values, list(range(height)), title, scale, "block row %{y}, column %{x}")
    if width > 4:
        traces[0].pop("texttemplate", None)  # these plots are half as wide as the page
    x = counting_axis("block column (inputs)", width, range=[-0.5, width - 0.5])
    return figure(traces, x, counting_axis("block row (outputs)", height, range=[height - 0.5, -0.5]))


def _values(seen: Inspection) -> Plot:
    pairs = [pair for pair in zip(seen.reference_values, seen.loaded_values, strict=True) if None not in pair]
    known = [value for value in seen.reference_values if value is not None] or [0]
    ends = [min(known), max(known)]
    equal = scatter("equal", "lines", x=ends, y=ends, line={"color": style.GREY, "width": 1})
    sampled = scatter(
        "sampled weights",
        x=[pair[0] for pair in pairs],
        y=[pair[1] for pair in pairs],
        marker={"color": style.BLUE, "size": 4, "opacity": 0.6},
        hovertemplate="expected %{x}<br>loaded %{y}<extra></extra>",
    )
    caption = "Healthy values lie on the line, in small steps."
    if lost := len(seen.loaded_values) - len(pairs):
        caption = f"{lost:,} of {len(seen.loaded_values):,} sampled values are NaN or infinite, and cannot be drawn."
    drawn = figure([equal, sampled], axis(seen.against), axis("as the engine loads it", exponentformat="e"))
    return Plot("Values", caption, drawn)
