"""`audit`: the header checks, which every other job starts with."""

from __future__ import annotations

import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.finding import Finding, counted, worst_first
from workbench.diagnosis.headers import check_headers, module_rows
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.load_report import OBSERVED
from workbench.jobs.options import Options
from workbench.progress import Progress
from workbench.result import EngineInfo, EngineVerdict, JobResult

_VALUES_UNREAD = "The stored values: NaN weights and bad scales (`--values`)."
_VALUES_READ = "Every stored value, for NaN weights and bad scales."
_NOT_COMPARED = "Weights and outputs against the BF16 original (`compare --reference`)."


@dataclass(frozen=True)
class Audit:
    table: ModuleTable  # from the first engine
    findings: list[Finding]
    verdicts: list[EngineVerdict]

    @staticmethod
    def of(checkpoint: Checkpoint, options: Options, progress: Progress) -> Audit:
        every = [ModuleTable.load(checkpoint, engine, progress) for engine in options.engines]
        findings: list[Finding] = []
        verdicts = []
        for table in every:
            found, report = check_headers(table), table.report
            codes = list(dict.fromkeys(f.code for f in found if f.severity == "error"))
            loads = False if codes else report.knows_architecture or None
            verdicts.append(EngineVerdict(report.version, report.basis, loads, codes))
            known = [(f.code, f.severity, f.modules) for f in findings]
            findings += [f for f in found if (f.code, f.severity, f.modules) not in known]
        return Audit(every[0], findings, verdicts if len(every) > 1 else [])

    def result(self, command: str, more: list[Finding], values: str = "", weights: str = "") -> JobResult:
        """`values` and `weights` say what was read and what was compared with a reference, if anything was."""
        checkpoint, engine, report = self.table.checkpoint, self.table.engine, self.table.report
        findings = worst_first([*self.findings, *more])
        info = EngineInfo(engine.name, report.version, report.basis)
        checked = [f"The config and the headers of {counted(len(checkpoint.tensors), 'tensor')}."]
        not_checked = []
        if report.knows_architecture:
            checked.append(f"What the engine builds and loads: {info}{self._predicted_share()}.")
        if report.basis != OBSERVED:
            not_checked.append(
                f"The real {engine.title}'s loader "
                f"(`fp8-workbench engine install VERSION`, then `--engine {engine.name}`)."
            )
        for done, gap in ((values, _VALUES_UNREAD), (weights, _NOT_COMPARED)):
            (checked if done else not_checked).append(done or gap)
        not_checked.append(
            "Kernels, CUDA graphs and weight updates in a running engine, which leave no trace in a checkpoint. "
            f"If the model still misbehaves, try {engine.troubleshooting}."
        )
        return JobResult(
            command,
            checkpoint.name,
            info,
            findings,
            module_rows(self.table, findings),
            engines=self.verdicts,
            checked=checked,
            not_checked=not_checked,
            notes=[*checkpoint.notes, *report.notes],
            versions=dict(_versions()),
        )

    def _predicted_share(self) -> str:
        count = sum(len(row.modules) for row in self.table.rows if row.built.basis != self.table.report.basis)
        return f", but predicted for {counted(count, 'module')} that it did not build" if count else ""


def audit_checkpoint(checkpoint: Checkpoint, options: Options, values: bool, progress: Progress) -> JobResult:
    audit = Audit.of(checkpoint, options, progress)
    if values:
        from workbench.diagnosis.values import check_values

        result = audit.result("audit", check_values(checkpoint, progress), _VALUES_READ)
    else:
        result = audit.result("audit", [])
    return replace(result, reproduce=options.command_line("audit", checkpoint, values=values))


@cache
def _versions() -> tuple[tuple[str, str], ...]:
    found = [("python", platform.python_version())]
    for package in ("fp8-workbench", "torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found.append((package, metadata.version(package)))
    return tuple(found)
