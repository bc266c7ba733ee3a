"""The gap between rollout and trainer: its parts, and its course along the response."""

from workbench.measure.rollouts.records import UNEXPLAINED, Mismatch
from workbench.views.figures.style import BLUE, GREY, ORANGE, Plot, axis, figure, scatter, text
from workbench.views.mismatch_outline import HOW_PARTS_ADD, INTERVAL, PARTS


def parts_plot(mismatch: Mismatch) -> Plot:
    names = list(mismatch.parts)
    margins = [((high or 0) - (low or 0)) / 2 for low, high in map(mismatch.intervals.__getitem__, names)]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [text(PARTS.get(name, name)) for name in names],
        "x": list(mismatch.parts.values()),
        "error_x": {"array": margins, "thickness": 1, "color": GREY},
        "marker": {"color": [ORANGE if name == UNEXPLAINED else BLUE for name in names]},
        "hovertemplate": "%{y}: %{x:.3g}<extra></extra>",
    }
    x = axis("k3 (nats)", zeroline=True, zerolinecolor=GREY, exponentformat="e")
    drawn = figure([bars], x, axis("", autorange="reversed"), showlegend=False)
    return Plot("The parts of k3", f"With {INTERVAL}s. {HOW_PARTS_ADD}", drawn)


def drift_plot(mismatch: Mismatch) -> Plot:
    spans = (mismatch.all_rows or mismatch).drift
    logged, rounding = [span.k3 for span in spans], [mismatch.rounding_drift.get(span.start) for span in spans]
    series = ("logged", ORANGE, "diamond", logged), ("rounding alone", BLUE, "circle", rounding)
    traces = [
        scatter(
            name,
            "lines+markers",
            x=[f"{span.start:,}–{span.stop - 1:,}" for span in spans],
            y=values,
            marker={"color": colour, "symbol": symbol, "size": 8},
            line={"color": colour},
            cliponaxis=False,
        )
        for name, colour, symbol, values in series
    ]
    axes = axis("position in the response", type="category"), axis("k3 (nats)", rangemode="tozero", exponentformat="e")
    return Plot(
        "Drift",
        "If the logged gap grows faster than that of rounding alone, suspect the KV cache or decoding.",
        figure(traces, *axes),
    )
