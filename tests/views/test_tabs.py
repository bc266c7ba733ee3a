"""Diff, Plan, Deployments, Fixes, Report and the gap of rollouts, through their widgets."""

import json
import threading
from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench
from tests.faults import FAULTS
from tests.models import edited
from tests.rollouts import making
from tests.views.board import Board
from tests.views.lab_server import PATIENCE
from tests.views.test_dashboard import hold_next_comparison
from workbench.checkpoint.sources import open_checkpoint
from workbench.diagnosis.differences import changed_settings
from workbench.engines.vllm.launch import command_of
from workbench.engines.vllm.passing import passed_on
from workbench.jobs.command import COMMANDS
from workbench.measure.trace.records import TraceInfo
from workbench.result import TradeOff, new_result
from workbench.views.figures.trade_offs import trade_off_plot
from workbench.views.module_map import ModuleMap
from workbench.views.templating import fragment

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 32}
LONG = [f"model.layers.{layer}.mlp.gate" for layer in range(40)]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ([*LONG, "lm_head"], [*LONG[:38], "visual"], "gained `visual`, and lost `lm_head`, `model.layers.{38-39}.mlp."),
        (None, LONG, "gained `model.layers.{0-39}.mlp.gate`"),
        (LONG, LONG[::-1], "in another order"),
        (["full"] * 40, [*["full"] * 39, "sliding"], '"full", "sliding"]'),
        ("a" * 200 + "old", "a" * 200 + "new", 'aold" to …'),
        ([128, 128], [64, 64], "from [128, 128] to [64, 64]"),
    ],
)
def test_a_changed_setting_says_what_differs(demo_fp8, old, new, words):
    model = open_checkpoint(demo_fp8)
    (found,) = changed_settings(*(replace(model, config=model.config | {"entries": one}) for one in (old, new)))
    assert words in found.message


def test_the_map_marks_modules_whose_scheme_changed(demo_bf16):
    workbench.quantize(demo_bf16, "old")
    workbench.quantize(demo_bf16, "new", ignore="*.layers.1.self_attn.o_proj")
    result = workbench.diff("old", "new", **QUICK)
    page = BeautifulSoup(fragment("diff", result, True), "html.parser")
    (cell,) = page.select("button.cell[data-status=changed]")
    details = page.select_one(f"[data-of='{cell['data-cell']}']").get_text()
    assert "layers.1.self_attn.o_proj" in details and "agree" not in details
    assert "from FP8 block 128x128 to BF16" in page.get_text()


def test_a_change_in_how_inputs_are_rounded_is_a_change_of_scheme(demo_bf16, tmp_path):
    def weights_only(_, settings):
        for group in settings["config_groups"].values():
            group["input_activations"] = None

    workbench.quantize(demo_bf16, "old", scheme="channel")
    result = workbench.diff("old", edited(tmp_path / "old", tmp_path / "new", weights_only), **QUICK)
    (found,) = (one for one in result.findings if one.code == "scheme-changed" and one.modules)
    assert len(found.modules) == 84 and "how inputs are rounded" in found.message
    assert ModuleMap(result).cell_of("model.layers.0.self_attn.q_proj").status == "changed"


@pytest.fixture(scope="module")
def planned(demo_fp8, demo_bf16):
    board = Board(demo_fp8, demo_bf16, tokens=256)
    board.plan.extra.value = "200%"
    return board.press(board.plan.check)


def plan_of(board):
    return board.dashboard._state.stage.checks["plan"].result


def test_a_click_on_the_plan_waits_for_other_work_and_is_then_marked(planned):
    free, label = threading.Event(), plan_of(planned).trade_offs[-1].label
    planned.dashboard._worker.start("Other work", lambda _: free.wait(PATIENCE))
    for point in (1, len(plan_of(planned).trade_offs) - 1):
        planned.plan.pick({"plan": point})
    waiting = planned.text
    free.set()
    assert f"once the work in hand is done: {label}" in waiting and "applied:" not in waiting
    assert f"applied: {label}" in planned.settled().text and "Keep 84 modules" in planned.result.fixes[0].fix.title
    planned.plan.pick({"plan": 0})
    assert "applied:" not in planned.settled().text and not planned.result.fixes


def test_the_bars_are_the_paired_intervals_that_the_words_give(planned):
    result = plan_of(planned)
    first, *_, last = result.trade_offs
    plot = trade_off_plot(result)
    assert plot.figure["data"][0]["error_y"]["array"] == [point.kl_margin for point in result.trade_offs]
    assert last.kl_margin == 0 < first.kl_margin and "paired" in plot.caption
    assert f"by {first.kl - last.kl:.2g} ± {first.kl_margin:.2g}" in result.notes[0]
    assert ("within noise" in result.notes[0]) == (first.kl - last.kl <= first.kl_margin)
    assert "standard errors" not in planned.text


def test_a_point_at_zero_is_drawn_and_none_hides_another(planned):
    same = [TradeOff([], 10, 0.001, f"scheme {at}") for at in range(6)]
    curve = [TradeOff([], 0, 0.1), TradeOff([], 10, 0.001), TradeOff([], 20, 0.0)]
    drawn = trade_off_plot(replace(plan_of(planned), trade_offs=curve, alternatives=same)).figure
    (own, *others), axis = drawn["data"], drawn["layout"]["yaxis"]
    assert axis["type"] == "log" and 0 < own["y"][-1] == axis["tickvals"][axis["ticktext"].index("0")]
    markers = [(own["marker"]["symbol"], size) for size in own["marker"]["size"]]
    markers += [(one["marker"]["symbol"], one["marker"]["size"]) for one in others]
    assert len(set(markers)) == 9 and all(symbol.endswith("-open") for symbol, _ in markers)


