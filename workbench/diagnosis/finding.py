"""Findings, and the words that they share."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from workbench.checkpoint.names import abbreviate, locate, natural_key, split_label

SEVERITIES = ("error", "warning", "info")
MAY_BE_CUSTOM = "That may be this family's custom. Ask the real engine: `--engine vllm`."
_NOUNS = {
    "router": "router",
    "expert": "expert projection",
    "attention": "attention projection",
    "shared_expert": "shared-expert projection",
    "mlp": "MLP projection",
}


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str  # error: the engine refuses it or computes the wrong thing; warning: a risk; info: harmless
    modules: list[str]  # those at fault and no others
    message: str  # what, where, why, what follows, what to do; names are in `backticks`
    details: dict[str, Any] = field(default_factory=dict)  # the evidence, such as error_before and error_after


def finding(code: str, severity: str, modules: Iterable[str], *sentences: str, **details: Any) -> Finding:
    return Finding(code, severity, sorted(set(modules), key=natural_key), " ".join(filter(None, sentences)), details)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: SEVERITIES.index(found.severity))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def subject(names: Collection[str], one: str = "", many: str = "") -> str:
    """`48 routers (…) are`: these modules as a sentence's subject, with the verb that fits their number."""
    names = set(names)
    roles = {locate(split_label(name)[0], 0)[0].role for name in names}
    noun = _NOUNS.get(roles.pop(), "module") if len(roles) == 1 else "module"
    if len(names) == 1:
        return f"The {noun} {abbreviate(names)} {one}".strip()
    return f"{counted(len(names), noun)} ({abbreviate(names)}) {many}".strip()


def it_or_them(names: Collection[str]) -> str:
    return "it" if len(names) == 1 else "them"


def quoted(text: str, most: int = 300) -> str:
    text = " ".join(text.split())
    return f'"{text[:most]}{"..." if len(text) > most else ""}"'
