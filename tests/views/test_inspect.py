"""`Model.inspect`, and the Inspector tab that shares its code."""

import re
from dataclasses import replace
from itertools import filterfalse

import plotly.graph_objects as go
import pytest
import torch
from bs4 import BeautifulSoup

import workbench
from tests.architectures import tiny_architecture
from tests.faults import FAULTS, OUT
from tests.models import edited, tensors_of, tiny_model
from tests.views.board import Board
from tests.views.hostile import MARKUP, with_markup
from workbench.checkpoint.catalog import HEAD
from workbench.formats import SCHEMES
from workbench.jobs.session import Session
from workbench.measure.channels import measure_rounding
from workbench.measure.weights import inspection
from workbench.options import Options
from workbench.runners.emulation.runner import Emulation
from workbench.views.figures.channels import input_plots
from workbench.views.templating import fragment

DEPLOYMENT = {"engine": "rules", "device": "cpu"}
LAYER = "model.layers.1"
PROMPTS = [[5, 6, 7], [9, 8, 7, 6, 5, 4, 3, 2, 1, 10, 11]]


@pytest.fixture(scope="module")
def model(demo_fp8, demo_bf16):
    return workbench.load_model(demo_fp8, demo_bf16, **DEPLOYMENT)


@pytest.fixture
def layers_run(monkeypatch):
    run, step = [], Emulation.step
    monkeypatch.setattr(Emulation, "step", lambda self, index, tick: run.append(index) or step(self, index, tick))
    return run


def test_huge_channels_are_named_and_flush_those_that_share_their_scale(model):
    norm = model.weight(f"{LAYER}.post_attention_layernorm")
    norm[[7, 30]] *= torch.tensor([3e5, 3e3])
    variant, name = model.replace(f"{LAYER}.post_attention_layernorm", norm), f"{LAYER}.mlp"
    seen, x = variant.inspect(name, PROMPTS), variant.activations(PROMPTS, name)[name].input
    assert seen.input.outliers == [7, 30] and "Channels 7, 30 stand out" in repr(seen)
    assert (seen.input.low, seen.input.high) == (x.amin(0).tolist(), x.amax(0).tolist())

    groups = x.unflatten(1, (-1, 128))
    codes = (groups / (groups.abs().amax(-1, keepdim=True) * (1 / 448))).to(torch.float8_e4m3fn).float().flatten(1)
    flushed = ((codes == 0) & (x != 0)).float()
    (rounding,) = seen.input.roundings
    assert rounding.flushed == pytest.approx(flushed.mean().item()) and rounding.flushed > 0.05
    assert rounding.flushed_by_channel == pytest.approx(flushed.mean(0).tolist()) and rounding.clipped == 0
    assert sum(rounding.histogram.counts) == x.count_nonzero()
    assert {one.rpartition(".")[2] for one in rounding.modules} == {"gate_proj", "up_proj"}
    assert f"`{name}.gate`: not quantized" in seen.notes[0]
    plots = input_plots(seen.input)
    assert len(plots) == 3 and go.Figure(plots[0].figure).data[2].text == ("7", "30")
    assert all(go.Figure(plot.figure).layout.xaxis.title.text for plot in plots)


def test_a_static_scale_clips_what_is_beyond_it(demo_fp8, tmp_path):
    folder = edited(demo_fp8, tmp_path / "model", FAULTS["input_scale_too_small"].plant)
    model = workbench.load_model(folder, **DEPLOYMENT)
    (rounding,), x = model.inspect(OUT, PROMPTS).input.roundings, model.activations(PROMPTS, OUT)[OUT].input
    assert rounding.limit == pytest.approx(448e-4) and "static" in rounding.scheme
    assert rounding.clipped == pytest.approx((x.abs() > 448e-4).float().mean().item()) and rounding.clipped > 0.1


@pytest.mark.parametrize(
    ("scheme", "count", "ends"), [("block", 126, (2**-9, 448)), ("int8", 127, (1, 127)), ("mxfp4", 7, (0.5, 6))]
)
def test_the_grid_is_that_of_the_inputs_format(scheme, count, ends):
    x = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
    grid = measure_rounding([], x, replace(SCHEMES[scheme], activations="token"), None, x.abs().max()).grid
    assert (len(grid), grid[0], grid[-1]) == (count, *ends)


