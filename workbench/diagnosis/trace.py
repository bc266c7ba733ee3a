"""What a trace's wrong steps say of the engine. One cause in one kind of step is one finding."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import torch

from workbench.checkpoint.catalog import Catalog, Key
from workbench.checkpoint.names import abbreviate, number_ranges
from workbench.diagnosis.finding import Finding, claim, counted, finding
from workbench.engines.tracing.trace import Trace
from workbench.measure.records import as_metric
from workbench.measure.trace.causes import GAIN, Cause
from workbench.measure.trace.judging import NON_FINITE_CHECKPOINT, Judged
from workbench.measure.trace.naming import Names
from workbench.runners.emulation import points
from workbench.thresholds import CHANNEL_GROUP

RIGHT, WRONG, UNKNOWN = "right", "wrong", "unknown"  # the engine's weights, for a step that is wrong
MOST_TOKENS = 32  # that a finding lists
_STEPS = {
    points.EMBEDDING: "the embedding",
    points.NORM: "a norm",
    points.PROJECTION: "a projection",
    points.ROPE: "RoPE",
    points.ATTENTION: "attention",
    points.ROUTER: "the router's logits",
    points.ROUTING: "the routing",
    points.EXPERTS: "the experts",
    points.ACTIVATION: "the activation",
    points.SUM: "the sum of the experts",
    points.RESIDUAL: "the residual sum",
    points.HEAD: "the head",
    points.SAMPLING: "the choice of the next token",
}
_STATISTICS = {
    "median": "the median token is",
    "decoded": "the median decoded token is",
    "token": "the worst token is",
    "channels": "some channels are",
    "gain": "its size is",
    "expert": "an expert's part is",
}
_WEIGHTS = {
    RIGHT: "No weight of the engine's differs there, so the fault is in its arithmetic.",
    WRONG: "The engine holds other weights there than the checkpoint has, so its arithmetic may be right.",
    UNKNOWN: "The engine's weights there could not be read, so the fault may be in them or in its arithmetic.",
}
_FIXES = {
    "float16-overflow": "serve it with `--dtype bfloat16`.",
    "kv-scales-ignored": "serve it with a BF16 KV cache or another attention backend, and report it.",
    NON_FINITE_CHECKPOINT.name: "run `compare`, with the BF16 original if you have it.",
}
_REPORT = (
    "report it to the engine's maintainers, with what `--reproducer DIR` writes. Another kernel may serve meanwhile."
)
_RELOAD = "run `audit` for how the engine loads them, and `workbench.verify` after an update of the weights."

WeightFaults = Mapping[Key, str | None]  # for each that was checked, how the engine's differs; None if it does not


class _Blame(NamedTuple):
    step: Judged
    modules: list[str]
    shown: list[str]  # a layer's experts go by one name, unless only some are at fault


def trace_findings(
    trace: Trace, steps: Iterable[Judged], names: Names, catalog: Catalog, held: WeightFaults
) -> Iterator[Finding]:
    groups: dict[tuple[Any, ...], list[_Blame]] = defaultdict(list)
    for step in _once_each(steps):
        layer, point, cause = step.layer, step.point, step.cause
        keys = names.keys(layer, point.module, point.step, step.experts)
        differing = {key for key in keys if held.get(key)}
        weights = WRONG if differing else RIGHT if all(key in held for key in keys) else UNKNOWN
        modules = shown = [names.module(layer, point.module, point.step)]
        if differing:
            modules = shown = catalog.labels(differing)
        elif point.step == points.EXPERTS:
            swapped = cause is not None and cause.name == "gate-up-swapped"
            modules = catalog.labels(
                {key for key in keys if key.expert is not None and not (swapped and key.part == "down")}
            )
            shown = [f"{shown[0]}[{expert}]" for expert in step.experts] or shown
        # A gain, or no cause at all, says too little to show that two kinds of step have one fault.
        same = cause.name if cause and cause.name != GAIN else (point.step, bool(step.experts), _size(cause))
        groups[same, weights].append(_Blame(step, modules, shown))
    return (_finding(trace, blames, weights) for (_, weights), blames in groups.items())


def _size(cause: Cause | None) -> int | None:
    """Gains within a few percent of each other mostly share one."""
    return None if cause is None else round(8 * math.log2(abs(cause.value or 1)))


def _once_each(steps: Iterable[Judged]) -> Iterable[Judged]:
    """RoPE, for one, gives two tensors. A cause must fit both."""
    first: dict[tuple[int | None, str, str], Judged] = {}
    for step in steps:
        kept = first.setdefault(key := (step.layer, step.point.module, step.point.step), step)
        if (step.cause and step.cause.name) != (kept.cause and kept.cause.name):
            first[key] = kept._replace(cause=None)
    return first.values()


def _finding(trace: Trace, blames: list[_Blame], weights: str) -> Finding:
    steps = [blame.step for blame in blames]
    first, cause = steps[0], steps[0].cause
    worst, failing = first.error.worst, first.tokens[first.error.failing].tolist()
    places = [(at, at >= one.prefilled) for one in trace.sequences for at in range(len(one.ids))]
    decoded = {places[token][1] for step in steps for token in step.tokens[step.error.failing].tolist()}
    phases = [phase for phase, is_decoding in (("prefill", False), ("decoding", True)) if is_decoding in decoded]
    rank = first.rank if all(step.rank == first.rank for step in steps) else None
    values = [step.cause.value for step in steps if step.cause and step.cause.value is not None]

    what = " and ".join(dict.fromkeys(_STEPS[step.point.step] for step in steps))
    where = abbreviate(name for blame in blames for name in blame.shown) + ("" if rank is None else f", on rank {rank}")
    if cause is NON_FINITE_CHECKPOINT:
        opening = claim(f"The checkpoint gives NaN or infinity in {what}", f" ({where}), as it is emulated.")
        sentences = []
    elif first.point.step == points.SAMPLING:
        opening = claim("The engine does not pick the likeliest token", ", by its own logits and at temperature 0.")
        sentences = [_tokens(first, [places[token] for token in failing], phases)]
    else:
        opening = claim(f"The engine computes {what} wrongly", f" ({where}).")
        size = f"{_STATISTICS[worst.name]} off by {worst.error:.1%}, where rounding explains {worst.limit:.1%}"
        layer = f" in layer {first.layer}" if len({step.layer for step in steps}) > 1 else ""
        sentences = [
            f"On the engine's own input{layer}, {size if math.isfinite(worst.error) else 'it gives NaN or infinity'}.",
            _tokens(first, [places[token] for token in failing], phases),
            f"Its output is reproduced with {cause.words}." if cause else f"No known cause fits. {_channels(first)}",
            _WEIGHTS[weights],
        ]
    return finding(
        "trace-mismatch",
        "error",
        (name for blame in blames for name in blame.modules),
        opening,
        *sentences,
        fix=_RELOAD if weights == WRONG else _FIXES.get(cause.name if cause else "", _REPORT),
        step=first.point.step,
        cause=cause.name if cause else None,
        value=as_metric(median(values)) if values else None,
        weights=weights,
        layers=sorted({step.layer for step in steps if step.layer is not None}),
        experts=sorted({expert for step in steps for expert in step.experts}),
        rank=rank,
        phases=phases,
        tokens=failing[:MOST_TOKENS],
        error=as_metric(worst.error),
        limit=as_metric(worst.limit),
    )


def _tokens(step: Judged, failing: Sequence[tuple[int, bool]], phases: list[str]) -> str:
    """`failing` has each token's position, and whether it was decoded."""
    if step.error.worst.name in ("gain", "channels") or len(failing) == len(step.tokens):
        return "It shows over all tokens."
    positions = {position for position, _ in failing}
    listed = f"positions {number_ranges(positions).strip('{}')}"
    listed = listed if len(listed) < 60 else f"positions from {min(positions)} to {max(positions)}"
    only = ", all in decoding" if phases == ["decoding"] else ""
    return f"It shows in {len(failing):,} of {counted(len(step.tokens), 'token')}{only}, at {listed}."


def _channels(step: Judged) -> str:
    over = step.error.by_channels > 1
    if over.all() or not over.any():
        return "The error is spread over all channels."
    channels = (over.nonzero() * CHANNEL_GROUP + torch.arange(CHANNEL_GROUP, device=over.device)).flatten().tolist()
    listed = number_ranges(channels).strip("{}")
    return (
        f"The error is in channels {listed}."
        if len(listed) < 60
        else f"The error is in {over.float().mean():.0%} of the channels."
    )
