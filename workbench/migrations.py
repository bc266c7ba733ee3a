"""Fills in what results saved by release 1 lack, from the words that they hold. No other code reads those."""

import re
from dataclasses import replace

from workbench.diagnosis.coverage import Coverage, Gap, open_questions
from workbench.diagnosis.finding import Finding

_FIRST_CLAUSE = re.compile(r"(?:`[^`]*`|[^`])+?(?=[.:](?: |$)|, (?:so|which|or) )")
_LISTED_NAMES = re.compile(r" \((?:`[^`]*`(?:, )?)+(?: and [\d,]+ more)?\)")


def with_parts(found: Finding) -> Finding:
    if found.explanation:
        return found
    explanation, _, fix = found.message.partition(" Fix: ")
    first = _FIRST_CLAUSE.match(_LISTED_NAMES.sub("", explanation))
    return replace(found, summary=f"{first[0]}." if first else "", explanation=explanation, fix=fix)


def old_coverage(checked: list[str], not_checked: list[str], findings: list[Finding]) -> Coverage:
    gaps = [*open_questions(findings), *(Gap(line, "", line == "Layer outputs and KL.") for line in not_checked)]
    if any(found.code == "unknown-architecture" for found in findings):
        gaps.insert(0, Gap("what the engine builds", "the built-in rules do not know the architecture", attempted=True))
    return Coverage(checked, gaps)