def test_deployments_are_tried_while_the_weights_are_measured(demo_fp8, monkeypatch):
    reached = hold_next_comparison(monkeypatch)
    board = Board(demo_fp8)
    try:
        assert reached.wait(PATIENCE) and not board.deployments.check.disabled
        board.deployments.check.click()
        assert board.deployments.worker.wait(PATIENCE) and len(board.page.select("[data-deployment]")) == 42
        board.deployments.pick({"deployment": 1})
        assert board.deployments.worker.wait(PATIENCE) and "block-vs-tp" in board.text
        assert board.dashboard._worker.busy
    finally:
        board.start.cancel.click()
        board.settled()


@pytest.fixture(scope="module")
def half_mended(demo_fp8, demo_bf16, tmp_path_factory):
    def plant(*given):
        for name in ("scales_doubled", "gate_and_up_swapped"):
            FAULTS[name].plant(*given)

    board = Board(edited(demo_fp8, tmp_path_factory.mktemp("tabs") / "model", plant), demo_bf16, tokens=32).settled()
    for choice in board.fixes.choices:
        choice.tick.value = choice.applied.fix.action == "swap-gate-up"
    board.fixes.length.value = "3"
    return board.press(board.fixes.apply).press(board.fixes.ask)


def replayed(board):
    exec(board.python(board.report), ran := {})
    return ran["result"]


def substance(result):
    """All of the summary but the command, and the list of checks, which has the folder that was written."""
    return result.to_markdown(quote_prompts=True).partition("<details>")[0]


def test_the_report_tabs_python_gives_the_pages_report_after_fixes(half_mended):
    again = replayed(half_mended)
    assert again.before and again.generations and substance(again) == substance(half_mended.result)


@pytest.mark.parametrize("recorded", [False, True], ids=["no reference", "a recording"])
def test_so_it_does_without_the_references_weights(broken, demo_bf16, recorded):
    if recorded:
        workbench.record(demo_bf16, "reference.kl", tokens=32)
    board = Board(broken, "reference.kl" if recorded else None, tokens=32)
    shown, again = board.press(board.fixes.apply).result, replayed(board)
    assert (again.verdict, again.fixes, again.output) == (shown.verdict, shown.fixes, shown.output)
    assert (again.before.verdict, again.before.output) == (shown.before.verdict, shown.before.output)


def test_what_is_written_with_errors_left_is_never_marked_ok(half_mended):
    half_mended.press(half_mended.fixes.export).press(half_mended.report.save)
    for panel in (half_mended.fixes, half_mended.report):
        (badge,) = BeautifulSoup(panel._written.html, "html.parser").select(".badge")
        assert (badge["data-tone"], badge.get_text()) == ("error", "✕ broken")
    assert "1 error left" in half_mended.fixes._written.html


def test_the_trace_tabs_python_has_the_line_as_it_was_started(planned, monkeypatch):
    def run(job, launch, **given):
        started = passed_on(command_of(launch), {}).line
        return new_result("trace", "model", traced=TraceInfo(1, False, "bfloat16", "", started, {}, True))

    monkeypatch.setattr(COMMANDS["trace"], "function", run)
    planned.trace.launch.value = "vllm serve m --attention-backend TRITON_ATTN --api-key sk-secret"
    code = planned.press(planned.trace.check).python(planned.trace)
    assert "--attention-backend TRITON_ATTN" in code and "sk-secret" not in code


def test_the_gap_of_rollouts_is_explained_live_and_from_a_saved_result(demo_bf16, tmp_path):
    model, tokenizer = (kind.from_pretrained(demo_bf16) for kind in (AutoModelForCausalLM, AutoTokenizer))
    rows = making.sampled(making.as_engine(model), making.prompts(tokenizer, 8), 16, temperature=1.6)
    (tmp_path / "rollouts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    workbench.quantize(demo_bf16, "served", scheme="channel")
    board = Board("served", demo_bf16, tokens=16)
    tab = board.sync.mismatch
    assert "Enter the file of rollouts" in board.press(tab.check).page.find(role="alert").get_text()
    tab.rollouts.value = "rollouts.jsonl"
    assert "rollout-mismatch" in board.press(tab.check).text and not board.page.find(role="alert")
    tab.temperature.value = "1.6"
    assert "out of date" in board.text and "rollout-mismatch" not in board.press(tab.check).text
    assert "temperature=1.6" in board.python(tab)

    board.report.about.value = "the mismatch check"
    board.press(board.report.save)
    report = BeautifulSoup((tmp_path / "fp8-report/report.html").read_text(), "html.parser")
    assert all(section.get_text().strip() for section in report.select("section"))
    saved = Board("fp8-report/result.json").settled()
    tabs = saved.dashboard._tabs
    assert tabs.titles[tabs.selected_index] == "Sync" and len(saved.page.select(".verdict")) == 1
    for page in (board.page, saved.page, report):
        assert page.select("[aria-label='The parts of k3']") and page.select("[aria-label=Drift]")
