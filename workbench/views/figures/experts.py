"""Layers against experts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from workbench.measure.records import ExpertMetrics, Metric
from workbench.result import JobResult
from workbench.views.figures import style
from workbench.views.figures.style import ColourScale, Grid, Plot, as_grid, counting_axis, error_scale, heatmap
from workbench.views.module_map import locate_label
from workbench.views.words import percent


class _Measure(NamedTuple):
    title: str
    caption: str
    read: Callable[[ExpertMetrics], list[Metric]]
    scale: Callable[..., ColourScale]  # from each stage's values
    blank: str = style.NAN


def _worst_weight(experts: ExpertMetrics) -> list[Metric]:
    by_expert = zip(*experts.weight_error.values(), strict=False)
    return [None if None in errors else max(error or 0 for error in errors) for errors in by_expert]


def _load(experts: ExpertMetrics) -> list[Metric]:
    return [count if experts.routed else None for count in experts.tokens]


def _load_scale(*grids: Grid) -> ColourScale:
    return ColourScale(0.5, max(float(np.nan_to_num(grid).max(initial=2)) for grid in grids), "{:,.0f}".format)


def _measures(result: JobResult) -> list[_Measure]:
    output = "Each expert's output, given the reference's input."
    weights = [_Measure("Weight error", "The worst of each expert's matrices.", _worst_weight, error_scale)]
    if not result.weights_compared:
        output, weights = "What loading and rounded inputs do to each expert. Its weights were not compared.", []
    routing, shares = "Each expert's tokens that quantizing sends elsewhere.", ColourScale(0, 1, percent, log=False)
    return [
        _Measure("Output error", output, lambda experts: experts.output_error, error_scale),
        *weights,
        _Measure("Load", "The tokens routed to each expert.", _load, _load_scale, "undefined"),
        _Measure("Routing change", routing, lambda experts: experts.routing_changed, lambda *_: shares, "undefined"),
    ]


def expert_plots(result: JobResult) -> dict[str, dict[str, Plot]]:
    """By measure, a plot by stage. Before and after share one colour scale."""
    stages = {"Before": result.before, "After" if result.before else "": result}
    drawn = {
        name: (sparse, _blamed(stage))
        for name, stage in stages.items()
        if stage and (sparse := {one.index: one.experts for one in stage.layers if one.experts and one.experts.tokens})
    }
    plots = {}
    for measure in _measures(result) if drawn else ():
        grids = {name: as_grid(list(map(measure.read, sparse.values()))) for name, (sparse, _) in drawn.items()}
        scale = measure.scale(*grids.values())
        plots[measure.title] = {
            name: _plot(measure, scale, grids[name], list(sparse), blamed) for name, (sparse, blamed) in drawn.items()
        }
    return plots


def _blamed(result: JobResult) -> set[tuple[int, int]]:
    """Single experts, by number and layer."""
    named = (locate_label(label) for found in result.errors for label in found.modules)
    return {(expert, place.layer) for place, expert in named if place.layer is not None and expert is not None}


def _plot(measure: _Measure, scale: ColourScale, values: Grid, layers: list[int], blamed: set[tuple[int, int]]) -> Plot:
    traces = heatmap(values, layers, measure.title.lower(), scale, "layer %{y}, expert %{x}", measure.blank)
    if 0 < len(blamed) <= style.MOST_CROSSES:
        columns, rows = map(list, zip(*sorted(blamed), strict=True))
        ring = {"symbol": "circle-open", "size": 15, "color": style.RED, "line": {"width": 2.5}}
        rings = style.scatter("named by an error", x=columns, y=rows, marker=ring, showlegend=True, cliponaxis=False)
        traces.append(rings | {"hoverinfo": "skip"})  # lets clicks and hovering through to the cells under them
    x = counting_axis("expert", values.shape[1], range=[-0.5, values.shape[1] - 0.5])
    y = counting_axis("layer", len(layers), range=[layers[-1] + 0.5, layers[0] - 0.5])
    drawn = style.figure(traces, x, y, min(max(90 + 12 * len(layers), 220), 560))
    return Plot(measure.title, measure.caption, drawn, "expert")
