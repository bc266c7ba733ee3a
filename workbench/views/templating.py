"""Jinja with autoescape. The dashboard and the report are put together from the same templates."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from workbench.thresholds import MATRIX_MARGIN
from workbench.views import words
from workbench.views.deployment_grid import DeploymentGrid
from workbench.views.figures.experts import expert_plots
from workbench.views.figures.layers import layer_plots, part_plots
from workbench.views.figures.matrix import matrix_plots
from workbench.views.figures.server import server_plot
from workbench.views.figures.trade_offs import trade_off_plot
from workbench.views.module_map import ModuleMap, links_of
from workbench.views.outline import Outline

_HERE = Path(__file__).parent


def render(template: str, **values: object) -> str:
    return words.printable(_environment().get_template(template).render(values))


def fragment(macro: str, *arguments: object) -> str:
    """One of the dashboard's pieces."""
    return words.printable(str(getattr(_environment().get_template("dashboard.html").module, macro)(*arguments)))


def static(*names: str) -> str:
    return "\n".join((_HERE / "static" / name).read_text("utf-8") for name in names)


def plotly_script() -> str:
    from plotly.offline import get_plotlyjs

    return get_plotlyjs()


def _prose(text: str) -> Markup:
    return Markup(words.CODE_SPAN.sub(r"<code>\1</code>", str(escape(text))))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"prose": _prose, "percent": words.percent, "number": words.number}
    environment.filters["thousands"] = "{:,}".format
    plots = layer_plots, part_plots, trade_off_plot, expert_plots, matrix_plots, server_plot
    helpers = (*plots, DeploymentGrid, ModuleMap, Outline, links_of)
    environment.globals |= {helper.__name__: helper for helper in helpers} | {"MATRIX_MARGIN": MATRIX_MARGIN}
    return environment
