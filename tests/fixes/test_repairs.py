"""Plant each fault, name it, fix it, and hold the output to every check."""

import hashlib
import re

import pytest

import workbench
from tests import needs
from tests.faults import FAULTS, OUT, S, W, expert
from tests.models import edited, problems, with_json

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 64, "device": "cpu"}


def digest(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


@pytest.fixture(scope="module", params=FAULTS)
def case(request, demo_fp8, demo_bf16, tmp_path_factory):
    fault, folder = FAULTS[request.param], tmp_path_factory.mktemp(request.param)
    broken = edited(demo_fp8, folder / "broken", fault.plant)
    before = digest(broken)
    result = workbench.fix(broken, folder / "fixed", reference=demo_bf16, **QUICK)
    assert digest(broken) == before
    return fault, broken, folder / "fixed", result


def test_fault_is_named_and_nothing_else_is_blamed(case):
    fault, _, _, result = case
    (found,) = (result.before or result).errors
    assert re.fullmatch(fault.code, found.code)
    assert fault.modules is None or set(found.modules) == set(fault.modules)


def test_fixed_checkpoint_is_clean(case, demo_bf16):
    _, _, fixed, result = case
    assert result.ok and len(result.fixes) == 1
    assert problems(workbench.audit(fixed, values=True, engine="rules")) == {}
    compared = workbench.compare(fixed, demo_bf16, **QUICK)
    assert problems(compared) == {}
    assert compared.output == result.output  # the preview measured what was written
    assert compared.output.top1_agreement > 0.85


def test_fixing_twice_changes_nothing_more(case, demo_bf16, tmp_path):
    _, _, fixed, _ = case
    assert workbench.fix(fixed, tmp_path / "again", reference=demo_bf16, **QUICK).fixes == []
    assert digest(tmp_path / "again") == digest(fixed)


def test_replayed_plan_writes_the_same_checkpoint(case, demo_bf16, tmp_path):
    _, broken, fixed, _ = case
    workbench.fix(broken, tmp_path / "replayed", reference=demo_bf16, plan=fixed, **QUICK)
    assert digest(tmp_path / "replayed") == digest(fixed)


def test_without_a_reference_no_value_is_invented(case):
    fault, broken, _, _ = case
    result = workbench.fix(broken, dry_run=True, **QUICK)
    if not fault.needs_reference:
        assert not result.errors and len(result.fixes) == 1
        assert result.ok == (result.fixes[0].fix.action != "turn-grids")  # a guess, until a reference proves it
    else:
        assert result.fixes == []
        assert any("--reference" in line for line in (result.notes if result.errors else result.not_checked))


def test_real_vllm_sees_the_fault_and_loads_the_fix(case, demo_bf16, tmp_path):
    fault, broken, fixed, _ = case
    options = QUICK | {"engine": str(needs.vllm())}
    loaded = workbench.audit(fixed, engine=options["engine"])
    assert (loaded.engine.basis, problems(loaded)) == ("observed", {})
    if not workbench.audit(broken, engine="rules").ok:
        result = workbench.fix(broken, dry_run=True, reference=demo_bf16, **options)
        (found,) = result.before.errors
        assert re.fullmatch(fault.code, found.code)
        assert fault.modules is None or set(found.modules) == set(fault.modules)
        assert result.ok


def test_several_faults_are_each_found_and_fixed(demo_fp8, demo_bf16, tmp_path):
    names = ("list_hidden", "scale_lost", "nan_byte", "scales_doubled", "scales_inverted", "gate_and_up_swapped")
    chosen = [FAULTS[name] for name in names]
    broken = edited(demo_fp8, tmp_path / "broken", lambda *saved: [fault.plant(*saved) for fault in chosen])
    result = workbench.fix(broken, tmp_path / "fixed", reference=demo_bf16, **QUICK)
    assert {f.code: set(f.modules) for f in result.before.errors} == {f.code: set(f.modules) for f in chosen}
    assert problems(result) == {}
    assert "Paris" in workbench.generate(tmp_path / "fixed", "What is the capital of France?", engine="rules").text


def test_tiny_scales_are_raised_to_a_floor_for_a_release_that_does_not_do_it(demo_fp8, tmp_path):
    def dead_expert(tensors, config):
        tensors[expert(0, "down") + S].fill_(1e-23)

    tiny = edited(demo_fp8, tmp_path / "tiny", dead_expert)
    with_json(tiny / "config.json", num_experts=8, rope_theta=1e4)  # as transformers 4 reads them
    assert [(f.code, f.severity) for f in workbench.fix(tiny, dry_run=True, **QUICK).findings] == [
        ("tiny-scale", "info")
    ]
    result = workbench.fix(tiny, tmp_path / "fixed", engine=str(needs.vllm("0.10.1")))
    assert problems(result.before) == {"tiny-scale": {expert(0, "down")}}
    assert workbench.audit(tmp_path / "fixed", values=True, engine="rules").findings == []


def test_fp8_codes_saved_as_bf16_keep_their_scales(demo_fp8, demo_bf16, tmp_path):
    def widen(tensors, config):
        tensors[OUT + W] = tensors[OUT + W].bfloat16()

    workbench.fix(edited(demo_fp8, tmp_path / "wide", widen), tmp_path / "fixed", **QUICK)
    assert problems(workbench.compare(tmp_path / "fixed", demo_bf16, **QUICK)) == {}
