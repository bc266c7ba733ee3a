"""What each screen says, and where it leads, in a real JupyterLab. All share one page."""

import re

import pytest
from playwright.sync_api import expect

import workbench
from tests import needs
from tests.faults import FAULTS, OUT, Q, S, expert
from tests.hub import serving
from tests.models import edited
from tests.views.conftest import LAPTOP, watched_page
from tests.views.lab_server import run_first_cell, running_lab

pytestmark = pytest.mark.slow

FIELDS = {
    "BF16 reference": "",
    "Engines": "rules",
    "Tokens": "64",
    "Device": "",
    "GPU": "",
    "Launch line": "",
    "Server": "",
}


class Screen:
    def __init__(self, board, root, fp8, bf16):
        self.board, self.root, self.fp8, self.bf16 = board, root, fp8, str(bf16)
        self.verdict, self.alert = board.locator(".verdict").first, board.get_by_role("alert")
        self.shown, self.inspected = board.locator(".widget-tab-contents > :visible"), board.locator(".inspected")

    def field(self, label):
        return self.board.get_by_label(label, exact=True)

    def press(self, name):
        self.board.get_by_role("button", name=name, exact=True).click()

    def tab(self, name):
        self.board.get_by_role("tab", name=name).click()
        return self.shown

    def enter(self, model, **fields):
        for label, value in (FIELDS | {"Model": str(model)} | fields).items():
            self.field(label).fill(value)
        self.field("Model").press("Enter")

    def open(self, plant, reference=True, **fields):
        """By a path relative to where `lab` was started."""
        name = f"models/{len(list(self.root.glob('models/*')))}"
        edited(self.fp8, self.root / name, FAULTS[plant].plant if isinstance(plant, str) else plant)
        self.enter(name, **{"BF16 reference": self.bf16 * reference} | fields)
        expect(self.verdict).to_contain_text(name)
        self.settle()

    def settle(self):
        expect(self.verdict).not_to_contain_text("headers only")
        expect(self.board.locator("progress")).to_have_count(0)

    def inspect(self, layer, tensor, number=None):
        self.tab("Inspector")
        self.field("Layer").select_option(label=str(layer))
        self.field("Tensor").select_option(label=tensor)
        if number is not None:
            self.field("Expert").fill(str(number))
        self.press("Inspect")

    def click_point(self, plot, trace, point):
        marker = self.shown.get_by_label(plot).locator(".scatterlayer .trace:has(.point)").nth(trace).locator(".point")
        marker.nth(point).scroll_into_view_if_needed()
        marker.nth(point).hover(force=True)
        marker.nth(point).click(force=True)


@pytest.fixture(scope="module")
def screen(browser, tmp_path_factory, demo_fp8, demo_bf16, broken):
    root = tmp_path_factory.mktemp("screens")
    with (
        serving(broken) as hub,
        running_lab(root, HF_ENDPOINT=hub.endpoint, HF_HUB_CACHE=str(root / "hub"), HF_TOKEN="") as lab,
        watched_page(browser) as page,
    ):
        opened = Screen(run_first_cell(page, lab), root, demo_fp8, demo_bf16)
        expect(opened.board).to_contain_text("The Fixes tab has a repair")
        expect(opened.board.locator("input:visible").first).to_have_accessible_name("Model")
        expect(opened.field("Tokens")).to_be_hidden()
        opened.press("More options")
        yield opened


def healthy(tensors, config):
    pass


def invert_one(tensors, _):
    tensors[expert(3, "up") + S] = 1 / tensors[expert(3, "up") + S]


def test_with_no_reference_nothing_is_compared_with_itself(screen):
    screen.open(invert_one, reference=False)
    expect(screen.verdict).to_contain_text("undecided")
    expect(screen.verdict.locator("summary")).to_contain_text("the weights against the BF16 original")
    layers = screen.tab("Layers")
    expect(layers).to_contain_text("not compared")
    expect(layers).not_to_contain_text(re.compile("KL from|Worst weight|Weight error|expected band"))
    screen.inspect(1, "an expert's up projection", 3)
    expect(screen.inspected).to_contain_text(f"{expert(3, 'up')} ! warning")
    screen.inspect(0, "self_attn.q_proj")
    expect(screen.inspected).to_contain_text("q_proj not compared")
    expect(screen.shown.get_by_label("Block scales")).to_have_count(1)
    expect(screen.shown).not_to_contain_text(re.compile("its error is|Block errors"))


