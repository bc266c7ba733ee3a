"""What a server's answers say of its engine."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from workbench.diagnosis.finding import Finding, claim, finding
from workbench.engines.serving import DECODING, LOAD, LONG, PREFIX
from workbench.measure.records import as_metric

TRAFFIC = {LOAD: "under load", PREFIX: "on a repeated prefix", LONG: "on prompts longer than one prefill chunk"}
_ALONE = {LOAD: "sent one at a time", PREFIX: "with no prefix to reuse", LONG: "cut to fit in one chunk"}


class ServerCause(NamedTuple):
    name: str
    words: str  # completes "Its output is reproduced with"
    modules: Sequence[str] = ()
    in_weights: bool = True  # otherwise in the engine's arithmetic


class WrongTraffic(NamedTuple):
    kind: str
    ratio: float | None  # None where the server's logits were NaN
    limit: float | None
    right_alone: bool | None  # whether the same requests are right without it; None if that could not be tried


class NextSteps(NamedTuple):
    lines: Sequence[str]  # each turns off one more thing that is in use
    launch: str  # the server's own, as far as it is known; empty where not even its engine is
    model: str = "MODEL"

    @property
    def trace(self) -> str:
        return shlex.join(
            ["fp8-workbench", "trace", self.model, "--launch", self.launch or "LINE", "--reproducer", "bug"]
        )

    @property
    def restarts(self) -> str:
        """A sentence, or nothing."""
        if not self.launch:
            return "give the line that starts it with --launch, to be told which lines to try next."
        numbered = " ".join(f"({number}) `{line}`" for number, line in enumerate(self.lines, 1))
        if len(self.lines) > 1:
            return f"restart it with each of these in turn, until it agrees: {numbered}."
        return f"restart it with `{self.lines[0]}`." if self.lines else ""

    @property
    def with_trace(self) -> str:
        return f"find the module with `{self.trace}`." + (f" Or {self.restarts}" if self.restarts else "")


def not_a_number(emulation_too: bool, steps: NextSteps) -> Finding:
    opening = claim("The server's logits are NaN")
    if emulation_too:
        where = "So are the emulation's: the server computes this checkpoint, so look in the checkpoint."
        return finding("server-nan", "error", [], opening, where, in_checkpoint=True)
    where = "The emulation of this checkpoint gives none, so look in the engine, or in the weights that it holds now."
    return finding(
        "server-nan", "error", [], opening, where, fix=steps.with_trace, in_checkpoint=False, next=list(steps.lines)
    )


def mismatch(phases: Sequence[str], ratio: float, limit: float, cause: ServerCause | None, steps: NextSteps) -> Finding:
    if cause:
        why = f"Its output is reproduced with {cause.words}."
        reload = "load the weights again, and check the last update. If it stays wrong, " if cause.in_weights else ""
        fix = reload + steps.with_trace
    elif list(phases) == [DECODING]:
        why, fix = "Prefill agrees, which points at CUDA graphs or the KV cache.", steps.with_trace
    else:
        why, fix = "No known cause reproduces it. Check that it serves these very weights.", steps.with_trace
    return finding(
        "server-mismatch",
        "error",
        cause.modules if cause else [],
        claim("The server does not compute this checkpoint", ", so look in the engine."),
        _distance(f"In {' and '.join(phases)}", ratio, limit),
        why,
        fix=fix,
        phases=list(phases),
        cause=cause.name if cause else None,
        next=list(steps.lines),
        traffic=[],
    )


def wrong_traffic(wrong: Sequence[WrongTraffic], steps: NextSteps) -> Finding:
    """One finding for all kinds, since one kernel may serve them all."""
    blamed = [one for one in wrong if one.right_alone is not False]
    sentences = []
    for one in blamed or wrong:
        sentences.append(_distance(_where(one).capitalize(), one.ratio, one.limit))
        if one.right_alone is not None:
            sentences.append(
                f"The same requests are {'right' if one.right_alone else 'also wrong'} {_ALONE[one.kind]}."
            )
    where = " and ".join(map(_where, blamed)) or "on some prompts"
    return finding(
        "server-mismatch",
        "error",
        [],
        claim(f"The server is wrong {where}", ", though it computes this checkpoint on other requests."),
        *sentences,
        fix=(steps.restarts if any(one.right_alone for one in wrong) else "") or steps.with_trace,
        phases=[],
        cause=None,
        next=list(steps.lines),
        traffic=[one.kind for one in blamed],
    )


def _where(wrong: WrongTraffic) -> str:
    """Only the same prompts in one chunk show that it is the chunks, and not the length."""
    return "on long prompts" if wrong.kind == LONG and not wrong.right_alone else TRAFFIC[wrong.kind]


def _distance(where: str, ratio: float | None, limit: float | None) -> str:
    if ratio is None:
        return f"{where} its logits are NaN."
    if as_metric(ratio) is None:
        return "The emulation's output is NaN, and the server's is not."
    return f"{where} its KL from the emulation is {ratio:.3g} times the rounding noise; the limit is {limit:.2g}."
