"""A result as pandas tables. A figure that is not finite, or that a layer lacks, is NaN."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import pandas as pd

from workbench.checkpoint.names import PROJECTIONS
from workbench.diagnosis.disagreements import Disagreement
from workbench.diagnosis.finding import Finding
from workbench.diagnosis.module_table import ModuleRow
from workbench.errors import WorkbenchError
from workbench.measure.accuracy import TaskAccuracy
from workbench.measure.records import LayerMetrics, Metric, PositionKl, PromptKl
from workbench.measure.rollouts.records import Drift, Remedy
from workbench.measure.trace.records import TraceRow
from workbench.result import EngineVerdict, JobResult, MatrixCell, TradeOff
from workbench.weight_sync.checks import SyncRow
from workbench.weight_sync.code_checks import CodesRow


def make_table(result: JobResult, name: str) -> pd.DataFrame:
    if name not in _TABLES:
        raise WorkbenchError(f"There is no table {name!r}. Choose from {', '.join(_TABLES)}.")
    return _TABLES[name](result)


def _records(kind: Any, records: Iterable[object], *left_out: str) -> pd.DataFrame:
    """The columns are there even with no rows, so that code written for one result runs on any."""
    kept = [field for field in fields(kind) if field.name not in left_out]
    table = pd.DataFrame(list(map(vars, records)), columns=[field.name for field in kept])
    figures = {field.name: "float64" for field in kept if field.type in (Metric, "Metric")}
    return table.astype(figures | ({"layer": "Int64"} if "layer" in table else {}))


def _layers(result: JobResult) -> pd.DataFrame:
    table = _records(LayerMetrics, result.layers, "parts", "worst_tokens", "experts", "worst_weight", "isolated_tokens")
    for part in dict.fromkeys(part for layer in result.layers for part in layer.parts):
        for way in ("isolated", "cumulative"):
            values = [getattr(layer.parts.get(part), way, None) for layer in result.layers]
            table[f"{part}_{way}"] = pd.Series(values, dtype="float64")
    return table


def _experts(result: JobResult) -> pd.DataFrame:
    counts, figures = ["layer", "expert", "tokens"], ["output_error", "routing_changed"]
    figures += [f"{part}_{what}_error" for what in ("weight", "projection") for part in PROJECTIONS]
    rows: list[tuple[Metric, ...]] = []
    for layer in result.layers:
        if experts := layer.experts:
            count = len(experts.tokens)
            columns = [experts.tokens, experts.output_error, experts.routing_changed]
            for by_part in (experts.weight_error, experts.projection_error):
                columns += [by_part.get(part) or [None] * count for part in PROJECTIONS]
            rows += zip([layer.index] * count, range(count), *columns, strict=False)
    types = dict.fromkeys(counts, "int64") | dict.fromkeys(figures, "float64")
    return pd.DataFrame(rows, columns=counts + figures).astype(types)


def _trace(result: JobResult) -> pd.DataFrame:
    table = _records(TraceRow, result.trace, "tokens", "token_errors", "token_limits", "by_channels", "channels")
    return table.assign(wrong=pd.Series([row.is_wrong for row in result.trace], dtype="bool"))


def _parts(result: JobResult) -> pd.DataFrame:
    gap = result.mismatch
    rows = [(name, value, *gap.intervals[name]) for name, value in gap.parts.items()] if gap else []
    return pd.DataFrame(rows, columns=["part", "k3", "low", "high"]).astype(dict.fromkeys(("k3", "low", "high"), float))


_TABLES: dict[str, Callable[[JobResult], pd.DataFrame]] = {
    "findings": lambda result: _records(Finding, result.findings, "details", "summary", "explanation", "fix"),
    "modules": lambda result: _records(ModuleRow, result.modules),
    "layers": _layers,
    "experts": _experts,
    "matrix": lambda result: _records(MatrixCell, result.matrix),
    "disagreements": lambda result: _records(Disagreement, result.disagreements),
    "engines": lambda result: _records(EngineVerdict, result.engines),
    "positions": lambda result: _records(PositionKl, result.output.kl_by_position if result.output else []),
    "prompts": lambda result: _records(PromptKl, result.output.kl_by_prompt if result.output else []),
    "sync": lambda result: _records(SyncRow, result.sync),
    "trainer_fp8": lambda result: _records(CodesRow, result.trainer_fp8),
    "trade_offs": lambda result: _records(TradeOff, result.trade_offs),
    "trace": _trace,
    "parts": _parts,
    "remedies": lambda result: _records(Remedy, result.mismatch.remedies if result.mismatch else []),
    "drift": lambda result: _records(Drift, (gap.all_rows or gap).drift if (gap := result.mismatch) else []),
    "tasks": lambda result: _records(TaskAccuracy, result.tasks),
}
