"""What `Model.inspect` gives: the figures, which show as the Inspector in Jupyter and as text elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from workbench.checkpoint.names import abbreviate
from workbench.jobs.loaded.inspecting import ModuleInspection
from workbench.measure.channels import Channels
from workbench.measure.weights.inspection import Inspection
from workbench.views.input_words import channel_sentence
from workbench.views.words import number, percent, printable, small_share

_MOST_ROUNDINGS = 8


@dataclass(frozen=True, repr=False)
class Inspected(ModuleInspection):
    """`weight` and `input` hold plain numbers, or are None where `notes` says why. A container has `weights`."""

    _other: Callable[[str], Inspected] = field(kw_only=True, compare=False)  # on the same prompts

    def __repr__(self) -> str:
        lines = [self.name]
        if self.weight:
            lines += _weight_lines(self.weight)
        elif self.weights:
            lines.append(f"Holds {abbreviate(self.weights, 6)}.")
        if self.input:
            lines += _input_lines(self.input, "" if self.input_of == self.name else f" of {self.input_of}")
        return printable("\n".join([*lines, *self.notes]))

    @cached_property
    def _widget(self) -> Any:
        from workbench.views.dashboard.module_widget import module_widget

        return module_widget(self, self._other)

    def _repr_mimebundle_(self, **settings: Any) -> dict[str, Any]:
        return self._widget._repr_mimebundle_(**settings) | {"text/plain": repr(self)}


def _weight_lines(seen: Inspection) -> Iterator[str]:
    yield f"Weight: {' × '.join(map(str, seen.shape))}, held as {seen.scheme}."
    if seen.never_loaded:
        yield "  Its scales were never loaded."
    if not seen.against:
        yield "  Its values were not compared. That takes the BF16 original as a reference."
        return
    yield (
        f"  Against {seen.against} its error is {percent(seen.error)}, "
        f"where a correct quantization gives {percent(seen.expected)}."
    )
    if seen.faulty:
        row, column = seen.worst_block
        worst = f"row {row}, column {column}, with {percent(seen.worst_block_error)}"
        yield f"  That is beyond what rounding explains, in all or in some blocks. The worst is {worst}."


def _input_lines(seen: Channels, whose: str) -> Iterator[str]:
    yield f"Input{whose}: {channel_sentence(seen)}"
    for one in seen.largest[: len(seen.outliers)]:
        where = f"at {one.token!r} after {one.context!r}" if one.context else f"at {one.token!r}"
        yield f"  channel {one.index}: {number(one.peak)} ({number(one.ratio)}×), {where}"
    for rounding in seen.roundings[:_MOST_ROUNDINGS]:
        limit = "" if rounding.limit is None else f", up to {number(rounding.limit)}"
        yield f"  Rounded to {rounding.scheme}{limit}, for {abbreviate(rounding.modules)}:"
        shares = f"{small_share(rounding.clipped)} clipped, {small_share(rounding.flushed)} flushed to zero"
        yield f"    {shares}, error {percent(rounding.error)}."
    if rest := seen.roundings[_MOST_ROUNDINGS:]:
        yield f"  {len(rest)} more, with other scales, clip and flush less."
