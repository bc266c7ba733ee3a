"""`compare --server`: does a running server compute this checkpoint?"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch

from workbench.checkpoint.catalog import Key
from workbench.diagnosis.coverage import ENGINE, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import counted
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.server import ServerCause, mismatch, not_a_number
from workbench.engines.gpus import parse_gpu
from workbench.engines.loader import Loader
from workbench.engines.server import NotANumber, Scored, Server
from workbench.jobs.compare import Compared
from workbench.measure.agreement import Agreement, judge_agreement, phases_of
from workbench.measure.comparison import Comparison
from workbench.measure.kl import partial_kl
from workbench.measure.records import Metric, as_metric
from workbench.measure.weights import engine_faults
from workbench.progress import Progress
from workbench.result import JobResult, ServerInfo, ServerToken, with_checks
from workbench.runners.emulation.runner import Emulation
from workbench.runners.emulation.variants import Variant, Variants
from workbench.runners.recording import Recording
from workbench.runners.server import ServerRunner
from workbench.thresholds import FALSE_ALARM_RATE

Label = TypeVar("Label")
CAUSE_TOKENS = 256  # there are two variants a layer, so causes are tried on fewer tokens
_OTHER_CARDS = ("a100", "l40s", "h100", "12.0")  # between them, every arithmetic
_AS_LOGITS = "The server's values may be logits, so only their differences at each position were compared."


class _Trial(NamedTuple):
    comparison: Comparison
    server: ServerRunner
    logits: bool
    progress: Progress

    def best_fit(self, variants: Mapping[Variant, Label]) -> tuple[Label, dict[str, Agreement]] | None:
        """The label of the variant that the server agrees with best, if it agrees with any."""
        tried = zip(variants.values(), self.agreements(list(variants))[1:], strict=True)
        fits = ((label, phases) for label, phases in tried if _holds(phases))
        return min(fits, key=lambda fit: fit[1]["prefill"].ratio, default=None)

    def agreements(self, variants: list[Variant]) -> list[dict[str, Agreement]]:
        """The model's own, then each variant's."""
        comparison, model, served = self.comparison, self.comparison.pair.model, self.server.top_logprobs()
        every = [Variant(model, jitter_seed=1), Variant(model, jitter_seed=2), Variant(model), *variants]
        with comparison.runtime.computing():
            start = Emulation.start(model, comparison.meta_model, self.server.tokens, comparison.runtime)
            first, second, clean, *others = Variants(start, every).logprobs(served["ids"], self.progress)
        return [judge_agreement(served, one, clean, [first, second], self.logits) for one in (clean, *others)]


def check_server(server: Server, table: ModuleTable, compared: Compared, progress: Progress) -> JobResult:
    """The `server` and the options behind `table` come from `connect`."""
    info, checks, notes = _held_against(server, table, compared, progress)
    if server.engine != table.engine.name:
        why = f"it does not say which engine it is, so {table.engine.title}'s was assumed (`--engine`, `--launch`)"
        checks.append(not_asked(ENGINE, why, "the server's own loader"))
    result = compared.result
    result = replace(result, server=info, notes=[*result.notes, *notes])
    scope = f"{result.coverage.scope}; the server" if info.tokens else ""
    return with_checks(result, *checks, needs=[ENGINE], scope=scope)


def _held_against(
    server: Server, table: ModuleTable, compared: Compared, progress: Progress
) -> tuple[ServerInfo, list[Check], list[str]]:
    """With the checks, and notes."""
    comparison, info, engine = compared.comparison, ServerInfo(server.url, server.model), table.engine
    if comparison is None or comparison.tokens.count < 2 * len(comparison.tokens.sequences):
        why = "that takes a model whose layers can be run, and prompts of two tokens or more"
        return info, [not_run(ENGINE, why, "the server")], []

    def next_lines(decoding: bool) -> list[str]:
        return engine.next_launches(table.checkpoint.name, decoding) if server.engine == engine.name else []

    try:
        runner = ServerRunner.ask(server, comparison.tokens, comparison.meta_model.config.vocab_size, progress)
    except NotANumber:
        both = compared.result.output is not None and compared.result.output.kl is None
        found = not_a_number(both, next_lines(decoding=False))
        return replace(info, agrees=both), [ran(ENGINE, "The server's logits, for NaN.", [found])], []

    logits = runner.may_give_logits
    trial = _Trial(comparison, runner, logits, progress)
    counts = {phase: int(rows.sum()) for phase, rows in phases_of(runner.top_logprobs(), logits).items()}
    if not counts["prefill"]:
        why = "its values are not log-probabilities, and logits are of use only with two or more at each position"
        return info, [not_run(ENGINE, why, "the server")], []
    (phases,), notes = trial.agreements([]), [_AS_LOGITS] if logits else []
    if not _holds(phases) and (cards := dict(_other_arithmetic(table))) and (card := trial.best_fit(cards)):
        words, phases = card
        notes.append(f"The server agrees only with {words}. Give its own --gpu and --launch for the other figures.")

    findings, cause = [], None
    if failed := [phase for phase, agreement in phases.items() if not agreement.holds]:
        if "prefill" in failed:
            fit = trial._replace(server=runner.first_tokens(CAUSE_TOKENS)).best_fit(dict(_known_causes(comparison)))
            cause = fit[0] if fit else None
        worst = phases[failed[0]]
        findings.append(mismatch(failed, worst.ratio, worst.limit, cause, next_lines(failed == ["decoding"])))
    prefill, decoding, recording = phases["prefill"], phases.get("decoding"), comparison.recording
    info = replace(
        info,
        agrees=not failed,
        kl=as_metric(prefill.kl),
        noise_kl=as_metric(prefill.noise_kl),
        ratio=as_metric(prefill.ratio),
        limit=as_metric(prefill.limit),
        tokens=counts["prefill"],
        decode_kl=as_metric(decoding.kl) if decoding else None,
        decode_tokens=counts["decoding"],
        false_alarm_rate=FALSE_ALARM_RATE,
        reference_kl=_from_recording(recording, runner.scored[:-1]) if recording and not logits else None,
        by_token=[
            ServerToken(comparison.tokens.decode([id]), as_metric(kl), as_metric(noise), phase == "decoding")
            for phase, agreement in phases.items()
            for id, kl, noise in agreement.by_token
        ],
    )
    checked = f"The server's log-probabilities, for {counted(info.tokens, 'token')} and {info.decode_tokens} decoded."
    checks = [
        ran(ENGINE, checked, findings),
        not_asked(ENGINE, "it was asked one short request at a time", "the server under load, and on long contexts"),
    ]
    if not decoding:
        why = "it did not say which tokens it made, or gave values that are not the model's own"
        checks.append(not_run(ENGINE, why, "the server's decoding"))
    return info, checks, notes


def _from_recording(recording: Recording, prefills: list[Scored]) -> Metric:
    """Over the ids that both the recording and the server give; the others count as one outcome."""
    starts = accumulate(map(len, recording.tokens.sequences), initial=0)
    rows = {
        start + at: row for start, one in zip(starts, prefills, strict=False) for at, row in enumerate(one.logprobs)
    }
    served = torch.tensor([[row.get(id, -math.inf) for id in recording.ids[at].tolist()] for at, row in rows.items()])
    return as_metric(partial_kl(recording.logprobs[list(rows)], served, served.isfinite()).mean().item())


def _holds(phases: dict[str, Agreement]) -> bool:
    return all(agreement.holds for agreement in phases.values())


def _other_arithmetic(table: ModuleTable) -> Iterator[tuple[Variant, str]]:
    """Honest ones: a server does not say which card it has, or whether its cache is quantized."""
    given, own = table.engine.deployment, table.loader()
    others = {
        f"the arithmetic of `--gpu {name}`": replace(given, gpu=parse_gpu(name), flags=(), variables=())
        for name in _OTHER_CARDS
    }
    others["an FP8 KV cache"] = replace(given, kv_cache_dtype="fp8")

    def arithmetic(loader: Loader) -> object:
        keys = (key for key in loader.slots if not key.expert)
        schemes = frozenset((key.part, loader.kernel_scheme(key, loader.scheme(key))) for key in keys)
        return schemes, loader.report.kv_cache

    seen = {arithmetic(own)}
    for words, deployment in others.items():
        engine = type(table.engine)(deployment)
        built = {name: module._replace(kernel="") for name, module in table.report.built.items()}
        report = replace(table.report, built=built, kv_cache=engine.predict(table.checkpoint).kv_cache)
        if (kind := arithmetic(loader := engine.loader(table.checkpoint, report))) not in seen:
            seen.add(kind)
            yield Variant(loader.weights), words


def _known_causes(comparison: Comparison) -> Iterator[tuple[Variant, ServerCause]]:
    pair, model = comparison.pair, comparison.pair.model
    faults = {
        "gate-up-swapped": (engine_faults.swapped_halves, ("gate", "up"), "gate and up swapped in the experts of {}"),
        "experts-unscaled": (
            engine_faults.unscaled_experts,
            ("gate", "up", "down"),
            "the experts of {} cast from BF16 under old scales",
        ),
    }
    sparse = [layer for layer in range(len(comparison.meta_model)) if Key(layer, "gate", 0) in model.slots]
    for name, (read, parts, words) in faults.items():
        weights = engine_faults.with_fault(model, read)
        for layer in (*sparse, None) if sparse else ():
            layers = sparse if layer is None else [layer]
            keys = {key for at in layers for key in model.catalog.layers[at] if key.part in parts}
            where = "every layer" if layer is None else f"layer {layer}"
            yield Variant(weights, layer), ServerCause(name, words.format(where), model.catalog.labels(keys))
    for gain, mix_up in model.intent.default.format.gain_causes.items():
        weights = engine_faults.with_fault(model, engine_faults.scaled_by(gain))
        yield Variant(weights), ServerCause("scale-gain", f"every scale times {gain:g}, as when {mix_up}")
    if not pair.self_referenced and comparison.meta_model is comparison.reference_model:
        yield Variant(pair.original.dequantized()), ServerCause("serves-reference", "the reference's weights")
