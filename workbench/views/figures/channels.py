"""A module's input: its channels, and its values against the format's grid."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import TYPE_CHECKING

from workbench.checkpoint.names import abbreviate
from workbench.measure.records import Metric, as_metric
from workbench.views.figures import style
from workbench.views.figures.style import Plot, Spec, axis, figure, log_axis, scatter
from workbench.views.words import number, small_share

if TYPE_CHECKING:
    from workbench.measure.channels import Channels, Histogram, Rounding

_MOST_HISTOGRAMS = 2
_MOST_MARKED, _MOST_LABELLED = 64, 5


def input_plots(seen: Channels) -> list[Plot]:
    if not seen.largest:
        return []
    plots, shown = [_ranges(seen)], [one for one in seen.roundings if one.histogram.counts][:_MOST_HISTOGRAMS]
    for one in shown:
        whose = f" For {abbreviate(one.modules).replace('`', '')}." if len(seen.roundings) > 1 else ""
        plots.append(_against_grid(one, whose))
    if not shown:
        drawn = _histogram(seen.histogram, "magnitude", [], [])
        plots.append(Plot("Input values", "Zeros are left out.", drawn))
    return plots + [_losses(one) for one in shown[:1] if one.clipped or one.flushed]


def _ranges(seen: Channels) -> Plot:
    line = {"color": style.BLUE, "width": 1, "shape": "hvh"}
    hover = "channel %{x}<br>%{y}<extra></extra>"
    traces = [
        scatter("lowest", "lines", y=_short(seen.low), line=line, showlegend=False, hovertemplate=hover),
        scatter("range", "lines", y=_short(seen.high), line=line, fill="tonexty", hovertemplate=hover),
    ]
    if marked := seen.outliers[:_MOST_MARKED]:
        peaks = [max(seen.low[at], seen.high[at], key=abs) for at in marked]
        traces.append(
            scatter(
                "stands out",
                "markers+text",
                x=marked,
                y=_short(peaks),
                text=[str(at) if rank < _MOST_LABELLED else "" for rank, at in enumerate(marked)],
                textposition=["top center" if peak > 0 else "bottom center" for peak in peaks],
                textfont={"color": style.RED},
                marker={"color": style.RED, "size": 8, "symbol": "diamond"},
                cliponaxis=False,
                hovertemplate=hover,
            )
        )
    limits = [one.limit for one in seen.roundings if one.limit]
    if limits and (limit := min(limits)) < 2 * abs(seen.largest[0].peak):
        x, y = [0, len(seen.low) - 1, None] * 2, [limit, limit, None, -limit, -limit, None]
        dashed = {"color": style.ORANGE, "width": 1.5, "dash": "dash"}
        traces.append(scatter("clipped beyond", "lines", x=x, y=y, line=dashed, hoverinfo="y"))
    drawn = figure(traces, axis("input channel", showgrid=False), axis("value", exponentformat="e"))
    return Plot("Range of each channel", "From its lowest value to its highest, over all the rows.", drawn)


def _against_grid(one: Rounding, whose: str) -> Plot:
    least, most, edges = one.grid[0] / 2, one.grid[-1], one.histogram.edges
    ticks = scatter(
        "the format's values",
        x=[round(math.log2(value), 3) for value in one.grid],
        y=[0.5] * len(one.grid),
        text=list(map(number, one.grid)),
        yaxis="y2",
        marker={"symbol": "line-ns-open", "size": 10, "color": style.GREEN, "line": {"width": 1}},
        hovertemplate="%{text}<extra></extra>",
    )
    zones = [
        (f"flushed: {small_share(one.flushed)}", min(edges[0], least / 2), least, style.ORANGE),
        (f"clipped: {small_share(one.clipped)}", most, max(edges[-1], most * 2), style.RED),
    ]
    drawn = _histogram(one.histogram, "magnitude over its scale", [ticks], zones)
    drawn["layout"]["yaxis"]["domain"] = [0.1, 1]
    drawn["layout"]["yaxis2"] = {"domain": [0, 0.08], "visible": False, "range": [0, 1], "fixedrange": True}
    drawn["layout"]["xaxis"]["anchor"] = "y2"
    return Plot("Input against the grid", f"Each value goes to the nearest green mark, or to zero.{whose}", drawn)


def _histogram(histogram: Histogram, title: str, more: list[Spec], zones: list[tuple[str, float, float, str]]) -> Spec:
    """The axis is of octaves, since plotly's bars have no even width on a logarithmic one."""
    bins = list(pairwise(histogram.edges))
    bars = {
        "type": "bar",
        "name": "values",
        "showlegend": False,
        "x": [round(math.log2(low * high) / 2, 3) for low, high in bins],
        "y": histogram.counts,
        "customdata": [f"{number(low)} to {number(high)}" for low, high in bins],
        "marker": {"color": style.BLUE, "line": {"width": 0}},
        "hovertemplate": "%{customdata}<br>%{y:,} values<extra></extra>",
    }
    shapes = [
        {"type": "rect", "x0": math.log2(low), "x1": math.log2(high), "yref": "paper", "y0": 0, "y1": 1}
        | {"name": name, "showlegend": True, "fillcolor": colour, "opacity": 0.25, "line": {"width": 0}}
        for name, low, high, colour in zones
    ]
    ends = [*histogram.edges, *(end for zone in zones for end in zone[1:3])]
    ticks = log_axis("", min(ends), max(ends))
    x = axis(title, tickvals=list(map(math.log2, ticks["tickvals"])), ticktext=ticks["ticktext"], showgrid=False)
    y = log_axis("values", 1, max(histogram.counts), "{:,.0f}".format)
    y["range"] = [-0.3, math.log10(max(histogram.counts)) + 0.2]
    return figure([bars, *more], x, y, bargap=0, shapes=shapes)


def _losses(one: Rounding) -> Plot:
    traces = []
    for name, shares, colour, symbol in (
        ("flushed to zero", one.flushed_by_channel, style.ORANGE, "circle"),
        ("clipped", one.clipped_by_channel, style.RED, "diamond"),
    ):
        if channels := [at for at, share in enumerate(shares) if share]:
            traces.append(
                scatter(
                    name,
                    x=channels,
                    y=_short([shares[at] for at in channels]),
                    marker={"color": colour, "size": 5, "symbol": symbol},
                    hovertemplate=f"channel %{{x}}<br>%{{y:.2%}} {name}<extra></extra>",
                )
            )
    count = len(one.flushed_by_channel)
    x = axis("input channel", showgrid=False, range=[-0.02 * count, 1.02 * count])
    drawn = figure(traces, x, axis("share of its values", tickformat="~%", rangemode="tozero"))
    return Plot("Lost in each channel", "Values are flushed sooner where they share a scale with a huge one.", drawn)


def _short(values: list[float]) -> list[Metric]:
    return list(map(as_metric, values))
