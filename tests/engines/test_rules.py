"""The rules are held to the newest vLLM. Set ENGINE_SEEDS to try more checkpoints."""

import os

import pytest

from tests.engines import cases, tiny
from workbench.diagnosis.headers import check_headers
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines import choose_engine
from workbench.formats.format import UNKNOWN


def predict(checkpoint, tp=1):
    return choose_engine("rules", tp=tp).load(checkpoint)


def account(checkpoint, report):
    findings = check_headers(ModuleTable(checkpoint, choose_engine("rules"), report))
    blamed = {}
    for found in findings:
        blamed.setdefault((found.severity, found.code), set()).update(found.modules)
    return {
        "built": {name: (built.format, built.served) for name, built in report.built.items()},
        "refuses": bool(report.refusals) or any(found.refused for found in report.misalignments),
        "findings": blamed,
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("ENGINE_SEEDS", 60))))
def test_the_rules_agree_with_vllm(newest, seed):
    checkpoint, tp = cases.generate(seed)
    predicted, observed = predict(checkpoint, tp), choose_engine(newest, tp=tp).load(checkpoint)
    assert (predicted.basis, observed.basis, predicted.version) == ("predicted", "observed", observed.version)
    assert account(checkpoint, predicted) == account(checkpoint, observed), checkpoint.name


def test_the_generated_checkpoints_show_every_kind_of_loading_fault_and_none():
    generated = [(checkpoint, predict(checkpoint, tp)) for checkpoint, tp in map(cases.generate, range(60))]
    codes = [{code for severity, code in account(*each)["findings"] if severity != "info"} for each in generated]
    precision = {"unquantized-in-fp8-module", "fp8-in-unquantized-module", "mixed-fused-module"}
    assert set().union(*codes) >= precision | {"missing-scale", "tensor-not-loaded", "engine-refuses", "block-vs-tp"}
    assert set() in codes


def test_the_rules_claim_nothing_about_an_architecture_they_do_not_know():
    checkpoint = tiny.configured(tiny.quantized("qwen3_moe"), "block", [])
    checkpoint.config["architectures"] = ["HomeMade"]
    report = predict(checkpoint)
    assert not report.knows_architecture and {built.format for built in report.built.values()} == {UNKNOWN}
    assert not (report.cast or report.dropped or report.refusals)
