"""`audit`: the header checks, which every other job starts with."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.coverage import Gap, open_questions
from workbench.diagnosis.deployed import as_deployed, weights_too_large
from workbench.diagnosis.files import unread_files
from workbench.diagnosis.finding import Finding, counted, worst_first
from workbench.diagnosis.headers import check_headers, module_rows
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.engine import Engine
from workbench.engines.load_report import OBSERVED
from workbench.jobs.deployments import with_launch_lines
from workbench.jobs.options import Options
from workbench.progress import Progress, silent
from workbench.result import DeploymentInfo, EngineInfo, EngineVerdict, JobResult, covering

RUNNING_ENGINE = "kernels, CUDA graphs and weight updates in a running engine"
_VALUES_UNREAD = Gap("the stored values, for NaN weights and bad scales", "not asked for (`--values`)")
_NOT_COMPARED = Gap("weights and outputs against the BF16 original", "not asked for (`compare --reference`)")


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
        findings += weights_too_large(every[0]) if options.launch else ()
        return Audit(every[0], with_launch_lines(every[0], findings, progress), verdicts if len(every) > 1 else [])

    @staticmethod
    def by(engine: Engine, checkpoint: Checkpoint, progress: Progress) -> Audit:
        table = ModuleTable.load(checkpoint, engine, progress)
        return Audit(table, check_headers(table), [])

    def result(self, command: str, more: list[Finding], values: str = "", weights: str = "") -> JobResult:
        """`values` and `weights` say what was read and what was compared with a reference, if anything was."""
        checkpoint, engine, report = self.table.checkpoint, self.table.engine, self.table.report
        more = with_launch_lines(self.table, [as_deployed(self.table, found) for found in more], silent)
        findings = worst_first([*self.findings, *more])
        info = EngineInfo(engine.name, report.version, report.basis)
        checked = [f"The config and the headers of {counted(len(checkpoint.tensors), 'tensor')}."]
        if report.knows_architecture:
            checked.append(f"What the engine builds and loads: {info}{self._predicted_share()}.")
        checked += filter(None, (values, weights))
        gaps = [*open_questions(findings), *self._engine_gaps()]
        gaps += [gap for done, gap in ((values, _VALUES_UNREAD), (weights, _NOT_COMPARED)) if not done]
        gaps.append(
            Gap(RUNNING_ENGINE, "they leave no trace in a checkpoint (`compare --server URL`, `workbench.verify`)")
        )
        result = JobResult(
            command,
            checkpoint.name,
            info,
            findings,
            module_rows(self.table, findings),
            engines=self.verdicts,
            notes=[*checkpoint.notes, *report.notes],
            versions=dict(_versions()),
            deployment=_described(self.table),
        )
        return covering(result, checked, gaps, "the config, headers and values" if values else "the config and headers")

    def _engine_gaps(self) -> Iterator[Gap]:
        table, engine = self.table, self.table.engine
        ask = f"`fp8-workbench engine install VERSION`, then `--engine {engine.name}`"
        unknown = [row for row in table.rows if row.built.served and not row.built.format.supported]
        names = [name for row in unknown if not table.unchecked_format(row) for name in row.names]
        if not table.report.knows_architecture:
            why = table.report.why_unknown or f"the built-in rules do not know the architecture ({ask})"
            yield Gap(f"what {engine.title} builds", why, attempted=True)
        elif names:
            why = f"neither it nor the rules could say for {abbreviate(names)}"
            yield Gap(f"what {engine.title} builds for {counted(len(names), 'module')}", why, attempted=True)
        for verdict in self.verdicts[1:]:
            if verdict.loads is None and table.report.knows_architecture:
                yield Gap(
                    f"what {engine.title} {verdict.version} builds", "the rules do not know the architecture", True
                )
        yield from unread_files(table)
        yield from (Gap(f"the effect of `{flag}`", "it is not followed", True) for flag in table.report.unfollowed)
        yield from (Gap(what, why) for what, why in table.report.unchecked)
        if table.report.basis != OBSERVED:
            yield Gap(f"the real {engine.title}'s loader", f"the built-in rules answered ({ask})")

    def _predicted_share(self) -> str:
        count = sum(len(row.modules) for row in self.table.rows if row.built.basis != self.table.report.basis)
        return f", but predicted for {counted(count, 'module')} that it did not build" if count else ""


def _described(table: ModuleTable) -> DeploymentInfo:
    given = table.engine.deployment
    return DeploymentInfo(
        engine=given.engine,
        gpu=given.gpu.name,
        gpu_source=given.gpu_source,
        tp=given.tp,
        pp=given.pp,
        dp=given.dp,
        expert_parallel=given.expert_parallel,
        quantization=given.quantization,
        kv_cache=table.report.kv_cache,
        launch=table.engine.launch_line(given, table.checkpoint.name),
        weight_bytes=table.engine.weight_bytes(table.checkpoint, table.report),
    )


def audit_checkpoint(checkpoint: Checkpoint, options: Options, values: bool, progress: Progress) -> JobResult:
    audit = Audit.of(checkpoint, options, progress)
    if values:
        from workbench.diagnosis.values import check_values

        read = "Every stored value, for NaN weights, bad scales, and norms or a head of zeros."
        result = audit.result("audit", check_values(checkpoint, progress), read)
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
