"""A section for a model card. It names no local path, and quotes no prompt."""

from collections import Counter

from workbench.errors import WorkbenchError
from workbench.formats import bits_of, format_of_dtype
from workbench.result import STORED_WEIGHTS, JobResult
from workbench.views.markdown import code, grid, prose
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
    return f"## Quantization\n\n{grid(['', ''], rows)}\n\n{method}\n"
