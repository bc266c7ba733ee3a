"""`compare --server`: does a running server compute this checkpoint?"""

import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.diagnosis.coverage import ENGINE, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import counted
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.server import ServerCause, mismatch, not_a_number
from workbench.engines.gpus import parse_gpu
from workbench.engines.loaded_weights import LoadedWeights
from workbench.engines.server import NotANumber, Scored, Server
from workbench.intent.weights import DequantizedWeights, Weights
from workbench.jobs.compare import Compared
from workbench.numerics import engine_faults
from workbench.numerics.agreement import FALSE_ALARM_RATE, Agreement, Answers, may_be_logits
from workbench.numerics.comparison import Comparison
from workbench.numerics.recording import Recording
from workbench.numerics.records import Figure, figure
from workbench.numerics.scorer import partial_kl
from workbench.numerics.text import Tokens
from workbench.numerics.variants import Variant, variant_logprobs
from workbench.progress import Progress
from workbench.result import JobResult, ServerInfo, ServerToken, with_checks

DECODING_PROMPT = 16  # tokens
DECODING_SHARE, FEWEST_DECODED, MOST_DECODED = 16, 4, 64  # one token is decoded for so many that are prefilled
CAUSE_TOKENS = 256  # there are two variants a layer, so causes are tried on fewer tokens
_OTHER_CARDS = ("a100", "l40s", "h100", "12.0")  # between them, every arithmetic
_AS_LOGITS = "The server's values may be logits, so only their differences at each position were compared."


class _Emulation(NamedTuple):
    comparison: Comparison
    answers: Answers
    progress: Progress

    def agreements(self, variants: list[Variant]) -> list[dict[str, Agreement]]:
        """The model's own, then each variant's."""
        model = self.comparison.pair.model
        noisy = [Variant(model, jitter_seed=seed) for seed in (1, 2)]
        first, second, clean, *others = self._run([*noisy, Variant(model), *variants])
        return [self.answers.agreement(one, clean, [first, second]) for one in (clean, *others)]

    def _run(self, variants: list[Variant]) -> list[Tensor]:
        comparison, tokens = self.comparison, Tokens(self.answers.sequences, None)
        model, runtime = comparison.pair.model, comparison.runtime
        with runtime.computing():
            return variant_logprobs(
                model, variants, comparison.meta_model, tokens, self.answers.ids, runtime, self.progress
            )