def test_an_experts_scale_for_the_batch_is_shared_with_the_other_experts(model):
    variant = model.requantize("*", "tensor")
    every = variant.activations(PROMPTS, f"{LAYER}.mlp.experts.*.down_proj")
    peaks = {name: one.input.abs().max().item() for name, one in every.items() if len(one.input)}
    name = min(peaks, key=peaks.get)
    edges = variant.inspect(name, PROMPTS).input.roundings[0].histogram.edges
    assert edges[-2] <= 448 * peaks[name] / max(peaks.values()) < edges[-1] < 448


def test_what_is_not_rounded_or_not_run_says_so(model):
    unused = next(name for name, one in model.activations([[5]], "*.1.*.down_proj").items() if not len(one.input))
    idle = model.inspect(unused, [[5]])
    assert idle.input is None and idle.weight.scales and "No token was routed to this expert" in repr(idle)
    for name, words in (("lm_head", "not quantized"), (f"{LAYER}.input_layernorm", "not rounded here")):
        seen = model.inspect(name, PROMPTS)
        assert seen.input.rows == 14 and not seen.input.roundings and words in repr(seen)
    assert "token ids" in repr(model.inspect("model.embed_tokens"))
    assert not model.reference.inspect(f"{LAYER}.self_attn", PROMPTS).input.roundings
    with pytest.raises(workbench.WorkbenchError, match=f"nearest are `{LAYER}.mlp`"):
        model.inspect(f"{LAYER}.mpl")


def test_a_quantized_router_shows_its_input_before_rounding(model):
    variant = model.requantize(f"{LAYER}.mlp.gate", "channel")
    router, block = (variant.inspect(f"{LAYER}.{name}", PROMPTS).input for name in ("mlp.gate", "mlp"))
    assert router.high == block.high and router.roundings[0].error > 0.01
    assert [f"{LAYER}.mlp.gate"] in [one.modules for one in block.roundings]


def test_the_head_is_read_in_tiles_with_the_same_figures(model, monkeypatch):
    variant = model.requantize("lm_head", "block")
    whole = variant.inspect("lm_head", input=False).weight
    monkeypatch.setattr(inspection, "TILE", 1)
    pair, asked = variant._loaded._inspecting.pair, []
    spied = replace(pair.model, read=lambda key, rows=None: asked.append(rows) or pair.model.read(key, rows))
    assert inspection.inspect_matrix(spied, HEAD, replace(pair, model=spied)) == whole and whole.error > 0.01
    assert len(asked) > 1 and {stop - start for start, stop in asked[:-1]} == {128}


def test_the_widget_opens_a_containers_weights_without_running_earlier_layers_again(demo_fp8, layers_run):
    seen = workbench.load_model(demo_fp8, **DEPLOYMENT).inspect(f"{LAYER}.self_attn", PROMPTS)
    assert [name.rpartition(".")[2] for name in seen.input.roundings[0].modules] == ["k_proj", "q_proj", "v_proj"]
    assert seen._repr_mimebundle_().keys() == {"text/plain", "application/vnd.jupyter.widget-view+json"}
    controls, pane = seen._widget.children
    controls.children[0].value = f"{LAYER}.self_attn.o_proj"
    assert "Block scales" in pane.html and "Range of each channel" in pane.html and layers_run == [0, 1, 1]


def test_names_and_tokens_stay_text(model):
    seen = model.inspect(f"{LAYER}.self_attn.q_proj", PROMPTS)
    page = BeautifulSoup(fragment("inspection", with_markup(seen, ()), "", []), "html.parser")
    assert not page.select("img, a, u") and MARKUP[:30] in page.h3.get_text()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_vl_moe"])
