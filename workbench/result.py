"""The record that every job returns, and that every view is drawn from. `views.result` adds the ways to show it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.checkpoint.parsing import read_json
from workbench.diagnosis.coverage import FIXES, NOT_ASKED, WRONG_REFERENCE, Check, Coverage
from workbench.diagnosis.disagreements import Disagreement
from workbench.diagnosis.finding import Finding, counted, worst_first
from workbench.diagnosis.module_table import ModuleRow
from workbench.engines import DEFAULT_ENGINE, title_of
from workbench.engines.load_report import OBSERVED
from workbench.errors import WorkbenchError
from workbench.fixes.plan import Fix
from workbench.measure.accuracy import TaskAccuracy
from workbench.measure.records import LayerMetrics, Metric, OutputMetrics
from workbench.measure.rollouts.records import Mismatch
from workbench.measure.trace.records import TraceInfo, TraceRow
from workbench.migrations import with_checklist, with_parts
from workbench.paths import user_path
from workbench.weight_sync.checks import SyncRow
from workbench.weight_sync.code_checks import CodesRow

SCHEMA_VERSION = 1
RECORDING, STORED_WEIGHTS = "a recording", "the stored weights"
SAME_VALUES = "a copy of the same rounded values"
DIFFERENCES = {f"{what}-changed" for what in ("tensor", "layout", "config", "scheme", "tokenizer", "file")}
DIFFERENCES |= {"tensor-added", "tensor-dropped"}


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
class DeploymentInfo:
    engine: str
    gpu: str
    gpu_source: str  # given, present or default
    tp: int
    pp: int
    dp: int
    expert_parallel: bool
    quantization: str  # asked for at launch
    kv_cache: str  # its dtype, if it is quantized
    launch: str  # a line with all that matters
    weight_bytes: int  # on one card, predicted

    def __str__(self) -> str:
        source = {"present": " (this machine's)", "default": " (assumed; choose with --gpu)"}.get(self.gpu_source, "")
        sizes = [f"{name} {size}" for name, size in (("TP", self.tp), ("PP", self.pp), ("DP", self.dp)) if size > 1]
        more = [
            "expert parallel" if self.expert_parallel else "",
            f"quantization {self.quantization}" if self.quantization else "",
            f"KV cache {self.kv_cache}" if self.kv_cache else "",
        ]
        card = f"capability {self.gpu}" if self.gpu[:1].isdigit() else self.gpu.upper()
        return ", ".join([card + source, *sizes, *filter(None, more)])


@dataclass(frozen=True)
class MatrixCell:
    gpu: str
    tp: int
    expert_parallel: bool
    status: str
    weight_bytes: int  # on one card, predicted
    kernel: str = ""  # the experts', or the linears' where no expert is quantized
    linear_kernel: str = ""
    reason: str = ""  # for a refusal, or a risk
    basis: str = ""  # observed or predicted
    engine: str = ""
    version: str = ""
    launch: str = ""
    working_launch: str = ""  # for a broken cell: the nearest line that starts, and whose weights fit
    working_on: str = ""  # the cards and the engine that this takes
    why_no_launch: str = ""  # if there is none

    @property
    def expert_kernel(self) -> str:
        return "" if self.kernel == self.linear_kernel else self.kernel

    @property
    def parallel(self) -> str:
        return f"TP {self.tp}, EP" if self.expert_parallel else f"TP {self.tp}"


@dataclass(frozen=True)
class ServerToken:
    """The server's prediction after one token."""

    text: str
    kl: Metric
    noise_kl: Metric
    decoded: bool


@dataclass(frozen=True)
class ServerFigures:
    """One kind of request against the emulation. The figures are of the part of it that is nearest to its limit."""

    kind: str  # prefill or decoding, for requests sent one at a time; or load, prefix or long
    agrees: bool
    tokens: int  # in all its parts
    kl: Metric
    ratio: Metric
    limit: Metric


