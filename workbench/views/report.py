"""A result as HTML: a whole report that draws offline, or a light summary for a notebook."""

from markupsafe import Markup

from workbench.result import JobResult
from workbench.views.markdown import render_markdown
from workbench.views.outline import Outline
from workbench.views.privacy import shareable
from workbench.views.templating import plotly_script, render, static


def render_report(result: JobResult, quote_prompts: bool = False) -> str:
    shared = shareable(result, quote_prompts)
    page = render(
        "report.html",
        result=shared,
        outline=Outline(shared),
        summary=render_markdown(result, quote_prompts),
        style=Markup(static("base.css", "controls.css", "map.css", "report.css")),
        script=Markup(static("filter.js", "page.js")),
    )
    # Plotly is 5 MB, and a header audit has nothing to plot. It goes in last, so that nothing rewrites its text.
    library = f"<script>{plotly_script()}</script>" if 'class="plot"' in page else ""
    return page.replace("<!--plotly-->", library, 1)


def render_summary(result: JobResult) -> str:
    """No script, so it is kept in a saved notebook and shows on GitHub."""
    return render("summary.html", outline=Outline(shareable(result)), style=Markup(static("base.css")))
