"""Results as terminal text. Names and messages are printed as text, never as markup."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

import rich.table
from rich.console import Console
from rich.text import Text

from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding
from workbench.progress import Progress, silent
from workbench.result import JobResult
from workbench.views.outline import Answer, Outline
from workbench.views.outline_tables import Table, overview_table
from workbench.views.words import printable

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "dim"}
_STATUS_STYLES = {"broken": "bold red", "undecided": "bold yellow", "sound": "bold green"}
_WIDEST = 120


def plain(text: object, style: str = "") -> Text:
    shown = Text(printable(str(text)), style)
    shown.highlight_regex(r"`[^`]+`", "cyan")
    return shown


@contextmanager
def progress_bar() -> Iterator[Progress]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield silent
        return
    from rich.progress import Progress as Bar

    with Bar(*Bar.get_default_columns(), console=console, transient=True) as bar:
        line = bar.add_task("Opening", total=None)

        def report(task: str, done: int, total: int) -> None:
            if bar.tasks[0].description != task:
                bar.reset(line, description=task)
            bar.update(line, completed=done, total=total or None)

        yield report


def show_result(result: JobResult) -> None:
    console, outline = Console(), Outline(result, brief=True)
    _say(console, f"{outline.status}: {outline.command} {outline.model}", "bold")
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
    console.print(plain(outline.verdict, _STATUS_STYLES[outline.status]), soft_wrap=True)


def show_early(found: Finding) -> None:
    if found.severity != "info":
        named = f" ({abbreviate(found.modules)})" if len(found.modules) > 1 else ""
        Console(stderr=True).print(plain(f"So far, {found.code}: {found.summary[:-1]}{named}.", "dim"), soft_wrap=True)


def _say(console: Console, text: str, style: str = "", lead: str = "", indent: int = 0, gap: bool = False) -> None:
    """Wraps between words only, so that a long name can still be copied or searched for."""
    wrapped = textwrap.fill(
        text,
        min(max(console.width, 20), _WIDEST),
        initial_indent=lead,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print(plain(f"{wrapped}\n" if gap else wrapped, style), soft_wrap=True)


def _findings(console: Console, findings: list[Finding]) -> None:
    for found in findings:
        console.print(Text.assemble((found.severity, _STYLES[found.severity]), " ", plain(found.code, "bold")))
        _say(console, found.explanation, lead="  ", indent=2, gap=not found.fix)
        if found.fix:
            _say(console, found.fix, lead="  Fix: ", indent=2, gap=True)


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