@dataclass(frozen=True)
class ServerInfo:
    url: str
    model: str  # as it names it
    agrees: bool | None = None  # whether it computes this checkpoint; None if that was not checked
    kl: Metric = None  # from the server to the emulation in prefill, over the tokens that it scored
    noise_kl: Metric = None  # the same for honest rounding
    ratio: Metric = None  # of the two, as a geometric mean over tokens
    limit: Metric = None  # on the ratio
    tokens: int = 0
    decode_kl: Metric = None
    decode_tokens: int = 0
    false_alarm_rate: Metric = None
    reference_kl: Metric = None  # from a recording to the server, over the ids that both give
    by_token: list[ServerToken] = field(default_factory=list, repr=False)
    engine: str = ""  # empty where it does not say, and nobody else did
    version: str = ""  # as it states it
    requests: list[ServerFigures] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{title_of(self.engine) or 'An unnamed engine'} {self.version or '(version not stated)'}"


@dataclass(frozen=True)
class Digests:
    """Equal ones mean that two results measured the same thing. Empty where that is not known."""

    tokens: str
    reference: str
    weights: str


@dataclass(frozen=True)
class EngineVerdict:
    version: str
    basis: str
    loads: bool | None  # properly, that is with no error; None where the rules cannot tell
    codes: list[str]
    name: str = DEFAULT_ENGINE.package.name  # release 1 had no other

    def __str__(self) -> str:
        return f"{title_of(self.name)} {self.version}"


@dataclass(frozen=True)
class AppliedFix:
    fix: Fix
    changes: list[str]  # each starts with +, - or ~


