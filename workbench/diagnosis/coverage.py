"""What a verdict does and does not cover."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from workbench.diagnosis.finding import Finding, counted


@dataclass(frozen=True)
class Gap:
    what: str  # a phrase, in lower case
    why: str
    attempted: bool = False  # the run set out to check it, so the status is undecided

    def __str__(self) -> str:
        return f"{self.what[:1].upper()}{self.what[1:]}: {self.why}." if self.why else self.what


@dataclass(frozen=True)
class Coverage:
    checked: list[str] = field(default_factory=list)
    unchecked: list[Gap] = field(default_factory=list)  # the attempted ones first
    scope: str = ""  # `checked` in a few words; empty in results saved by release 1

    @property
    def open_gaps(self) -> list[Gap]:
        return [gap for gap in self.unchecked if gap.attempted]


# Findings that are no error and yet leave a question open: what is open, and why.
_OPEN_QUESTIONS = {
    "not-checked": ("{modules} stored as {stored}", "that format is not supported"),
    "stands-out": ("the scales of {modules}", "they stand out, and only `--reference` can decide it"),
    "wrong-reference": ("the weights", "the reference is not the model that they were made from"),
    "kl-out-of-range": ("the cause of the high KL", "no known fault explains it"),
}


def open_questions(findings: Iterable[Finding]) -> Iterator[Gap]:
    for found in findings:
        if found.code in _OPEN_QUESTIONS:
            what, why = _OPEN_QUESTIONS[found.code]
            facts = {
                "modules": counted(len(found.modules), "module"),
                "stored": found.details.get("stored", "another format"),
            }
            yield Gap(what.format_map(facts), why, attempted=True)
