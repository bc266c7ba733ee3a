"""`audit`: the header checks, which every other job starts with."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata

from workbench.checkpoint.folder import TOKENIZER
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import abbreviate, number_ranges
from workbench.diagnosis.coverage import LOADING, VALUES, Check, not_asked, not_run, ran
from workbench.diagnosis.deployed import as_deployed, beyond_the_model, weights_too_large
from workbench.diagnosis.disagreements import Disagreement, disagreements, merged
from workbench.diagnosis.files import unread_files
from workbench.diagnosis.finding import Finding, OnFinding, counted, ignore_finding, worst_first
from workbench.diagnosis.headers import check_headers, module_rows
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.engine import Engine
from workbench.engines.load_report import OBSERVED
from workbench.jobs.deployments import with_launch_lines
from workbench.options import Options
from workbench.progress import Progress, silent
from workbench.result import DeploymentInfo, EngineInfo, EngineVerdict, JobResult, new_result, with_checks

OTHER_LAYERS = not_asked(
    VALUES, "not asked for (`--layers`)", "the values of all other layers, the embedding and the head"
)


@dataclass(frozen=True)
class Audit:
    tables: list[ModuleTable]  # one for each engine
    findings: list[Finding]
    verdicts: list[EngineVerdict]  # where there are several

    @property
    def table(self) -> ModuleTable:
        return self.tables[0]

    @property
    def disagreements(self) -> list[Disagreement]:
        return disagreements(self.tables) if self.verdicts else []

    @staticmethod
    def of(checkpoint: Checkpoint, options: Options, progress: Progress) -> Audit:
        audits = [Audit.by(engine, checkpoint, progress) for engine in options.engines]
        audit = Audit.joined([replace(a, findings=with_launch_lines(a.table, a.findings, progress)) for a in audits])
        sized = options.launch or (options.gpu and options.tp > 1)  # otherwise the number of cards is not known
        too_large = with_launch_lines(audit.table, list(weights_too_large(audit.table)), progress) if sized else []
        return replace(audit, findings=[*audit.findings, *too_large])

    @staticmethod
    def joined(audits: list[Audit]) -> Audit:
        """Of one engine each."""
        tables, found = [audit.table for audit in audits], [audit.findings for audit in audits]
        return Audit(tables, merged(tables, found), list(map(_verdict, tables, found)) if audits[1:] else [])

    @staticmethod
    def by(engine: Engine, checkpoint: Checkpoint, progress: Progress) -> Audit:
        table = ModuleTable.load(checkpoint, engine, progress)
        return Audit([table], check_headers(table), [])

    def result(self, command: str, *checks: Check, needs: Iterable[str] = (), scope: str = "") -> JobResult:
        """With a command's own checks beside these. `needs` names those that its claim takes."""
        checkpoint = self.table.checkpoint
        made = [self._loading(), *dict.fromkeys(gap for table in self.tables for gap in _engine_gaps(table))]
        for check in checks:
            deployed = with_launch_lines(self.table, [as_deployed(self.table, one) for one in check.findings], silent)
            made.append(ran(check.name, check.what, deployed) if deployed else check)
        result = new_result(
            command,
            checkpoint.name,
            _info(self.table),
            modules=module_rows(self.tables, worst_first(found for check in made for found in check.findings)),
            engines=self.verdicts,
            disagreements=self.disagreements,
            notes=[*checkpoint.notes, *dict.fromkeys(note for table in self.tables for note in table.report.notes)],
            versions=dict(own_versions()),
            deployment=_described(self.table),
            stored_bytes=checkpoint.stored_bytes,
        )
        return with_checks(result, *made, needs=(LOADING, *needs), scope=scope or "the config and headers")

    def _loading(self) -> Check:
        what = f"The config and the headers of {counted(len(self.table.checkpoint.tensors), 'tensor')}"
        engines = [f"{_info(one)}{_predicted_share(one)}" for one in self.tables if one.report.knows_architecture]
        loaded = f", and what the engine builds and loads: {'; '.join(engines)}" if engines else ""
        return ran(LOADING, f"{what}{loaded}.", self.findings)


def _info(table: ModuleTable) -> EngineInfo:
    return EngineInfo(table.engine.name, table.report.version, table.report.basis)


def _verdict(table: ModuleTable, findings: list[Finding]) -> EngineVerdict:
    codes, report = list(dict.fromkeys(found.code for found in findings if found.severity == "error")), table.report
    loads = False if codes else (report.knows_architecture and not (report.failed or report.unknown_tensors)) or None
    return EngineVerdict(report.version, report.basis, loads, codes, table.engine.name)


def _engine_gaps(table: ModuleTable) -> Iterator[Check]:
    engine, report = table.engine, table.report
    ask = f"`fp8-workbench engine install VERSION`, then `--engine {engine.name}`"
    unknown = [row for row in table.rows if row.built.served and not row.built.format.supported]
    if not report.knows_architecture:
        why = report.why_unknown or f"the built-in rules do not know the architecture ({ask})"
        yield not_run(LOADING, why, f"what {table.release if report.why_unknown else engine.title} builds")
    elif names := [name for row in unknown if not table.unchecked_format(row) for name in row.names]:
        why = f"that could not be told for {abbreviate(names)}"
        yield not_run(LOADING, why, f"what {engine.title} builds for {counted(len(names), 'module')}")
    if strays := report.unknown_tensors:
        why = f"the built-in rules cannot tell for {abbreviate(strays)} ({ask})"
        yield not_run(LOADING, why, f"what {engine.title} does with {counted(len(strays), 'tensor')}")
    yield from unread_files(table)
    yield from beyond_the_model(table)
    yield from (not_run(LOADING, "it is not followed", f"the effect of `{flag}`") for flag in report.unfollowed)
    yield from (not_run(LOADING, why, what) for what, why in report.failed)
    yield from (not_asked(LOADING, why, what) for what, why in report.unchecked)
    if report.basis != OBSERVED:
        yield not_asked(LOADING, f"the built-in rules answered ({ask})", f"the real {engine.title}'s loader")


def _predicted_share(table: ModuleTable) -> str:
    count = sum(len(row.modules) for row in table.rows if row.built.basis != table.report.basis)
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


def audit_checkpoint(
    checkpoint: Checkpoint, options: Options, values: bool, progress: Progress, on_finding: OnFinding = ignore_finding
) -> JobResult:
    layers, audit = options.chosen_layers(checkpoint), Audit.of(checkpoint, options, progress)
    if values:
        from workbench.diagnosis.values import ValueScan

        checkpoint.read_settings(TOKENIZER)  # refuses one that is cut short
        scan = ValueScan(checkpoint, progress, tensors_in(checkpoint, layers))
        scan.scales()
        for found in (*audit.findings, *scan.findings()):
            on_finding(found)
        scan.weights()
        where = f" of {layer_words(layers)}" if layers else ""
        read = f"Every stored value{where}, for NaN weights, bad scales, and norms or a head of zeros."
        checks = [ran(VALUES, read, scan.findings()), *([OTHER_LAYERS] if layers else [])]
        return audit.result("audit", *checks, needs=[VALUES], scope=f"the config, headers and values{where}")
    return audit.result("audit")


def tensors_in(checkpoint: Checkpoint, layers: set[int] | None) -> list[str] | None:
    return None if layers is None else [name for layer in layers for name in checkpoint.layer_tensors.get(layer, ())]


def layer_words(layers: set[int]) -> str:
    return f"{'layers' if len(layers) > 1 else 'layer'} {number_ranges(layers).strip('{}')}"


@cache
def own_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("fp8-workbench", "torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
