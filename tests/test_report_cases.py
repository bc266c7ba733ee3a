"""Public bug reports, as `../shared` rebuilds them."""

import runpy

import pytest

import workbench
from tests import needs

QUICK = {"engine": "rules", "tokens": 128, "device": "cpu"}
CODES = {
    "float16_overflow": "float16-overflow",
    "gemma_awq_offset_norm": "norm-offset",
    "expert_number_after_projection": "misnamed-tensor",
}


@pytest.mark.parametrize("case", CODES)
def test_the_cause_is_named_and_fixed_and_the_control_is_not_blamed(case, tmp_path, monkeypatch):
    monkeypatch.chdir(needs.ROOT)
    runpy.run_path(str(needs.shared("tools/report_cases.py")))[case](tmp_path)
    reference = tmp_path / "reference" if (tmp_path / "reference").exists() else None
    result = workbench.fix(tmp_path / "model", tmp_path / "fixed", reference=reference, **QUICK)
    assert [found.code for found in result.before.errors] == [CODES[case]]
    assert len(result.fixes) == 1 and result.errors == []
    if (tmp_path / "control").exists():
        assert workbench.compare(tmp_path / "control", reference, **QUICK).errors == []


def test_a_trainer_that_rounds_from_fp32_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(needs.ROOT)
    runpy.run_path(str(needs.shared("tools/report_cases.py")))["trainer_rounds_from_fp32"](tmp_path)
    model, trainer, codes = (tmp_path / name for name in ("model", "trainer", "trainer-fp8"))
    (found,) = workbench.sync(model, trainer, trainer_fp8=codes, **QUICK).findings
    assert "the trainer rounds from FP32 and the rollout from BF16" in found.message and len(found.modules) == 84
    assert workbench.sync(codes, trainer, trainer_fp8=codes, measure=False, **QUICK).status == "sound"
