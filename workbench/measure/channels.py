"""A module's input up close: each channel's range, and what rounding does to it. Letters: T rows, K channels."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from workbench.formats.exact import divide
from workbench.formats.format import Format
from workbench.formats.quantize import activation_groups, largest_value, quantize_activations
from workbench.formats.scheme import Scheme
from workbench.formats.weight import from_blocks, row_tiles
from workbench.inputs.tokens import Tokens
from workbench.measure.records import Metric, as_metric

OUTLIER_RATIO = 10  # times the median channel's peak. Gaussian channels stay within about 2
NAMED_CHANNELS = 8
BINS_PER_OCTAVE, _OCTAVES = 4, 40  # either side of 1. The end bins hold all that is beyond
_BINS = 2 * _OCTAVES * BINS_PER_OCTAVE
_AT_THE_TOP = 1 + 1e-5  # a dynamic scale puts the largest value there only to within float32's last bits


@dataclass(frozen=True)
class Histogram:
    """Of magnitudes that are finite and not zero. Bin `i` is from `edges[i]` to `edges[i + 1]`."""

    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Channel:
    index: int
    peak: float  # its value of the largest magnitude
    ratio: float  # of that magnitude to the median channel's
    token: str  # where it peaks
    context: str


@dataclass(frozen=True)
class Rounding:
    """What one kernel makes of the input. Shares are of all the values that it is given."""

    modules: list[str]  # those that round it so
    scheme: str
    clipped: float
    flushed: float  # not zero, and rounded to zero
    error: Metric  # ‖rounded − input‖ / ‖input‖
    limit: Metric  # the largest magnitude that a static scale holds; None with dynamic ones
    clipped_by_channel: list[float] = field(repr=False)
    flushed_by_channel: list[float] = field(repr=False)
    histogram: Histogram = field(repr=False)  # of each value over its scale
    grid: list[float] = field(repr=False)  # the format's positive values


@dataclass(frozen=True)
class Channels:
    """Figures are of the finite values."""

    rows: int  # one for each token, or for each token and expert
    non_finite: float  # the share of values that are NaN or infinite
    median_peak: float  # among the channels that are not all zero
    outliers: list[int]  # those that peak at `OUTLIER_RATIO` times that or more, the largest first
    largest: list[Channel]
    low: list[float] = field(repr=False)
    high: list[float] = field(repr=False)
    rms: list[float] = field(repr=False)
    histogram: Histogram = field(repr=False)
    roundings: list[Rounding]  # empty if no kernel rounds it


def measure_channels(x: Tensor, positions: Tensor, tokens: Tokens, roundings: list[Rounding]) -> Channels:
    """`positions` has the token of each row of [T, K]."""
    finite = x.isfinite()
    values = x.masked_fill(~finite, 0)
    peaks, rows = values.abs().max(0)
    median = peaks[peaks > 0].float().median().nan_to_num(0).item()
    order = [at for at in peaks.argsort(descending=True, stable=True).tolist() if peaks[at] > 0]
    largest = []
    for at in order[:NAMED_CHANNELS]:
        peak, (token, context) = values[rows[at], at].item(), tokens.in_context(int(positions[rows[at]]))
        largest.append(Channel(at, peak, abs(peak) / median, token, context))
    tiles = [values[start:stop] for start, stop in row_tiles(tuple(x.shape))]
    squares = torch.stack([tile.double().square().sum(0) for tile in tiles]).sum(0)
    seen = finite.any(0)
    return Channels(
        rows=len(x),
        non_finite=1 - int(finite.count_nonzero()) / x.numel(),
        median_peak=median,
        outliers=order[: int((peaks.float() >= OUTLIER_RATIO * median).sum())],
        largest=largest,
        low=x.masked_fill(~finite, math.inf).amin(0).where(seen, 0).tolist(),
        high=x.masked_fill(~finite, -math.inf).amax(0).where(seen, 0).tolist(),
        rms=(squares / finite.sum(0).clamp(min=1)).sqrt().tolist(),
        histogram=_histogram(torch.stack([_binned(tile) for tile in tiles]).sum(0)),
        roundings=roundings,
    )


def measure_rounding(
    modules: list[str], x: Tensor, scheme: Scheme, input_scale: Tensor | None, batch_amax: Tensor
) -> Rounding:
    """`batch_amax` is the largest magnitude among all that the kernel is given with `x`."""
    own = scheme.inputs or scheme
    clipped, flushed = torch.zeros(2, x.shape[1], dtype=torch.float64)
    counts, squares = torch.zeros(_BINS, dtype=torch.int64), torch.zeros(2, dtype=torch.float64)
    for start, stop in row_tiles(tuple(x.shape)):
        tile = x[start:stop].float()
        scaled = from_blocks(divide(*activation_groups(tile, scheme, input_scale, batch_amax)), tile.shape)
        rounded = quantize_activations(tile, scheme, input_scale, batch_amax)
        clipped += (scaled.abs() > own.format.max_value * _AT_THE_TOP).sum(0)
        flushed += ((rounded == 0) & (tile != 0)).sum(0)
        counts += _binned(scaled)
        squares += torch.stack([(rounded - tile).double().square().sum(), tile.double().square().sum()])
    return Rounding(
        modules=modules,
        scheme=_described(scheme, input_scale),
        clipped=clipped.sum().item() / x.numel(),
        flushed=flushed.sum().item() / x.numel(),
        error=as_metric((squares[0] / squares[1].clamp(min=1e-300)).sqrt().item()),
        limit=None if input_scale is None else as_metric(input_scale.abs().max().item() * largest_value(own)),
        clipped_by_channel=(clipped / len(x)).tolist(),
        flushed_by_channel=(flushed / len(x)).tolist(),
        histogram=_histogram(counts, math.inf if clipped.any() else own.format.max_value),
        grid=_grid(own.format),
    )


def _described(scheme: Scheme, input_scale: Tensor | None) -> str:
    own = scheme.inputs or scheme
    if own.activations == "group" or own.has_global_scale:
        scales = f"a scale for each {own.block[1]} channels of a token"
    elif own.activations == "static" and input_scale is not None:
        scales = "one static scale"
    else:
        scales = "one scale for the batch" if own.activations == "tensor" else "a scale for each token"
    return f"{own.format_name} with {scales}"


def _grid(format: Format) -> list[float]:
    """Found by rounding a sweep that is finer than any format's steps."""
    sweep = format.max_value * torch.logspace(-24, 0, 1 << 14, base=2)
    values, factor = format.decode(format.encode(sweep))
    return (values[values > 0] * factor).unique().tolist()


def _binned(values: Tensor) -> Tensor:
    octaves = values[values.isfinite() & (values != 0)].double().abs().log2()
    return ((octaves + _OCTAVES) * BINS_PER_OCTAVE).floor().clamp(0, _BINS - 1).long().bincount(minlength=_BINS)


def _histogram(counts: Tensor, most: float = math.inf) -> Histogram:
    """The last bin ends at `most`, so that it does not seem to reach into what is clipped."""
    if not (used := counts.nonzero().flatten().tolist()):
        return Histogram([], [])
    edges = [2 ** (at / BINS_PER_OCTAVE - _OCTAVES) for at in range(used[0], used[-1] + 2)]
    return Histogram([min(edge, most) for edge in edges], counts[used[0] : used[-1] + 1].tolist())
