"""A trace's result in each view. The engine is transformers, with two bugs planted."""

import json
import shutil
from dataclasses import replace

import ipywidgets
import pytest
import torch
from bs4 import BeautifulSoup
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

import workbench
from tests.views.board import Board
from tests.views.hostile import MARKUP, with_markup
from tests.views.traces import at_full_size
from workbench.errors import WorkbenchError
from workbench.jobs.command import COMMANDS
from workbench.measure.trace.records import TraceToken
from workbench.views.privacy import shareable
from workbench.views.templating import fragment
from workbench.views.terminal import show_result
from workbench.views.trace_grid import TraceGrid

pytestmark = pytest.mark.slow

ROUTER, PROJECTION = "model.layers.1.mlp.gate", "model.layers.2.self_attn.o_proj"


@pytest.fixture(scope="module")
def faulty(demo_bf16, tmp_path_factory):
    def lose_a_tile(module, inputs, output):
        output[..., ::9, 32:64] = 0

    engine = AutoModelForCausalLM.from_pretrained(demo_bf16, dtype=torch.bfloat16)
    engine.get_submodule(ROUTER).norm_topk_prob = False
    engine.get_submodule(PROJECTION).register_forward_hook(lose_a_tile)
    return workbench.trace(engine, tokens=64, save=tmp_path_factory.mktemp("trace") / "dump")


def parsed(html):
    return BeautifulSoup(html, "html.parser")


def statuses(grid, *step):
    return [cell and cell.status for cell in grid.lines[step]]


def with_tokens(result, texts, builtin=False):
    tokens = [replace(token, text=texts[at % len(texts)]) for at, token in enumerate(result.traced.tokens)]
    return replace(result, traced=replace(result.traced, tokens=tokens, builtin_prompts=builtin))


def test_each_step_has_one_cell_and_only_the_planted_ones_are_wrong(faulty):
    grid = TraceGrid(faulty)
    cells = [*(cell for line in grid.lines.values() for cell in line), *(cell for _, cell in grid.apart)]
    assert sorted(cell.number for cell in cells) == list(range(len(faulty.trace)))
    assert [name for name, _ in grid.apart] == ["model.embed_tokens", "model.norm", "lm_head", "sampler"]
    assert statuses(grid, "mlp.gate", "routing") == ["ok", "error", "ok"]
    assert statuses(grid, "mlp.gate", "router") == ["ok"] * 3
    assert [faulty.trace[grid.number_of(found)].module for found in faulty.errors] == [ROUTER, PROJECTION]
    assert faulty.table("trace").query("wrong")["module"].tolist() == [ROUTER, PROJECTION]


@pytest.mark.parametrize(
    ("error", "look"),
    [(0, "ok s0"), (0.4, "ok s1"), (1, "ok s2"), (1.01, "error s0"), (4, "error s1"), (None, "error s2")],
)
def test_the_colour_follows_error_over_limit(faulty, error, look):
    result = replace(faulty, trace=[replace(faulty.trace[2], error=error, limit=1)])
    assert " ".join(parsed(result.to_html()).select_one(".steps [data-step='0']")["class"]) == f"step {look}"


def test_layers_that_were_not_traced_do_not_look_passed(faulty, demo_bf16):
    part = workbench.trace(demo_bf16, dump=faulty.traced.saved, layers="0")
    assert part.ok and "Traced: 1 of 3 layers" in part.to_markdown()
    grid = TraceGrid(part)
    assert all(statuses(grid, *step) == ["ok", "unchecked", "unchecked"] for step in grid.lines)


def test_a_module_that_was_not_recorded_does_not_look_passed(demo_bf16):
    engine = AutoModelForCausalLM.from_pretrained(demo_bf16, dtype=torch.bfloat16)
    attention = engine.model.layers[1].self_attn
    hidden = attention.o_proj
    del attention.o_proj
    attention.o_proj = lambda x: hidden(x)  # no longer a module, so no hook sees it
    result = workbench.trace(engine, tokens=32)
    grid = TraceGrid(result)
    assert result.status == "undecided"
    assert statuses(grid, "self_attn.o_proj", "projection") == ["ok", "unchecked", "ok"]
    assert result.coverage.open_gaps[0].why in grid.lines["self_attn.o_proj", "projection"][1].title


