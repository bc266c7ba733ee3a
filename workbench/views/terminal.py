"""Results as terminal text. Names and messages are printed as text, never as markup."""

import math
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from time import monotonic

import rich.table
from rich.console import Console
from rich.text import Text

from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.views.outline import Answer, Outline
from workbench.views.outline_tables import Table, overview_table
from workbench.views.short_outline import Block, Paragraph, short_forms
from workbench.views.words import printable

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "dim", "ok": "bold green"}
_STATUS_STYLES = {"broken": "bold red", "undecided": "bold yellow", "sound": "bold green"}
_WIDEST = 120
MOST_LINES, COLUMNS = 20, 80  # for a sound result, less any table that answers the question
PROGRESS_SECONDS = 30


def plain(text: object, style: str = "") -> Text:
    shown = Text(printable(str(text)), style)
    shown.highlight_regex(r"`[^`]+`", "cyan")
    return shown


@contextmanager
def progress_bar() -> Iterator[Progress]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _progress_lines()
        return
    from rich.progress import Progress as Bar

    with Bar(*Bar.get_default_columns(), console=console, transient=True) as bar:
        line = bar.add_task("Opening", total=None)

        def report(task: str, done: int, total: int) -> None:
            if bar.tasks[0].description != task:
                bar.reset(line, description=task)
            bar.update(line, completed=done, total=total or None)

        yield report


def _progress_lines() -> Progress:
    """For a log. A short run writes none."""
    start = last = monotonic()

    def report(task: str, done: int, total: int) -> None:
        nonlocal last
        if (now := monotonic()) - last >= PROGRESS_SECONDS:
            last, share = now, f": {done / total:.0%}" if total else ""
            with suppress(OSError):  # a closed log must not end hours of work
                print(f"[{timedelta(seconds=int(now - start))}] {printable(task)}{share}", file=sys.stderr, flush=True)

    return report


def show_result(result: JobResult, verbose: bool = False, followed_by: Sequence[str] = ()) -> None:
    """The status comes first and the verdict last. A short form leaves room for the lines that it is `followed_by`."""
    console, outline = Console(), Outline(result, brief=True)
    status = f"{outline.status}: {outline.command} {outline.model}"
    _say(console, status, "bold")
    if verbose:
        _everything(console, result, outline)
    else:
        room = MOST_LINES - _height([*_wrapped(status, COLUMNS), outline.verdict, *followed_by])
        _short(console, result, outline, room)
    console.print(plain(outline.verdict, _STATUS_STYLES[outline.status]), soft_wrap=True)


def _short(console: Console, result: JobResult, outline: Outline, room: int) -> None:
    """The first form that fits, or else the shortest. It says the same on a terminal of any width."""
    for blocks in short_forms(result, outline):
        if _height(line.plain for block in blocks for line in _lines(block, COLUMNS)) <= room:
            break
    for block in blocks:
        if isinstance(block, Table):
            console.print(_table(block), "")
        elif lines := _lines(block, _width(console)):
            console.print(Text("\n").join(lines), soft_wrap=True)


def _lines(block: Block, width: int) -> list[Text]:
    if isinstance(block, Finding):
        heading = Text.assemble((block.severity, _STYLES[block.severity]), " ", plain(block.code, "bold"))
        fix = _wrapped(block.fix, width, "  Fix: ", 2) if block.fix else []
        body = "\n".join([*_wrapped(block.explanation, width, "  ", 2), *fix])
        return [heading, *plain(body).split(), Text()]
    if not isinstance(block, Paragraph):
        return []
    text = f"{block.label} {block.text}" if block.label else block.text
    shown = plain("\n".join(_wrapped(text, width, indent=2)) if block.wraps else text)
    shown.stylize(_STYLES.get(block.tone, "bold"), 0, len(block.label))
    return list(shown.split())


def _height(lines: Iterable[str]) -> int:
    """A terminal folds a line that is too long for it."""
    return sum(max(math.ceil(len(line) / COLUMNS), 1) for line in lines)


def _everything(console: Console, result: JobResult, outline: Outline) -> None:
    if outline.server:
        _say(console, f"Server: {outline.server}")
    _say(console, f"{outline.engine_label}: {outline.engine}", "" if result.traced else "dim")
    for label, words in outline.trace_facts.items():
        _say(console, f"{label}: {words}", indent=2)
    console.print()
    for table in outline.leading_tables:
        console.print(_table(table), "")
    _answers(console, [answer for answer in outline.answers if not answer.after_fixes])
    if outline.before:
        _findings(console, outline.before.findings)
    for applied in outline.fixes:
        console.print(Text.assemble(("fix ", "bold green"), plain(applied.fix.title)))
        for line in applied.changes:
            _say(console, line, lead="  ", indent=4)
    if outline.fixes:
        console.print()
    _answers(console, [answer for answer in outline.answers if answer.after_fixes])
    for table in filter(None, (overview_table(result), *outline.other_tables, *outline.kl_tables)):
        console.print(_table(table), "")
    for label, stage in (("Before", outline.before), ("Output", outline.now)):
        if stage and stage.output:
            _say(console, f"{label}: {stage.output.sentence}", gap=True)
    if outline.format_cost:
        _say(console, outline.format_cost, gap=True)
    _findings(console, outline.now.findings)
    if outline.worst_steps:
        _say(console, f"{outline.worst_steps.title}:")
        console.print(_table(outline.worst_steps), "")
    for title, lines in outline.lists.items():
        console.print(title, style="bold")
        for line in lines:
            _say(console, line, lead="  - ", indent=4)
        console.print()
    if outline.out:
        console.print(plain(f"Wrote {outline.out}"), soft_wrap=True)


def show_early(found: Finding) -> None:
    if found.severity != "info":
        named = f" ({abbreviate(found.modules)})" if len(found.modules) > 1 else ""
        Console(stderr=True).print(plain(f"So far, {found.code}: {found.summary[:-1]}{named}.", "dim"), soft_wrap=True)


def _say(console: Console, text: str, style: str = "", lead: str = "", indent: int = 0, gap: bool = False) -> None:
    wrapped = "\n".join(_wrapped(text, _width(console), lead, indent))
    console.print(plain(f"{wrapped}\n" if gap else wrapped, style), soft_wrap=True)


def _width(console: Console) -> int:
    return min(max(console.width, 20), _WIDEST)


def _wrapped(text: str, width: int, lead: str = "", indent: int = 0) -> list[str]:
    """Between words only, so that a long name can still be copied or searched for."""
    return textwrap.wrap(
        text, width, initial_indent=lead, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


def _findings(console: Console, findings: list[Finding]) -> None:
    for line in (line for found in findings for line in _lines(found, _width(console))):
        console.print(line, soft_wrap=True)


def _answers(console: Console, answers: list[Answer]) -> None:
    for answer in answers:
        speaker = f" ({answer.speaker})" if answer.generation.label == "reference" else ""
        console.print(plain(f"> {answer.generation.prompt}{speaker}\n{answer.generation.text}\n", "bold"))


def _table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="bold")
    for column in table.columns:
        drawn.add_column(plain(column.heading), overflow="fold", justify="right" if column.kind == "number" else "left")
    for row in table.rows:
        drawn.add_row(*map(plain, row.cells))
    return drawn
