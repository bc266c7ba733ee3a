"""What a module's input comes to, in words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.diagnosis.finding import counted
from workbench.views.words import number, small_share

if TYPE_CHECKING:
    from workbench.measure.channels import Channels


def channel_sentence(seen: Channels) -> str:
    size = f"{counted(seen.rows, 'row')} of {counted(len(seen.low), 'channel')}."
    if seen.non_finite:
        size += f" {small_share(seen.non_finite)} of the values are NaN or infinite, and the ranges leave them out."
    if not seen.largest:
        return size if seen.non_finite == 1 else f"{size} Every finite value is zero."
    first, count = seen.largest[0], len(seen.outliers)
    peak = f"{number(first.peak)}, which is {number(first.ratio)} times the median channel's peak"
    if not count:
        return f"{size} None stands out: the largest is channel {first.index}, at {peak}."
    if count == 1:
        return f"{size} Channel {first.index} stands out. It reaches {peak}."
    named = ", ".join(str(one.index) for one in seen.largest[:count])
    more = f" and {count - len(seen.largest):,} more" if count > len(seen.largest) else ""
    return f"{size} Channels {named}{more} stand out. The first reaches {peak}."
