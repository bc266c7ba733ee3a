"""A judged trace as the sections of a result."""

from collections.abc import Iterable

import torch.nn.functional as F

from workbench.engines.tracing.trace import Trace
from workbench.inputs.tokenizer import Tokenizer
from workbench.inputs.tokens import Tokens
from workbench.measure.records import as_metric
from workbench.measure.trace.judging import Judged, Judgement
from workbench.measure.trace.naming import Names
from workbench.measure.trace.records import TraceGap, TraceInfo, TraceRow, TraceToken
from workbench.thresholds import CHANNEL_GROUP

_TOKENS_IF_RIGHT, _TOKENS_IF_WRONG, _CHANNEL_BINS = 16, 512, 64  # the most that a row keeps


def trace_rows(steps: Iterable[Judged], names: Names) -> list[TraceRow]:
    """A module's own code meets the engine at several tensors, and the worst stands for them."""
    worst: dict[tuple[int | None, str, str], Judged] = {}
    for step in steps:
        key = step.layer, step.point.module, step.point.step
        if key not in worst or not step.error.worst.ratio <= worst[key].error.worst.ratio:
            worst[key] = step
    return [_row(names.module(*key), step) for key, step in worst.items()]


def trace_gaps(judgement: Judgement, names: Names) -> list[TraceGap]:
    left = ((why, layer, module) for why, places in judgement.unchecked.items() for layer, module in places)
    return list(dict.fromkeys(TraceGap(names.module(layer, module), layer, why) for why, layer, module in left))


def _row(module: str, step: Judged) -> TraceRow:
    error = step.error
    most = min(_TOKENS_IF_RIGHT if error.holds else _TOKENS_IF_WRONG, len(step.tokens))
    rows = (error.errors / error.limits).topk(most).indices.sort().values
    groups = -(-len(error.by_channels) // _CHANNEL_BINS)
    bins = F.pad(error.by_channels, (0, -len(error.by_channels) % groups)).view(-1, groups).amax(1)
    return TraceRow(
        module=module,
        error=as_metric(error.worst.error),
        limit=as_metric(error.worst.limit) or 0,
        step=step.point.step,
        layer=step.layer,
        statistic=error.worst.name,
        tokens=step.tokens[rows].tolist(),
        token_errors=list(map(as_metric, error.errors[rows].tolist())),
        token_limits=[as_metric(limit) or 0 for limit in error.limits[rows].tolist()],
        by_channels=[] if error.holds else list(map(as_metric, bins.tolist())),
        channels=0 if error.holds else groups * CHANNEL_GROUP,
    )


def trace_info(trace: Trace, tokenizer: Tokenizer | None) -> TraceInfo:
    engine, decode = trace.engine, Tokens([], tokenizer).decode
    return TraceInfo(
        ranks=engine.ranks,
        expert_parallel=bool(engine.expert_ranks),
        dtype=engine.dtype,
        kv_cache=engine.kv_cache,
        launch=engine.launch,
        kernels=engine.kernels,
        builtin_prompts=all(sequence.builtin for sequence in trace.sequences),
        tokens=[
            TraceToken(decode([id]), number, position, position >= sequence.prefilled)
            for number, sequence in enumerate(trace.sequences, 1)
            for position, id in enumerate(sequence.ids)
        ],
    )