def test_a_module_that_is_blamed_for_its_input_scale_is_not_ok(screen):
    screen.open("input_scale_too_small")
    screen.tab("Findings").get_by_role("button", name="layer 1 · self_attn.o_proj").click()
    expect(screen.inspected).to_contain_text(f"{OUT} ✕ error")
    expect(screen.shown).to_contain_text("activation-clipping")


def test_a_nan_router_has_undefined_routing_and_scales_that_never_loaded(screen):
    screen.open("list_hidden")
    routing = screen.tab("Layers").get_by_label("Routing change").first
    expect(routing.locator(".y2tick")).to_have_text("undefined")
    expect(routing.locator(".xy .point")).to_have_count(0)
    screen.inspect(0, "mlp.gate")
    expect(screen.shown).to_contain_text("Its scales were never loaded")


def test_results_that_no_longer_match_their_controls_are_marked_or_cleared(screen):
    screen.open("list_hidden")
    fixes, stale = screen.tab("Fixes"), screen.board.locator(".stale-note:visible")
    screen.press("Apply and measure")
    expect(screen.verdict).to_contain_text("Fixed 1 error")
    screen.settle()
    screen.field("Prompt").fill("What is the capital of Italy?")
    screen.press("Ask")
    expect(fixes.locator("[data-speaker]")).to_have_count(3)
    screen.field("New folder").first.fill("written")
    screen.press("Export checkpoint")
    expect(fixes).to_contain_text(re.compile(r"Wrote \S*/written\."))
    screen.field("New folder").first.fill("written")
    screen.press("Export checkpoint")
    expect(screen.alert).to_contain_text("already exists")
    expect(fixes).not_to_contain_text("Wrote")

    sync = screen.tab("Sync")
    screen.field("Sender").select_option(label="workbench")
    screen.press("Check sync")
    expect(sync.locator(".verdict")).to_contain_text(re.compile("sender workbench.*with 1 fix in memory", re.S))
    screen.field("Sender").select_option(label="slime")
    expect(stale).to_contain_text("Check sync")
    screen.field("Trainer's BF16 checkpoint").fill("no where")
    screen.press("Check sync")
    expect(screen.alert).to_contain_text("no such folder")
    expect(sync.locator(".verdict")).to_have_count(0)

    screen.tab("Fixes")
    screen.press("Undo")
    expect(fixes.locator("[data-speaker]")).to_have_count(2)
    expect(fixes).to_contain_text("Italy")
    screen.field("Prompt").fill("Another")
    expect(stale).to_contain_text("Ask")
    screen.field("GPU").fill("a100")
    expect(stale.first).to_contain_text("Diagnose")


def test_every_bad_layer_is_marked_and_a_spike_opens_its_own_tensor(screen):
    def plant(tensors, _):
        tensors["model.layers.0.input_layernorm.weight"] *= 1.5
        tensors[Q + S][1, 0] *= 1.25
        tensors[expert(6, "down") + S] *= 1.1
        tensors["model.layers.2.mlp.experts.4.up_proj" + S] **= -1

    screen.open(plant)
    layers = screen.tab("Layers")
    expect(layers.get_by_label("Worst weight")).to_contain_text("bad layers: 0-2")
    expect(layers.get_by_label("Isolated error", exact=True)).to_contain_text("worst expert")
    colours = layers.get_by_label("Output error")
    expect(colours.locator(".colorbar")).to_contain_text(re.compile("1%.*10%.*100%.*≥ 10×"))
    expect(colours).to_contain_text("named by an error")
    assert not re.search(r"\d{5}(\.\d)?%", layers.inner_text())
    for layer, name in enumerate(("model.layers.0.input_layernorm", Q, "model.layers.2.mlp.experts.4.up_proj")):
        screen.tab("Layers")
        screen.click_point("Worst weight", 0, layer)
        expect(screen.inspected).to_contain_text(f"{name} ✕ error")
    screen.inspect(1, "self_attn.q_proj")
    expect(screen.shown).to_contain_text("The worst block is row 1, column 0 (from output 128")


def test_a_finding_links_to_its_layer_expert_and_block(screen):
    screen.open(lambda tensors, _: tensors[expert(6, "down") + S][1, 0].mul_(1.5))
    screen.tab("Findings").get_by_role("button", name="layer 1 · expert 6 · down · block 1, 0").click()
    expect(screen.inspected).to_contain_text(expert(6, "down"))
    expect(screen.shown.get_by_label("Block errors")).to_contain_text("worst block")