def test_at_full_size_a_missing_step_differs_from_an_unchecked_one_and_the_views_stay_light(faulty, capsys):
    result = at_full_size(faulty)
    grid = TraceGrid(result)
    experts, dense = statuses(grid, "mlp.experts", "experts"), statuses(grid, "mlp.up_proj", "projection")
    assert [experts[at] for at in (0, 3, 17, 30, 40, 50)] == [None, "ok", "error", "ok", "unchecked", "unchecked"]
    assert [dense[at] for at in (0, 3, 30)] == ["ok", None, None]
    assert statuses(grid, "self_attn.o_proj", "projection")[29:32] == ["ok", "unchecked", "ok"]
    assert dict(grid.apart)["lm_head"].status == "unchecked"
    assert len(result.to_html()) < 1.6e6 and len(result._repr_html_()) < 250_000 and len(result.to_markdown()) < 5000
    show_result(result, verbose=True)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("model.layers")]
    assert len(rows) == 6 and "layers.17.mlp.experts" in rows[0] and "NaN" in rows[0]


def test_every_view_says_what_was_traced_and_has_no_section_of_a_checkpoints(faulty, capsys):
    launch = "vllm serve MODEL --kv-cache-dtype fp8"
    result = replace(faulty, traced=replace(faulty.traced, launch=launch, ranks=2, kv_cache="fp8", reproducer="repro"))
    show_result(result, verbose=True)
    pages = result.to_html(), result._repr_html_(), fragment("trace", result, True)
    for view in (capsys.readouterr().out, result.to_markdown(), *(parsed(page).get_text() for page in pages)):
        text = " ".join(view.split())
        said = f"transformers {faulty.engine.version}", "3 of 3 layers, 64 tokens", "KV cache fp8, 2 ranks", launch
        assert all(words in text for words in (*said, "repro", "Qwen3MoeTopKRouter", "2 of ", ROUTER, PROJECTION))
        assert not any(words in text for words in ("Module map", "Emulated", "Deployments", "Perplexity"))
    assert "```python\nworkbench.trace(" in result.to_markdown() and "<script" not in result._repr_html_()
    with pytest.raises(WorkbenchError, match="model card"):
        result.to_card()


def test_wrong_attention_names_the_engines_backend(faulty):
    rows = [replace(row, error=1) for row in faulty.trace if row.step in ("attention", "rope")]
    result = replace(faulty, trace=rows, traced=replace(faulty.traced, kernels={"self_attn.attn": "Flash"}))
    assert "- Kernels: `self_attn` runs `Flash`\n" in result.to_markdown()


def test_a_trace_that_judged_nothing_draws_no_grid(faulty):
    result = replace(faulty, trace=[], findings=[])
    for page in (result.to_html(), result._repr_html_()):
        assert "0 of 3 layers" in page and not parsed(page).select(".step, .step-details")


def test_tokens_are_quoted_only_if_built_in_or_asked_for(faulty):
    private = with_tokens(faulty, ["QxQx"])
    for view in (private.to_html(), private.to_markdown(), private._repr_html_(), shareable(private).to_json()):
        assert "QxQx" not in view
    assert shareable(private).trace == private.trace and "not quoted" in private.to_html()
    assert "QxQx" in private.to_html(quote_prompts=True)
    assert "QxQx" in with_tokens(faulty, ["QxQx"], builtin=True).to_html()


def test_a_secret_that_is_spread_over_tokens_is_hidden_in_quoted_prompts(faulty):
    texts = ["key", " ", "hf_", "aB3aB3aB3", "aB3aB3aB3", " in ", "/home", "/bob", "/m"]
    tokens = [TraceToken(text, 1, at, False) for at, text in enumerate(texts)]
    shared = shareable(replace(faulty, traced=replace(faulty.traced, tokens=tokens)), quote_prompts=True)
    assert "".join(token.text for token in shared.traced.tokens) == "key ……… in ……/m"


