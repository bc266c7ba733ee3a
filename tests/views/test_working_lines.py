"""What a cell of the matrix says, and the lines that are offered in place of a refused one."""

from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

import workbench
from tests import needs
from tests.checkpoint.listings import fp8_moe
from tests.engines import tiny
from workbench.engines import read_launch
from workbench.engines.deployment import Deployment
from workbench.engines.gpus import GPUS
from workbench.engines.load_report import Refusal, TpMisalignment
from workbench.engines.vllm.engine import Vllm
from workbench.views.terminal import show_result

pytestmark = pytest.mark.slow


def panes(result):
    found = BeautifulSoup(result.to_html(), "html.parser").select(".deployments .pane")
    return [" ".join(pane.get_text().split()) for pane in found]


def test_weights_that_do_not_fit_lead_to_a_line_that_does(page, tmp_path):
    model = needs.sparse_checkpoint("zai-org--GLM-4.5-FP8", tmp_path / "glm")
    result = workbench.matrix(model, gpu=["h100", "l40s"], tp=[1], engine="rules")
    assert [cell.working_on.split(" with ")[0] for cell in result.matrix] == ["8 × H100", "16 × L40S"]
    for cell in result.matrix:
        again = workbench.audit(model, engine="rules", gpu=cell.gpu, launch=cell.working_launch)
        assert again.ok and again.deployment.weight_bytes < 0.8 * GPUS[cell.gpu].memory
    (found,) = workbench.audit(model, engine="rules", gpu="h100", launch=result.matrix[0].launch).errors
    assert (found.code, found.details["launch"]) == ("out-of-memory", result.matrix[0].working_launch)

    (tmp_path / "report.html").write_text(replace(result, modules=[]).to_html(), "utf-8")
    page.goto((tmp_path / "report.html").as_uri())
    page.get_by_role("button", name="H100, TP 1").click()
    pane = page.locator(".deployments .pane:visible")
    expect(pane.locator("pre, code")).to_contain_text(["--tensor-parallel-size 8", "vllm serve"])
    expect(pane.locator("> div")).to_contain_text(["starts and fits, on 8 × H100", "do not fit", "The line that fails"])


@pytest.mark.parametrize("launch", [None, "--moe-backend flashinfer_trtllm"])
def test_every_refused_cell_has_a_line_that_an_audit_calls_sound(launch):
    model = tiny.quantized("qwen3_moe")
    result = workbench.matrix(model, engine="rules", launch=launch, tp=[1, 4, 8, 32])
    broken = [cell for cell in result.matrix if cell.status == "broken"]
    assert broken and all(cell.working_on.split()[2] == cell.gpu.upper() for cell in broken)
    for gpu, line in {(cell.gpu, cell.working_launch) for cell in broken}:
        assert line and workbench.audit(model, engine="rules", gpu=gpu, launch=line).ok, (gpu, line)


def test_the_terminal_and_the_summary_have_the_lines(capsys):
    result = workbench.matrix(tiny.quantized("qwen3_moe"), engine="rules", gpu="h100", tp=[3])
    show_result(result)
    assert "works on" in capsys.readouterr().out and f"`{result.matrix[0].working_launch}`" in result.to_markdown()


def test_no_line_is_offered_that_was_not_seen_to_work(broken):
    unmendable = workbench.matrix(broken, engine="rules", gpu="h100", tp=[1])
    unfollowed = workbench.matrix(
        tiny.quantized("qwen3_moe"), engine="rules", gpu="h100", tp=[3], launch="--enable-lora"
    )
    for result, why in ((unmendable, "Fix the checkpoint first"), (unfollowed, "not everything could be checked")):
        assert not any(cell.working_launch for cell in result.matrix) and why in panes(result)[0]


def test_a_card_that_cannot_start_it_gets_another_cards_line(monkeypatch):
    def load(engine, *given):
        refusals = (Refusal("No kernel.", of_deployment=True),) if engine.deployment.gpu.name == "a100" else ()
        return replace(usual(engine, *given), refusals=refusals)

    usual = Vllm.load
    monkeypatch.setattr(Vllm, "load", load)
    old, new = workbench.matrix(tiny.quantized("qwen3_moe"), engine="rules", gpu=["a100", "h100"], tp=[1]).matrix
    assert old.working_launch == new.launch and old.working_on.startswith("1 × H100")


def test_a_line_never_has_more_stages_than_layers(demo_fp8, monkeypatch):
    for launch in ("-tp 8", "-tp 4 -pp 8"):
        line = workbench.audit(demo_fp8, engine="rules", launch=launch).errors[0].details["launch"]
        assert read_launch(line)[1].get("pp", 1) <= 3 and workbench.audit(demo_fp8, engine="rules", launch=line).ok
    *_, safer = Deployment("vllm", None, tp=8).on_one_rank()
    assert (safer.pp, safer.within_layers(3).pp) == (8, 3)
    monkeypatch.setitem(GPUS, "h100", GPUS["h100"]._replace(memory=1 << 20))  # it would take 4 stages, of 3 layers
    (cell,) = workbench.matrix(demo_fp8, engine="rules", gpu="h100", tp=[1]).matrix
    assert "None of the lines" in cell.why_no_launch


def test_experts_are_never_said_to_run_on_a_linear_kernel(tmp_path):
    listing = fp8_moe()
    listing.unquantize(experts := listing.modules(r"\.experts\."))
    listing.ignore_list().extend(experts)
    for model in (tiny.quantized("qwen3"), listing.write(tmp_path)):
        result = workbench.matrix(model, engine="rules", gpu="h100", tp=[1])
        assert "Linears on" in panes(result)[0] and "Experts on" not in panes(result)[0]
        assert "experts'" not in result.to_markdown()
    (pane,) = panes(workbench.matrix(tiny.quantized("qwen3_moe"), engine="rules", gpu="h100", tp=[1]))
    assert "Experts on TRITON. Linears on" in pane


def test_a_reason_is_a_sentence_and_no_raw_exception(monkeypatch):
    raw, cut = "RuntimeError: start (1) + length (1) exceeds dimension size (1).", "model.layers.0.self_attn.o_proj"
    faults = {
        2: {"misalignments": (TpMisalignment((cut,), True, (1,), raw),)},
        4: {"refusals": (Refusal(raw, (f"{cut}.weight",), of_deployment=True),)},
    }
    usual = Vllm.load
    monkeypatch.setattr(
        Vllm, "load", lambda one, *given: replace(usual(one, *given), **faults.get(one.deployment.tp, {}))
    )
    two, four = workbench.matrix(tiny.quantized("qwen3"), engine="rules", gpu="h100", tp=[2, 4]).matrix
    assert two.reason == "At TP 2, `self_attn.o_proj` cannot be split into whole blocks."
    assert f"refuse it at `{cut}.weight`" in four.reason and "RuntimeError" not in four.reason
