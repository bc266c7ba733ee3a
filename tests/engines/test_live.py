"""`verify` and the documented update, on a real `vllm.LLM`."""

import json
import subprocess
from pathlib import Path

import pytest

import workbench
from tests import needs
from tests.faults import OUT, expert
from tests.models import tiny_model

SOUND = ["sound", {}]
schemes = pytest.mark.parametrize("scheme", ["block", "channel", "tensor"])


@pytest.fixture(scope="module")
def said(demo_bf16, tmp_path_factory):
    needs.shared("tools")
    folder = tmp_path_factory.mktemp("live")
    for scheme in ("block", "channel", "tensor"):
        workbench.quantize(demo_bf16, folder / scheme, scheme=scheme)
    tiny_model("qwen3_moe", folder / "wide-bf16", hidden_size=512, head_dim=128)  # ROCm pads rows of 512 bytes
    workbench.quantize(folder / "wide-bf16", folder / "wide", scheme="block")
    tiny_model(
        "llama4_text",
        folder / "llama4-bf16",
        head_dim=64,
        intermediate_size=128,
        intermediate_size_mlp=256,
        num_local_experts=4,
    )
    workbench.quantize(folder / "llama4-bf16", folder / "llama4", scheme="channel")
    command = [needs.vllm(), Path(__file__).with_name("run_live.py"), folder, demo_bf16]
    subprocess.run(command, check=True, timeout=1800)  # a message that the engine cannot read hangs it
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


@pytest.mark.parametrize("scheme", ["block", "channel", "tensor", "another process"])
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


def test_balanced_experts_are_found_by_the_routers_map_and_every_copy_is_checked(said):
    assert said["EPLB, moved"] == SOUND
    status, findings = said["EPLB, one copy wrong"]
    assert status == "broken" and list(findings) == ["weight-swapped"]
    assert len(findings["weight-swapped"]) == 9 and all(".experts.4." in name for name in findings["weight-swapped"])
    assert said["EPLB, no map"] == said["EPLB, no map or experts"] == ["undecided", {}]


def test_rocms_padded_rows_are_read(said):
    assert said["ROCm, padded"] == 4 and said["ROCm"] == SOUND
    assert said["ROCm, zeroed"] == ["broken", {"weight-absent": [OUT]}]


def test_llama_4s_permuted_q_and_k_are_read(said):
    assert said["Llama 4"] == SOUND
    assert said["Llama 4, stale"] == ["broken", {"weight-stale": ["model.layers.1.self_attn.k_proj"]}]


def test_what_an_unknown_loader_may_have_done_is_undecided_and_the_rest_is_judged(said):
    assert said["unknown loader"] == ["undecided", {}] and "q_proj" in said["gaps"]["unknown loader"]
    assert said["unknown loader, stale"] == ["broken", {"weight-stale": ["model.layers.1.self_attn.o_proj"]}]


def test_an_engine_in_another_process_with_no_extension_gets_one_message(said):
    assert said["another process"] and "workbench.WorkerExtension" in said["no extension"]


def test_an_llm_with_the_extension_is_passed_no_function(said):
    assert said["by the extension"] == SOUND


def test_an_async_llm_is_verified_before_in_and_after_its_event_loop_and_still_serves(said):
    stale = ["broken", {"weight-stale": [OUT]}]
    assert [said[f"AsyncLLM, {when} its loop"] for when in ("before", "in", "after")] == [stale] * 3
    assert said["AsyncLLM, tokens"] == 1 and "workbench.WorkerExtension" in said["AsyncLLM, no extension"]


@schemes
def test_a_digest_taken_on_the_way_passes_its_update_and_not_the_next(said, scheme):
    assert said[f"{scheme}, digested"] == said[f"{scheme}, digested in BF16"] == SOUND
    assert said[f"{scheme}, old digest"][0] == "broken"


def test_the_notebook_catches_the_skipped_experts_at_step_1(said):
    status, findings = said["notebook, step 1"]
    assert status == "broken" and all(".experts." in name for names in findings.values() for name in names)
    assert said["notebook, last step"] == SOUND and said["page"]


def test_what_is_no_engine_gets_one_message(demo_bf16):
    with pytest.raises(workbench.WorkbenchError, match="takes a live engine"):
        workbench.verify(object(), demo_bf16)


def test_a_trace_of_its_fp8_kernels_is_sound_and_names_a_misread_grid(said):
    assert said["trace"] == SOUND and said["trace, misread"] == [[[OUT], "scale-grid", "right"]]
