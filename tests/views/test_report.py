"""The HTML report, as a browser with no network draws it."""

from dataclasses import replace

import numpy as np
import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

import workbench
from tests.checkpoint.listings import fp8_moe
from tests.needs import sparse_checkpoint
from tests.views.hostile import KEYWORDS, MARKUP, with_markup
from workbench.checkpoint.names import PROJECTIONS
from workbench.measure.records import ExpertMetrics
from workbench.result import Generation
from workbench.views.templating import fragment


@pytest.fixture
def show(page, tmp_path):
    """Opens a result's report offline. Asking for anything but the file itself fails the test."""
    asked = []
    page.context.set_offline(True)
    page.on("request", lambda request: request.url.startswith(("data:", "blob:")) or asked.append(request.url))
    path = tmp_path / "report.html"

    def open_report(result):
        path.write_text(result.to_html(quote_prompts=True), "utf-8")
        page.goto(path.as_uri())
        for plot in page.locator(".plot:visible").all():
            expect(plot.locator(".xtitle")).to_be_attached()
        return path

    yield open_report
    assert set(asked) == {path.as_uri()}


def test_the_report_draws_offline_with_every_part(show, page, mended):
    show(mended)
    expect(page.locator("h3:visible")).to_contain_text(
        ["Findings", "Module map", "Fixes", "Layers", "Experts", "What was and was not checked", "Reproduce"]
    )
    cumulative = page.get_by_label("Cumulative error")
    expect(cumulative.locator(".legendtext")).to_have_text(["expected band", "before", "after"])
    expect(cumulative).to_contain_text("NaN before")
    expect(page.locator("main")).to_contain_text(f"torch {mended.versions['torch']}")
    expect(page.locator("pre").first).to_contain_text("fp8-workbench fix")
    page.get_by_role("button", name="Load", exact=True).click()
    expect(page.get_by_label("Load", exact=True).locator(".hm image")).to_have_count(2)
    tools = page.locator(".modebar-btn").evaluate_all("all => all.map(one => one.dataset.title)")
    assert tools and not any(word in tool.lower() for tool in tools for word in ("cloud", "share"))


def test_the_map_follows_a_finding_switches_column_and_filters(show, page, broken):
    show(workbench.audit(broken, engine="rules"))
    router, details = page.get_by_title("model.layers.0.mlp.gate:"), page.locator(".module-details > :visible")
    page.get_by_title("model.layers.2.self_attn.q_proj:").click()
    expect(details).to_contain_text("model.layers.2.self_attn.q_proj.weight_scale_inv")

    signs = []
    for column in ("Intent", "Stored", "Engine", "Disagreement"):
        page.get_by_role("button", name=column, exact=True).click()
        signs.append(router.evaluate("cell => getComputedStyle(cell, '::after').content").strip('"'))
    assert signs == ["16", "16", "8", "✕"]

    page.get_by_label("Filter the map").fill("expert")
    expect(page.locator("button.cell:visible")).to_have_count(9)
    page.get_by_label("Filter the map").fill("nothing like it")
    expect(page.get_by_text("No module matches")).to_be_visible()
    page.get_by_text("Show on the map").click()
    expect(router).to_be_focused()
    expect(details).to_contain_text("Named by unquantized-in-fp8-module")


@pytest.mark.parametrize("kept", [KEYWORDS, ()], ids=["names", "keywords too"])
def test_text_stays_text_in_the_page_and_its_plots(show, page, mended, kept):
    result = with_markup(replace(mended, generations=[Generation("asked", "said")]), kept)
    show(result)
    page.get_by_text("Error by part, and").click()
    expect(page.get_by_label("Isolated error by part").locator(".legendtext").first).to_contain_text("<img src=x")
    expect(page.locator(".tile .said")).to_contain_text(MARKUP[:60])
    assert page.evaluate("window.hacked") is None
    assert page.locator("main :is(img, a, u), main script:not([type='application/json'])").count() == 0

    panes = [fragment(name, result, True) for name in ("diagnosis", "measurements", "verdict", "sync", "diff", "plan")]
    panes += [fragment(name, result) for name in ("applied", "outcome", "generations", "coverage")]
    for html in (*panes, result._repr_html_()):
        assert not BeautifulSoup(html, "html.parser").select("img, a, u, script:not([type]), [onerror]")
        assert "\u202e" not in html


