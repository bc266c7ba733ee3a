from dataclasses import replace

import numpy as np
import plotly.graph_objects as go
import pytest

from workbench.jobs.session import Session
from workbench.options import Options
from workbench.result import TradeOff
from workbench.views.figures.channels import input_plots
from workbench.views.figures.experts import expert_plots
from workbench.views.figures.layers import layer_plots, part_plots
from workbench.views.figures.matrix import matrix_plots
from workbench.views.figures.style import error_scale, heatmap
from workbench.views.figures.trade_offs import trade_off_plot


def traces(plot):
    return {trace["name"]: trace for trace in plot.figure["data"]}


def test_every_figure_is_valid_plotly_with_labelled_axes(mended, broken, demo_bf16):
    session = Session(broken, demo_bf16, Options(engine="rules"))
    inspected = session.inspect(0, "up", 3), session.inspect(0, "mlp.gate")
    plots = [*layer_plots(mended), *part_plots(mended), *layer_plots(mended.before), *part_plots(mended.before)]
    plots += [plot for stages in expert_plots(mended).values() for plot in stages.values()]
    plots += [plot for one in inspected for plot in (*matrix_plots(one.weight), *input_plots(one.input))]
    plots.append(trade_off_plot(replace(mended, trade_offs=[TradeOff([], 0, 0.1), TradeOff([1], 10**6, None)])))
    for plot in plots:
        layout = go.Figure(plot.figure).layout
        assert layout.xaxis.title.text and layout.yaxis.title.text, plot.title


def test_before_and_after_share_axes_and_differ_in_more_than_colour(mended):
    drawn = traces(layer_plots(mended)[0])
    before, after = drawn["before"], drawn["after"]
    assert after["y"] == [layer.moe_error for layer in mended.layers]
    assert before["marker"]["symbol"] != after["marker"]["symbol"] and before["line"]["dash"] != after["line"]["dash"]
    for stages in expert_plots(mended).values():
        assert len(stages) == 2 and len({plot.figure["data"][0]["zmax"] for plot in stages.values()}) == 1


def test_nan_and_the_first_bad_layer_are_marked(mended):
    ok, bad, worse = mended.layers
    layers = [ok, replace(bad, status="faulty", hidden_error=300.0), replace(worse, hidden_error=None)]
    cumulative = layer_plots(replace(mended, layers=layers, before=None))[1]
    layout = cumulative.figure["layout"]
    assert traces(cumulative)["NaN"]["x"] == [2] and layout["annotations"][0]["text"] == "bad layer: 1"
    assert layout["yaxis"]["type"] == "log"  # or the healthy layer and the band would lie flat on the axis


def test_a_nan_cell_is_crossed_and_leaves_the_colour_scale_alone():
    grid = np.array([[0.5, np.nan], [np.inf, 0.25]], "f4")
    values, _, crosses = heatmap(grid, [4, 7], "error", error_scale(grid), "")
    assert 10 ** values["zmax"] == pytest.approx(0.5)
    assert sorted(zip(crosses["y"], crosses["x"], strict=True)) == [(4, 1), (7, 0)]