def check_server(server: Server, table: ModuleTable, compared: Compared, progress: Progress) -> JobResult:
    """The `server` and the options behind `table` come from `connect`."""
    info, checks, notes = _held_against(server, table, compared, progress)
    if server.engine != table.engine.name:
        why = f"it does not say which engine it is, so {table.engine.title}'s was assumed (`--engine`, `--launch`)"
        checks.append(not_asked(ENGINE, why, "the server's own loader"))
    result = compared.result
    line = f"{result.reproduce} --server {shlex.quote(server.url)}"
    result = replace(result, server=info, notes=[*result.notes, *notes], reproduce=line)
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
        scored = _ask(server, comparison.tokens, progress)
    except NotANumber:
        both = compared.result.output is not None and compared.result.output.kl is None
        found = not_a_number(both, next_lines(decoding=False))
        return replace(info, agrees=both), [ran(ENGINE, "The server's logits, for NaN.", [found])], []

    vocabulary = comparison.meta_model.config.vocab_size
    logits = may_be_logits(scored, vocabulary)
    emulation = _Emulation(comparison, Answers(scored, vocabulary, logits), progress)
    if not emulation.answers.phases["prefill"].any():
        why = "its values are not log-probabilities, and logits are of use only with two or more at each position"
        return info, [not_run(ENGINE, why, "the server")], []
    (phases,), notes = emulation.agreements([]), [_AS_LOGITS] if logits else []
    if not _holds(phases) and (cards := dict(_other_arithmetic(table))):
        _, *others = emulation.agreements([Variant(weights) for weights in cards.values()])
        if fits := [(_ratio(other), at) for at, other in enumerate(others) if _holds(other)]:
            phases, words = others[min(fits)[1]], list(cards)[min(fits)[1]]
            notes.append(f"The server agrees only with {words}. Give its own --gpu and --launch for the other figures.")

    findings, cause = [], None
    if failed := [phase for phase, agreement in phases.items() if not agreement.holds]:
        if "prefill" in failed:
            cause = _cause(emulation._replace(answers=Answers(list(_first_tokens(scored)), vocabulary, logits)))
        worst = phases[failed[0]]
        findings.append(mismatch(failed, worst.ratio, worst.limit, cause, next_lines(failed == ["decoding"])))
    prefill, decoding = phases["prefill"], phases.get("decoding")
    counts = {phase: int(rows.sum()) for phase, rows in emulation.answers.phases.items()}
    info = replace(
        info,
        agrees=not failed,
        kl=figure(prefill.kl),
        noise_kl=figure(prefill.noise_kl),
        ratio=figure(prefill.ratio),
        limit=figure(prefill.limit),
        tokens=counts["prefill"],
        decode_kl=figure(decoding.kl) if decoding else None,
        decode_tokens=counts["decoding"],
        false_alarm_rate=FALSE_ALARM_RATE,
        reference_kl=_from_recording(comparison.recording, scored[:-1])
        if comparison.recording and not logits
        else None,
        by_token=[
            ServerToken(comparison.tokens.decode([id]), figure(kl), figure(noise), phase == "decoding")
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


def _ask(server: Server, tokens: Tokens, progress: Progress) -> list[Scored]:
    scored = []
    for done, ids in enumerate(sequences := [ids for ids in tokens.sequences if len(ids) > 1]):
        progress("Asking the server", done, len(sequences) + 1)
        scored.append(server.prefill(ids))
    count = min(max(tokens.count // DECODING_SHARE, FEWEST_DECODED), MOST_DECODED)
    id_of = tokens.tokenizer.single_id if tokens.tokenizer else lambda text: None
    return [*scored, server.decode(sequences[0][:DECODING_PROMPT], count + 1, id_of)]


def _from_recording(recording: Recording, prefills: list[Scored]) -> Figure:
    """Over the ids that both the recording and the server give; the others count as one outcome."""
    starts = accumulate(map(len, recording.tokens.sequences), initial=0)
    rows = {
        start + at: row for start, one in zip(starts, prefills, strict=False) for at, row in enumerate(one.logprobs)
    }
    served = torch.tensor([[row.get(id, -math.inf) for id in recording.ids[at].tolist()] for at, row in rows.items()])
    return figure(partial_kl(recording.logprobs[list(rows)], served, served.isfinite()).mean().item())


def _first_tokens(scored: list[Scored]) -> Iterator[Scored]:
    left = CAUSE_TOKENS
    for one in scored[:-1]:
        if left > 1:
            yield Scored(one.ids[:left], 1, one.logprobs[: left - 1])
        left -= len(one.ids)


def _holds(phases: dict[str, Agreement]) -> bool:
    return all(agreement.holds for agreement in phases.values())


def _ratio(phases: dict[str, Agreement]) -> float:
    return phases["prefill"].ratio


def _other_arithmetic(table: ModuleTable) -> Iterator[tuple[str, Weights]]:
    """Honest ones: a server does not say which card it has, or whether its cache is quantized."""
    given, own = table.engine.deployment, table.loaded_weights()
    others = {
        f"the arithmetic of `--gpu {name}`": replace(given, gpu=parse_gpu(name), flags=(), variables=())
        for name in _OTHER_CARDS
    }
    others["an FP8 KV cache"] = replace(given, kv_cache_dtype="fp8")

    def arithmetic(weights: LoadedWeights) -> object:
        keys = (key for key in weights.slots if not key.expert)
        return frozenset(
            (key.part, weights.kernel_scheme(key, weights.scheme(key))) for key in keys
        ), weights.report.kv_cache

    seen = {arithmetic(own)}
    for words, deployment in others.items():
        engine = type(table.engine)(deployment)
        built = {name: module._replace(kernel="") for name, module in table.report.built.items()}
        report = replace(table.report, built=built, kv_cache=engine.predict(table.checkpoint).kv_cache)
        if (kind := arithmetic(weights := engine.weights(table.checkpoint, report))) not in seen:
            seen.add(kind)
            yield words, weights


def _cause(emulation: _Emulation) -> ServerCause | None:
    causes = dict(_known_causes(emulation.comparison))
    _, *agreements = emulation.agreements(list(causes))
    fits = [
        (_ratio(phases), cause) for phases, cause in zip(agreements, causes.values(), strict=True) if _holds(phases)
    ]
    return min(fits, key=lambda fit: fit[0])[1] if fits else None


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
        weights = engine_faults.FaultyWeights(model, read)
        for layer in (*sparse, None) if sparse else ():
            keys = {
                key
                for at in (sparse if layer is None else [layer])
                for key in model.catalog.layers[at]
                if key.part in parts
            }
            where = "every layer" if layer is None else f"layer {layer}"
            yield Variant(weights, layer), ServerCause(name, words.format(where), model.catalog.labels(keys))
    for gain, mix_up in model.intent.default.format.gain_causes.items():
        weights = engine_faults.FaultyWeights(model, engine_faults.scaled_by(gain))
        yield Variant(weights), ServerCause("scale-gain", f"every scale times {gain:g}, as when {mix_up}")
    if not pair.self_referenced and comparison.meta_model is comparison.reference_model:
        yield Variant(DequantizedWeights(pair.original)), ServerCause("serves-reference", "the reference's weights")
