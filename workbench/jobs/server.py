"""`compare --server`: does a running server compute this checkpoint?"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.diagnosis.coverage import ENGINE, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import counted
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.server import NextSteps, ServerCause, WrongTraffic, mismatch, not_a_number, wrong_traffic
from workbench.engines.completions import NotANumber, Scored
from workbench.engines.server import Server
from workbench.engines.serving import DECODING, KV_CACHE, LONG, PREFILL
from workbench.errors import NotRunnable
from workbench.jobs.compare import Compared
from workbench.jobs.server_causes import find_cause
from workbench.jobs.server_traffic import TrafficCheck, Tried, figures_of
from workbench.jobs.server_trial import Phases, Trial, holds, other_arithmetic
from workbench.measure.agreement import phases_of
from workbench.measure.comparison import Comparison
from workbench.measure.kl import partial_kl
from workbench.measure.records import Metric, as_metric
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult, ServerInfo, ServerToken, with_checks
from workbench.runners.emulation.variants import Variant
from workbench.runners.recording import Recording
from workbench.runners.server import ServerRunner
from workbench.thresholds import FALSE_ALARM_RATE

_AS_LOGITS = "The server's values may be logits, so only their differences at each position were compared."
_ON_CPU = "The emulation ran on the CPU, since the server is on this machine. Give a free card with `--device`."
_TRAFFIC = "the server under load, on a repeated prefix and on long prompts"


def check_server(
    server: Server, table: ModuleTable, compared: Compared, options: Options, progress: Progress
) -> JobResult:
    """The `server` and the `options` come from `connect`."""
    info = ServerInfo(server.url, server.model, engine=server.engine, version=server.serving.version)
    check, engine, result = _ServerCheck(server, table, options, progress, info), table.engine, compared.result
    with prefetched(layer_of(None, table.checkpoint), progress):
        check.run(compared)
    checks, notes = check.checks, check.notes
    if server.engine != engine.name:
        why = f"it does not say which engine it is, so {engine.title}'s was assumed (`--engine`, `--launch`)"
        checks.append(not_asked(ENGINE, why, "the server's own loader"))
    elif info.version and info.version.partition("+")[0] != table.report.version.partition("+")[0]:
        why = f"it runs {info}, and that of {table.report.version} was asked (`--engine`)"
        checks.append(not_asked(ENGINE, why, "the server's own loader"))
    if options.device == "cpu" and torch.cuda.is_available() and server.is_local:
        notes.append(_ON_CPU)
    result = replace(result, server=check.info, notes=[*result.notes, *notes])
    scope = f"{result.coverage.scope}; the server" if check.info.tokens else ""
    return with_checks(result, *checks, needs=[ENGINE], scope=scope)


@dataclass
class _ServerCheck:
    server: Server
    table: ModuleTable
    options: Options
    progress: Progress
    info: ServerInfo
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self, compared: Compared) -> None:
        comparison, output = compared.comparison, compared.result.output
        if comparison is None or comparison.tokens.count < 2 * len(comparison.tokens.sequences):
            why = "that takes a model whose layers can be run, and prompts of two tokens or more"
            self.checks.append(not_run(ENGINE, why, "the server"))
            return
        try:
            self._hold_against(comparison)
        except NotANumber:
            both = output is not None and output.kl is None
            found = not_a_number(both, self._next_steps([PREFILL]))
            self.info = replace(self.info, agrees=both)
            self.checks.append(ran(ENGINE, "The server's logits, for NaN.", [found]))
            self.checks.append(not_asked(ENGINE, "its logits are NaN on one request at a time", _TRAFFIC))

    def _hold_against(self, comparison: Comparison) -> None:
        runner = self._ask(comparison)
        trial = Trial(comparison, comparison.pair.model, runner.may_give_logits, self.progress)
        if not phases_of(runner.top_logprobs(), trial.logits)[PREFILL].any():
            why = "its values are not log-probabilities, and logits are of use only with two or more at each position"
            self.checks.append(not_run(ENGINE, why, "the server"))
            return
        self.notes += [_AS_LOGITS] if trial.logits else []
        (phases,), chunk, wrong = trial.agreements(runner), self.server.serving.likely_chunk, []
        if not holds(phases):
            trial, phases = self._with_other_arithmetic(trial, runner) or (trial, phases)
        if not phases[PREFILL].holds and 1 < chunk < max(len(one.prompt) for one in runner.scored):
            (within,) = trial.agreements(shorter := self._ask(comparison, chunk))
            if holds(within):
                wrong.append(WrongTraffic(LONG, phases[PREFILL].ratio, phases[PREFILL].limit, right_alone=True))
                runner, phases = shorter, within
        self._report_alone(trial, runner, phases)
        if holds(phases):
            self._report_traffic(TrafficCheck(self.server, trial, self.options.tokens).run(), wrong)
        else:
            self.checks.append(not_asked(ENGINE, "it is already wrong on one request at a time", _TRAFFIC))

    def _ask(self, comparison: Comparison, most: int | None = None) -> ServerRunner:
        tokens = replace(comparison.tokens, sequences=[ids[:most] for ids in comparison.tokens.sequences])
        return ServerRunner.ask(self.server, tokens, comparison.meta_model.config.vocab_size, self.progress)

    def _with_other_arithmetic(self, trial: Trial, runner: ServerRunner) -> tuple[Trial, Phases] | None:
        """The honest one that the server agrees with best, if it agrees with any."""
        others = dict(other_arithmetic(self.table))
        tried = trial.agreements(runner, list(map(Variant, others)))[1:] if others else []
        if not (fits := [fit for fit in zip(others, tried, strict=True) if holds(fit[1])]):
            return None
        weights, phases = min(fits, key=lambda fit: fit[1][PREFILL].ratio)
        words = others[weights]
        self.notes.append(
            f"The server agrees only with {words}. Give its own --gpu and --launch for the other figures."
        )
        return trial._replace(model=weights), phases

    def _report_alone(self, trial: Trial, runner: ServerRunner, phases: Phases) -> None:
        findings, comparison = [], trial.comparison
        if failed := [phase for phase, agreement in phases.items() if not agreement.holds]:
            worst, cause = phases[failed[0]], self._cause(trial, runner) if PREFILL in failed else None
            steps = self._next_steps([KV_CACHE] if cause and cause.name == "kv-scales-ignored" else failed[:1])
            findings.append(mismatch(failed, worst.ratio, worst.limit, cause, steps))
        prefill, decoding, recording = phases[PREFILL], phases.get(DECODING), comparison.recording
        self.info = info = replace(
            self.info,
            agrees=not failed,
            kl=as_metric(prefill.kl),
            noise_kl=as_metric(prefill.noise_kl),
            ratio=as_metric(prefill.ratio),
            limit=as_metric(prefill.limit),
            tokens=len(prefill.by_token),
            decode_kl=as_metric(decoding.kl) if decoding else None,
            decode_tokens=len(decoding.by_token) if decoding else 0,
            false_alarm_rate=FALSE_ALARM_RATE,
            reference_kl=_from_recording(recording, runner.scored[:-1]) if recording and not trial.logits else None,
            by_token=[
                ServerToken(comparison.tokens.decode([id]), as_metric(kl), as_metric(noise), phase == DECODING)
                for phase, agreement in phases.items()
                for id, kl, noise in agreement.by_token
            ],
            requests=[figures_of(phase, agreement, len(agreement.by_token)) for phase, agreement in phases.items()],
        )
        amount = f"{counted(info.tokens, 'token')} and {info.decode_tokens} decoded"
        self.checks.append(ran(ENGINE, f"The server's log-probabilities, for {amount}.", findings))
        if not decoding:
            why = "it did not say which tokens it made, or gave values that are not the model's own"
            self.checks.append(not_run(ENGINE, why, "the server's decoding"))

    def _cause(self, trial: Trial, runner: ServerRunner) -> ServerCause | None:
        try:
            return find_cause(trial, runner)
        except NotRunnable as error:  # the server is wrong all the same
            self.checks.append(not_run(ENGINE, f"with one of them {error}", "the known causes"))
            return None

    def _report_traffic(self, tried: Tried, known: list[WrongTraffic]) -> None:
        """`known` is what the measured prompts showed, where some of them were longer than a chunk."""
        wrong = list({one.kind: one for one in (*known, *tried.wrong)}.values())
        blamed = [one.kind for one in wrong if one.right_alone is not False]
        findings = [wrong_traffic(wrong, self._next_steps(blamed or [PREFILL]))] if wrong else []
        self.info = replace(self.info, agrees=not wrong, requests=[*self.info.requests, *tried.figures])
        if tried.sent or wrong:
            sent = "; ".join(tried.sent.values()) or "other traffic"
            self.checks.append(ran(ENGINE, f"The server with {sent}.", findings))
        self.checks += tried.gaps

    def _next_steps(self, wrong: Collection[str]) -> NextSteps:
        engine, checkpoint = self.table.engine, self.table.checkpoint
        if self.server.engine != engine.name:
            return NextSteps([], "")
        safer = engine.safer_deployments(checkpoint, self.table.report, self.server.serving, wrong)
        lines = [engine.launch_line(one.within_layers(checkpoint.layer_count), checkpoint.name) for one in safer]
        return NextSteps(lines, engine.launch_line(engine.deployment, checkpoint.name), checkpoint.name)


def _from_recording(recording: Recording, prefills: Sequence[Scored]) -> Metric:
    """Over the ids that both the recording and the server give; the others count as one outcome."""
    starts = accumulate(map(len, recording.tokens.sequences), initial=0)
    rows = {
        start + at: row for start, one in zip(starts, prefills, strict=False) for at, row in enumerate(one.logprobs)
    }
    served = torch.tensor([[row.get(id, -math.inf) for id in recording.ids[at].tolist()] for at, row in rows.items()])
    return as_metric(partial_kl(recording.logprobs[list(rows)], served, served.isfinite()).mean().item())