def test_a_click_opens_the_tokens_offline_and_their_text_stays_text(faulty, page, tmp_path):
    def show(result):
        (tmp_path / "report.html").write_text(result.to_html(quote_prompts=True), "utf-8")
        page.goto((tmp_path / "report.html").as_uri())

    page.context.set_offline(True)
    show(faulty)
    details = page.locator(".step-details")
    expect(details.locator(".head")).to_contain_text(ROUTER)
    page.get_by_text("Show its tokens").last.click()
    expect(details.locator(".head")).to_contain_text(PROJECTION)
    prefill, decoded = details.locator(".columns > div").all()
    positions = prefill.locator("tr:has(.over) td:nth-child(2)").all_inner_texts()
    assert sorted(map(int, positions)) == list(range(0, 64, 9)) and prefill.locator(".bars i").count() == 64
    assert prefill.locator("tr:has(td:nth-child(2):text-is('9')) mark").text_content() == faulty.traced.tokens[9].text
    assert decoded.locator(".bars i.over").count() == sum(token.decoded for token in faulty.traced.tokens) > 0
    assert details.locator(".channels i.over").get_attribute("title").startswith("channels from 32:")
    page.get_by_title("model.layers.0.mlp.experts, experts").click()
    expect(details).to_contain_text("within its limit")
    assert details.locator(".over, .channels").count() == 0 < details.locator("mark").count()

    show(at_full_size(faulty))
    assert page.locator(".steps").evaluate("grid => grid.scrollWidth <= grid.clientWidth")
    page.locator(".steps tr:has-text('o_proj') td").nth(30).click()
    expect(details).to_contain_text("they were not recorded")
    page.get_by_title("model.layers.17.mlp.experts, experts").click()
    expect(details.locator("td.over").first).to_have_text("NaN")

    hostile = with_markup(faulty)
    show(hostile)
    expect(details.locator("mark").first).to_contain_text(MARKUP[:60])
    assert page.evaluate("window.hacked") is None
    assert page.locator("main :is(img, a, u), main script:not([type='application/json'])").count() == 0
    for html in (fragment("trace", hostile, True), hostile._repr_html_()):
        assert not parsed(html).select("img, a, u, script:not([type]), [onerror]")


@pytest.mark.parametrize("saved", [False, True], ids=["a result", "its file"])
def test_the_dashboard_opens_a_live_engines_trace_on_its_tab(faulty, tmp_path, saved):
    (path := tmp_path / "trace.json").write_text(faulty.to_json())
    board = Board(path if saved else faulty).settled()
    tabs = board.dashboard._tabs
    assert tabs.titles[tabs.selected_index] == "Trace" and len(board.page.select(".verdict")) == 1
    assert len(board.page.select(".steps .step.error")) == 2 and "Module map" not in board.text
    tabs.selected_index = 0
    board.dashboard._refresh()
    assert tabs.selected_index == 0


@pytest.fixture
def board(demo_bf16, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Board(demo_bf16).settled()


def test_the_tab_judges_a_dump_and_its_python_and_report_agree(board, faulty, tmp_path):
    assert "Enter either" in board.press(board.trace.check).page.find(role="alert").get_text()
    shutil.copytree(faulty.traced.saved, tmp_path / "dump")
    board.trace.dump.value, board.trace.layers.value = "dump", "1"
    (wrong,) = board.press(board.trace.check).page.select(".steps .step.error")
    assert wrong["title"].startswith(ROUTER)
    exec(board.python(board.trace), ran := {})
    assert [found.modules for found in ran["result"].errors] == [[ROUTER]]
    board.report.about.value = "the trace check"
    board.press(board.report.save)
    assert json.loads((tmp_path / "fp8-report/result.json").read_text())["command"] == "trace"
    board.trace.layers.value = "2"
    assert "out of date" in board.text


def test_the_tab_passes_on_a_launch_line_as_typed_and_keeps_its_key_off_the_page(board, faulty, monkeypatch):
    asked = []

    def run(job, **given):
        asked.append((given["launch"], job.options.engine_choices, job.options.tokens))
        return faulty

    monkeypatch.setattr(COMMANDS["trace"], "function", run)
    board.trace.launch.value = line = "vllm serve m -tp 2 --api-key sk-secret"
    board.trace.tokens.value = "100"
    board.press(board.trace.check)
    assert asked == [(line, ["auto"], 100)] and "launch='vllm serve" in board.python(board.trace)
    assert "sk-secret" not in str(ipywidgets.Widget.get_manager_state(widgets=board.widgets()))


def test_the_tab_refuses_fixes_that_are_only_in_memory(broken, faulty, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    board = Board(broken)
    board.press(board.fixes.apply).trace.dump.value = faulty.traced.saved
    assert "Export them" in board.press(board.trace.check).page.find(role="alert").get_text()
