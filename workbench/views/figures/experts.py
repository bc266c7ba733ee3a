"""Layers against experts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from workbench.measure.records import ExpertMetrics, LayerMetrics, Metric
from workbench.result import JobResult
from workbench.views.figures import style
from workbench.views.figures.style import ColourScale, Grid, Plot, Spec, as_grid, counting_axis, error_scale, heatmap
from workbench.views.module_map import locate_label
from workbench.views.words import percent


class _Measure(NamedTuple):
    title: str
    caption: str
    read: Callable[[ExpertMetrics], list[Metric]]
    scale: Callable[..., ColourScale]  # from each stage's values
    unmeasured: Callable[[LayerMetrics], bool] = lambda _: True  # whether a NaN there is none of the expert's doing


def _worst_weight(experts: ExpertMetrics) -> list[Metric]:
    by_expert = zip(*experts.weight_error.values(), strict=False)
    return [None if None in errors else max(error or 0 for error in errors) for errors in by_expert]


def has_nan_input(layer: LayerMetrics) -> bool:
    """Of its experts. With no reference, one NaN weight gives that to every later layer."""
    part = layer.parts.get("experts")
    return bool(part and part.nan_input) or bool(layer.experts and not layer.experts.routed)


def _load(experts: ExpertMetrics) -> list[Metric]:
    return [count if experts.routed else None for count in experts.tokens]


def _load_scale(*grids: Grid) -> ColourScale:
    return ColourScale(0.5, max(float(np.nan_to_num(grid).max(initial=2)) for grid in grids), "{:,.0f}".format)


def _measures(result: JobResult) -> list[_Measure]:
    output = "Each expert's output, given the reference's input."
    weights = [
        _Measure("Weight error", "The worst of each expert's matrices.", _worst_weight, error_scale, lambda _: False)
    ]
    if not result.weights_compared:
        output, weights = "What loading and rounded inputs do to each expert. Its weights were not compared.", []
    routing, shares = "Each expert's tokens that quantizing sends elsewhere.", ColourScale(0, 1, percent, log=False)
    return [
        _Measure("Output error", output, lambda experts: experts.output_error, error_scale, has_nan_input),
        *weights,
        _Measure("Load", "The tokens routed to each expert.", _load, _load_scale),
        _Measure("Routing change", routing, lambda experts: experts.routing_changed, lambda *_: shares),
    ]


def expert_plots(result: JobResult) -> dict[str, dict[str, Plot]]:
    """By measure, a plot by stage. Before and after share one colour scale."""
    stages = {"Before": result.before, "After" if result.before else "": result}
    drawn = {
        name: (sparse, stage)
        for name, stage in stages.items()
        if stage and (sparse := {one.index: one.experts for one in stage.layers if one.experts and one.experts.tokens})
    }
    plots = {}
    for measure in _measures(result) if drawn else ():
        grids = {name: as_grid(list(map(measure.read, sparse.values()))) for name, (sparse, _) in drawn.items()}
        scale = measure.scale(*grids.values())
        plots[measure.title] = {
            name: _plot(measure, scale, grids[name], list(sparse), stage, stage is not result)
            for name, (sparse, stage) in drawn.items()
        }
    return plots


def _blamed(result: JobResult) -> set[tuple[int, int]]:
    """Single experts, by number and layer."""
    named = (locate_label(label) for found in result.errors for label in found.modules)
    return {(expert, place.layer) for place, expert in named if place.layer is not None and expert is not None}


def _plot(
    measure: _Measure, scale: ColourScale, values: Grid, layers: list[int], stage: JobResult, before: bool
) -> Plot:
    unmeasured = [layer.index for layer in stage.layers if measure.unmeasured(layer)]
    traces = heatmap(values, layers, measure.title.lower(), scale, "layer %{y}, expert %{x}", unmeasured)
    if 0 < len(blamed := _blamed(stage)) <= style.MOST_CROSSES:
        traces += _frames(blamed, *values.shape)
    x = counting_axis("expert", values.shape[1], range=[-0.5, values.shape[1] - 0.5])
    y = counting_axis("layer", len(layers), range=[layers[-1] + 0.5, layers[0] - 0.5])
    height = min(max(90 + (24 if style.is_labelled(values) else 12) * len(layers), 220), 560)
    drawn = style.figure([trace | style.BEFORE for trace in traces] if before else traces, x, y, height)
    return Plot(measure.title, measure.caption, drawn, "expert")


def _frames(blamed: set[tuple[int, int]], rows: int, columns: int) -> list[Spec]:
    """Around each cell, or wider where cells are thin. Black inside white shows on any colour, in either theme."""
    wide, tall = max(0.48, columns / 120), max(0.48, rows / 70)
    x: list[float | None] = []
    y: list[float | None] = []
    for expert, layer in sorted(blamed):
        x += [*(expert + wide * side for side in (-1, 1, 1, -1, -1)), None]
        y += [*(layer + tall * side for side in (-1, -1, 1, 1, -1)), None]
    shared = {"hoverinfo": "skip", "legendgroup": "blamed"}  # clicks and hovering go through to the cells
    frames = [
        style.scatter("frame", "lines", x=x, y=y, line={"color": colour, "width": width}, showlegend=False, **shared)
        for colour, width in (("white", 6), ("black", 2))
    ]
    key = {"symbol": "square-open", "size": 12, "color": style.GREY, "line": {"width": 2}}
    return [*frames, style.scatter("named by an error", x=[None], y=[None], marker=key, showlegend=True, **shared)]
