"""A short summary to paste into a bug report. Whatever came from a checkpoint or a prompt stays text."""

import re
from collections.abc import Iterator

from workbench.diagnosis.finding import Finding
from workbench.result import Result
from workbench.views.privacy import shareable
from workbench.views.words import CODE_SPAN, number, output_words, printable, speaker

MOST_FINDINGS = 10
MOST_CHARACTERS = 1200
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#]")
# GitHub links these whatever the escaping: mentions, addresses and references to other threads.
_LINKED = re.compile(r"@|://|www\.|#\d")


def render_markdown(result: Result) -> str:
    return "\n\n".join(filter(None, _paragraphs(shareable(result)))) + "\n"


def _paragraphs(result: Result) -> Iterator[str]:
    yield f"### fp8-workbench: {_prose(result.verdict)}"
    facts = [f"Model: {_code(result.model)}", f"Engine: {_prose(str(result.engine))}"]
    if result.reference:
        facts.insert(1, f"Reference: {_code(result.reference)}")
    for verdict in result.engines:
        outcome = {True: "loads it properly", False: "does not load it properly", None: "unknown"}[verdict.loads]
        facts.append(_prose(f"vLLM {verdict.version} ({verdict.basis}): {outcome}"))
    yield _bullets(facts)
    if result.before:
        yield _section("Before the fixes", _findings(result.before.findings))
    changes = [
        _prose(applied.fix.title) + "".join(f"\n  - {_code(line.replace('`', ''))}" for line in applied.changes)
        for applied in result.fixes
    ]
    yield _section("Fixes", changes)
    yield _section("After the fixes" if result.before else "Findings", _findings(result.findings))
    yield _output_table(result)
    kept = [
        f"layers {', '.join(map(str, point.layers)) or 'none'}: {point.added_bytes / 1e6:,.1f} MB more, "
        f"KL {number(point.kl)}"
        for point in result.trade_offs
    ]
    yield _section("Kept in BF16", kept)
    said = [f"{_prose(speaker(g.label, result))}: {_code(g.prompt)} → {_code(g.text)}" for g in result.generations]
    yield _section("Generated", said)
    yield "<details><summary>What was checked, and versions</summary>"
    for title, lines in (("Checked", result.checked), ("Not checked", result.not_checked), ("Notes", result.notes)):
        yield _section(title, list(map(_prose, lines)))
    yield _section("Versions", [_prose(f"{name} {version}") for name, version in result.versions.items()])
    yield "</details>"
    if result.reproduce:
        fence = "`" * max(3, _longest_run(result.reproduce) + 1)
        yield f"{fence}sh\n{printable(result.reproduce)}\n{fence}"


def _findings(findings: list[Finding]) -> list[str]:
    lines = [f"**{_prose(f.severity)}** {_code(f.code)}: {_prose(f.message)}" for f in findings[:MOST_FINDINGS]]
    return lines + ([f"and {len(findings) - len(lines)} more, in the report"] if len(findings) > len(lines) else [])


def _output_table(result: Result) -> str:
    stages = {"before": result.before and result.before.output, "after" if result.before else "FP8": result.output}
    rows = {stage: output_words(output) for stage, output in stages.items() if output}
    if not rows or not (output := result.output or stages["before"]):
        return ""
    headings = [f"{output.tokens:,} tokens", *output_words(output)]
    lines = [headings, ["---"] * len(headings), *([stage, *words.values()] for stage, words in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _section(title: str, items: list[str]) -> str:
    return f"**{title}**\n\n{_bullets(items)}" if items else ""


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _one_line(text: str) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= MOST_CHARACTERS else line[:MOST_CHARACTERS] + "…"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall(r"`+", text)), default=0)


def _code(text: str) -> str:
    line = _one_line(text) or " "
    fence = "`" * (_longest_run(line) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _prose(text: str) -> str:
    """Names in `backticks` become code, and nothing else is markup."""
    pieces: list[str] = []
    for index, piece in enumerate(CODE_SPAN.split(_one_line(text))):
        for word in [piece] if index % 2 else filter(None, re.split(r"( )", piece)):
            is_code = index % 2 or _LINKED.search(word)
            if is_code and pieces and pieces[-1].endswith("`"):
                pieces.append(" ")  # two fences that touch would read as one
            pieces.append(_code(word) if is_code else _MARKUP.sub(r"\\\g<0>", word))
    return "".join(pieces)
