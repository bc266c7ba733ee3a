"""The map and the plots in a browser. The dashboard's own pane runs on a static page, with no kernel."""

from dataclasses import replace

import pytest
import torch
from playwright.sync_api import expect

import workbench
from tests.checkpoint.listings import fp8_moe
from tests.faults import S, expert
from tests.models import edited
from tests.needs import sparse_checkpoint
from tests.views.board import Board
from workbench.result import EngineVerdict
from workbench.views.dashboard.widgets import Pane
from workbench.views.figures.experts import expert_plots
from workbench.views.figures.layers import layer_plots, part_plots
from workbench.views.templating import fragment, plotly_script, static

MOUNT = """async source => {
  const pane = await import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  let html = "", redraw;
  window.sent = [];
  window.show = (next) => { html = next; redraw(); };
  const send = (one) => sent.push(JSON.parse(JSON.stringify(one)));
  const model = { get: () => html, on: (_, call) => (redraw = call), send };
  pane.default.render({ model, el: document.querySelector("main") });
}"""

# The colours from the middle of a heatmap's cell to a little past its right edge.
COLOURS = """async ([png, across, down, width]) => {
  const image = await createImageBitmap(new Blob([new Uint8Array(png)]));
  const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d");
  canvas.drawImage(image, 0, 0);
  const { data } = canvas.getImageData(across * image.width, down * image.height, 0.55 * width * image.width, 1);
  return Array.from({ length: data.length / 4 }, (_, at) => [...data.slice(4 * at, 4 * at + 3)]);
}"""


class StaticPane:
    def __init__(self, page):
        self.page, self.filter = page, page.get_by_label("Filter the map").locator("visible=true")
        self.details, self.found = page.locator(".module-details > :visible"), page.locator("button.cell:not(.dim)")
        page.set_content(f"<style>{static('base.css', 'controls.css', 'map.css')}</style><main class=fp8></main>")
        page.evaluate(MOUNT, str(Pane("note", "")._esm))

    def show(self, macro, *arguments):
        html = fragment(macro, *arguments)
        if 'class="plot"' in html and not self.page.evaluate("'fp8Plotly' in window"):
            self.page.add_script_tag(content=f"{plotly_script()};window.fp8Plotly = Plotly")
        self.page.evaluate("html => show(html)", html)

    def find(self, typed):
        self.filter.fill(typed)
        return self.found.evaluate_all("all => all.map(one => one.title.split(':')[0])")

    def click(self, target, across=0.5, down=0.5):
        """Gives what the kernel is told."""
        target.scroll_into_view_if_needed()
        box, count = target.bounding_box(), self.page.evaluate("sent.length")
        self.page.mouse.move(at := box["x"] + across * box["width"], below := box["y"] + down * box["height"])
        self.page.wait_for_timeout(400)  # two clicks any closer are a double click to plotly
        self.page.mouse.click(at, below)
        return self.page.wait_for_function("count => sent[count]", arg=count).json_value()


@pytest.fixture
def pane(page):
    return StaticPane(page)


@pytest.fixture(scope="module")
def audited(broken):
    return workbench.audit(broken, engine="rules")


def test_what_was_typed_and_chosen_outlives_a_new_answer(pane, page, audited, mended):
    pane.show("diagnosis", audited, True)
    page.get_by_role("button", name="Stored", exact=True).click()
    pane.filter.fill("self_attn")
    page.get_by_title("model.layers.2.self_attn.v_proj").click()
    pane.filter.evaluate("box => { box.focus(); box.setSelectionRange(2, 6); }")
    for answer in (replace(audited, findings=[]), mended):
        pane.show("diagnosis", answer, True)
        expect(pane.filter).to_be_focused()
        assert pane.filter.evaluate("box => box.value.slice(box.selectionStart, box.selectionEnd)") == "lf_a"
        expect(page.locator(".map:visible")).to_have_attribute("data-column", "stored")
        expect(page.locator("button.cell:visible")).to_have_count(12)
        expect(pane.details).to_contain_text("model.layers.2.self_attn.v_proj")
    pane.show("empty", "")
    pane.show("diagnosis", audited, True)
    expect(pane.filter).to_have_value("")


def test_the_filter_takes_fused_names_formats_and_numbers_in_words(pane, page, tmp_path):
    pane.show(
        "diagnosis", workbench.audit(sparse_checkpoint("Qwen--Qwen3-30B-A3B-FP8", tmp_path / "m"), engine="rules"), True
    )
    experts = "model.layers.17.mlp.experts.{0-127}"
    for typed in ("layer 17 expert 5 down", "Layer 17, expert 5 down_proj", "layer 17 · expert 5 · down · block 1, 0"):
        assert pane.find(typed) == [f"{experts}.down_proj"]
    assert pane.find("17 up") == [f"{experts}.up_proj"]
    assert sorted(pane.find("layer 5 qkv_proj")) == [f"model.layers.5.self_attn.{one}_proj" for one in "kqv"]
    assert len(found := pane.find("expert 5")) == 48 * 3 and all(".experts." in name for name in found)
    assert {name.rpartition(".")[2] for name in pane.find("BF16")} == {"gate", "lm_head", "embed_tokens"}
    assert len(pane.find("layers 0-3 fp8")) == 4 * 7
    for typed in ("expert 128", "layer 48", "refused"):
        assert pane.find(typed) == []
        expect(page.get_by_text("No module matches")).to_be_visible()
        expect(page.locator(".module-details")).to_be_hidden()
    pane.filter.fill("")
    expect(page.locator(".module-details")).to_be_visible()


