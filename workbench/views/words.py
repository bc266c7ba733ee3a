"""Figures and names as people read them, in every HTML and Markdown view."""

import re

from workbench.numerics.records import Figure, OutputFigures
from workbench.result import Result

# Control characters, lone surrogates, and the marks that reorder text.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
CODE_SPAN = re.compile(r"`([^`]+)`")
_FIRST_CLAUSE = re.compile(r"(?:`[^`]*`|[^`])+?(?=[.:](?: |$)|, (?:so|which|or) )")
_LISTED_NAMES = re.compile(r" \((?:`[^`]*`(?:, )?)+(?: and [\d,]+ more)?\)")
LONGEST_HEADLINE = 150


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def percent(share: Figure) -> str:
    return "NaN" if share is None else f"{share:.1%}" if share < 100 else f"{share:.1e}×"


def number(value: Figure) -> str:
    return "NaN" if value is None else f"{value:,.0f}" if 999 < abs(value) < 1e6 else f"{value:.3g}"


def tone(result: Result) -> str:
    """error, warning or ok."""
    return "error" if result.errors else "warning" if any(f.severity == "warning" for f in result.findings) else "ok"


def headline(result: Result) -> str:
    """The worst error in a sentence. Its list of names is left to the finding."""
    message = _LISTED_NAMES.sub("", result.errors[0].message) if result.errors else ""
    first = _FIRST_CLAUSE.match(message)
    return f"{first[0]}." if first and len(first[0]) <= LONGEST_HEADLINE else result.verdict


def output_words(output: OutputFigures) -> dict[str, str]:
    return {
        "KL from the reference": number(output.kl),
        "Same top token": percent(output.top1_agreement),
        "Perplexity": number(output.perplexity),
        "First bad layer": "none" if output.first_bad_layer is None else str(output.first_bad_layer),
    }


def speaker(label: str, result: Result) -> str:
    """Who said a generation. A model is called broken only if an error was found in it."""
    if label == "broken":
        return "As opened" if (result.before or result).ok else "Broken"
    return label.capitalize()
