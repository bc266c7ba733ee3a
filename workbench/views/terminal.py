"""Results as terminal text. Names and messages are printed as text, never as markup."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from workbench.diagnosis.finding import Finding
from workbench.numerics.records import Figure, OutputFigures
from workbench.progress import Progress, silent
from workbench.result import Result

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "dim"}
_WIDEST = 120
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: object, style: str = "") -> Text:
    shown = Text(_CONTROL.sub("\ufffd", str(text)), style)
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


def show_result(result: Result) -> None:
    console = Console()
    _say(console, f"{result.command} {result.model}", "bold")
    _say(console, f"Engine: {result.engine}", "dim", gap=True)
    texts = {made.label: made for made in result.generations}
    if result.before is not None:
        if "broken" in texts:
            console.print(plain(f"> {texts['broken'].prompt}\n{texts['broken'].text}\n", "bold"))
        _findings(console, result.before.findings)
        for applied in result.fixes:
            console.print(Text.assemble(("fix ", "bold green"), plain(applied.fix.title)))
            for line in applied.changes:
                _say(console, line, lead="  ", indent=4)
        if result.fixes:
            console.print()
    if "fixed" in texts:
        console.print(plain(f"> {texts['fixed'].prompt}\n{texts['fixed'].text}\n", "bold"))
    for table in _tables(result):
        console.print(table, "")
    for label, output in (("Before", result.before and result.before.output), ("Output", result.output)):
        if output:
            _say(console, f"{label}: {_output_words(output)}", gap=True)
    _findings(console, [found for found in result.findings if found.severity != "info" or not result.before])
    gaps = result.not_checked if result.ok else []
    for title, lines in (("Notes", result.notes), ("Checked", result.checked if gaps else []), ("Not checked", gaps)):
        if lines:
            console.print(title, style="bold")
            for line in lines:
                _say(console, line, lead="  - ", indent=4)
            console.print()
    if result.out:
        console.print(plain(f"Wrote {result.out}"), soft_wrap=True)
    console.print(plain(result.verdict, "bold green" if result.ok else "bold red"), soft_wrap=True)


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
    console.print(plain(wrapped + "\n" * gap, style), soft_wrap=True)


def _findings(console: Console, findings: list[Finding]) -> None:
    for found in findings:
        console.print(Text.assemble((found.severity, _STYLES[found.severity]), " ", plain(found.code, "bold")))
        problem, fixable, fix = found.message.partition(" Fix: ")
        _say(console, problem, lead="  ", indent=2, gap=not fixable)
        if fixable:
            _say(console, fix, lead="  Fix: ", indent=2, gap=True)


def _table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold", justify="right" if heading == "count" else "left")
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def _tables(result: Result) -> Iterator[Table]:
    if result.sync:
        sent: Counter[tuple[str, ...]] = Counter()
        for row in result.sync:
            sent[
                re.sub(r"\{[\d,-]+\}|(?<=\.)\d+(?=\.)", "*", row.name), row.sent, row.held, "ok" if row.ok else "WRONG"
            ] += row.count
        yield _table(("tensor", "sent", "held", "", "count"), ((*key, f"{count:,}") for key, count in sent.items()))
    elif not result.layers:
        yield _module_table(result)
    if result.layers:
        yield _layer_table(result)
    if result.engines:
        words = {True: "yes", False: "NO", None: "unknown"}
        verdicts = ((v.version, v.basis, words[v.loads], ", ".join(v.codes)) for v in result.engines)
        yield _table(("vLLM", "basis", "loads properly", "errors"), verdicts)
    if result.trade_offs:
        points = (
            (", ".join(map(str, t.layers)) or "none", f"{t.added_bytes / 1e6:,.1f} MB", _number(t.kl))
            for t in result.trade_offs
        )
        yield _table(("layers in BF16", "added size", "KL"), points)


def _module_table(result: Result) -> Table:
    modules: Counter[tuple[str, ...]] = Counter()
    for module in sorted(result.modules, key=lambda row: (row.tower != "text", row.tower, row.role)):
        role = module.role.replace("_", " ").replace("mlp", "dense MLP")
        mark = module.status if module.status in ("error", "warning", "differs") else ""
        kind = role if module.tower == "text" else f"{module.tower} {role}"
        modules[kind, module.intent, module.stored, module.engine, mark.replace("differs", "harmless")] += module.count
    rows = ((f"{count:,}", *key) for key, count in modules.items())
    return _table(("count", "modules", "config says", "stored as", "vLLM builds", ""), rows)


def _layer_table(result: Result) -> Table:
    rows = []
    for layer in result.layers:
        sparse, ran = layer.experts is not None, bool(layer.parts)
        shares = [
            (layer.weight_error, True),
            (layer.moe_error, sparse),
            (layer.hidden_error, ran),
            (layer.routing_changed, sparse),
        ]
        cells = [_percent(share) if present else "-" for share, present in shares]
        rows.append((layer.index, *cells, "" if layer.status == "ok" else layer.status))
    return _table(("layer", "worst weight", "MoE error", "hidden error", "routing changed", ""), rows)


def _output_words(output: OutputFigures) -> str:
    words = (
        f"KL {_number(output.kl)}, same top token {_percent(output.top1_agreement)}, perplexity "
        f"{_number(output.perplexity)} against {_number(output.reference_perplexity)}, on {output.tokens:,} tokens."
    )
    if output.first_bad_layer is not None:
        words += f" Layer {output.first_bad_layer} is the first that goes wrong."
    if output.first_non_finite:
        words += f" First NaN or infinity: {output.first_non_finite}."
    if output.kernel_gap is not None:
        words += f" vLLM's kernel is within {output.kernel_gap:.1e} of the emulation."
    return words


def _percent(share: Figure) -> str:
    return "NaN" if share is None else f"{share:.1%}" if share < 100 else f"{share:.1e}x"


def _number(value: Figure) -> str:
    return "NaN" if value is None else f"{value:.3g}"
