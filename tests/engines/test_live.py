"""`verify` and the documented update, on a real `vllm.LLM`."""

import json
import subprocess
from pathlib import Path

import pytest

import workbench
from tests import needs
from tests.faults import OUT, expert

SOUND = ["sound", {}]
schemes = pytest.mark.parametrize("scheme", ["block", "channel", "tensor"])


@pytest.fixture(scope="module")
def said(demo_bf16, tmp_path_factory):
    needs.shared("tools")
    folder = tmp_path_factory.mktemp("live")
    for scheme in ("block", "channel", "tensor"):
        workbench.quantize(demo_bf16, folder / scheme, scheme=scheme)
    subprocess.run([needs.vllm(), Path(__file__).with_name("run_live.py"), folder, demo_bf16], check=True)
    return json.loads((folder / "said.json").read_text())


@schemes
def test_a_fresh_engine_passes_however_the_weights_are_given_and_is_not_changed(said, scheme):
    assert [said[f"{scheme}, fresh, {how}"] for how in ("folder", "BF16 folder", "state dict", "stream")] == [SOUND] * 4
    assert said[f"{scheme}, unchanged"]


@schemes
def test_each_fault_is_named_and_nothing_else(said, scheme):
    halves = [expert(number, part) for number in range(8) for part in ("gate", "up")]
    assert said[f"{scheme}, swapped"] == ["broken", {"weight-swapped": halves}]
    assert said[f"{scheme}, doubled"] == ["broken", {"weight-unscaled": [expert(5, "down")]}]
    assert said[f"{scheme}, zeroed"] == ["broken", {"weight-absent": [OUT]}]
    assert said[f"{scheme}, stale"] == ["broken", {"weight-stale": ["model.layers.2.self_attn.o_proj"]}]
    status, findings = said[f"{scheme}, partial"]
    assert status == "undecided" and all("layers.2" in name for name in findings["weight-absent"])


@schemes
def test_the_documented_update_works_twice_in_a_row(said, scheme):
    assert said[f"{scheme}, update 1"] == said[f"{scheme}, update 2"] == SOUND
    engine, policy = said[f"{scheme}, log-probabilities"]
    assert engine == pytest.approx(policy, abs=0.5)


@pytest.mark.parametrize("backend", ["FLASHINFER_CUTLASS", "FLASHINFER_TRTLLM", "DEEPGEMM"])
def test_each_kernels_layout_is_read(said, backend):
    assert said[backend] == SOUND
    assert said[f"{backend}, doubled"] == ["broken", {"weight-unscaled": [expert(5, "down")]}]


@pytest.mark.parametrize("parallel", ["TP", "EP"])
def test_each_rank_is_held_to_its_own_share(said, parallel):
    status, findings = said[f"{parallel}, exchanged"]
    assert said[parallel] == SOUND and status == "broken"
    assert all(".experts." in name for names in findings.values() for name in names)


def test_the_notebook_catches_the_skipped_experts_at_step_1(said):
    status, findings = said["notebook, step 1"]
    assert status == "broken" and all(".experts." in name for names in findings.values() for name in names)
    assert said["notebook, last step"] == SOUND and said["page"]


def test_what_is_no_engine_gets_one_message(demo_bf16):
    with pytest.raises(workbench.WorkbenchError, match="takes a live engine"):
        workbench.verify("http://localhost:8000", demo_bf16)