def test_a_header_audit_needs_no_plotting_library(broken):
    assert len(workbench.audit(broken, engine="rules").to_html()) < 100_000


def at_full_size(audit, measured):
    """Before and after, with figures for 48 layers of 512 experts: a listing has no values to measure."""
    random = np.random.default_rng(0)

    def errors():
        return random.uniform(0.02, 0.05, 512).round(5).tolist()

    def layer(index):
        by_part = {part: errors() for part in PROJECTIONS}
        experts = ExpertMetrics(random.integers(0, 200, 512).tolist(), errors(), errors(), by_part, by_part)
        return replace(measured.layers[0], index=index, experts=experts)

    before = replace(audit, layers=[layer(index) for index in range(48)], output=measured.output)
    return replace(before, before=before, fixes=measured.fixes)


def test_a_model_of_512_experts_has_a_legible_map_and_a_small_report(show, page, mended, tmp_path):
    model = sparse_checkpoint("Qwen--Qwen3-Next-80B-A3B-Instruct-FP8", tmp_path / "model")
    path = show(at_full_size(workbench.audit(model, engine="rules"), mended))
    assert path.stat().st_size < 8e6
    widths = page.locator("button.cell:visible").evaluate_all("all => all.map(one => one.offsetWidth)")
    assert len(widths) > 48 * 10 and min(widths) >= 12
    assert page.locator(".towers:visible").evaluate("map => map.scrollWidth <= map.clientWidth")
    page.locator("[title^='model.layers.47.mlp.experts.{0-511}.up_proj']:visible").click()
    expect(page.locator(".module-details > :visible")).to_contain_text("the first of 512 alike")


def test_experts_that_disagree_share_a_cell_with_the_faulty_one_first(show, page, tmp_path):
    listing = fp8_moe()
    listing.drop(r"layers\.1\.mlp\.experts\.2\.up_proj\.weight_scale")
    show(listing.audit(tmp_path / "model"))
    expect(page.locator("button.cell[data-status=error]")).to_have_count(1)
    names = page.locator(".module-details > :visible .head code")
    expect(names).to_contain_text(["layers.1.mlp.experts.2.up_proj", "layers.1.mlp.experts.{0"])


def test_any_name_that_is_printed_finds_its_row(show, page, tmp_path):
    model = sparse_checkpoint("Qwen--Qwen3-Next-80B-A3B-Instruct-FP8", tmp_path / "model")
    show(workbench.audit(model, engine="rules"))
    details, down = page.locator(".module-details > :visible"), "model.layers.17.mlp.experts.{0-511}.down_proj"
    for typed, found, count in (
        ("model.layers.17.mlp.experts.5.down_proj", down, 1),
        ("'layers.17.mlp.experts.w2_weight_scale_inv'", down, 1),
        ("`model.layers.{17,20-21}.mlp.experts.{0-3}.down_proj.weight`", down, 3),
        ("model.layers.17.mlp.experts.down_proj[5]", down, 1),
        ("language_model.model.layers.3.self_attn.qkv_proj.weight", "model.layers.3.self_attn.", 3),
        ("model.layers.9.mlp.experts.routed_experts.w13_weight", "model.layers.9.mlp.experts.", 2),
        ("model.layers.9.mlp.gate", "model.layers.9.mlp.gate", 1),
        ("experts.*.down_proj", "down_proj", 49),
        ("mtp.layers.0.mlp.gate", "mtp.layers.0.mlp.gate", 1),
        ("router agree", ".mlp.gate", 49),
    ):
        page.get_by_label("Filter the map").fill(typed)
        assert page.locator("button.cell:not(.dim):visible").count() == count, typed
        expect(details.locator(".head code").first).to_contain_text(found)
        expect(details).to_be_in_viewport()


def test_a_norm_that_a_finding_names_has_a_row(show, page, tmp_path):
    listing = fp8_moe()
    listing.drop(r"layers\.1\.input_layernorm")
    show(listing.audit(tmp_path / "model"))
    page.get_by_label("Filter the map").fill("model.layers.1.input_layernorm.weight")
    expect(page.locator("button.cell:not(.dim)")).to_have_attribute("data-status", "error")
    expect(page.locator(".module-details > :visible")).to_contain_text("Named by missing-tensor")
