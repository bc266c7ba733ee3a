"""The rules are held to the newest vLLM. Set ENGINE_SEEDS to try more checkpoints."""

import os

import pytest

from tests.engine import cases, tiny
from workbench.diagnosis.headers import check_headers
from workbench.diagnosis.stories import Stories
from workbench.engine.choice import choose_engine
from workbench.engine.rules import Rules


def account(checkpoint, story):
    findings = check_headers(Stories(checkpoint, story))
    blamed = {}
    for found in findings:
        blamed.setdefault((found.severity, found.code), set()).update(found.modules)
    return {
        "built": {name: built.kind for name, built in story.built.items()},
        "refuses": bool(story.refusals) or any(slicing.refused for slicing in story.slicing),
        "findings": blamed,
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("ENGINE_SEEDS", 60))))
def test_the_rules_agree_with_vllm(newest, seed):
    checkpoint, tp = cases.generate(seed)
    predicted, observed = Rules().story(checkpoint, tp), choose_engine(newest).story(checkpoint, tp)
    assert (predicted.basis, observed.basis, predicted.version) == ("predicted", "observed", observed.version)
    assert account(checkpoint, predicted) == account(checkpoint, observed), checkpoint.name


def test_the_generated_checkpoints_show_every_kind_of_loading_fault_and_none():
    generated = [(checkpoint, Rules().story(checkpoint, tp)) for checkpoint, tp in map(cases.generate, range(60))]
    codes = [{code for severity, code in account(*each)["findings"] if severity != "info"} for each in generated]
    precision = {"unquantized-in-fp8-module", "fp8-in-unquantized-module", "mixed-fused-module"}
    assert set().union(*codes) >= precision | {"missing-scale", "tensor-not-loaded", "engine-refuses", "block-vs-tp"}
    assert set() in codes


def test_the_rules_claim_nothing_about_an_architecture_they_do_not_know():
    checkpoint = tiny.configured(tiny.quantized("qwen3_moe"), "block", [])
    checkpoint.config["architectures"] = ["HomeMade"]
    story = Rules().story(checkpoint)
    assert not story.knows_architecture and {built.kind for built in story.built.values()} == {"unknown"}
    assert not (story.cast or story.dropped or story.refusals)