@dataclass(frozen=True)
class TradeOff:
    """The output's KL with these layers, or these modules of them, kept in BF16."""

    layers: list[int]
    added_bytes: int
    kl: Metric
    label: str = ""
    kl_standard_error: Metric = None
    modules: list[str] = field(default_factory=list)  # by the engine's fused modules, the most worthwhile first
    kl_margin: Metric = None  # half the paired 95% interval of its KL less the plan's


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
    """A common part, and the sections that its command made. A section that it did not make is empty.

    The common part is the command and the model, the findings, the coverage, the notes and `reproduce`. The fields
    stand in the order of their release, so a new section goes last, with an empty default.
    """

    command: str  # such as audit or compare
    model: str
    engine: EngineInfo | None  # None where none was asked
    findings: list[Finding]  # worst first
    modules: list[ModuleRow]
    reference: str | None = None
    layers: list[LayerMetrics] = field(default_factory=list)
    output: OutputMetrics | None = None
    engines: list[EngineVerdict] = field(default_factory=list)  # when several were asked
    sync: list[SyncRow] = field(default_factory=list)
    fixes: list[AppliedFix] = field(default_factory=list)
    before: JobResult | None = None  # with fixes: the same checks without them
    trade_offs: list[TradeOff] = field(default_factory=list)
    generations: list[Generation] = field(default_factory=list)
    out: str | None = None  # the folder written
    checked: list[str] = field(default_factory=list)  # this and the next are `coverage` as lines
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    reproduce: str = ""
    schema_version: int = SCHEMA_VERSION
    coverage: Coverage = field(default_factory=Coverage)
    deployment: DeploymentInfo | None = None  # None for a matrix, and in results saved by release 1
    matrix: list[MatrixCell] = field(default_factory=list)
    server: ServerInfo | None = None
    disagreements: list[Disagreement] = field(default_factory=list)  # among `engines`
    digests: Digests | None = None  # where KL was measured
    bytes_read: int = 0
    stored_bytes: int = 0  # of the model's tensors
    identical: bool | None = None  # from `diff`
    alternatives: list[TradeOff] = field(default_factory=list)  # from `plan`: simpler choices, and other schemes
    ignore: list[str] = field(default_factory=list)  # from `plan`, for llm-compressor
    against: str = ""  # where that is no original: a recording, the stored weights, or a copy of them
    trace: list[TraceRow] = field(default_factory=list)  # in the order of running
    traced: TraceInfo | None = None
    tasks: list[TaskAccuracy] = field(default_factory=list)  # groups first
    trainer_fp8: list[CodesRow] = field(default_factory=list)  # the trainer's own codes against the rollout's
    mismatch: Mismatch | None = None
    commits: dict[str, str] = field(default_factory=dict)  # of the checkpoints that came from the hub, by name

    @property
    def outputs_compared(self) -> bool:
        """Otherwise the figures hold the model against its own weights, and show only loading and rounded inputs."""
        return bool(self.reference or self.against)

    @property
    def weights_compared(self) -> bool:
        return self.outputs_compared and self.against != RECORDING

    @property
    def wrong_reference(self) -> Finding | None:
        """With one, a distance from the reference is no fault of the model's."""
        return next((found for found in self.findings if found.code == WRONG_REFERENCE), None)

    @property
    def errors(self) -> list[Finding]:
        return [found for found in self.findings if found.severity == "error"]

    @property
    def ok(self) -> bool:
        return self.status == "sound"

    @property
    def status(self) -> str:
        """broken, undecided or sound."""
        return "broken" if self.errors else self.coverage.status

    @property
    def verdict(self) -> str:
        if self.identical is None:
            return self._verdict
        codes = ", ".join(dict.fromkeys(found.code for found in self.findings if found.code in DIFFERENCES))
        return f"The two checkpoints {'are identical' if self.identical else f'differ: {codes}'}. {self._verdict}"

    @property
    def _verdict(self) -> str:
        if self.errors:
            codes = ", ".join(dict.fromkeys(found.code for found in self.errors))
            return f"{counted(len(self.errors), 'error')}{' left' if self.fixes else ''}: {codes}."
        cleared = counted(len(self.before.errors), "error") if self.before and self.before.errors else ""
        scope = self.coverage.scope
        if self.coverage.open_gaps and scope:  # a result saved by release 1 keeps the verdict that it was saved with
            unproven = f" The fixes for {cleared} are not proven." if cleared else ""
            return f"Undecided. Not checked: {'; '.join(gap.what for gap in self.coverage.open_gaps)}.{unproven}"
        warnings = sum(found.severity == "warning" for found in self.findings)
        words = f"No error in what was checked{f' ({scope})' if scope else ''}"
        words += f", and {counted(warnings, 'warning')}." if warnings else "."
        if cleared and any((check.name, check.outcome) == (FIXES, NOT_ASKED) for check in self.coverage.checks):
            return f"Cleared {cleared}, but the output was not measured against the original. {words}"
        return f"Fixed {cleared}. {words}" if cleared else words

    def __repr__(self) -> str:
        return f"<{self.command} of {self.model}: {self.verdict}>"

    def to_json(self) -> str:
        document = {"schema_version": self.schema_version, "status": self.status, "verdict": self.verdict, **vars(self)}
        return json.dumps(document, default=_fields, allow_nan=False) + "\n"


def _fields(record: object) -> dict[str, Any]:
    left_out = "findings" if isinstance(record, Check) else ""
    return {name: value for name, value in vars(record).items() if name != left_out}


def new_result(command: str, model: str, engine: EngineInfo | None = None, **sections: Any) -> JobResult:
    """With no findings yet: they come from `with_checks`."""
    return JobResult(command, model, engine, findings=[], modules=sections.pop("modules", []), **sections)


def with_checks(result: JobResult, *checks: Check, needs: Iterable[str] = (), scope: str = "") -> JobResult:
    """The one way in which a result gains findings, coverage and so a status. `needs` widens its claim."""
    coverage = result.coverage.extended(checks, needs, scope)
    return replace(
        result,
        findings=worst_first([*result.findings, *(found for check in checks for found in check.findings)]),
        coverage=coverage,
        checked=coverage.checked,
        not_checked=list(map(str, coverage.unchecked)),
    )


def read_result(path: str | os.PathLike[str]) -> JobResult:
    from pydantic import TypeAdapter, ValidationError

    document: dict[str, Any] = read_json(user_path(path))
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
    coverage = with_checklist(result.coverage, result.checked, result.not_checked, result.findings)
    return replace(result, findings=list(map(with_parts, result.findings)), before=before, coverage=coverage)
