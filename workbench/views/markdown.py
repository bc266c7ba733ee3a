"""A short summary to paste into a bug report. Whatever came from a checkpoint or a prompt stays text."""

import re
from collections.abc import Iterator

from workbench.diagnosis.finding import Finding
from workbench.result import JobResult
from workbench.views.outline import Outline
from workbench.views.outline_tables import Table
from workbench.views.privacy import shareable
from workbench.views.words import CODE_SPAN, printable

MOST_FINDINGS = 10
MOST_ROWS = 50  # the matrix of deployments fits
MOST_CHARACTERS = 1200
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#]")
# GitHub links these whatever the escaping: mentions, addresses and references to other threads.
_LINKED = re.compile(r"@|://|www\.|#\d")


def render_markdown(result: JobResult, quote_prompts: bool = False) -> str:
    return "\n\n".join(filter(None, _paragraphs(Outline(shareable(result, quote_prompts))))) + "\n"


def _paragraphs(outline: Outline) -> Iterator[str]:
    yield f"### fp8-workbench, {outline.status}: {prose(outline.verdict)}"
    yield prose(outline.format_cost)
    reference = [f"Reference: {code(outline.reference)}"] if outline.reference else []
    server = [f"Server: {prose(outline.server)}"] if outline.server else []
    engine = f"{outline.engine_label}: {prose(outline.engine)}"
    traced = [f"{label}: {prose(words)}" for label, words in outline.trace_facts.items()]
    yield _bullets([*server, f"Model: {code(outline.model)}", *reference, engine, *traced])
    yield from map(_table, outline.leading_tables)
    if outline.before:
        yield _section(outline.before.title, _findings(outline.before.findings))
    changes = [
        prose(applied.fix.title) + "".join(f"\n  - {code(line.replace('`', ''))}" for line in applied.changes)
        for applied in outline.fixes
    ]
    yield _section("Fixes", changes)
    yield _section(outline.now.title, _findings(outline.now.findings))
    yield _output_table(outline)
    yield from map(_table, filter(None, (outline.worst_steps, *outline.other_tables)))
    said = [f"{prose(a.speaker)}: {code(a.generation.prompt)} → {code(a.generation.text)}" for a in outline.answers]
    yield _section("Generated", said)
    yield "<details><summary>What was checked, and versions</summary>"
    for title, lines in (*outline.lists.items(), ("Versions", outline.versions)):
        yield _section(title, list(map(prose, lines)))
    yield "</details>"
    if outline.reproduce:
        language = "python" if outline.reproduce.startswith("workbench.") else "sh"  # a live engine has no command
        yield fenced(language, outline.reproduce)


def fenced(language: str, text: str) -> str:
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _findings(findings: list[Finding]) -> list[str]:
    lines = [f"**{prose(f.severity)}** {code(f.code)}: {prose(f.message)}" for f in findings[:MOST_FINDINGS]]
    return lines + ([f"and {len(findings) - len(lines)} more, in the report"] if len(findings) > len(lines) else [])


def _output_table(outline: Outline) -> str:
    stages = {"before": outline.before, "after" if outline.before else "quantized": outline.now}
    outputs = {name: stage.output for name, stage in stages.items() if stage and stage.output}
    if not outputs:
        return ""
    *_, last = outputs.values()
    rows = []
    for name, output in outputs.items():
        kl, *others = output.measures
        rows.append([name, kl.value, kl.error_bar, *(measure.value for measure in others)])
    kl_name, *names = (measure.name for measure in last.measures)
    return grid([last.tokens, kl_name, "Error bar", *names], rows)


def _table(table: Table) -> str:
    shown = [row for row in table.rows if not (table.ok_title and row.tone == "ok")]
    writers = [code if column.kind == "code" else prose for column in table.columns]
    rows = [[write(cell) for write, cell in zip(writers, row.cells, strict=True)] for row in shown[:MOST_ROWS]]
    more = f"\n\nand {len(shown) - len(rows)} more, in the report" if len(shown) > len(rows) else ""
    return f"**{table.title}**\n\n{grid([prose(c.heading) for c in table.columns], rows)}{more}" if rows else ""


def grid(headings: list[str], rows: list[list[str]]) -> str:
    # A bar ends a cell even inside a code span.
    lines = (
        [re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in line] for line in (headings, ["---"] * len(headings), *rows)
    )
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


def code(text: str) -> str:
    line = _one_line(text) or " "
    fence = "`" * (_longest_run(line) + 1)
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def prose(text: str) -> str:
    """Names in `backticks` become code, and nothing else is markup."""
    pieces: list[str] = []
    for index, piece in enumerate(CODE_SPAN.split(_one_line(text))):
        for word in [piece] if index % 2 else filter(None, re.split(r"( )", piece)):
            is_code = index % 2 or _LINKED.search(word)
            if is_code and pieces and pieces[-1].endswith("`"):
                pieces.append(" ")  # two fences that touch would read as one
            pieces.append(code(word) if is_code else _MARKUP.sub(r"\\\g<0>", word))
    return "".join(pieces)
