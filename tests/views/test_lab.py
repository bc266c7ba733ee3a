"""`fp8-workbench lab`, and the dashboard in a real JupyterLab."""

import json
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import expect

import workbench
from tests.views.lab_server import run_first_cell, running_lab
from workbench.views.lab import FIRST_NOTEBOOK, prepare_notebooks


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running


def first_cell(path):
    return "".join(
        next(cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code")["source"]
    )


def test_the_users_copy_of_a_notebook_is_never_overwritten(tmp_path):
    notebook = prepare_notebooks(None, None, tmp_path)
    assert notebook.name == FIRST_NOTEBOOK and len(list(tmp_path.glob("*.ipynb"))) == 6
    notebook.write_text("mine")
    assert prepare_notebooks(None, None, tmp_path).read_text() == "mine"


def test_a_model_gets_its_own_notebook_with_its_name_as_a_string(tmp_path, monkeypatch):
    name = 'it\'s "odd"\nprint(1) # REFERENCE = None'
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workbench, "Workbench", lambda *given: given, raising=False)
    notebook, ran = prepare_notebooks(name, "org/model", tmp_path / "notebooks"), {}
    exec(first_cell(notebook), ran)
    assert ran["dashboard"] == (str(tmp_path / name), "org/model")
    assert notebook == prepare_notebooks(name, "org/model", tmp_path / "notebooks")


def test_notebooks_are_not_copied_into_a_checkpoint(tmp_path):
    with pytest.raises(workbench.WorkbenchError, match="inside the checkpoint"):
        prepare_notebooks(str(tmp_path), None, tmp_path / "notebooks")
    assert not list(tmp_path.iterdir())


def test_jupyter_still_asks_for_its_token(lab):
    with pytest.raises(HTTPError, match="403"):
        build_opener(ProxyHandler({})).open(f"{lab.url}api/contents")


def test_a_notebook_saved_with_its_widget_state_holds_no_key(lab, page):
    board = run_first_cell(page, lab)
    expect(board).to_contain_text("The Fixes tab has a repair to try.")
    board.get_by_role("button", name="More options").click()
    typed = {"Launch line": "vllm serve m --api-key sk-secret", "Server": "me:sk-secret@127.0.0.1", "GPU": "A10"}
    for label, text in typed.items():
        board.get_by_label(label, exact=True).fill(text)
    expect(board).to_contain_text("This is for earlier settings")
    notebook = lab.started_in / "notebooks" / FIRST_NOTEBOOK
    original = notebook.read_text()
    with page.expect_response(lambda answer: answer.request.method == "PUT" and FIRST_NOTEBOOK in answer.url):
        page.locator("[data-command='docmanager:save']").first.click()
    saved = notebook.read_text()
    notebook.write_text(original)
    assert '"A10"' in saved and "sk-secret" not in saved

    board.get_by_label("Server", exact=True).press("Enter")
    expect(board.get_by_role("alert")).to_contain_text("A10")
    expect(board.get_by_label("Launch line")).to_have_value("vllm serve MODEL")


def test_the_demo_is_diagnosed_fixed_and_exported_by_clicking(lab, page):
    board = run_first_cell(page, lab)
    verdict = board.locator(".verdict").first

    def press(name):
        board.get_by_role("button", name=name, exact=True).click()

    def open_tab(name):
        board.get_by_role("tab", name=name).click()

    def said(who):
        return board.locator(f"[data-speaker={who}] .said")

    expect(verdict).to_contain_text("3 routers are stored as BF16")
    expect(board).to_contain_text("The Fixes tab has a repair to try.")

    board.get_by_title("model.layers.1.mlp.gate: error").click()
    details = board.locator(".module-details > :visible")
    expect(details).to_contain_text("model.layers.1.mlp.gate.weight")
    expect(details.locator("dd b")).to_have_text(["BF16", "BF16", "FP8"])
    expect(details).to_contain_text("modules_to_not_convert")
    press("Inspect")
    expect(board.locator(".inspected")).to_contain_text("model.layers.1.mlp.gate ✕ error")

    open_tab("Layers")
    expect(board.get_by_label("Cumulative error").first).to_contain_text("bad layers: 0-2")
    cells = board.get_by_label("Output error").locator(".nsewdrag")
    size = cells.bounding_box()
    cells.click(position={"x": size["width"] * 5.5 / 8, "y": size["height"] * 2.5 / 3})
    expect(board.locator(".inspected")).to_contain_text("model.layers.2.mlp.experts.5.")
    for title in ("Block scales", "Block errors"):
        expect(board.get_by_label(title).locator(".hm image")).to_be_visible()
    expect(board.get_by_text("Worst tokens")).to_be_visible()

    # The broken model never ends its answer, so this would run for a long time.
    open_tab("Fixes")
    expect(said("broken")).to_contain_text("!!!!")
    board.get_by_label("Most new tokens").fill("4096")
    press("Ask")
    expect(said("broken")).to_have_count(0)
    expect(said("reference")).to_contain_text("Paris")
    expect(board.locator("progress")).to_be_visible()
    press("Cancel")
    expect(board).to_contain_text("Cancelled.")
    expect(said("broken")).to_have_count(0)
    board.get_by_label("Most new tokens").fill("12")
    press("Ask")
    expect(said("broken")).to_have_text("!" * 12)

    press("Apply and measure")
    expect(said("fixed")).to_contain_text("Paris")
    expect(verdict).to_contain_text("Fixed 1 error.")
    expect(board.get_by_label("Cumulative error").last).to_contain_text("NaN before")
    press("Undo")
    expect(verdict).to_contain_text("unquantized-in-fp8-module")
    expect(said("fixed")).to_have_count(0)
    press("Apply and measure")
    expect(said("fixed")).to_contain_text("Paris")

    press("Export checkpoint")
    expect(board).to_contain_text(f"Wrote {lab.started_in / 'fp8-fixed'}.")
    assert workbench.audit(lab.started_in / "fp8-fixed", engine="rules").ok

    open_tab("Report")
    press("Save report")
    expect(board).to_contain_text("Wrote report.html")
    with page.expect_download() as download:
        press("Download HTML")
    report = (lab.started_in / "fp8-report/report.html").read_text()
    assert "Fixed 1 error." in report and download.value.path().read_text() == report

    board.get_by_label("Model", exact=True).fill("<b>nowhere</b>")
    press("Diagnose")
    expect(board.get_by_role("alert")).to_contain_text("'<b>nowhere</b>': no such folder")
