"""Size against KL."""

import math
from itertools import cycle

from workbench.result import JobResult, TradeOff
from workbench.views.figures.style import BLUE, GREY, MARKERS, Plot, Spec, axis, figure, log_axis, scatter, text
from workbench.views.words import number

_BARS = "Each bar is the paired 95% interval against the plan: one that crosses the dashed line is within noise."


def trade_off_plot(result: JobResult, live: bool = False, applied: int | None = None) -> Plot:
    """A click gives a point's place among the plan's own and the alternatives, as `applied` does.

    Markers are hollow, and no two have the same shape and size, so that one cannot hide another.
    """
    own, points = result.trade_offs, [*result.trade_offs, *result.alternatives]
    y, floor = _kl_axis(points)
    circles = {"color": BLUE, "symbol": "circle-open", "size": [7 + 4 * at for at in range(len(own))]}
    traces = [_points(own, 0, "the plan", circles, floor) | {"mode": "lines+markers"}]
    for at, (point, (colour, symbol)) in enumerate(zip(result.alternatives, cycle(MARKERS[1:]))):
        marker = {"color": colour, "symbol": f"{symbol}-open", "size": 14 + 4 * (at // len(MARKERS[1:]))}
        traces.append(_points([point], len(own) + at, text(point.label), marker, floor))
    caption, marks = ["What keeping the costliest parts in BF16 buys."], {}
    if any(point.kl_margin is not None for point in points) and own[-1].kl is not None:
        level, line = max(own[-1].kl, floor), {"color": GREY, "width": 1, "dash": "dash"}
        marks["shapes"] = [{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level, "line": line}]
        caption.append(_BARS)
    if applied is not None and (kl := points[applied].kl) is not None:
        place = {"x": points[applied].added_bytes / 1e6, "y": math.log10(max(kl, floor)) if floor else kl}
        marks["annotations"] = [place | {"text": "applied", "ax": 30, "ay": -30, "arrowcolor": GREY, "standoff": 8}]
    several = bool(result.alternatives)
    drawn = figure(traces, axis("added size (MB)"), y, 360 if several else 260, showlegend=several, **marks)
    caption += ["Click a point to apply it."] if live else []
    return Plot("Mixed precision", " ".join(caption), drawn, "plan" if live else "")


def _kl_axis(points: list[TradeOff]) -> tuple[Spec, float]:
    """With the height at which a KL of 0 is drawn. A log axis has no 0, so it gets a tick for that at its foot."""
    known = [point.kl for point in points if point.kl and point.kl > 0]
    if not known or max(known) <= 4 * min(known):
        return axis("KL (nats)", rangemode="tozero"), 0
    spec, floor = log_axis("KL (nats)", min(known) / 2, max(known) * 2), min(known) / 5
    if any(point.kl is not None and point.kl <= (point.kl_margin or 0) for point in points):
        spec |= {"tickvals": [floor, *spec["tickvals"]], "ticktext": ["0", *spec["ticktext"]]}
    return spec, floor


def _points(points: list[TradeOff], first: int, name: str, marker: Spec, floor: float) -> Spec:
    heights = [None if point.kl is None else max(point.kl, floor) for point in points]
    above = [point.kl_margin or 0 for point in points]
    below = [min(margin, (height or floor) - floor) for margin, height in zip(above, heights, strict=True)]
    return scatter(
        name,
        x=[point.added_bytes / 1e6 for point in points],
        y=heights,
        customdata=list(range(first, first + len(points))),
        text=[text(f"{point.label or 'layers in BF16'}: KL {number(point.kl)}") for point in points],
        error_y={"array": above, "arrayminus": below, "thickness": 1, "color": marker["color"], "visible": any(above)},
        marker=marker | {"line": {"width": 2}},
        line={"color": marker["color"], "width": 1.5},
        cliponaxis=False,
        hovertemplate="%{text}, %{x:+,.1f} MB<extra></extra>",
    )
