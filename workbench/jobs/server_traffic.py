"""Whether a server that is right on one request at a time is right under its users' traffic too.

Two greedy continuations part at the first near tie, so answers are not laid side by side. Each is held against the
emulation. Where one is wrong the same requests are sent alone, and the traffic is blamed only if they are then right.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from workbench.checkpoint.transformers_private import attends_eagerly
from workbench.diagnosis.coverage import ENGINE, Check, not_asked, not_run
from workbench.diagnosis.server import TRAFFIC, WrongTraffic
from workbench.engines.completions import NotANumber, Scored
from workbench.engines.server import Refused, Server
from workbench.engines.serving import DECODING, LOAD, LONG, PREFILL, PREFIX
from workbench.errors import WorkbenchError
from workbench.jobs.server_trial import Trial
from workbench.measure.agreement import Agreement, judge_agreement, phases_of
from workbench.measure.records import as_metric
from workbench.result import ServerFigures
from workbench.runners import traffic
from workbench.runners.emulation.requirements import least_memory, needed_shapes
from workbench.runners.server import ServerRunner
from workbench.thresholds import FALSE_ALARM_RATE

LONG_SHARE, LEAST_LONG = 8, 2048  # the chunk that is passed is at most so many times --tokens, or else so long
_SCORE_BYTES = 10  # eager attention holds each score in BF16, and twice in float32


class _Probe(NamedTuple):
    send: Callable[[], list[Scored]]
    send_alone: Callable[[], list[Scored]] | None  # None where nothing is known to fit in one chunk


@dataclass
class Tried:
    figures: list[ServerFigures] = field(default_factory=list)
    sent: dict[str, str] = field(default_factory=dict)  # in words, by kind
    wrong: list[WrongTraffic] = field(default_factory=list)
    gaps: list[Check] = field(default_factory=list)


def figures_of(kind: str, worst: Agreement, tokens: int) -> ServerFigures:
    return ServerFigures(kind, worst.holds, tokens, as_metric(worst.kl), as_metric(worst.ratio), as_metric(worst.limit))


class TrafficCheck:
    def __init__(self, server: Server, trial: Trial, tokens: int) -> None:
        """`tokens` is the option."""
        self._server, self._trial, self._affordable = server, trial, max(LONG_SHARE * tokens, LEAST_LONG)
        self._traffic, self._tried = traffic.Traffic(server, trial.comparison.tokens, trial.progress), Tried()

    def run(self) -> Tried:
        tried = self._tried
        for kind, plan in ((LOAD, self._load), (PREFIX, self._prefix), (LONG, self._long)):
            try:
                if probe := plan():
                    self._try(kind, probe)
            except WorkbenchError as error:
                skipped = not_asked if kind == LONG and isinstance(error, Refused) else not_run
                tried.gaps.append(skipped(ENGINE, _clause(error), f"the server {TRAFFIC[kind]}"))
        return tried

    def _try(self, kind: str, probe: _Probe) -> None:
        tried = self._tried
        try:
            scored = probe.send()
        except NotANumber:
            tried.figures.append(ServerFigures(kind, False, 0, None, None, None))
            tried.wrong.append(WrongTraffic(kind, None, None, self._is_right(kind, probe.send_alone)))
            return
        worst, tokens = self._judge(kind, scored)
        tried.figures.append(figures_of(kind, worst, tokens))
        tried.sent[kind] = self._sent(kind, scored)
        tried.gaps += self._left_open(kind, scored)
        if not worst.holds:
            tried.wrong.append(WrongTraffic(kind, worst.ratio, worst.limit, self._is_right(kind, probe.send_alone)))

    def _is_right(self, kind: str, send: Callable[[], list[Scored]] | None) -> bool | None:
        """None if that cannot be told."""
        try:
            return self._judge(kind, send())[0].holds if send else None
        except NotANumber:
            return False
        except WorkbenchError:
            return None

    def _judge(self, kind: str, scored: list[Scored]) -> tuple[Agreement, int]:
        """The part that is nearest to its limit, and the tokens of all. A fault may touch one request in a batch."""
        trial, nothing = self._trial, WorkbenchError("It gave no values that are the model's own.")
        if not any(row for one in scored for row in one.logprobs):
            raise nothing
        served, rounding, _ = trial.emulate(ServerRunner(scored, trial.comparison.meta_model.config.vocab_size))
        phases = phases_of(served, trial.logits)
        parts = phases | {"all": phases[PREFILL] | phases[DECODING]}
        for number in range(len(scored)) if kind == LOAD else ():
            parts |= {f"{phase} {number}": rows & (served["answer"] == number) for phase, rows in phases.items()}
        found = judge_agreement(served, rounding.clean, rounding, parts, trial.logits, FALSE_ALARM_RATE / len(TRAFFIC))
        if not found:
            raise nothing
        return max(found.values(), key=lambda one: one.share_of_limit), int(parts["all"].sum())

    @property
    def _longest(self) -> int:
        """Of a prompt that is still to be continued."""
        window = self._trial.model.checkpoint.size("max_position_embeddings") or self._server.most_tokens
        most = min(window, self._server.most_tokens, self._affordable + traffic.AFTER_CHUNK + traffic.DECODED)
        return int(most) - min(traffic.DECODED, int(most) // 2)

    def _short(self, length: int) -> int:
        """Within one chunk, so that a fault there is not taken for another."""
        return min(length, self._longest, self._server.serving.chunk or length)

    def _load(self) -> _Probe:
        send = partial(self._traffic.load, self._short(traffic.AT_ONCE_PROMPT))
        return _Probe(partial(send, together=True), partial(send, together=False))

    def _prefix(self) -> _Probe | None:
        serving = self._server.serving
        prefix = max(serving.block, traffic.LEAST_PREFIX)
        if serving.prefix_cache is False:
            return self._skip(PREFIX, "its prefix cache is off")
        if (longest := self._short(prefix + traffic.AFTER_PREFIX)) <= serving.block:
            longest = min(serving.block + traffic.AFTER_PREFIX, self._longest)
        if longest <= serving.block:
            return self._skip(PREFIX, f"it reuses blocks of {serving.block:,} tokens, and no prompt is so long")
        send = partial(self._traffic.repeated, max(min(prefix, longest // 2), serving.block), longest)
        return _Probe(lambda: [send(shared=True)], lambda: [send(shared=False)])

    def _long(self) -> _Probe | None:
        """Where the chunk is out of reach and only assumed, the longest prompt may pass the real one."""
        serving = self._server.serving
        chunk, longest = serving.likely_chunk, min(serving.likely_chunk + traffic.AFTER_CHUNK, self._longest)
        if not chunk:
            return self._skip(LONG, "its chunked prefill is off")
        if serving.chunk and longest <= chunk:
            return self._skip(LONG, self._why_shorter(longest))
        self._require_memory(longest + traffic.DECODED)

        def send(start: int, stop: int) -> list[Scored]:
            return [self._traffic.long(max(start, 1), stop)]

        if longest <= chunk:
            return _Probe(partial(send, longest - traffic.AFTER_CHUNK, longest), None)
        within = max(chunk - traffic.DECODED, 2)
        return _Probe(partial(send, chunk, longest), partial(send, within - traffic.AFTER_CHUNK, within))

    def _require_memory(self, length: int) -> None:
        comparison = self._trial.comparison
        meta_model = comparison.meta_model
        heads = meta_model.config.num_attention_heads if attends_eagerly(meta_model.model) else 0
        needed = least_memory(meta_model, needed_shapes(meta_model), length) + _SCORE_BYTES * heads * length**2
        comparison.runtime.require(needed, f"Emulating a prompt of {length:,} tokens")

    def _skip(self, kind: str, why: str) -> _Probe | None:
        self._tried.gaps.append(not_asked(ENGINE, why, f"the server {TRAFFIC[kind]}"))
        return None

    def _why_shorter(self, length: int) -> str:
        serving = self._server.serving
        chunk = f"a chunk is {serving.likely_chunk:,} tokens{'' if serving.chunk else ' by default on this card'}"
        if length < self._affordable:
            return f"{chunk}, and it takes prompts of only {length:,}"
        return f"{chunk}, which takes `--tokens {-(-serving.likely_chunk // LONG_SHARE)}`"

    def _sent(self, kind: str, scored: list[Scored]) -> str:
        first, serving = scored[0], self._server.serving
        if kind == LOAD:
            return f"{len(scored)} requests at once"
        if kind == PREFIX:
            return "a repeated prefix" + (f", of which it reused {first.cached:,} tokens" if first.cached else "")
        chunk = f"a prefill chunk of {serving.likely_chunk:,}{'' if serving.chunk else ' (assumed)'}"
        past = f", past {chunk}" if len(first.prompt) > serving.likely_chunk else ""
        return f"prompts of up to {len(first.prompt):,} tokens{past}"

    def _left_open(self, kind: str, scored: list[Scored]) -> Iterator[Check]:
        """What these requests may not have reached."""
        first, serving, cache = scored[0], self._server.serving, "the server's prefix cache"
        if kind == PREFIX and first.cached == 0:
            yield not_asked(ENGINE, "it says that it reused nothing of the repeated prefix", cache)
        elif kind == PREFIX and first.cached is None and not serving.prefix_cache:
            yield not_asked(ENGINE, "it does not say whether it reused the repeated prefix", cache)
        elif kind == LONG and len(first.prompt) <= serving.likely_chunk:
            yield not_asked(ENGINE, self._why_shorter(len(first.prompt)), f"the server {TRAFFIC[LONG]}")


def _clause(error: WorkbenchError) -> str:
    text = str(error).removesuffix(".")
    return text[:1].lower() + text[1:]