def test_every_name_can_be_inspected(family, tmp_path):
    tiny_model(family, tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", engine="rules")
    repeats = re.compile(r"layers\.0|(experts\.|\[)[1-9]|visual\.(?!merger)")
    for folder in ("fp8",) if family == "deepseek_v3" else ("fp8", "bf16"):  # the others' BF16 experts are fused
        model = workbench.load_model(tmp_path / folder, tmp_path / "bf16", **DEPLOYMENT)
        places = model._loaded.recorder.places
        assert any(name.endswith(("1.mlp", "1.block_sparse_moe")) for name in places)
        for name in filterfalse(repeats.search, {**model._loaded.every_name, **places}):
            seen = model.inspect(name, PROMPTS)
            assert seen.weights and (seen.input or seen.notes), name
            assert seen.input or name not in places or "embed" in name or "No token" in repr(seen), name
            if seen.weight:
                assert seen.weight.against == "the reference" and not seen.weight.faulty, name
                if seen.input and "FP8" in seen.weight.scheme:
                    assert seen.input.roundings[0].modules == seen.weights, name


def test_a_model_that_cannot_be_run_still_shows_its_weights(demo_fp8, demo_bf16, tmp_path):
    folder = edited(demo_fp8, tmp_path / "model", FAULTS["expert_lost"].plant)
    model = workbench.load_model(folder, demo_bf16, **DEPLOYMENT)
    block = model.inspect(f"{LAYER}.self_attn")
    assert block.input is None and "cannot be run" in repr(block) and OUT in block.weights
    assert model.inspect(OUT).weight.error > 0.01
    with pytest.raises(workbench.WorkbenchError, match="nearest"):
        model.inspect(f"{LAYER}.self_atn")


@pytest.mark.slow
def test_the_experts_biases_are_neither_quantized_nor_counted_as_readers(tmp_path):
    tiny_architecture("gpt_oss", tmp_path / "model")
    variant = workbench.load_model(tmp_path / "model", **DEPLOYMENT).requantize("*", "channel")
    seen = variant.inspect("model.layers.0.mlp.experts", PROMPTS)
    assert seen.input and any("bias" in name for name in seen.weights) and "bias" not in "".join(seen.notes)
    assert variant.inspect("model.layers.0.self_attn.o_proj", input=False).weight.against == "the reference"


def test_nan_inputs_are_counted_and_drawn_around(broken):
    seen = workbench.load_model(broken, **DEPLOYMENT).inspect("model.layers.2.self_attn.q_proj", PROMPTS)
    assert seen.input.non_finite > 0 and "NaN or infinite" in fragment("inspection", seen, "", [])


@pytest.mark.slow
def test_the_tab_starts_from_the_layer_cache_and_never_from_another_revisions(broken, demo_bf16, layers_run):
    session = Session(broken, demo_bf16, Options(tokens=32, **DEPLOYMENT))
    assert session.inspect(2, "mlp").layers_to_run == 2 and not layers_run
    session.compare()
    session.apply(session.choose())
    session.compare()
    layers_run.clear()
    assert not session.inspect(2, "mlp").input.non_finite and session.inspect(None, HEAD.part).input
    assert layers_run == [2]
    session.undo()
    assert session.inspect(2, "up", 0).layers_to_run == 2 and layers_run == [2]
    assert session.inspect(2, "mlp", run_earlier=True).input.non_finite


@pytest.mark.slow
def test_the_tab_has_the_head_and_a_button_for_layers_that_were_not_run(demo_fp8, demo_bf16):
    board = Board(demo_fp8, demo_bf16).settled()
    tab, rows = board.inspector, len(tensors_of(demo_fp8)["lm_head.weight"])
    tab.layer.value, tab.part.value = "none", HEAD.part
    assert f"lm_head ✓ weight ok {rows} ×" in board.press(tab.inspect).text and "Largest channels" in board.text
    assert tab.run not in board.shown()
    board.dashboard._state.session._layer_cache.layers.clear()
    tab.layer.value = 2
    tab.part.value = "mlp"
    assert "Largest channels" not in board.press(tab.inspect).text and "2 earlier layers" in tab.run.description
    assert "Input against the grid" in board.press(tab.run).text and tab.run not in board.shown()
    exec(board.python(tab), ran := {})
    assert ran["seen"].input.amax(0).tolist() == board.dashboard._state.stage.inspection[1].input.high
