import json
import subprocess
import sys

import pytest

import workbench
from tests import needs
from tests.faults import FAULTS
from tests.models import edited, problems, tensors_of

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 1024, "device": "cpu"}


def size_of(folder):
    return sum(tensor.nbytes for tensor in tensors_of(folder).values())


@pytest.fixture(scope="module")
def planned(demo_fp8, demo_bf16, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    options = "--extra 20% --out out --plan plan.json --ignore-list ignore.json --json result.json --html plan.html"
    command = [sys.executable, "-m", "workbench", "plan", demo_fp8, "--reference", demo_bf16, *options.split()]
    subprocess.run([*command, "--engine", "rules", "--tokens", "1024"], cwd=folder, check=True)
    return folder, workbench.load_result(folder / "result.json")


def test_the_plan_keeps_to_its_budget_and_lowers_kl(planned, demo_fp8, demo_bf16):
    folder, result = planned
    first, *_, last = result.trade_offs
    assert size_of(folder / "out") - size_of(demo_fp8) == last.added_bytes <= 0.2 * size_of(demo_fp8)
    assert first.added_bytes == 0 and last.kl < first.kl
    assert {one.label for one in result.alternatives} >= {"all attention in BF16", "all in the nvfp4 scheme"}
    before, after = (workbench.compare(model, demo_bf16, **QUICK) for model in (demo_fp8, folder / "out"))
    assert problems(after) == {} and after.output.kl < before.output.kl


def test_its_fix_plan_replays(planned, demo_fp8, demo_bf16, tmp_path):
    folder, _ = planned
    workbench.fix(demo_fp8, tmp_path / "again", reference=demo_bf16, plan=folder / "plan.json", **QUICK)
    assert workbench.diff(folder / "out", tmp_path / "again", **QUICK | {"tokens": 16}).identical


def test_llm_compressor_keeps_the_same_modules_with_its_ignore_list(planned, demo_bf16, tmp_path):
    from benchmarks.speed import BASELINES

    folder, _ = planned
    ignore = json.loads((folder / "ignore.json").read_text())
    python = needs.tool("llmcompressor/bin/python")
    subprocess.run([python, BASELINES, "llm_compressor", demo_bf16, tmp_path / "out", "FP8_BLOCK", *ignore], check=True)
    theirs, ours = (
        {name for name, tensor in tensors_of(out).items() if tensor.itemsize == 1}
        for out in (tmp_path / "out", folder / "out")
    )
    assert theirs == ours


def test_a_budget_that_buys_nothing_says_so(demo_fp8, demo_bf16):
    result = workbench.plan(demo_fp8, demo_bf16, extra="1KB", scheme=[], **QUICK)
    assert not result.fixes and "No module" in result.notes[0]


def test_one_prompt_cannot_both_choose_and_judge(demo_fp8, demo_bf16):
    with pytest.raises(workbench.WorkbenchError, match="two prompts"):
        workbench.plan(demo_fp8, demo_bf16, prompts=["Only one."], **QUICK)


def test_a_broken_model_or_a_wrong_reference_gets_no_plan(demo_fp8, demo_bf16, tmp_path):
    broken = edited(demo_fp8, tmp_path / "broken", FAULTS["scales_doubled"].plant)
    other = edited(demo_bf16, tmp_path / "other", lambda all, _: all.update({n: t.flip(0) for n, t in all.items()}))
    for pair in ((broken, demo_bf16), (demo_fp8, other)):
        with pytest.raises(workbench.WorkbenchError, match="cannot be planned for"):
            workbench.plan(*pair, out=tmp_path / "out", **QUICK)
    assert not (tmp_path / "out").exists()
