"""A trace in words, for every view: what was traced, and the few steps that matter."""

import math
import re

from workbench.diagnosis.finding import counted
from workbench.measure.trace.records import TraceGap, TraceInfo, TraceRow
from workbench.result import JobResult
from workbench.views.outline_tables import Column, Row, Table
from workbench.views.words import number, percent

MOST_WRONG, MOST_RIGHT = 5, 3  # rows of the table
_STATISTICS = {
    "median": "median token",
    "decoded": "median decoded token",
    "token": "worst token",
    "channels": "worst channels",
    "gain": "gain",
    "expert": "worst expert",
}


def ratio_of(row: TraceRow) -> float:
    """Its error over its limit."""
    if row.error == 0:
        return 0
    return math.inf if row.error is None or row.limit <= 0 else row.error / row.limit


def within_layer(one: TraceRow | TraceGap) -> str | None:
    """Such as `mlp.gate`. Empty for the layer itself, and None for what is in no layer, such as the embedding."""
    found = None if one.layer is None else re.search(rf"(?:^|\.){one.layer}(?:\.|$)", one.module)
    return one.module[found.end() :] if found else None


def kernel_of(row: TraceRow, traced: TraceInfo) -> str:
    """A serving engine has attention itself as a module of its own, one level down."""
    name = within_layer(row) or ""
    return (row.step == "attention" and traced.kernels.get(f"{name}.attn")) or traced.kernels.get(name, "")


def trace_facts(result: JobResult) -> dict[str, str]:
    """By label. They are what a maintainer asks first."""
    if (traced := result.traced) is None:
        return {}
    decoded, prompts = sum(token.decoded for token in traced.tokens), {token.prompt for token in traced.tokens}
    prefilled = counted(len(traced.tokens) - decoded, "token")
    layers = {row.layer for row in result.trace} - {None}
    setup = (
        f"{len(layers)} of {counted(traced.layer_count, 'layer')}",
        f"{prefilled} in {counted(len(prompts), 'prompt')} and {decoded:,} decoded",
        traced.dtype,
        traced.kv_cache and f"KV cache {traced.kv_cache}",
        f"{traced.ranks} ranks" if traced.ranks > 1 else "",
        "expert parallel" if traced.expert_parallel else "",
    )
    kernels = dict.fromkeys((within_layer(row), kernel_of(row, traced)) for row in result.trace if row.is_wrong)
    facts = {
        "Traced": ", ".join(filter(None, setup)),
        "Launch": traced.launch and f"`{traced.launch}`",
        "Kernels": ", ".join(f"`{module}` runs `{kernel}`" for module, kernel in kernels if kernel),
        "Tensors": traced.saved and f"`{traced.saved}`",
        "Reproducer": traced.reproducer and f"`{traced.reproducer}`",
    }
    return {label: words for label, words in facts.items() if words}


def worst_steps(result: JobResult) -> Table | None:
    """The wrong ones and the nearest of the rest, which shows how far they stand out."""
    if not result.trace:
        return None
    ranked = sorted(result.trace, key=ratio_of, reverse=True)
    wrong, right = [row for row in ranked if row.is_wrong], [row for row in ranked if not row.is_wrong]
    steps = counted(len(ranked), "step")
    if wrong:
        worst = f"The worst {MOST_WRONG}" if wrong[MOST_WRONG:] else "Those" if wrong[1:] else "That one"
        title = f"{len(wrong):,} of {steps} over the limit. {worst}{', and the nearest of the rest' if right else ''}"
    else:
        title = f"None of {steps} over the limit. The nearest"
    columns = Column("module", "code"), Column("step"), Column("error", "number"), Column("limit", "number")
    rows = [
        Row((row.module, row.step, _fine(row.error), _fine(row.limit), word), "error" if row.is_wrong else "ok")
        for word, shown in (("WRONG", wrong[:MOST_WRONG]), ("ok", right[: 1 if wrong else MOST_RIGHT]))
        for row in shown
    ]
    return Table("trace", title, (*columns, Column("", "status")), rows)


def _fine(share: float | None) -> str:
    """A limit may be under 1%."""
    return percent(share) if share is None or share >= 0.1 else f"{share:.2%}"


def step_sentence(row: TraceRow) -> str:
    if row.error is None:
        return "NaN or infinity."
    times = f"{number(ratio_of(row))} times" if row.limit > 0 else "over"
    against = f"{times if row.is_wrong else 'within'} the limit of {_fine(row.limit)}"
    return f"Error {_fine(row.error)} ({_STATISTICS.get(row.statistic, row.statistic)}), {against}."
