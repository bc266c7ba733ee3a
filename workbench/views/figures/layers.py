"""Error layer by layer. With fixes, before and after share the axes."""

import math
import textwrap
from collections.abc import Callable
from itertools import cycle

from workbench.checkpoint.names import number_ranges
from workbench.measure.records import LayerMetrics, Metric
from workbench.result import JobResult
from workbench.thresholds import MATRIX_MARGIN
from workbench.views.figures import style
from workbench.views.figures.experts import has_nan_input
from workbench.views.figures.style import (
    BEFORE,
    BLUE,
    GREY,
    MARKERS,
    ORANGE,
    PURPLE,
    RED,
    Plot,
    Spec,
    axis,
    figure,
    scatter,
)
from workbench.views.words import isolated_sample, percent

_ROW = 0.09  # of a plot's height
_UNMEASURED = "not measured"
Series = dict[int, Metric]  # by layer; None is a NaN, and a layer that lacks the figure is left out


def layer_plots(result: JobResult) -> list[Plot]:
    """Where the weights were not compared, there is nothing to say of them, and no error to expect."""
    worst = {one.index: one.experts.worst_output for one in result.layers if one.experts}
    experts = _line({layer: error for layer, (_, error) in worst.items()}, "worst expert", PURPLE, "triangle-up", "dot")
    experts["text"] = [f"expert {expert}, {percent(error)}" for expert, error in worst.values()]
    experts["customdata"] = [expert for expert, _ in worst.values()]  # a click opens the one that is named
    plots = []
    title = "error of the experts' output"
    if drawn := _measured(result, "moe_error", lambda layer: layer.experts, title, experts, unmeasured=has_nan_input):
        sample = isolated_sample(result.layers)
        caption = f"The experts' median, given an exact input{sample}. A spike is the layer's own."
        plots.append(Plot("Isolated error", caption, drawn, "layer"))
    if drawn := _measured(result, "hidden_error", lambda layer: layer.parts, "error of the layer's output"):
        plots.append(Plot("Cumulative error", "The hidden state, quantized from the first layer on.", drawn, "layer"))
    if drawn := _measured(result, "weight_error", lambda _: result.weights_compared, "error of the weights"):
        caption = "Each layer's worst matrix or norm. A fault in one block may stay inside the band."
        plots.append(Plot("Worst weight", caption, drawn, "weight"))
    routing = "routing_changed", lambda layer: layer.experts, "share of tokens"
    if drawn := _measured(result, *routing, nan="undefined", unmeasured=has_nan_input):
        caption = "Tokens whose set of experts changes. Some change is normal."
        plots.append(Plot("Routing change", caption, drawn, "layer"))
    return plots


def _measured(
    result: JobResult,
    name: str,
    has: Callable[[LayerMetrics], object],
    y_title: str,
    *more: Spec,
    nan: str = "NaN",
    unmeasured: Callable[[LayerMetrics], bool] = lambda _: False,
) -> Spec:
    """The field `name` of each layer that `has` it. Empty if none does. An `unmeasured` layer's NaN is not its own."""

    def read(stage: JobResult | None, field: str) -> Series:
        return {one.index: getattr(one, field, None) for one in (stage.layers if stage else []) if has(one)}

    now, before = read(result, name), read(result.before, name)
    if not now:
        return {}
    traces, stem = [], name.removesuffix("_error")
    if result.weights_compared:
        traces += _expected_range(read(result, f"{stem}_expected"), read(result, f"{stem}_limit"))
    if before:
        traces.append(_line(before, "before", ORANGE, "diamond", "dash") | BEFORE)
    traces += [_line(now, "after" if before else "measured", BLUE, "circle"), *more]
    marks = []
    for stage, series, when in ((result.before, before, " before"), (result, now, " after" if before else "")):
        excused = {one.index for one in stage.layers if unmeasured(one)} if stage else set()
        nans = {index for index, value in series.items() if value is None}
        marks += [
            mark if stage is result else mark | BEFORE for mark in _marks(nans - excused, nans & excused, nan, when)
        ]
    return _by_layer(result, traces, marks, y_title)


def _marks(own: set[int], excused: set[int], nan: str = "NaN", when: str = "") -> list[Spec]:
    """For layers with no figure: those with a NaN of their own, and those that were given one."""
    kinds = (own, nan, {"symbol": "x", "color": RED}), (excused, _UNMEASURED, {"symbol": "circle-open", "color": GREY})
    return [
        scatter(
            name + when, x=sorted(layers), marker=marker, hovertemplate=f"layer %{{x}}: {name}{when}<extra></extra>"
        )
        for layers, name, marker in kinds
        if layers
    ]


