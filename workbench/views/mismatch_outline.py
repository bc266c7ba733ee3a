"""The gap between rollout and trainer in words: a sentence, and the cells of its tables."""

from collections.abc import Iterator

from workbench.checkpoint.names import number_ranges
from workbench.measure.records import Metric
from workbench.measure.rollouts import records
from workbench.measure.rollouts.records import Mismatch, Ratios, RolloutGap
from workbench.thresholds import GAP_CONFIDENCE
from workbench.views.words import number, small_share

Cells = tuple[str, ...]
INTERVAL = f"{GAP_CONFIDENCE:.0%} interval"
PARTS = {
    records.WEIGHTS: "weight rounding",
    records.INPUTS: "input rounding",
    records.KV_CACHE: "KV cache",
    records.ROUTING: "changed routing",
    records.UNEXPLAINED: "unexplained",
}
_REMEDIES = {
    records.REPLAY: "replay the rollout's routing",
    records.BF16_CACHE: "a BF16 KV cache",
    records.WEIGHTS_ONLY: "quantize weights only",
    records.BF16_LAYERS: "keep in BF16:",
}
HOW_PARTS_ADD = (
    "Roundings interact, so each part is what it adds to those above it, with the routing held until its turn. "
    "So the parts add up to k3, and one may be negative."
)


def gap_columns(mismatch: Mismatch) -> dict[str, RolloutGap]:
    every = {f"all {mismatch.all_rows.rows:,} rows": mismatch.all_rows} if mismatch.all_rows else {}
    return {f"{mismatch.rows:,} of {mismatch.rows_given:,} rows": mismatch, **every}


def gap_cells(mismatch: Mismatch) -> Iterator[Cells]:
    def of(gap: RolloutGap) -> Cells:
        figures = f"{gap.tokens:,}", *map(number, (gap.k1, gap.k3, gap.absolute_difference))
        return *figures, *_ratios(gap.token_ratios), *_ratios(gap.sequence_ratios)

    cap = f"{mismatch.cap:g}"
    ratios = ("{} ratio: mean (range)", f"{{}}s above {cap} (below 1/{cap})")
    labels = [one.format(what) for what in ("token", "sequence") for one in ratios]
    labels = ["response tokens", "k1", "k3", "mean absolute difference", *labels]
    return zip(labels, *map(of, gap_columns(mismatch).values()), strict=True)


def _ratios(ratios: Ratios) -> Cells:
    shares = f"{small_share(ratios.clipped or 0)} ({small_share(ratios.below or 0)})"
    return f"{number(ratios.mean)} ({number(ratios.low)} to {number(ratios.high)})", shares


def part_cells(mismatch: Mismatch) -> Iterator[Cells]:
    for name, value in mismatch.parts.items():
        if value == 0 and name != records.UNEXPLAINED:
            yield PARTS.get(name, name), "none", "", ""
        else:
            allowed = f" (rounding allows ±{number(mismatch.allowed)})" if name == records.UNEXPLAINED else ""
            yield (
                PARTS.get(name, name) + allowed,
                number(value),
                _span(*mismatch.intervals[name]),
                _share(value, *mismatch.intervals[name], mismatch),
            )


def remedy_cells(mismatch: Mismatch) -> Iterator[Cells]:
    for remedy in sorted(mismatch.remedies, key=lambda one: -(one.low or 0)):
        layers = (
            f" layer{'s' if remedy.layers[1:] else ''} {number_ranges(remedy.layers).strip('{}')}"
            if remedy.layers
            else ""
        )
        figures = (
            number(remedy.saves),
            _span(remedy.low, remedy.high),
            _share(remedy.saves, remedy.low, remedy.high, mismatch),
        )
        yield _REMEDIES.get(remedy.name, remedy.name) + layers, *figures, remedy.basis


def drift_cells(mismatch: Mismatch) -> Iterator[Cells]:
    emulated = {start: number(k3) for start, k3 in mismatch.rounding_drift.items()}
    for span in (mismatch.all_rows or mismatch).drift:
        figures = f"{span.tokens:,}", number(span.k1), number(span.k3), emulated.get(span.start, "")
        yield f"{span.start:,} to {span.stop - 1:,}", *figures


def _span(low: Metric, high: Metric) -> str:
    return f"{number(low)} to {number(high)}"


def _share(value: Metric, low: Metric, high: Metric, mismatch: Mismatch) -> str:
    """An interval that is wider than twice the whole says nothing of a share."""
    if value is None or low is None or high is None or not mismatch.k3:
        return ""
    return f"{value / mismatch.k3:.0%}" if high - low < 2 * mismatch.k3 else "unclear"
