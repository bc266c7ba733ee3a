"""The answer first: the few paragraphs that a terminal shows without `--verbose`.

Whatever qualifies a verdict stays. Where room is short a note shrinks to its first sentence, so that must stand alone.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from workbench.diagnosis.finding import Finding, counted
from workbench.engines.load_report import OBSERVED
from workbench.result import DIFFERENCES, JobResult
from workbench.views.next_step import next_step
from workbench.views.outline import Outline
from workbench.views.outline_tables import Table
from workbench.views.words import number

# These answer what was asked. The others are detail.
_ANSWERS = {"matrix", "matrix_lines", "trade_offs", "gap_parts", "tasks", "engines", "disagreements"}
_FIRST_SENTENCE = re.compile(r"(?:`[^`]*`|[^`])*?\.(?=\s)")
_WHOLE, _SUMMARIES, _CODES = range(3)


class Paragraph(NamedTuple):
    text: str
    label: str = ""
    tone: str = ""  # a severity or `ok`, for the label
    wraps: bool = True  # a command or a path does not, so that it can be copied


Block = Paragraph | Finding | Table


def short_forms(result: JobResult, outline: Outline) -> Iterator[list[Block]]:
    """What goes between the status and the verdict: in full, and then for a sound result ever shorter."""
    tables = list(_tables(result, outline))
    longest = sorted(result.notes, key=len, reverse=True)
    for detail in (_WHOLE, _SUMMARIES, _CODES):
        for count in range(len(longest) + 1):
            notes = [_first_sentence(note) if note in longest[:count] else note for note in result.notes]
            yield [
                *_problems(result, detail),
                *_story(outline, detail),
                *tables,
                *_figures(result, outline),
                *_differences(result, detail),
                *_qualifiers(result, outline, notes),
                *_closing(result, detail),
            ]
            if not result.ok or result.command in ("matrix", "plan", "mismatch"):
                return


def _first_sentence(note: str) -> str:
    return first[0] if (first := _FIRST_SENTENCE.match(note)) else note


def _problems(result: JobResult, detail: int) -> Iterator[Block]:
    yield from result.errors
    yield from (Paragraph(str(gap), "Open:", "warning") for gap in result.coverage.open_gaps)
    warnings = [found for found in result.findings if found.severity == "warning"]
    if detail == _WHOLE:
        yield from warnings
    elif warnings:
        yield Paragraph(_briefly(warnings, detail), f"{counted(len(warnings), 'warning')}:", "warning")


def _briefly(findings: list[Finding], detail: int) -> str:
    if detail == _CODES:
        return f"{', '.join(dict.fromkeys(found.code for found in findings))}."
    return " ".join(found.summary for found in findings)


def _story(outline: Outline, detail: int) -> Iterator[Paragraph]:
    """What was wrong, and what was done about it."""
    for prompt in dict.fromkeys(answer.generation.prompt for answer in outline.answers):
        yield Paragraph(prompt, ">")
    said = [(one.after_fixes, Paragraph(one.generation.text, f"{one.speaker}:", one.tone)) for one in outline.answers]
    yield from (paragraph for after_fixes, paragraph in said if not after_fixes)
    errors = [found for found in outline.before.findings if found.severity == "error"] if outline.before else []
    titles = [applied.fix.title for applied in outline.fixes]
    if detail == _CODES and titles and not said:
        yield from [Paragraph(_briefly(errors, detail), "Found:")] if errors else ()
        yield Paragraph(counted(len(titles), "fix", "fixes") + ".", "Applied:", "ok")
    else:
        yield from (Paragraph(found.summary, f"Found {found.code}:") for found in errors)
        yield from (Paragraph(f"{title}.", "Applied:", "ok") for title in titles)
    yield from (paragraph for after_fixes, paragraph in said if after_fixes)


def _tables(result: JobResult, outline: Outline) -> Iterator[Table]:
    for table in outline.tables:
        if table.name in _ANSWERS or (table.name == "server" and result.server and not result.server.agrees):
            yield table
        elif table.ok_title and (rows := [row for row in table.rows if row.tone != "ok"]):
            yield table._replace(rows=rows)


def _figures(result: JobResult, outline: Outline) -> Iterator[Paragraph]:
    if gap := result.mismatch:
        rows = f"{counted(gap.tokens, 'token')} of {gap.rows:,} of {counted(gap.rows_given, 'row')}"
        yield Paragraph(f"k3 {number(gap.k3)}, k1 {number(gap.k1)}, on {rows}. The trainer is {gap.trainer_basis}.")
    if (server := result.server) and server.agrees and server.requests:
        worst = max(server.requests, key=lambda one: (one.ratio or 0) / (one.limit or 1))
        noise = f"at worst {number(worst.ratio)} times the noise (limit {number(worst.limit)})"
        yield Paragraph(f"{outline.server} computes this checkpoint: {noise}.", "Server:")
    elif server:
        yield Paragraph(outline.server, "Server:")
    if outline.now.output:
        was = result.before and result.before.outputs_compared and result.before.output
        yield Paragraph(outline.now.output.sentence + (f" Before the fixes, KL was {number(was.kl)}." if was else ""))
    if outline.format_cost:
        yield Paragraph(outline.format_cost)
    yield from (Paragraph(words, f"{label}:") for label, words in outline.trace_facts.items())


def _differences(result: JobResult, detail: int) -> Iterator[Block]:
    """They are what `diff` was asked for. The verdict has their codes."""
    found = [one for one in result.findings if one.severity == "info" and one.code in DIFFERENCES]
    if detail == _WHOLE and result.ok:
        yield from found
    elif found and detail != _CODES:
        yield Paragraph(_briefly(found, detail), "Changed:")


def _qualifiers(result: JobResult, outline: Outline, notes: list[str]) -> Iterator[Paragraph]:
    if engine := result.engine:
        predicted = sum(row.count for row in result.modules if row.engine_basis not in ("", OBSERVED))
        partly = f"; predicted for {counted(predicted, 'module')}" if predicted and engine.basis == OBSERVED else ""
        emulated = "; arithmetic emulated" if result.output and result.output.kernel_gap is None else ""
        yield Paragraph(f"{outline.engine}{partly}{'' if result.server else emulated}.", f"{outline.engine_label}:")
    if notes:
        yield Paragraph(" ".join(notes), "Notes:")
    if left := [gap.what.removesuffix(".") for gap in outline.unchecked if not gap.attempted]:
        yield Paragraph(f"{'; '.join(dict.fromkeys(left))}.", "Not checked:")


def _closing(result: JobResult, detail: int) -> Iterator[Paragraph]:
    step = next_step(result)
    more = " `--verbose` has the rest." if detail == _WHOLE and not step.command else ""
    yield Paragraph(step.words + more, "Next:")
    if step.command:
        yield Paragraph(f"  {step.command}", wraps=False)
    if result.out:
        yield Paragraph(f"Wrote {result.out}", wraps=False)
