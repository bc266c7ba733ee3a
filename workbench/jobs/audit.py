"""The header audit, which every other job starts with."""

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
from workbench.engines.load_report import LoadReport
from workbench.intent import read_intent, with_settings
from workbench.jobs.options import Options
from workbench.progress import Progress
from workbench.result import EngineInfo, EngineVerdict, Result

VALUES_UNREAD = "The stored values: NaN weights and bad scales (`--values`)."
VALUES_READ = "Every stored value, for NaN weights and bad scales."
NOT_COMPARED = "Weights and outputs against the BF16 original (`compare --reference`)."
ENGINE_RUNTIME = (
    "Kernels, CUDA graphs and weight updates in a running engine, which leave no trace in a checkpoint. If the model "
    "still misbehaves, try another MoE backend, DeepGEMM off, eager mode, TP=1, and the FP8 KV cache off."
)
_WHAT_IF = "What-if: `modules_to_not_convert` was hidden from the engine, as vLLM before 0.10.1 never read it."


def ask_engine(checkpoint: Checkpoint, options: Options, progress: Progress, choice: str | None = None) -> LoadReport:
    intent = read_intent(checkpoint)
    for names in intent.ignore_lists:  # an invalid or runaway pattern is refused before any engine meets it
        names.unused(place.pattern for place in checkpoint.places if place.role != "expert" and names.has_patterns)
    hidden = options.hide_modules_to_not_convert and intent.dialect != "none"
    shown = with_settings(checkpoint, {"modules_to_not_convert": None}) if hidden else checkpoint
    report = options.engine_for(choice or options.engines[0]).load(shown, options.tp, progress)
    return replace(report, notes=(*report.notes, _WHAT_IF)) if hidden else report


@dataclass(frozen=True)
class Audit:
    table: ModuleTable  # with the first engine's
    findings: list[Finding]
    verdicts: list[EngineVerdict]

    @staticmethod
    def of(checkpoint: Checkpoint, options: Options, progress: Progress) -> Audit:
        every = [
            ModuleTable(checkpoint, ask_engine(checkpoint, options, progress, choice)) for choice in options.engines
        ]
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

    def result(self, command: str, more: list[Finding]) -> Result:
        checkpoint, report = self.table.checkpoint, self.table.report
        findings = worst_first([*self.findings, *more])
        engine = EngineInfo("vllm", report.version, report.basis)
        checked = [f"The config and the headers of {counted(len(checkpoint.tensors), 'tensor')}."]
        not_checked = [VALUES_UNREAD, NOT_COMPARED, ENGINE_RUNTIME]
        if report.knows_architecture:
            checked.append(f"What the engine builds and loads: {engine}.")
        if report.basis != "observed":
            not_checked.insert(
                0, "The real vLLM's loader (`fp8-workbench engine install VERSION`, then `--engine vllm`)."
            )
        return Result(
            command,
            checkpoint.name,
            engine,
            findings,
            module_rows(self.table, findings),
            engines=self.verdicts,
            checked=checked,
            not_checked=not_checked,
            notes=[*checkpoint.notes, *report.notes],
            versions=dict(_versions()),
        )


def audit_checkpoint(checkpoint: Checkpoint, options: Options, values: bool, progress: Progress) -> Result:
    audit = Audit.of(checkpoint, options, progress)
    if values:
        from workbench.diagnosis.values import check_values

        result = covering(audit.result("audit", check_values(checkpoint, progress)), VALUES_UNREAD, VALUES_READ)
    else:
        result = audit.result("audit", [])
    return replace(result, reproduce=options.command_line("audit", checkpoint, values=values))


def covering(result: Result, gap: str, *checked: str) -> Result:
    """With something that was not checked now checked."""
    not_checked = [line for line in result.not_checked if line != gap]
    return replace(result, checked=[*result.checked, *checked], not_checked=not_checked)


@cache
def _versions() -> tuple[tuple[str, str], ...]:
    found = [("python", platform.python_version())]
    for package in ("fp8-workbench", "torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found.append((package, metadata.version(package)))
    return tuple(found)
