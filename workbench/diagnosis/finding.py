"""Findings, and the words that they share."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from workbench.checkpoint.names import abbreviate, locate, natural_key, split_label

SEVERITIES = ("error", "warning", "info")
_NOUNS = {
    "router": "router",
    "expert": "expert projection",
    "attention": "attention projection",
    "shared_expert": "shared-expert projection",
    "mlp": "MLP projection",
}


@dataclass(frozen=True)
class Finding:
    """Code reads `code`, `modules` and `details`. The other fields are words made from those, for people only."""

    code: str
    severity: str  # error: the engine refuses it or computes the wrong thing; warning: a risk; info: harmless
    modules: list[str]  # those at fault and no others
    message: str  # `explanation` and `fix` together; names are in `backticks`
    details: dict[str, Any] = field(default_factory=dict)  # the facts, such as error_before and error_after
    summary: str = ""  # one clause, with no list of names
    explanation: str = ""  # what, where, why, and what follows
    fix: str = ""  # what to do


OnFinding = Callable[[Finding], None]  # is told of each as it comes. The result has the last word


class Claim(NamedTuple):
    """How a finding opens, in full and as its summary."""

    text: str
    summary: str


def claim(clause: str, rest: str = ".") -> Claim:
    return Claim(clause + rest, f"{clause}.")


def about(names: Collection[str], one: str, many: str, predicate: str, rest: str = ".", lead: str = "") -> Claim:
    """A claim about these modules. `one` and `many` are its verb, and `lead` goes before its subject."""
    article = "the" if lead else "The"
    full, short = (f"{lead}{subject(names, one, many, article, listed)} {predicate}" for listed in (True, False))
    return Claim(full + rest, f"{short}.")


def finding(
    code: str, severity: str, modules: Iterable[str], opening: Claim, *sentences: str, fix: str = "", **details: Any
) -> Finding:
    explanation, names = _joined(opening.text, *sentences), sorted(set(modules), key=natural_key)
    return Finding(code, severity, names, _message(explanation, fix), details, opening.summary, explanation, fix)


def extended(found: Finding, sentence: str, **details: Any) -> Finding:
    """With one more sentence at its end, and the facts behind that."""
    if found.fix:
        return with_fix(found, _joined(found.fix, sentence), **details)
    return with_fix(replace(found, explanation=_joined(found.explanation, sentence)), "", **details)


def with_fix(found: Finding, fix: str, **details: Any) -> Finding:
    return replace(found, message=_message(found.explanation, fix), details=found.details | details, fix=fix)


def _message(explanation: str, fix: str) -> str:
    return f"{explanation} Fix: {fix}" if fix else explanation


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: SEVERITIES.index(found.severity))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def subject(names: Collection[str], one: str, many: str, article: str = "The", listed: bool = True) -> str:
    """`48 routers (…) are`: these modules as a sentence's subject, with the verb that fits their number."""
    names = set(names)
    roles = {locate(split_label(name)[0], 0)[0].role for name in names}
    noun = _NOUNS.get(roles.pop(), "module") if len(roles) == 1 else "module"
    noun = "scale" if all(name.endswith("_scale") for name in names) else noun
    if len(names) == 1:
        return f"{article} {noun} {abbreviate(names)} {one}"
    return _joined(counted(len(names), noun), f"({abbreviate(names)})" if listed else "", many)


def it_or_them(names: Collection[str]) -> str:
    return "it" if len(names) == 1 else "them"


def quoted(text: str, most: int = 300) -> str:
    text = " ".join(text.split())
    return f'"{text[:most]}{"..." if len(text) > most else ""}"'


def ignore_finding(found: Finding) -> None:
    """The callback for callers who wait for the result."""
