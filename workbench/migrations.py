"""Fills in what results saved by release 1 lack, from the words that they hold. No other code reads those."""

import re
from dataclasses import replace

from workbench.diagnosis.finding import Finding

_FIRST_CLAUSE = re.compile(r"(?:`[^`]*`|[^`])+?(?=[.:](?: |$)|, (?:so|which|or) )")
_LISTED_NAMES = re.compile(r" \((?:`[^`]*`(?:, )?)+(?: and [\d,]+ more)?\)")


def with_parts(found: Finding) -> Finding:
    if found.explanation:
        return found
    explanation, _, fix = found.message.partition(" Fix: ")
    first = _FIRST_CLAUSE.match(_LISTED_NAMES.sub("", explanation))
    return replace(found, summary=f"{first[0]}." if first else "", explanation=explanation, fix=fix)
