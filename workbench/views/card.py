"""A section for a model card. A reader can repeat it, yet it names no local path and quotes no prompt."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from workbench.diagnosis.finding import counted
from workbench.errors import WorkbenchError
from workbench.formats import format_of_dtype
from workbench.measure.records import OutputMetrics
from workbench.result import RECORDING, JobResult
from workbench.thresholds import TASK_CONFIDENCE
from workbench.views.card_command import card_command, last_part, public_name
from workbench.views.cost_outline import change_words, format_cost, quantized_at_load, with_error_bar
from workbench.views.markdown import code, fenced, grid, prose
from workbench.views.task_outline import HEADINGS, shown_tasks, task_cells
from workbench.views.words import number, percent


def render_card(result: JobResult) -> str:
    if result.traced:
        raise WorkbenchError("A trace is of an engine, and has nothing for a model card. Use the result of `compare`.")
    schemes, kept = Counter[str](), Counter[str]()
    for row in result.modules:
        part = row.role.replace("_", " ").replace("mlp", "dense MLP") if row.tower == "text" else f"{row.tower} layers"
        if quantized_at_load(row, result):
            schemes[f"{row.engine}, at load"] += row.count
        elif format_of_dtype(row.stored).plain:
            kept[part] += row.count
        else:
            schemes[row.intent] += row.count
    rows = [
        ["Scheme", prose(", ".join(schemes) or "not quantized")],
        ["Size", f"{result.stored_bytes / 1e9:,.3g} GB"],
        ["Kept in BF16", prose(", ".join(f"{part} ({count:,})" for part, count in kept.items()) or "nothing")],
    ]
    if result.deployment and result.deployment.kv_cache:
        rows.append(["KV cache", prose(result.deployment.kv_cache)])
    if result.reference or result.against:
        name = code(public_name(result, result.reference)) if result.reference else ""
        rows.append(["Reference", ", ".join(filter(None, (name, prose(result.against))))])
    if (output := result.output) and result.outputs_compared:
        change = f". The change is {change_words(output.perplexity_change)}" if output.perplexity_change else ""
        perplexity = f"{number(output.perplexity)}; the reference has {number(output.reference_perplexity)}{change}"
        rows += [
            ["Prompts", _prompts(result, output)],
            ["KL from the reference", f"{with_error_bar(output.kl, output.kl_standard_error)} nats"],
            ["Same top token", percent(output.top1_agreement)],
            ["Perplexity", perplexity],
        ]
    rows.append(["Status", _status(result)])
    paragraphs = grid(["", ""], rows), prose(format_cost(result)), _tasks(result), *_method(result)
    return "\n\n".join(["## Quantization", *filter(None, paragraphs)]) + "\n"


def _prompts(result: JobResult, output: OutputMetrics) -> str:
    tokens, count = counted(output.tokens, "token"), len({one.prompt for one in output.kl_by_prompt})
    if output.random_ids:
        return f"{tokens} of seeded random ids, since there is no tokenizer. The figures mean less on those"
    if not count:  # release 1 kept nothing about them
        return tokens
    source = "built into fp8-workbench" if output.builtin_prompts else "supplied by the publisher, and not quoted here"
    source = "kept in the recording" if result.against == RECORDING else source
    return f"{tokens} from {counted(count, 'prompt')}, {source}"


def _status(result: JobResult) -> str:
    def codes(severity: str) -> str:
        return ", ".join(dict.fromkeys(code(found.code) for found in result.findings if found.severity == severity))

    status = result.status + (f": {codes('error')}" if result.errors else f" ({prose(result.coverage.scope)})")
    return f"{status}. Warnings: {warnings}" if (warnings := codes("warning")) else status


def _method(result: JobResult) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    method = f"Measured with {versions or 'fp8-workbench'}."
    if result.engine:
        card = f" on {result.deployment.gpu.upper()}" if result.deployment else ""
        method += f" Loading is that of {result.engine}."
        if result.output:
            own = "" if result.output.kernel_gap is None else ", but for its own kernel for the experts"
            method += f" Its arithmetic{card} is emulated{own}."
    if result.output and result.outputs_compared:
        method += " KL has one standard error, and perplexity's interval is paired by token."
    yield prose(method + (" To repeat it:" if result.reproduce else ""))
    if result.reproduce:
        yield fenced(*card_command(result))
    if result.digests:
        digests = ", ".join(f"{name} {code(digest)}" for name, digest in vars(result.digests).items() if digest)
        yield f"A run on the same inputs has the same `digests`: {digests}."


def _tasks(result: JobResult) -> str:
    if not result.tasks:
        return ""
    # A name is whatever its YAML says, so one that is a path keeps only its end.
    named = (replace(row, task=last_part(row.task)) for row in shown_tasks(result))
    rows = [[code(name), *map(prose, cells)] for name, *cells in map(task_cells, named)]
    method = (
        f"Tasks are from lm-eval {prose(result.versions.get('lm-eval', ''))}. The differences are paired, and their "
        f"intervals hold together with {TASK_CONFIDENCE:.0%} confidence. "
        "An answer flipped if only one model got it right."
    )
    return f"{grid([heading.capitalize() for heading in HEADINGS], rows)}\n\n{method}"
