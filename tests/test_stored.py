"""Files that released versions wrote. Add a folder for a new format version; never edit an old one."""

import json
from pathlib import Path

import pytest

import workbench
from tests.faults import FAULTS
from tests.models import edited, problems

STORED = Path(__file__).with_name("stored")
QUICK = {"engine": "rules", "tokens": 32, "device": "cpu"}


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
    assert len(result.table("findings")) == len(saved["findings"])
    assert all(found["code"] in result.to_html() for found in saved["findings"])


@pytest.mark.parametrize("path", sorted(STORED.glob("*/plans/*.json")), ids=lambda path: path.stem)
def test_a_plan_repairs_the_fault_that_it_was_made_for(path, demo_fp8, demo_bf16, tmp_path):
    broken = edited(demo_fp8, tmp_path / "broken", FAULTS[path.stem].plant)
    result = workbench.fix(broken, dry_run=True, reference=demo_bf16, plan=path, **QUICK)
    assert not result.before.ok and problems(result) == {}
