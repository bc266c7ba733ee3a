"""The README and the pages that lead a new user: their openings, their links and their commands."""

import math
import re
import shlex

import pytest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import workbench
from tests.engines.mock_server import mocked
from tests.faults import FAULTS, LAYER, W
from tests.models import edited
from tests.needs import ROOT
from workbench.cli import app
from workbench.jobs.command import COMMANDS

PAGES = sorted((ROOT / "docs").glob("*.md"))
GUIDE = ROOT / "docs/my-model-is-wrong.md"


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return [line for block in blocks for line in block.splitlines() if line.startswith("fp8-workbench ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_opens_with_a_task_and_one_command(page):
    task, language, block = re.match(r"# .*?\n\n(.*?)```(\w*)\n(.*?)```", page.read_text(), re.DOTALL).groups()
    assert 0 < len(task.split()) <= 60 and not re.search(r"(?m)^[#|]", task)
    assert language == "python" or len(block.splitlines()) == 1
    assert f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (*PAGES, *ROOT.glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], page.name


@pytest.mark.slow
def test_the_guide_and_the_readme_lead_to_a_fixed_model_and_a_reproducer(demo_fp8, demo_bf16, tmp_path, monkeypatch):
    """A mock stands for the server, and a saved trace for the engine that `--launch` starts."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-bf16").symlink_to(demo_bf16)
    (tmp_path / "my-old").symlink_to(demo_fp8)
    edited(demo_fp8, tmp_path / "my-fp8", FAULTS["list_hidden"].plant)
    norm = f"{LAYER}.input_layernorm"
    wrong = edited(demo_fp8, tmp_path / "wrong", lambda tensors, _: tensors[norm + W].fill_(math.nan))
    engine = AutoModelForCausalLM.from_pretrained(demo_bf16)
    engine.get_submodule(norm).weight.data.fill_(math.nan)
    workbench.trace(engine, tokens=32, layers="1", save="dump")

    answers = []
    with mocked(wrong) as server:
        for line in dict.fromkeys((*commands(GUIDE), *commands(ROOT / "README.md"))):
            line = re.sub('--launch ".*"', "--dump dump", line.replace("http://localhost:8000", server.url))
            _, name, *words = shlex.split(line)
            words += ["--tokens", "160" if name == "plan" else "32"] if "tokens" in COMMANDS[name].flags else []
            done = CliRunner().invoke(app, [name, *words, "--engine", "rules"], catch_exceptions=False)
            answers.append(" ".join(done.stdout.split()[:3]))
    assert answers == [
        "broken: audit my-fp8",
        "broken: compare my-fp8",
        "sound: fix my-fp8",
        "sound: matrix my-fixed",
        "broken: compare my-fixed",
        "broken: trace my-fixed",
        "broken: diff my-fp8",
        "sound: plan my-fixed",
        "sound: sync my-fixed",
        "sound: compare my-fixed",
    ]
    assert norm in (tmp_path / "bug/README.md").read_text() and "95% interval" in (tmp_path / "card.md").read_text()
