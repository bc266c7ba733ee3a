"""A trace as steps against layers. A cell's tokens are drawn only on a click, so a large model stays light."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from workbench.diagnosis.finding import Finding
from workbench.measure.trace.records import TraceGap, TraceRow
from workbench.result import JobResult
from workbench.views.trace_outline import kernel_of, ratio_of, step_sentence, within_layer
from workbench.views.words import printable

# Each shade but the first starts at one of these multiples of the limit.
_SHADES = {"ok": (0.25, 0.5), "error": (3, 10)}
Step = tuple[str, str]  # a module within its layer, and a step of it


@dataclass(frozen=True)
class Cell:
    status: str  # ok, error or unchecked
    title: str
    shade: int = 0
    number: int | None = None  # of its row in the trace


class TraceGrid:
    LEGEND = (
        *(("ok", shade, f"to {end}") for shade, end in enumerate((*_SHADES["ok"], 1))),
        *(("error", shade, f"over {start}") for shade, start in enumerate((1, *_SHADES["error"]))),
        ("unchecked", 0, "not checked"),
    )

    def __init__(self, result: JobResult) -> None:
        assert result.traced
        self._rows, self._traced = result.trace, result.traced
        self._cells: dict[int | None, dict[Step, Cell]] = defaultdict(dict)
        self._gaps: dict[int | None, dict[str, TraceGap]] = defaultdict(dict)
        self.apart: list[tuple[str, Cell]] = []  # the embedding, the final norm and the head
        for number, row in enumerate(self._rows):
            if (name := within_layer(row)) is None:
                self.apart.append((row.module, _judged(row, number)))
            else:
                self._cells[row.layer][name, row.step] = _judged(row, number)
        for gap in self._traced.gaps:
            if (name := within_layer(gap)) is None:
                self.apart.append((gap.module, _unchecked(gap)))
            else:
                self._gaps[gap.layer][name] = gap
        seen = (layer + 1 for layer in (*self._cells, *self._gaps) if layer is not None)
        self.layers = range(max([self._traced.layer_count, *seen]))
        self.lines = {step: [self._cell(layer, step) for layer in self.layers] for step in self._steps()}

    def _steps(self) -> list[Step]:
        """In the order of running. What only some layers have goes before the next step that they share."""
        merged: list[Step] = []
        for cells in self._cells.values():
            at = len(merged)
            for step in reversed(cells):
                if step in merged:
                    at = merged.index(step)
                else:
                    merged.insert(at, step)
        named = {name for name, _ in merged}
        return merged + list({(name, ""): 0 for gaps in self._gaps.values() for name in gaps if name not in named})

    def _cell(self, layer: int, step: Step) -> Cell | None:
        """None where the layer has no such step."""
        cells, gaps = self._cells.get(layer, {}), self._gaps.get(layer, {})
        if not cells and not gaps:
            return Cell("unchecked", f"Layer {layer} was not traced.")
        # A module's own steps, such as RoPE, run between its children, and go unchecked with them.
        near = (gap for name, gap in gaps.items() if _holds(name, step[0]) or _holds(step[0], name))
        return cells.get(step) or next(map(_unchecked, near), None)

    def number_of(self, found: Finding) -> int | None:
        """The first wrong row that a finding is about."""
        layers = found.details.get("layers") or [None]
        rows = [
            (row.module not in found.modules, number)
            for number, row in enumerate(self._rows)
            if row.is_wrong and row.step == found.details.get("step") and row.layer in layers
        ]
        return min(rows)[1] if rows else None

    @property
    def first_wrong(self) -> int | None:
        return next((number for number, row in enumerate(self._rows) if row.is_wrong), None)

    @property
    def data(self) -> dict[str, Any]:
        """As trace.js reads it."""
        tokens = [(printable(one.text), one.prompt, one.position, int(one.decoded)) for one in self._traced.tokens]
        steps = [
            {
                "module": printable(row.module),
                "step": printable(row.step),
                "wrong": row.is_wrong,
                "words": printable(step_sentence(row)),
                "kernel": printable(kernel_of(row, self._traced)),
                "tokens": list(zip(row.tokens, row.token_errors, row.token_limits, strict=False)),
                "channels": row.by_channels,
                "width": row.channels,
            }
            for row in self._rows
        ]
        return {"tokens": tokens, "steps": steps}


def _judged(row: TraceRow, number: int) -> Cell:
    status = "error" if row.is_wrong else "ok"
    title = f"{row.module}, {row.step}: {step_sentence(row)}"
    return Cell(status, title, bisect_left(_SHADES[status], ratio_of(row)), number)


def _unchecked(gap: TraceGap) -> Cell:
    return Cell("unchecked", f"Not checked, with {gap.module}: {gap.why}.")


def _holds(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")
