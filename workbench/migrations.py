"""Fills in what results saved by earlier releases lack, from the words that they hold. No other code reads those."""

import re
from dataclasses import replace

from workbench.diagnosis.coverage import NOT_ASKED, NOT_RUN, PASSED, Check, Coverage, Gap, open_questions
from workbench.diagnosis.finding import Finding

_FIRST_CLAUSE = re.compile(r"(?:`[^`]*`|[^`])+?(?=[.:](?: |$)|, (?:so|which|or) )")
_LISTED_NAMES = re.compile(r" \((?:`[^`]*`(?:, )?)+(?: and [\d,]+ more)?\)")


def with_parts(found: Finding) -> Finding:
    if found.explanation:
        return found
    explanation, _, fix = found.message.partition(" Fix: ")
    first = _FIRST_CLAUSE.match(_LISTED_NAMES.sub("", explanation))
    return replace(found, summary=f"{first[0]}." if first else "", explanation=explanation, fix=fix)


def with_checklist(coverage: Coverage, checked: list[str], not_checked: list[str], findings: list[Finding]) -> Coverage:
    """Releases 1 and 2 did not name their checks, nor say which one found an error."""
    if coverage.checks:
        return coverage
    if not coverage.checked:
        coverage = Coverage(checked, _release_1_gaps(not_checked, findings))
    done = "ran" if any(found.severity == "error" for found in findings) else PASSED
    left = (Check("", NOT_RUN if gap.attempted else NOT_ASKED, gap.what, gap.why) for gap in coverage.unchecked)
    return replace(coverage, checks=[*(Check("", done, line) for line in coverage.checked), *left])


def _release_1_gaps(not_checked: list[str], findings: list[Finding]) -> list[Gap]:
    gaps = [Gap(question.what, question.why, attempted=True) for question in open_questions("", findings)]
    gaps += [Gap(line, "", line == "Layer outputs and KL.") for line in not_checked]
    if any(found.code == "unknown-architecture" for found in findings):
        gaps.insert(0, Gap("what the engine builds", "the built-in rules do not know the architecture", attempted=True))
    return gaps