def test_the_filter_finds_what_the_one_engine_refuses(pane, tmp_path):
    listing = fp8_moe()
    listing.ignore_list().append("model.layers.1.self_attn.o_proj")
    pane.show("diagnosis", listing.audit(tmp_path / "model"), True)
    assert pane.find("refused") == ["model.layers.1.self_attn.o_proj"]


def test_a_module_that_another_engine_refuses_or_holds_otherwise_does_not_agree(pane, page, tmp_path):
    result = fp8_moe().audit(tmp_path / "model")
    other = {"model.layers.1.self_attn.o_proj": "refused", "model.layers.2.self_attn.o_proj": "BF16"}
    rows = [replace(row, held_by=(row.engine, other.get(row.name, row.engine))) for row in result.modules]
    engines = [EngineVerdict("1", "observed", True, [], name) for name in ("vllm", "sglang")]
    pane.show("diagnosis", replace(result, modules=rows, engines=engines), True)
    assert not other.keys() & set(pane.find("agree"))
    for (name, _), words in zip(other.items(), ("refused", "engines differ"), strict=True):
        assert pane.find(words) == [name]
        expect(pane.details.locator(".badge")).to_contain_text(words)
    signs = "all => all.map(one => getComputedStyle(one, '::after').content)"
    pane.filter.fill("")
    drawn, explained = (set(page.locator(f"{at} .cell:visible").evaluate_all(signs)) for at in (".towers", ".legend"))
    assert {'"8"', '"16"', '"⊘"'} <= drawn <= explained and {'"–"', '"±"'} <= explained


def test_a_click_opens_the_expert_that_is_named_and_the_model_that_is_drawn(pane, page, demo_fp8, demo_bf16, tmp_path):
    def plant(tensors, _):
        tensors[expert(2, "down") + S] *= 1.5
        tensors[expert(6, "down") + S] *= 3

    def opened(picked):
        board.dashboard._inspect(picked)
        return " ".join(board.settled().page.select_one(".inspected").get_text().split())

    def point(plot, trace):
        return page.get_by_label(plot, exact=True).locator(".xy .trace:has(.point)").nth(trace).locator(".point").nth(1)

    board = Board(edited(demo_fp8, tmp_path / "model", plant), demo_bf16)
    (found,) = board.result.errors
    assert "The median weight error is" in found.message and f"The worst is `{expert(6, 'down')}`" in found.message
    pane.show("measurements", board.result, True)
    assert f"{expert(6, 'down')} ✕ error" in opened(pane.click(point("Isolated error", 1)))

    pane.show("measurements", board.press(board.fixes.apply).result, True)
    before, after = (page.get_by_label("Output error").nth(at).locator(".nsewdrag") for at in (0, 1))
    assert f"{expert(6, 'down')} before the fixes ✕ error" in opened(pane.click(point("Worst weight", 0)))
    assert f"{expert(2, 'down')} before the fixes ✕ error" in opened(pane.click(before, 2.5 / 8))
    assert "load_model(opened," in board.python(board.inspector)
    assert "weight ok" in (said := opened(pane.click(after, 2.5 / 8))) and "before" not in said

    pane.show("diagnosis", board.result, True)
    page.get_by_role("button", name="Before the fixes").click()
    link = page.get_by_role("button", name="layer 1 · expert 6 · down")
    assert f"{expert(6, 'down')} before the fixes ✕ error" in opened(pane.click(link))
    assert board.inspector.version not in board.press(board.fixes.undo).shown()


def test_only_the_culprit_is_drawn_as_nan_and_its_frame_leaves_it_clear(pane, page, demo_fp8, tmp_path):
    model = edited(
        demo_fp8, tmp_path / "model", lambda tensors, _: tensors[expert(4, "down") + S][0, 0].fill_(torch.nan)
    )
    result = workbench.compare(model, tokens=64, engine="rules")

    def marked(plot, name):
        return [trace for trace in plot.figure["data"] if trace.get("name", "").startswith(name)]

    for plot in (layer_plots(result)[0], part_plots(result)[0]):
        assert [marked(plot, name)[0]["x"] for name in ("NaN", "not measured")] == [[1], [2]]
    assert marked(routing := layer_plots(result)[-1], "not measured") and not marked(routing, "undefined")
    crossed = {title: marked(plots[""], "NaN") for title, plots in expert_plots(result).items()}
    assert [(trace["x"], trace["y"]) for trace in crossed.pop("Output error")] == [([4], [1])]
    assert not any(crossed.values())

    pane.show("measurements", result, True)
    plot = page.get_by_label("Output error")
    expect(plot.locator(".legendtext")).to_contain_text(["not measured", "NaN or infinite (1)", "named by an error"])
    png = list(plot.locator(".nsewdrag").screenshot())
    culprit, below = (page.evaluate(COLOURS, [png, 4.5 / 8, row / 3, 1 / 8]) for row in (1.5, 2.5))
    assert set(map(tuple, culprit[9:-20])) == {(213, 94, 0)}  # from its cross to its frame
    assert min(map(sum, culprit[-20:])) < 60 and max(map(sum, culprit[-20:])) > 720
    assert all(max(colour) - min(colour) < 5 for colour in below)
