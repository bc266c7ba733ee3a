"""Size against KL."""

from itertools import cycle

from workbench.result import JobResult, TradeOff
from workbench.views.figures.style import MARKERS, Plot, Spec, axis, figure, log_axis, scatter, text


def trade_off_plot(result: JobResult, live: bool = False) -> Plot:
    """A click gives a point's place among the plan's own and the alternatives."""
    own = result.trade_offs
    traces = [_points(own, 0, "the plan", *MARKERS[0]) | {"mode": "lines+markers"}]
    for at, (point, style) in enumerate(zip(result.alternatives, cycle(MARKERS[1:])), len(own)):
        traces.append(_points([point], at, text(point.label), *style))
    y = axis("KL (nats)", rangemode="tozero")
    known = [point.kl for point in (*own, *result.alternatives) if point.kl]
    if known and max(known) > 4 * min(known):
        y = log_axis("KL (nats)", min(known) / 2, max(known) * 2)
    several = bool(result.alternatives)
    drawn = figure(traces, axis("added size (MB)"), y, 340 if several else 260, showlegend=several)
    caption = "What keeping the costliest parts in BF16 buys." + (" Click a point to apply it." if live else "")
    return Plot("Mixed precision", caption, drawn, "plan" if live else "")


def _points(points: list[TradeOff], first: int, name: str, colour: str, symbol: str) -> Spec:
    return scatter(
        name,
        x=[point.added_bytes / 1e6 for point in points],
        y=[point.kl for point in points],
        customdata=list(range(first, first + len(points))),
        error_y={"array": [point.kl_standard_error for point in points], "thickness": 1, "color": colour},
        marker={"color": colour, "symbol": symbol, "size": 10},
        line={"color": colour},
        cliponaxis=False,
        hovertemplate="%{x:+,.1f} MB: KL %{y:.3g}<extra></extra>",
    )
