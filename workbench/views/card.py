"""A section for a model card. It names no local path, and quotes no prompt."""

import re
from collections import Counter
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.formats import bits_of, format_of_dtype
from workbench.result import STORED_WEIGHTS, JobResult
from workbench.thresholds import TASK_CONFIDENCE
from workbench.views.markdown import code, grid, prose
from workbench.views.task_outline import HEADINGS, shown_tasks, task_cells
from workbench.views.words import number, percent


def render_card(result: JobResult) -> str:
    if result.traced:
        raise WorkbenchError("A trace is of an engine, and has nothing for a model card. Use the result of `compare`.")
    schemes, kept = Counter[str](), Counter[str]()
    for row in result.modules:
        part = row.role.replace("_", " ").replace("mlp", "dense MLP") if row.tower == "text" else f"{row.tower} layers"
        if format_of_dtype(row.stored).plain and result.against == STORED_WEIGHTS and bits_of(row.engine) in (4, 8):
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
    if (output := result.output) and result.outputs_compared:
        error_bar = "" if output.kl_standard_error is None else f" ± {output.kl_standard_error:.2g}"
        rows += [
            ["KL from the reference", f"{number(output.kl)}{error_bar} nats, on {output.tokens:,} tokens"],
            ["Same top token", percent(output.top1_agreement)],
            ["Perplexity", f"{number(output.perplexity)}; the reference has {number(output.reference_perplexity)}"],
        ]
    codes = ", ".join(code(found.code) for found in result.errors)
    rows.append(["Status", result.status + (f": {codes}" if codes else f" ({prose(result.coverage.scope)})")])
    card = f" on {result.deployment.gpu.upper()}" if result.deployment else ""
    method = f"Measured by fp8-workbench {prose(result.versions.get('fp8-workbench', ''))}"
    if engine := result.engine:
        method += f", with the arithmetic of {prose(f'{engine.title} {engine.version}{card}')} emulated"
    method += ". The error bar is one standard error."
    return f"## Quantization\n\n{grid(['', ''], rows)}\n\n{method}\n{_tasks(result)}"


def _tasks(result: JobResult) -> str:
    if not result.tasks:
        return ""
    # A name is whatever its YAML says, so one that is a path keeps only its end.
    named = (replace(row, task=re.split(r"[/\\]", row.task)[-1]) for row in shown_tasks(result))
    rows = [[code(name), *map(prose, cells)] for name, *cells in map(task_cells, named)]
    method = (
        f"Tasks are from lm-eval {prose(result.versions.get('lm-eval', ''))}. The differences are paired, and their "
        f"intervals hold together with {TASK_CONFIDENCE:.0%} confidence. "
        "An answer flipped if only one model got it right."
    )
    return f"\n{grid([heading.capitalize() for heading in HEADINGS], rows)}\n\n{method}\n"