def test_what_cannot_be_shown_says_why(screen):
    screen.open("expert_lost")
    expect(screen.tab("Layers")).to_contain_text(re.compile("Layer outputs and KL: .* cannot be run"))
    screen.open(healthy, Tokens="2")
    expect(screen.verdict).to_have_attribute("data-verdict", "undecided")
    loads = screen.tab("Layers")
    screen.press("Load")
    unused = loads.get_by_label("Load", exact=True).evaluate(
        "async p => { while (!p.data) await new Promise(requestAnimationFrame); return p.data[0].text[1].indexOf('0') }"
    )
    screen.inspect(1, "an expert's up projection", unused)
    expect(screen.shown).to_contain_text("No token was routed to this expert")
    expect(screen.shown).not_to_contain_text("Worst tokens")
    screen.inspect(1, "an expert's up projection", 99)
    expect(screen.alert).to_contain_text("There is no expert 99")
    expect(screen.inspected).to_have_count(0)


@pytest.mark.parametrize("typed", ["0", "-5", ""])
def test_a_wrong_number_of_tokens_is_refused(screen, typed):
    screen.enter(screen.fp8, Tokens=typed)
    expect(screen.alert).to_contain_text(f"Tokens must be a whole number from 1 on, not {typed!r}")


@pytest.mark.parametrize(("label", "wrong"), [("Device", "abacus"), ("BF16 reference", "no where")])
def test_measure_takes_what_was_corrected(screen, label, wrong):
    screen.enter(screen.fp8, **{label: wrong})
    expect(screen.alert).to_contain_text(wrong)
    screen.field(label).fill("")
    screen.press("Measure")
    expect(screen.verdict).to_contain_text("outputs on 64 tokens")
    screen.settle()


def test_a_launch_line_counts_and_loses_its_key_and_a_cell_opens_its_findings(screen):
    screen.open(healthy, GPU="a100", **{"Launch line": "vllm serve x \\\n --api-key sk-secret --kv-cache-dtype fp8"})
    expect(screen.verdict).to_contain_text("A100, KV cache fp8")
    expect(screen.field("Launch line")).not_to_have_value(re.compile("secret"))
    cells = screen.tab("Deployments")
    screen.press("Try them all")
    screen.press("H100, TP 2")
    expect(cells.locator(".verdict")).to_contain_text("H100, TP 2")
    expect(cells).to_contain_text("block-vs-tp")


def test_a_diff_marks_what_changed(screen):
    screen.open("scales_doubled", reference=False)
    diff = screen.tab("Diff")
    screen.field("Old checkpoint").fill(str(screen.fp8))
    screen.press("Compare")
    expect(diff.locator("button.cell[data-status=changed]")).to_have_attribute("title", f"{expert(4, 'down')}: changed")
    expect(diff).to_contain_text("KL from the old one")


def test_a_point_of_the_curve_applies_its_plan_in_place_of_the_last(screen):
    screen.open(healthy, Tokens="512")
    plan = screen.tab("Plan")
    screen.press("Make a plan")
    screen.click_point("Mixed precision", 0, -1)
    expect(screen.board).to_contain_text("The fixes are in memory only")
    screen.press("Apply all attention in BF16")
    expect(plan.locator(".links .badge")).to_have_text("✓ applied: all attention in BF16")
    expect(plan.locator(".plot .annotation")).to_have_text("applied")
    expect(screen.tab("Fixes").locator(".finding[data-tone=ok]")).to_have_text(re.compile("Keep 12 modules in BF16"))
    screen.settle()


