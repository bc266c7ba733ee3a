"""What a server's answers say of its engine."""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.diagnosis.finding import Finding, claim, finding
from workbench.measure.records import as_metric


class ServerCause(NamedTuple):
    name: str
    words: str  # completes "Its output is reproduced with"
    modules: Sequence[str] = ()


def _next_steps(lines: Sequence[str]) -> str:
    if not lines:
        return "give the line that starts it with --launch, to be told which lines to try next."
    numbered = " ".join(f"({number}) `{line}`" for number, line in enumerate(lines, 1))
    return f"restart it with each of these in turn, until it agrees: {numbered}."


def not_a_number(emulation_too: bool, lines: Sequence[str]) -> Finding:
    opening = claim("The server's logits are NaN")
    if emulation_too:
        where = "So are the emulation's: the server computes this checkpoint, so look in the checkpoint."
        return finding("server-nan", "error", [], opening, where, in_checkpoint=True)
    where = "The emulation of this checkpoint gives none, so look in the engine, or in the weights that it holds now."
    return finding(
        "server-nan", "error", [], opening, where, fix=_next_steps(lines), in_checkpoint=False, next=list(lines)
    )


def mismatch(
    phases: Sequence[str], ratio: float, limit: float, cause: ServerCause | None, lines: Sequence[str]
) -> Finding:
    distance = f"In {' and '.join(phases)} its KL from the emulation is {ratio:.3g} times the rounding noise"
    distance += f"; the limit is {limit:.2g}."
    if as_metric(ratio) is None:
        distance = "The emulation's output is NaN, and the server's is not."
    if cause:
        why, fix = f"Its output is reproduced with {cause.words}.", "load the weights again, and check the last update."
    elif list(phases) == ["decoding"]:
        why, fix = "Prefill agrees, which points at CUDA graphs or the KV cache.", _next_steps(lines)
    else:
        why, fix = "No known cause reproduces it. Check that it serves these very weights.", _next_steps(lines)
    return finding(
        "server-mismatch",
        "error",
        cause.modules if cause else [],
        claim("The server does not compute this checkpoint", ", so look in the engine."),
        distance,
        why,
        fix=fix,
        phases=list(phases),
        cause=cause.name if cause else None,
        next=[] if cause else list(lines),
    )
