"""The record that every job returns, and that every view is drawn from. `views.result` adds the ways to show it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.checkpoint.parsing import read_json
from workbench.diagnosis.finding import Finding, counted
from workbench.diagnosis.module_table import ModuleRow
from workbench.engines import title_of
from workbench.engines.load_report import OBSERVED
from workbench.errors import WorkbenchError
from workbench.fixes.plan import Fix
from workbench.migrations import with_parts
from workbench.numerics.records import Figure, LayerFigures, OutputFigures
from workbench.weight_sync.checks import SyncRow

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class EngineInfo:
    name: str
    version: str
    basis: str  # observed or predicted

    @property
    def title(self) -> str:
        return title_of(self.name)

    def __str__(self) -> str:
        return (
            f"{self.title} {self.version}, {OBSERVED if self.basis == OBSERVED else 'predicted by the built-in rules'}"
        )


@dataclass(frozen=True)
class EngineVerdict:
    version: str
    basis: str
    loads: bool | None  # properly, that is with no error; None where the rules cannot tell
    codes: list[str]


@dataclass(frozen=True)
class AppliedFix:
    fix: Fix
    changes: list[str]  # each starts with +, - or ~


@dataclass(frozen=True)
class TradeOff:
    """The output's KL with these layers kept in BF16."""

    layers: list[int]
    added_bytes: int
    kl: Figure


@dataclass(frozen=True)
class Generation:
    prompt: str
    text: str
    label: str = "model"  # in a report: reference, broken or fixed
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class JobResult:
    command: str  # audit, compare, fix, quantize or sync
    model: str
    engine: EngineInfo
    findings: list[Finding]  # worst first
    modules: list[ModuleRow]
    reference: str | None = None
    layers: list[LayerFigures] = field(default_factory=list)
    output: OutputFigures | None = None
    engines: list[EngineVerdict] = field(default_factory=list)  # when several were asked
    sync: list[SyncRow] = field(default_factory=list)
    fixes: list[AppliedFix] = field(default_factory=list)
    before: JobResult | None = None  # with fixes: the same checks without them
    trade_offs: list[TradeOff] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    out: str | None = None  # the folder written
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    reproduce: str = ""
    schema_version: int = SCHEMA_VERSION

    @property
    def errors(self) -> list[Finding]:
        return [found for found in self.findings if found.severity == "error"]

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def verdict(self) -> str:
        if self.errors:
            codes = ", ".join(dict.fromkeys(found.code for found in self.errors))
            return f"{counted(len(self.errors), 'error')}{' left' if self.fixes else ''}: {codes}."
        warnings = sum(found.severity == "warning" for found in self.findings)
        fixed = f"Fixed {counted(len(self.before.errors), 'error')}. " if self.before and self.before.errors else ""
        return f"{fixed}No error in what was checked{', and ' + counted(warnings, 'warning') if warnings else ''}."

    def __repr__(self) -> str:
        return f"<{self.command} of {self.model}: {self.verdict}>"

    def to_json(self) -> str:
        document = {"schema_version": self.schema_version, "verdict": self.verdict, **vars(self)}
        return json.dumps(document, default=vars, allow_nan=False) + "\n"


def read_result(path: str | os.PathLike[str]) -> JobResult:
    from pydantic import TypeAdapter, ValidationError

    document: dict[str, Any] = read_json(Path(path).expanduser())
    if document.get("schema_version") != SCHEMA_VERSION:
        raise WorkbenchError(
            f"{path} is not a result of schema version {SCHEMA_VERSION}. A newer fp8-workbench may read it."
        )
    try:
        return _migrated(TypeAdapter(JobResult).validate_python(document))
    except ValidationError as error:
        first = error.errors()[0]
        raise WorkbenchError(
            f"{path} is not a saved result: {'.'.join(map(str, first['loc']))}: {first['msg']}."
        ) from None


def _migrated(result: JobResult) -> JobResult:
    before = _migrated(result.before) if result.before else None
    return replace(result, findings=list(map(with_parts, result.findings)), before=before)
