"""Figures and names as people read them, in every view."""

import re
from collections.abc import Iterable

from workbench.measure.records import LayerMetrics, Metric

# Control characters, lone surrogates, and the marks that reorder text.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
CODE_SPAN = re.compile(r"`([^`]+)`")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def percent(share: Metric) -> str:
    """From ten times on, as a factor."""
    return "NaN" if share is None else f"{share:.1%}" if share < 10 else f"{number(share)}×"


def number(value: Metric) -> str:
    return "NaN" if value is None else f"{value:,.0f}" if 999 < abs(value) < 1e6 else f"{value:.3g}"


def small_share(share: float) -> str:
    """A few values among millions are not shown as none."""
    return "none" if not share else f"{share:.1%}" if share >= 0.01 else f"{100 * share:.2g}%"


def isolated_sample(layers: Iterable[LayerMetrics]) -> str:
    """A clause to follow the name of an isolated figure. Empty if all were taken on every token."""
    size = next(filter(None, (layer.isolated_tokens for layer in layers)), None)
    return f", on {size} tokens where nothing looks wrong" if size else ""
