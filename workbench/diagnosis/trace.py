"""What a trace's wrong steps say of the engine. One cause in one kind of step is one finding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import torch

from workbench.checkpoint.catalog import Catalog, Key
from workbench.checkpoint.names import abbreviate, number_ranges
from workbench.diagnosis.finding import Claim, Finding, claim, counted, finding
from workbench.engines.tracing.trace import Trace
from workbench.measure.records import as_metric
from workbench.measure.trace.judging import NON_FINITE_CHECKPOINT, Judged
from workbench.measure.trace.naming import Names
from workbench.runners.emulation import points
from workbench.thresholds import CHANNEL_GROUP

RIGHT, WRONG, UNKNOWN = "right", "wrong", "unknown"  # the engine's weights, for a step that is wrong
MOST_TOKENS = 32  # that a finding lists
_STEPS = {
    points.EMBEDDING: "the embedding",
    points.NORM: "the norm",
    points.PROJECTION: "the projection",
    points.ROPE: "RoPE",
    points.ATTENTION: "attention",
    points.ROUTER: "the router's logits",
    points.ROUTING: "the routing",
    points.EXPERTS: "the experts",
    points.ACTIVATION: "the activation",
    points.SUM: "the sum of the experts",
    points.RESIDUAL: "the residual sum",
    points.HEAD: "the head",
}
_STATISTICS = {
    "median": "the median token is",
    "token": "the worst token is",
    "channels": "some channels are",
    "gain": "its size is",
    "expert": "an expert's part is",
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


def trace_findings(
    trace: Trace, steps: Iterable[Judged], names: Names, catalog: Catalog, held: WeightFaults
) -> Iterator[Finding]:
    groups: dict[tuple[Any, ...], list[tuple[Judged, list[str]]]] = defaultdict(list)
    for step in steps:
        layer, point = step.layer, step.point
        keys = names.keys(layer, point.module, point.step, step.experts)
        differing = {key for key in keys if held.get(key)}
        weights = WRONG if differing else RIGHT if all(key in held for key in keys) else UNKNOWN
        if step.cause and step.cause.name == "gate-up-swapped":
            keys = [key for key in keys if key.part != "down"]
        by_keys = differing or (set(keys) if point.step == points.EXPERTS else None)
        modules = catalog.labels(by_keys) if by_keys else [names.module(layer, point.module, point.step)]
        groups[point.step, step.cause and step.cause.name, weights].append((step, modules))
    for (kind, _, weights), members in groups.items():
        yield _finding(
            trace, kind, weights, [step for step, _ in members], {name for _, own in members for name in own}
        )


def _finding(trace: Trace, kind: str, weights: str, steps: list[Judged], modules: set[str]) -> Finding:
    first, cause = steps[0], steps[0].cause
    worst, failing = first.error.worst, first.tokens[first.error.failing].tolist()
    places = [(at, at >= one.prefilled) for one in trace.sequences for at in range(len(one.ids))]
    decoded = {places[token][1] for step in steps for token in step.tokens[step.error.failing].tolist()}
    phases = [phase for phase, is_decoding in (("prefill", False), ("decoding", True)) if is_decoding in decoded]
    ranks, experts = {step.rank for step in steps}, sorted({expert for step in steps for expert in step.experts})
    rank = ranks.pop() if len(ranks) == 1 else None
    values = [step.cause.value for step in steps if step.cause and step.cause.value is not None]

    subject = (
        f"{_STEPS[kind]} of {abbreviate(modules)}"
        if kind not in (points.ROPE, points.ATTENTION)
        else f"{_STEPS[kind]} in {abbreviate(modules)}"
    )
    where = "" if rank is None else f", on rank {rank}"
    opening = Claim(f"The engine computes {subject} wrongly{where}.", f"The engine computes {_STEPS[kind]} wrongly.")
    size = f"{_STATISTICS[worst.name]} off by {worst.error:.1%}, where rounding explains {worst.limit:.1%}"
    size = "it gives NaN or infinity" if not first.error.errors.isfinite().all() else size
    layer = f"in layer {first.layer} " if len({step.layer for step in steps}) > 1 else ""
    sentences = [f"On its own input {layer}{size}.", _tokens(first, [places[token] for token in failing], phases)]
    if cause is NON_FINITE_CHECKPOINT:
        opening = claim(
            f"The checkpoint gives NaN or infinity in {subject}", ", in the engine and in the emulation alike."
        )
        sentences = []
    elif cause:
        sentences.append(f"Its output is reproduced with {cause.words}.")
    else:
        sentences += ["No known cause reproduces it.", _channels(first)]
    if weights == WRONG:
        sentences.append(
            "The engine holds other weights there than the checkpoint has, so its arithmetic may be right."
        )
    elif cause is not NON_FINITE_CHECKPOINT:
        sentences.append(
            "No weight of the engine's differs there, so the fault is in its arithmetic."
            if weights == RIGHT
            else "The engine's weights there could not be read, so the fault may be in them or in its arithmetic."
        )
    return finding(
        "trace-mismatch",
        "error",
        modules,
        opening,
        *sentences,
        fix=_RELOAD if weights == WRONG else _FIXES.get(cause.name if cause else "", _REPORT),
        step=kind,
        cause=cause.name if cause else None,
        value=as_metric(median(values)) if values else None,
        weights=weights,
        layers=sorted({step.layer for step in steps if step.layer is not None}),
        experts=experts,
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
