"""What all figures share. The colours are Okabe and Ito's, and read on white and on black alike."""

import base64
import html
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.measure.records import Metric
from workbench.views.words import percent

Spec = dict[str, Any]
Grid = NDArray[np.float32]

BLUE, ORANGE, RED, GREEN, PURPLE, GREY = "#2b8fd0", "#e69f00", "#d55e00", "#009e73", "#cc79a7", "#888888"
MARKERS = ((BLUE, "circle"), (ORANGE, "diamond"), (GREEN, "square"), (PURPLE, "triangle-up"), (GREY, "star"))
_RULE = "rgba(136,136,136,0.22)"
MOST_CROSSES = 300
MOST_WORDED_CELLS = 4096  # larger maps are sent as numbers
NAN, UNMEASURED = "NaN or infinite", "not measured, after a NaN"
BEFORE = {"meta": {"before": True}}  # on a trace, so that a click on it opens the model from before the fixes
MOST_LABELLED_CELLS = 100, 12  # in all, and across


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    figure: Spec
    click: str = ""  # what a click on it picks: a layer, its worst weight, an expert, or a plan


def text(words: object) -> str:
    """Plotly reads tags in labels, and `%{…}` in templates."""
    return html.escape(str(words), quote=False).replace("%{", "%&#123;")


def axis(title: str, **more: Any) -> Spec:
    return {
        "title": {"text": title, "standoff": 8, "font": {"size": 12}},
        "gridcolor": _RULE,
        "linecolor": _RULE,
        "zeroline": False,
        "automargin": True,
    } | more


def counting_axis(title: str, count: int, **more: Any) -> Spec:
    """Ticks on whole numbers only."""
    step = next(step for step in (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, count) if count <= 13 * step)
    return axis(title, tick0=0, dtick=step, showgrid=False, **more)


def log_axis(title: str, low: float, high: float, words: Callable[[float], str] = "{:g}".format) -> Spec:
    ticks = _log_ticks(low, high, words)
    return axis(title, type="log", tickvals=list(ticks), ticktext=list(ticks.values()))


def scatter(name: str, mode: str = "markers", **more: Any) -> Spec:
    return {"type": "scatter", "mode": mode, "name": name} | more


def figure(traces: list[Spec], x: Spec, y: Spec, height: int = 260, **more: Any) -> Spec:
    layout = {
        "xaxis": x,
        "yaxis": y,
        "height": height,
        "margin": {"l": 56, "r": 12, "t": 30, "b": 44},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "-apple-system, 'Segoe UI', Helvetica, Arial, sans-serif", "size": 12, "color": GREY},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": GREY, "activecolor": BLUE, "orientation": "v"},
        "showlegend": True,
    }
    return {"data": traces, "layout": layout | more}


def as_grid(rows: list[list[Metric]]) -> Grid:
    width = max(map(len, rows))
    values = np.array([row + [None] * (width - len(row)) for row in rows], dtype=np.float64)
    largest = np.finfo(np.float32).max  # a scale that never loaded is this large, and rounding takes it beyond
    return values.clip(-largest, largest).astype(np.float32)


class ColourScale(NamedTuple):
    """Values beyond its ends take the ends' colours, so that one outlier does not flatten the rest."""

    low: float
    high: float
    words: Callable[[float], str]
    log: bool = True

    def place(self, values: Grid) -> Grid:
        clipped = values.clip(self.low, self.high)
        return np.log10(clipped) if self.log else clipped


def error_scale(*grids: Grid) -> ColourScale:
    """From 1% to at least 30%, so that healthy rounding looks calm, and to at most ten times."""
    largest = max(float(grid[np.isfinite(grid)].max(initial=0)) for grid in grids)
    return ColourScale(0.01, min(max(largest, 0.3), 10), percent)


