import nbformat
import pytest
from nbclient import NotebookClient

from benchmarks.granite import HUGE_ACTIVATIONS
from tests import needs
from tests.views.lab_server import PATIENCE
from workbench.resources import shipped

pytestmark = pytest.mark.slow

NOTEBOOKS = {path.name[0]: path for path in sorted(shipped("notebooks").glob("*.ipynb"))}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Executes a notebook and then one more cell, and gives each code cell's text."""
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    (tmp_path / "work").mkdir()

    def execute(number, checks):
        notebook = nbformat.read(NOTEBOOKS[number], 4)
        notebook.cells.append(nbformat.v4.new_code_cell(checks))
        client = NotebookClient(notebook, timeout=4 * PATIENCE, startup_timeout=PATIENCE, store_widget_state=False)
        client.execute(cwd=tmp_path / "work")
        assert not list((tmp_path / "work").iterdir()), "a notebook left files in the user's folder"
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return "\n".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)

    return execute


def test_each_notebook_is_valid_holds_no_output_and_has_a_test_below():
    assert list(NOTEBOOKS) == ["1", "2", "3", "4", "5", "6"]  # the fifth needs vLLM: see tests/engines/test_live.py
    for path in NOTEBOOKS.values():
        notebook = nbformat.read(path, 4)
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") for cell in notebook.cells)


def test_the_first_notebook_opens_the_demo(run):
    assert "1 error: unquantized-in-fp8-module." in run("1", "print(dashboard.wait().verdict)")


def test_the_router_notebook_breaks_and_mends_the_model(run):
    said = run("2", "assert fixed.ok and not audit.ok")
    before, after = said.split("!!!!!!!!")
    assert "Paris" in before and "Paris" in after


def test_the_sync_notebook_fails_one_sender_and_passes_the_other(run):
    by_name, by_engine = [line for line in run("3", "").splitlines() if line.startswith("<sync of")]
    assert "1 error" in by_name and "No error" in by_engine


def test_the_trace_notebook_finds_each_planted_bug_and_nothing_else(run):
    checks = """
assert healthy.ok and [found.details["cause"] for found in first.errors] == ["routing-not-renormalised"]
assert [found.modules for found in both.errors] == [["model.layers.1.mlp.gate"], ["model.layers.2.self_attn.o_proj"]]
assert [found.modules for found in again.errors] == [found.modules for found in both.errors]
"""
    said = run("6", checks)
    assert "<Workbench" in said and "routing" in said


def test_the_granite_notebook_finds_the_huge_activations_and_exports_a_remedy(run):
    needs.granite()
    checks = f"""
assert set(huge.index) == {set(HUGE_ACTIVATIONS)} and huge.ratio.min() > 1000
assert all(result.ok for result in results.values()) and exported.ok
print(results[better].output.kl / first.output.kl)
"""
    assert 0 < float(run("4", checks).split()[-1]) < 1
