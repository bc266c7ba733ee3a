"""What releases offered and wrote. Add a folder for a new release; never edit an old one."""

import json
from pathlib import Path

import pytest

import workbench
from tests.faults import FAULTS
from tests.models import edited, problems, tensors_of
from tests.public_surface import surface
from workbench.fixes.actions import ACTIONS

STORED = Path(__file__).with_name("stored")
QUICK = {"engine": "rules", "tokens": 32, "device": "cpu"}
# Each with the upgrade step that the changelog must give.
CHANGED_DEFAULTS = {"--strict": "--no-strict", "--pow2-scales": "--no-pow2-scales", "pow2_scales": "pow2_scales=False"}


def leaves(value, path=()):
    if not isinstance(value, (dict, list)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, item in items for where, leaf in leaves(item, (*path, key)).items()}


@pytest.mark.parametrize("path", sorted(STORED.glob("*/results/*.json")), ids=lambda path: path.stem)
def test_a_result_opens_whole(path):
    saved, result = json.loads(path.read_text()), workbench.load_result(path)
    del saved["schema_version"]
    assert leaves(saved).items() <= leaves(json.loads(result.to_json())).items()
    assert saved["verdict"] in result.to_markdown().replace("\\", "")
    assert len(result.table("findings")) == len(saved["findings"])
    assert all(found["code"] in result.to_html() for found in saved["findings"])


@pytest.mark.parametrize("path", sorted(STORED.glob("*/plans/*.json")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_plan_repairs_the_fault_that_it_was_made_for(path, demo_fp8, demo_bf16, tmp_path):
    broken = edited(demo_fp8, tmp_path / "broken", FAULTS[path.stem].plant)
    result = workbench.fix(broken, dry_run=True, reference=demo_bf16, plan=path, **QUICK)
    assert not result.before.ok and problems(result) == {}


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/export")), ids=lambda folder: folder.parent.name)
def test_an_export_is_sound_and_its_plan_writes_it_again(folder, tmp_path):
    assert problems(workbench.compare(folder / "fixed", **QUICK)) == {}
    workbench.fix(folder / "broken", tmp_path / "again", plan=folder / "fixed", **QUICK)
    stored, again = tensors_of(folder / "fixed"), tensors_of(tmp_path / "again")
    assert stored.keys() == again.keys() and all(stored[name].float().equal(again[name].float()) for name in stored)
    assert (tmp_path / "again/config.json").read_text() == (folder / "fixed/config.json").read_text()


@pytest.mark.parametrize("path", sorted(STORED.glob("*/reference.kl")), ids=lambda path: path.parent.name)
def test_a_recording_opens_whole(path, demo_fp8, demo_bf16):
    recorded, direct = (workbench.compare(demo_fp8, one, **QUICK | {"tokens": 24}) for one in (path, demo_bf16))
    assert recorded.digests == direct.digests
    assert recorded.output.reference_perplexity == pytest.approx(direct.output.reference_perplexity, rel=0.05)
    assert recorded.output.kl == pytest.approx(direct.output.kl, abs=0.005, rel=0.3)  # CPUs round BF16 sums differently


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/trace")), ids=lambda folder: folder.parent.name)
def test_a_trace_is_judged_as_it_was(folder, demo_bf16):
    saved, again = workbench.load_result(folder.parent / "results/trace.json"), workbench.trace(demo_bf16, dump=folder)
    assert [(row.module, row.step, row.is_wrong) for row in again.trace] == [
        (row.module, row.step, row.is_wrong) for row in saved.trace
    ]
    assert [found.details["cause"] for found in again.errors] == [found.details["cause"] for found in saved.errors]


def test_the_stored_plans_hold_every_action_of_release_1():
    paths = [*STORED.glob("1/plans/*.json"), STORED / "1/export/fixed/fp8-workbench-plan.json"]
    stored = {fix["action"] for path in paths for fix in json.loads(path.read_text())["fixes"]}
    assert len(stored) == 17 and stored <= ACTIONS.keys()


@pytest.fixture(params=sorted(STORED.glob("*/public.json")), ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def test_every_released_call_and_command_line_still_works(released):
    now = surface()["calls"]
    for call, parameters in released["calls"].items():
        for name, was in parameters.items():
            described = now[call][name]
            if described.get("repeats") and not was["repeats"]:  # left out, it now takes its function's default
                default = now[call.removeprefix("fp8-workbench ")][name.removeprefix("--")]["default"]
                described = described | {"repeats": False, "default": default.strip("'")}
            if name in CHANGED_DEFAULTS:
                assert f"`{CHANGED_DEFAULTS[name]}`" in (STORED.parents[1] / "CHANGELOG.md").read_text()
                described = described | {"default": was["default"]}
            assert described == was, (call, name)
        assert not [name for name in now[call].keys() - parameters.keys() if now[call][name]["required"]], call


def test_every_released_attribute_is_still_there(released):
    def missing(old, new, path):
        gone = [f"{path}.{name}" for name in old.keys() - new.keys()]
        return gone + [name for key in old.keys() & new.keys() for name in missing(old[key], new[key], f"{path}.{key}")]

    assert missing(released["attributes"], surface()["attributes"], "") == []


def test_every_released_table_keeps_its_columns(released):
    now = surface()["tables"]
    assert {name: now[name][: len(columns)] for name, columns in released["tables"].items()} == released["tables"]


def test_a_finding_of_release_1_gains_its_summary_and_fix():
    (found,) = workbench.load_result(STORED / "1/results/demo.json").before.errors
    assert found.summary == "3 routers are stored as BF16, but vLLM 0.35.0 builds them as FP8."
    assert (found.fix, found.message) == ("merge the two lists (config only).", f"{found.explanation} Fix: {found.fix}")
