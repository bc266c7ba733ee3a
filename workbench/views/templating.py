"""A result as HTML: a report that draws offline, a light summary for a notebook, and the dashboard's pieces.

All are put together from the same templates, by Jinja with autoescape.
"""

from functools import cache, partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from workbench.checkpoint.names import abbreviate
from workbench.result import JobResult
from workbench.thresholds import MATRIX_MARGIN
from workbench.views import words
from workbench.views.fields import FIELDS, with_fields
from workbench.views.figures.channels import input_plots
from workbench.views.figures.experts import expert_plots
from workbench.views.figures.layers import layer_plots, part_plots
from workbench.views.figures.matrix import matrix_plots
from workbench.views.figures.mismatch import drift_plot, parts_plot
from workbench.views.figures.server import server_plot
from workbench.views.figures.trade_offs import trade_off_plot
from workbench.views.input_words import channel_sentence
from workbench.views.markdown import render_markdown
from workbench.views.module_map import ModuleMap, links_of
from workbench.views.outline import Outline
from workbench.views.outline_tables import STATUS_TONES, DeploymentGrid
from workbench.views.privacy import shareable
from workbench.views.trace_grid import TraceGrid

_HERE = Path(__file__).parent


def render_report(result: JobResult, quote_prompts: bool = False) -> str:
    shared = shareable(result, quote_prompts)
    page = _render(
        "report.html",
        result=shared,
        outline=Outline(shared),
        summary=render_markdown(result, quote_prompts),
        style=Markup(static("base.css", "controls.css", "map.css", "trace.css", "report.css")),
        script=Markup(static("filter.js", "trace.js", "page.js")),
    )
    # Plotly is 5 MB, and a header audit has nothing to plot. It goes in last, so that nothing rewrites its text.
    library = f"<script>{plotly_script()}</script>" if 'class="plot"' in page else ""
    return page.replace("<!--plotly-->", library, 1)


def render_summary(result: JobResult) -> str:
    """No script, so it is kept in a saved notebook and shows on GitHub."""
    shared, sheets = shareable(result), ("base.css", "trace.css") if result.traced else ("base.css",)
    return _render("summary.html", result=shared, outline=Outline(shared), style=Markup(static(*sheets)))


def render_tree(tree: object) -> str:
    return _render("tree.html", tree=tree, style=Markup(static("tree.css")))


def _render(template: str, **values: object) -> str:
    return words.printable(_environment().get_template(template).render(values))


def fragment(macro: str, *arguments: object, command: str = "") -> str:
    """One of the dashboard's pieces. It names the fields of the tab that runs `command`, or the macro's own."""
    environment = _environment(next((name for name in (command, macro) if name and name in FIELDS), ""))
    return words.printable(str(getattr(environment.get_template("dashboard.html").module, macro)(*arguments)))


def static(*names: str) -> str:
    return "\n".join((_HERE / "static" / name).read_text("utf-8") for name in names)


def plotly_script() -> str:
    from plotly.offline import get_plotlyjs

    return get_plotlyjs()


def _prose(fields_of: str | None, text: str) -> Markup:
    html = str(escape(text))
    return Markup(words.CODE_SPAN.sub(r"<code>\1</code>", html if fields_of is None else with_fields(html, fields_of)))


@cache
def _environment(fields_of: str | None = None) -> Environment:
    """A report has no fields, so its messages keep their flags."""
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"prose": partial(_prose, fields_of), "percent": words.percent, "number": words.number}
    environment.filters |= {"thousands": "{:,}".format, "share": words.small_share}
    plots = layer_plots, part_plots, trade_off_plot, expert_plots, matrix_plots, input_plots, server_plot
    helpers = (
        *plots,
        parts_plot,
        drift_plot,
        DeploymentGrid,
        ModuleMap,
        Outline,
        TraceGrid,
        links_of,
        abbreviate,
        channel_sentence,
    )
    environment.globals |= {helper.__name__: helper for helper in helpers}
    environment.globals |= {"MATRIX_MARGIN": MATRIX_MARGIN, "STATUS_TONES": STATUS_TONES}
    return environment