def test_a_narrow_page_needs_no_sideways_scrolling_and_enter_writes(screen):
    page = screen.board.page
    page.set_viewport_size({"width": 900, "height": 600})
    screen.open("list_hidden", reference=False)
    edge = page.locator(".jp-WindowedPanel-outer").bounding_box()
    screen.tab("Deployments")
    screen.press("Try them all")
    names = "Diagnose", "More options", "H100, TP 8, EP"
    for one in (*(screen.board.get_by_role("button", name=n) for n in names), *screen.board.get_by_role("tab").all()):
        assert (box := one.bounding_box())["x"] + box["width"] <= edge["x"] + edge["width"], one

    screen.tab("Fixes")
    screen.press("Apply and measure")
    expect(screen.verdict).to_contain_text("Cleared 1 error")
    screen.settle()
    for tab, folder in (("Fixes", "entered"), ("Report", "reported")):
        field = screen.tab(tab).get_by_label("New folder")
        field.fill(folder)
        field.press("Enter")
        expect(screen.shown).to_contain_text(re.compile(rf"Wrote .*/{folder}\."))
        screen.settle()

    field.fill("reported")
    field.press("Enter")
    expect(screen.alert).to_contain_text("already exists")
    covered = screen.alert.evaluate(
        """alert => {
          const tab = [...alert.closest(".fp8-dashboard").querySelectorAll("[role=tab]")][1];
          const page = alert.closest(".jp-WindowedPanel-outer");
          tab.scrollIntoView({block: "start"});
          page.scrollTop += tab.getBoundingClientRect().top - alert.getBoundingClientRect().top;
          const {x, y, width, height} = tab.getBoundingClientRect();
          return alert.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )
    assert covered
    page.set_viewport_size(LAPTOP)


def test_a_hub_id_gives_a_verdict_before_any_download(screen):
    screen.enter("org/model")
    expect(screen.verdict).to_contain_text("3 routers are stored as BF16")
    expect(screen.board.get_by_role("button", name="Download and measure")).to_be_visible()
    assert not list((screen.root / "hub").rglob("*.safetensors"))
    screen.press("Download and measure")
    screen.settle()
    expect(screen.tab("Layers")).to_contain_text("first NaN: layer 0")


def test_the_real_vllm_can_be_cancelled_and_stands_beside_another_engine(screen, broken):
    needs.vllm()
    screen.enter(broken, Engines=f"{needs.NEWEST_VLLM}, transformers")
    expect(screen.board.locator(".working")).to_contain_text("vLLM")
    screen.press("Cancel")
    expect(screen.board).to_contain_text("Cancelled.")
    expect(screen.verdict).to_contain_text("predicted")
    box = screen.tab("Findings").get_by_label("Filter the map")
    box.fill("router")
    screen.press("Measure")
    box.focus()
    expect(screen.verdict).to_contain_text(f"vLLM {needs.NEWEST_VLLM}, observed")
    expect(box).to_have_value("router")
    expect(box).to_be_focused()
    lines = screen.tab("Findings").locator(".line.under")
    expect(lines).to_contain_text(["vLLM", "transformers"])
    assert lines.evaluate_all("all => all.map(line => line.querySelector('.cell').dataset.sign)") == ["8", "16"]
    screen.settle()


def test_a_server_is_shown_token_by_token(screen):
    from tests.engines.mock_server import mocked
    from tests.engines.test_forward import TRITON

    with mocked(screen.fp8) as server:
        server.alternatives = True
        screen.open(healthy, Server=server.url, Tokens="32", GPU="h100", **{"Launch line": TRITON})
    expect(screen.tab("Findings")).to_contain_text("computes this checkpoint")
    expect(screen.shown.get_by_label("The server, token by token").locator(".point").nth(60)).to_be_attached()


def test_typing_in_a_tall_maps_filter_keeps_the_box_in_sight(screen):
    model = needs.sparse_checkpoint("deepseek-ai--DeepSeek-V3.2", screen.root / "deepseek")
    (screen.root / "deepseek.json").write_text(workbench.audit(model, engine="rules").to_json())
    screen.board.page.set_viewport_size({"width": 1280, "height": 800})
    screen.enter("deepseek.json")
    expect(screen.board).to_contain_text("This is a saved result")
    box = screen.tab("Findings").get_by_label("Filter the map")
    box.click()
    for key in "model.layers.6":
        box.page.keyboard.type(key)
        top, bar = box.bounding_box()["y"], screen.board.locator(".fp8-news").bounding_box()
        assert bar["y"] + bar["height"] <= top < 750, key


def test_running_the_cell_again_stops_the_old_work(screen):
    """The last here, since it starts the page afresh."""
    page = screen.board.page

    def run_below(code):
        page.locator(".jp-Notebook-footer").click()
        page.locator(".jp-Cell.jp-mod-active .cm-content").fill(code)
        page.keyboard.press("Control+Enter")
        return page.locator(".jp-Cell.jp-mod-active .jp-OutputArea")

    endless = "lambda progress: [(progress('Endless', 0, 0), time.sleep(0.05)) for _ in range(10**4)]"
    started = run_below(f"import time; old = dashboard._worker; old.submit('Endless', {endless}); old.busy")
    expect(started).to_contain_text("True")
    expect(run_below("old.cancelled")).to_contain_text("False")
    page.locator(".jp-Cell").first.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    expect(screen.board).to_contain_text("The Fixes tab has a repair")
    expect(run_below("old.cancelled, old.busy")).to_contain_text("(True, False)")
