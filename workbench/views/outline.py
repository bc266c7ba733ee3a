"""What a result shows, and in which words. The terminal, Markdown and HTML views only lay this out.

All text here is plain, with names in `backticks`. Each view escapes it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.diagnosis.finding import Finding
from workbench.measure.records import OutputMetrics
from workbench.result import Generation, JobResult
from workbench.views import outline_tables
from workbench.views.cost_outline import change_words, format_cost, with_error_bar
from workbench.views.trace_outline import trace_facts, worst_steps
from workbench.views.words import number, percent

LONGEST_HEADLINE = 150


class Measure(NamedTuple):
    name: str
    value: str
    hint: str
    error_bar: str = ""


class Output(NamedTuple):
    """How far the model's predictions are from the reference's."""

    tokens: str
    measures: list[Measure]
    sentence: str  # the same in prose


class Section(NamedTuple):
    """The model before or after the fixes."""

    title: str
    findings: list[Finding]
    output: Output | None


class Answer(NamedTuple):
    generation: Generation
    speaker: str
    tone: str  # error, ok, or empty
    after_fixes: bool


class Outline:
    """`brief`, for a terminal, omits repeated info findings."""

    def __init__(self, result: JobResult, brief: bool = False) -> None:
        self.command, self.model, self.reference = result.command, result.model, result.reference
        self.engine, self.out, self.reproduce = str(result.engine or "no engine asked"), result.out, result.reproduce
        if result.deployment:
            self.engine += f", on {result.deployment}"
        self.server = f"{result.server} at `{result.server.url}`" if result.server else ""
        self.engine_label = "Emulated" if result.server and not result.traced else "Engine"
        self.trace_facts, self.worst_steps = trace_facts(result), worst_steps(result)
        self.versions = [f"{name} {version}" for name, version in result.versions.items()]

        self.status, self.verdict = result.status, result.verdict
        warned = self.status == "undecided" or any(found.severity == "warning" for found in result.findings)
        self.tone = "error" if result.errors else "warning" if warned else "ok"
        leading = result.errors[0] if result.errors else result.wrong_reference
        summary = leading.summary if leading else ""
        self.headline = summary if 0 < len(summary) <= LONGEST_HEADLINE else result.verdict
        if self.status == "undecided" and not result.coverage.scope:
            self.headline = self.verdict = "Undecided. It was saved by release 1, which did not check all of it."

        self.format_cost = format_cost(result)

        self.before = _section("Before the fixes", result.before) if result.before else None
        self.fixes = result.fixes
        self.now = _section("After the fixes" if result.before else "Findings", result)
        if brief and result.before:  # the harmless ones were shown before the fixes
            self.now = self.now._replace(findings=[found for found in result.findings if found.severity != "info"])
        self.answers = [_answer(made, result) for made in result.generations]

        self.tables = outline_tables.summary_tables(result)
        self.leading_tables = [table for table in self.tables if table.name == "server"]
        self.other_tables = [table for table in self.tables if table not in self.leading_tables]
        self.kl_tables = outline_tables.kl_tables(result)

        # In a few words each, and first what the run set out to check.
        self.unchecked = result.coverage.unchecked
        coverage, notes = [("Checked", result.checked), ("Not checked", result.not_checked)], ("Notes", result.notes)
        lists = [notes, *coverage] if brief else [*coverage, notes]
        self.lists = {title: lines for title, lines in lists if lines}


def _section(title: str, result: JobResult) -> Section:
    output = result.output
    if output is None or (result.server and not result.outputs_compared):  # the server's figures are the news
        return Section(title, result.findings, None)
    summary = Output(f"{output.tokens:,} tokens", list(_measures(output, result)), _sentence(output, result))
    return Section(title, result.findings, summary)


def _measures(output: OutputMetrics, result: JobResult) -> Iterator[Measure]:
    other = "the old one" if result.identical is not None else "the reference" if result.reference else result.against
    if result.outputs_compared:
        yield Measure(f"KL from {other}", number(output.kl), "nats per token; lower is better", _error_bar(output))
        yield Measure("Same top token", percent(output.top1_agreement), f"of {output.tokens:,} tokens")
        change = f"; change {change_words(output.perplexity_change)}" if output.perplexity_change else ""
        hint = f"{other} has {number(output.reference_perplexity)}{change}"
        yield Measure("Perplexity", number(output.perplexity), hint)
    else:
        yield Measure("Against BF16", "not compared", "that takes the original as a reference")
        yield Measure("Perplexity", number(output.perplexity), f"on {output.tokens:,} tokens")
    if result.layers and not result.wrong_reference:
        none = "none" if result.weights_compared else "none seen"
        hint = f"of {len(result.layers)} layers" if result.weights_compared else "wrong weights cannot show"
        first = none if output.first_bad_layer is None else str(output.first_bad_layer)
        yield Measure(
            "First bad layer", first, f"first NaN: {output.first_non_finite}" if output.first_non_finite else hint
        )


def _error_bar(output: OutputMetrics) -> str:
    """One standard error of the mean over tokens."""
    return "" if output.kl_standard_error is None else f"± {output.kl_standard_error:.2g}"


def _sentence(output: OutputMetrics, result: JobResult) -> str:
    kl = with_error_bar(output.kl, output.kl_standard_error)
    words = (
        f"KL {kl}, same top token {percent(output.top1_agreement)}, perplexity "
        f"{number(output.perplexity)} against {number(output.reference_perplexity)}, on {output.tokens:,} tokens."
    )
    if not result.outputs_compared:
        words = f"Not compared with BF16. Perplexity {number(output.perplexity)}, on {output.tokens:,} tokens."
    if output.first_bad_layer is not None and not result.wrong_reference:
        words += f" Layer {output.first_bad_layer} is the first that goes wrong."
    if output.first_non_finite:
        words += f" First NaN or infinity: {output.first_non_finite}."
    if output.kernel_gap is not None and result.engine:
        words += f" {result.engine.title}'s kernel is within {output.kernel_gap:.1e} of the emulation."
    return words


def _answer(made: Generation, result: JobResult) -> Answer:
    if made.label != "broken":
        fixed = made.label == "fixed"
        return Answer(made, made.label.capitalize(), "ok" if fixed and result.status == "sound" else "", fixed)
    # A model is called broken only if an error was found in it.
    if (result.before or result).errors:
        return Answer(made, "Broken", "error", False)
    return Answer(made, "As opened", "", False)
