"""What all figures share. The colours are Okabe and Ito's, and read on white and on black alike."""

import base64
import html
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.numerics.records import Figure

Spec = dict[str, Any]
Grid = NDArray[np.float32]

BLUE, ORANGE, RED, GREEN, PURPLE, GREY = "#2b8fd0", "#e69f00", "#d55e00", "#009e73", "#cc79a7", "#888888"
_RULE = "rgba(136,136,136,0.22)"
MOST_CROSSES = 300
MOST_LABELLED_CELLS = 100, 12  # in all, and across


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    figure: Spec
    click: str = ""  # layer or expert: what a click on it picks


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


def as_grid(rows: list[list[Figure]]) -> Grid:
    width = max(map(len, rows))
    values = np.array([row + [None] * (width - len(row)) for row in rows], dtype=np.float64)
    largest = np.finfo(np.float32).max  # a scale that never loaded is this large, and rounding takes it beyond
    return values.clip(-largest, largest).astype(np.float32)


def heatmap(values: Grid, rows: list[int], title: str, form: str, hover: str, top: float | None = None) -> list[Spec]:
    """`form` is a d3 number format. A NaN is drawn in red and crossed, never left blank."""
    finite = np.isfinite(values)
    cells = {"type": "heatmap", "y": rows, "hoverongaps": False}
    if max(values.shape) <= 64:
        cells |= {"xgap": 1, "ygap": 1}
    traces = []
    if finite.any():
        trace = cells | {
            "z": _packed(np.where(finite, values, np.nan).astype("<f4"), "f4"),
            "zmin": (least := min(float(values[finite].min()), 0)),
            "zmax": top or max(float(values[finite].max()), 0) or (0 if least else 1),
            "colorscale": "Viridis",
            "colorbar": {
                "title": {"text": title, "side": "right", "font": {"size": 12}},
                "tickformat": form,
                "thickness": 10,
                "outlinewidth": 0,
            },
            "hovertemplate": f"{hover}<br>{title}: %{{z:{form}}}<extra></extra>",
        }
        if values.size <= MOST_LABELLED_CELLS[0] and values.shape[1] <= MOST_LABELLED_CELLS[1] and finite.all():
            trace |= {"texttemplate": f"%{{z:{form}}}", "textfont": {"size": 11}}
        traces.append(trace)
    if not finite.all():
        where = np.argwhere(~finite)
        crossed = where[np.random.default_rng(0).permutation(len(where))[:MOST_CROSSES]]
        mask = cells | {
            "z": _packed((~finite).astype("u1"), "u1"),
            "zmin": 0,
            "zmax": 1,
            "colorscale": [[0, "rgba(0,0,0,0)"], [1, RED]],
            "showscale": False,
            "hoverinfo": "skip",
        }
        crosses = {
            "type": "scatter",
            "mode": "markers",
            "name": f"NaN or infinite ({len(where):,})",
            "showlegend": True,
            "x": crossed[:, 1].tolist(),
            "y": [rows[row] for row in crossed[:, 0]],
            "marker": {"symbol": "x", "size": 9, "color": "white", "line": {"color": RED, "width": 1}},
            "hovertemplate": f"{hover}<br>NaN or infinite<extra></extra>",
        }
        traces += [mask, crosses]
    return traces


def _packed(values: NDArray[Any], dtype: str) -> Spec:
    """Plotly's binary form, so that 48 layers of 512 experts take 130 kB."""
    return {
        "dtype": dtype,
        "bdata": base64.b64encode(values.tobytes()).decode(),
        "shape": "{}, {}".format(*values.shape),
    }
