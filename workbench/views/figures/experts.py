"""Layers against experts."""

from collections.abc import Callable

import numpy as np

from workbench.numerics.records import ExpertFigures, Figure
from workbench.result import JobResult
from workbench.views.figures.style import Grid, Plot, as_grid, counting_axis, figure, heatmap


def _worst_weight(experts: ExpertFigures) -> list[Figure]:
    by_expert = zip(*experts.weight_error.values(), strict=False)
    return [None if None in errors else max(error or 0 for error in errors) for errors in by_expert]


# Title, caption, number format, the least top of the colour scale (so that healthy rounding looks calm), and values.
_MEASURES: tuple[tuple[str, str, str, float, Callable[[ExpertFigures], list[Figure]]], ...] = (
    ("Output error", "Each expert's output, given the reference's input.", ".1%", 0.15, lambda e: e.output_error),
    ("Weight error", "The worst of each expert's three matrices.", ".1%", 0.1, _worst_weight),
    ("Load", "Tokens that the reference routes to each expert.", ",d", 1, lambda e: [*e.tokens]),
    ("Routing change", "Each expert's tokens that FP8 sends elsewhere.", ".0%", 1, lambda e: e.routing_changed),
)


def expert_plots(result: JobResult) -> dict[str, dict[str, Plot]]:
    """By measure, a plot by stage. Before and after share one colour scale."""
    stages = {"Before": result.before, "After" if result.before else "": result}
    layers = {
        name: sparse
        for name, stage in stages.items()
        if stage and (sparse := {one.index: one.experts for one in stage.layers if one.experts and one.experts.tokens})
    }
    plots = {}
    for title, caption, form, least, read in _MEASURES if layers else ():
        grids = {name: as_grid(list(map(read, sparse.values()))) for name, sparse in layers.items()}
        top = max(float(grid[np.isfinite(grid)].max(initial=least)) for grid in grids.values())
        drawn = {name: _plot(title, caption, form, grid, list(layers[name]), top) for name, grid in grids.items()}
        plots[title] = drawn
    return plots


def _plot(title: str, caption: str, form: str, values: Grid, layers: list[int], top: float) -> Plot:
    traces = heatmap(values, layers, title.lower(), form, "layer %{y}, expert %{x}", top)
    x = counting_axis("expert", values.shape[1], range=[-0.5, values.shape[1] - 0.5])
    y = counting_axis("layer", len(layers), range=[layers[-1] + 0.5, layers[0] - 0.5])
    return Plot(title, caption, figure(traces, x, y, min(max(90 + 12 * len(layers), 220), 560)), "expert")