def part_plots(result: JobResult) -> list[Plot]:
    """Which part of each layer the error comes from, and what each layer costs."""
    parts = {
        name: {layer.index: layer.parts[name].isolated for layer in result.layers if name in layer.parts}
        for name in dict.fromkeys(name for layer in result.layers for name in layer.parts)
    }
    if not parts:
        return []
    lines = [
        _line(series, style.text(name.replace("_", " ")), *marker)
        for (name, series), marker in zip(parts.items(), cycle(MARKERS))
    ]
    nans = [
        (one.index, part.nan_input) for one in result.layers for part in one.parts.values() if part.isolated is None
    ]
    own = {index for index, nan_input in nans if not nan_input}
    drawn = _by_layer(result, lines, _marks(own, {index for index, _ in nans} - own), "error of the part's output")
    plots = [Plot("Isolated error by part", "Each part, given an exact input.", drawn, "layer")]
    costs = {layer.index: layer.cost for layer in result.layers if layer.cost is not None}
    if costs and result.weights_compared:
        bars = {"type": "bar", "x": list(costs), "y": list(costs.values()), "name": "cost", "marker": {"color": BLUE}}
        drawn = figure([bars], _layer_axis(result), axis("share of the KL", tickformat=".3~%"), 280, showlegend=False)
        plots.append(Plot("Cost", "Estimated for healthy layers. Keep the costliest in BF16 first.", drawn, "layer"))
    return plots


def _line(series: Series, name: str, colour: str, symbol: str, dash: str = "solid") -> Spec:
    return scatter(
        name,
        "lines+markers",
        x=list(series),
        y=list(series.values()),
        line={"color": colour, "width": 2, "dash": dash},
        marker={"symbol": symbol, "size": (7 if len(series) < 30 else 5) + (3 if dash == "dash" else 0)},
        cliponaxis=False,
        text=list(map(percent, series.values())),
        hovertemplate="layer %{x}: %{text}",
    )


def _expected_range(expected: Series, limits: Series) -> list[Spec]:
    known = {index: value for index, value in expected.items() if value}
    if not known:
        return []
    x: list[float] = list(known)
    x = [x[0] - 0.5, *x, x[-1] + 0.5]
    low = [value / MATRIX_MARGIN for value in known.values()]
    high = [limits.get(index) or value * MATRIX_MARGIN for index, value in known.items()]
    y = [low[0], *low, low[-1], high[-1], *high[::-1], high[0]]
    band = {"fill": "toself", "fillcolor": "rgba(0,158,115,0.22)", "line": {"width": 0}, "hoverinfo": "skip"}
    return [scatter("expected band", "lines", x=x + x[::-1], y=y) | band]


def _layer_axis(result: JobResult) -> Spec:
    indices = [layer.index for layer in result.layers]
    return style.counting_axis("layer", len(indices), range=[min(indices) - 0.5, max(indices) + 0.5])


def _by_layer(result: JobResult, traces: list[Spec], marks: list[Spec], y_title: str) -> Spec:
    values = [value for trace in traces for value in trace["y"] if value and value > 0]
    least, most = min(values, default=0.01), max(values, default=0.01)
    y = axis(y_title, tickformat=".3~%", range=[0, most * 1.1])
    if most > 2 or most > 200 * least:
        low, high = math.log10(least), math.log10(most)
        y |= style.log_axis(
            y_title, least / 1.6, most * 1.6, lambda share: percent(share) if share >= 1e-3 else f"{100 * share:g}%"
        )
        y["range"] = [low - 0.2, high + 0.05 * (high - low) + 0.2]
    for row, mark in enumerate(marks):
        mark |= {"y": [row] * len(mark["x"]), "yaxis": "y2", "showlegend": False, "cliponaxis": False}
        mark["marker"]["size"] = 9 if len(result.layers) < 30 else 7
    # NaNs have rows of their own above the scale, under a row for the label of the bad layers.
    marked = _bad_layers(result)
    top = 1 - _ROW if marked else 1
    y["domain"] = [0, top - _ROW * len(marks) - (0.03 if marks else 0)]
    if marks:
        rows = {
            "tickvals": list(range(len(marks))),
            "ticktext": [mark["name"] for mark in marks],
            "range": [len(marks) - 0.5, -0.5],
        }
        marked["yaxis2"] = axis("", domain=[top - _ROW * len(marks), top], fixedrange=True, **rows)
    return figure(traces + marks, _layer_axis(result), y, 280, **marked)


def _bad_layers(result: JobResult) -> Spec:
    """Each layer with a fault of its own. Of those that only pass a NaN on, the first."""
    for stage, when in ((result, ""), (result.before, ", before")):
        layers = stage.layers if stage and not stage.wrong_reference else []
        first = [layer.index for layer in layers if layer.status != "ok"][:1]
        if bad := sorted({*first, *(layer.index for layer in layers if layer.status == "faulty")}):
            band = {"type": "rect", "y0": 0, "y1": 1, "yref": "paper", "layer": "below", "line": {"width": 0}}
            words = textwrap.shorten(number_ranges(bad).strip("{}").replace(",", ", "), 48, placeholder=" …")
            label = {"x": 0, "y": 1, "xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "top"}
            label |= {"text": f"bad {'layers' if len(bad) > 1 else 'layer'}{when}: {words}", "showarrow": False}
            return {
                "shapes": [band | {"x0": at - 0.4, "x1": at + 0.4, "fillcolor": "rgba(213,94,0,0.16)"} for at in bad],
                "annotations": [label | {"borderpad": 3, "font": {"color": RED}}],
            }
    return {}
