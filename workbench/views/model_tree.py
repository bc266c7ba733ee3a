"""A loaded model as a tree of modules, in text and in HTML."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from workbench.views.words import printable

if TYPE_CHECKING:
    from workbench.jobs.loaded.loaded import Loaded
    from workbench.jobs.loaded.tree import Branch

MOST_LINES = 200
_LONGEST_LABEL = 80


class Line(NamedTuple):
    depth: int
    label: str
    shape: str = ""
    format: str = ""
    changed: bool = False


class ModelTree:
    def __init__(self, loaded: Loaded) -> None:
        reference = loaded.family.reference
        self.name, self.changes = loaded.checkpoint.name, loaded.changes
        self.about = "formats as stored" + (f"; its reference is {reference.name}" if reference else "")
        lines = _lines(loaded.tree.children, 0)
        self.lines, more = list(islice(lines, MOST_LINES)), sum(1 for _ in lines)
        self.rest = f"and {more:,} more lines. `names(pattern)` lists the weights." if more else ""

    def text(self) -> str:
        labels = ["  " * line.depth + line.label for line in self.lines]
        width = max(map(len, labels), default=0)
        shapes = max((len(line.shape) for line in self.lines), default=0)
        rows = [
            f"{label:{width}}  {line.shape:>{shapes}}  {line.format}{'  (changed)' if line.changed else ''}".rstrip()
            for label, line in zip(labels, self.lines, strict=True)
        ]
        lines = [f"{self.name} ({self.about})", *(f"  .{change}" for change in self.changes), *rows, self.rest]
        return printable("\n".join(line.replace("\n", " ") for line in lines if line))

    def html(self) -> str:
        from workbench.views.templating import render_tree

        return render_tree(self)


def _lines(branches: tuple[Branch, ...], depth: int) -> Iterator[Line]:
    for label, leaf, children in branches:
        short = label if len(label) <= _LONGEST_LABEL else f"{label[:_LONGEST_LABEL]}…"
        if leaf is None:
            yield Line(depth, short)
        else:
            yield Line(depth, short, " × ".join(map(str, leaf.shape)), leaf.format, leaf.changed)
        yield from _lines(children, depth + 1)