def _log_ticks(low: float, high: float, words: Callable[[float], str]) -> dict[float, str]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    leads = (1, 2, 5) if high < 30 * low else (1, 3) if high < 2000 * low else (1,)
    values = (lead * 10.0**power for power in range(first, last + 1, (last - first) // 7 + 1) for lead in leads)
    return {value: words(value).replace(".0%", "%") for value in values if 0.999 * low <= value <= 1.001 * high}


def is_labelled(values: Grid) -> bool:
    return bool(values.size <= MOST_LABELLED_CELLS[0] and values.shape[1] <= MOST_LABELLED_CELLS[1])


def heatmap(
    values: Grid, rows: list[int], title: str, scale: ColourScale, hover: str, unmeasured: Collection[int] = ()
) -> list[Spec]:
    """A NaN is drawn in red and crossed, never left empty. In the `unmeasured` rows it is no fault, and is grey."""
    finite = np.isfinite(values)
    unknown = ~finite & np.isin(rows, list(unmeasured))[:, None]
    broken = ~finite & ~unknown
    cells = {"type": "heatmap", "y": rows, "hoverongaps": False}
    if max(values.shape) <= 64:
        cells |= {"xgap": 1, "ygap": 1}
    traces = []
    if finite.any():
        known, ends = np.where(finite, values, np.nan), scale.place(np.array(scale[:2], np.float32))
        trace = cells | {"z": _packed(scale.place(known), "f4"), "colorscale": "Viridis"}
        trace |= {"zmin": float(ends[0]), "zmax": float(ends[1]), "colorbar": _colour_bar(title, scale, values[finite])}
        if values.size <= MOST_WORDED_CELLS:
            trace["text"] = [["" if math.isnan(one) else scale.words(one) for one in row] for row in known.tolist()]
            trace["hovertemplate"] = f"{hover}<br>{title}: %{{text}}<extra></extra>"
        else:
            trace["customdata"] = _packed(known, "f4")
            trace["hovertemplate"] = f"{hover}<br>{title}: %{{customdata:.3~g}}<extra></extra>"
        if is_labelled(values):
            trace |= {"texttemplate": "%{text}", "textfont": {"size": 11}}
        traces.append(trace)
    if unknown.any():
        grey: Spec = {"z": _packed(np.where(unknown, 1, np.nan), "f4"), "colorscale": [[0, _RULE], [1, _RULE]]}
        grey |= {"name": UNMEASURED, "hovertemplate": f"{hover}<br>{UNMEASURED}<extra></extra>"}
        traces.append(cells | grey | {"zmin": 0, "zmax": 1, "showscale": False, "showlegend": True})
    if broken.any():
        where = np.argwhere(broken)
        crossed = where[np.random.default_rng(0).permutation(len(where))[:MOST_CROSSES]]
        mask = cells | {
            "z": _packed(broken, "u1"),
            "zmin": 0,
            "zmax": 1,
            "colorscale": [[0, "rgba(0,0,0,0)"], [1, RED]],
            "showscale": False,
            "hoverinfo": "skip",
        }
        crosses = scatter(
            f"{NAN} ({len(where):,})",
            showlegend=True,
            x=crossed[:, 1].tolist(),
            y=[rows[row] for row in crossed[:, 0]],
            marker={"symbol": "x", "size": 9, "color": "white", "line": {"color": RED, "width": 1}},
            hovertemplate=f"{hover}<br>{NAN}<extra></extra>",
        )
        traces += [mask, crosses]
    return traces


def _colour_bar(title: str, scale: ColourScale, values: Grid) -> Spec:
    if scale.log:
        ticks = _log_ticks(scale.low, scale.high, scale.words)
    else:
        ticks = {value: scale.words(value) for value in np.linspace(scale.low, scale.high, 5).tolist()}
    if values.max() > 1.001 * scale.high:
        ticks = {at: said for at, said in ticks.items() if at < 0.7 * scale.high}
        ticks[scale.high] = f"≥ {scale.words(scale.high)}"
    return {
        "title": {"text": title, "side": "right", "font": {"size": 12}},
        "tickvals": scale.place(np.array(list(ticks), np.float32)).tolist(),
        "ticktext": list(ticks.values()),
        "thickness": 10,
        "outlinewidth": 0,
    }


def _packed(values: NDArray[Any], dtype: str) -> Spec:
    """Plotly's binary form, so that 48 layers of 512 experts take 130 kB."""
    return {
        "dtype": dtype,
        "bdata": base64.b64encode(values.astype(f"<{dtype}").tobytes()).decode(),
        "shape": "{}, {}".format(*values.shape),
    }
