"""`compare --server` names the known fault that a mock server has."""

import json
import runpy
import shutil

import pytest

import workbench
from tests import needs
from tests.engines.mock_server import mocked
from tests.engines.test_forward import TRITON
from tests.faults import LAYER, W, expert, swap
from tests.models import edited, problems

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "gpu": "h100", "launch": TRITON, "tokens": 128}


def checked(model, served, **options):
    with mocked(served) as server:
        server.owner, server.alternatives, server.length = "vllm", True, 160
        return workbench.compare(model, server=server.url, **QUICK | options)


def test_routing_weights_that_are_not_renormalised(demo_fp8, tmp_path):
    served = shutil.copytree(demo_fp8, tmp_path / "served")
    config = json.loads((served / "config.json").read_text())
    (served / "config.json").write_text(json.dumps(config | {"norm_topk_prob": False}))
    (found,) = checked(demo_fp8, served).errors
    assert (found.details["cause"], found.modules) == ("routing-not-renormalised", [])
    assert found.details["next"] == [
        f"vllm serve {demo_fp8} --moe-backend triton --linear-backend triton --enforce-eager"
    ]


def test_one_layers_swapped_gate_and_up(demo_fp8, tmp_path):
    def swap_halves(tensors, _):
        for number in range(8):
            swap(tensors, expert(number, "gate"), expert(number, "up"))

    result = checked(demo_fp8, edited(demo_fp8, tmp_path / "served", swap_halves), tokens=256)
    halves = {expert(number, part) for number in range(8) for part in ("gate", "up")}
    assert problems(result) == {"server-mismatch": halves} and result.errors[0].details["cause"] == "gate-up-swapped"
    assert "look in the engine" in result.to_markdown()


def test_with_no_known_cause_it_points_to_trace(demo_fp8, tmp_path):
    served = edited(demo_fp8, tmp_path / "served", lambda tensors, _: tensors[f"{LAYER}.input_layernorm{W}"].neg_())
    (found,) = checked(demo_fp8, served, launch=None).errors
    assert found.details["cause"] is None and f"fp8-workbench trace {demo_fp8} --launch 'vllm serve" in found.fix
    assert found.details["next"][0].startswith("VLLM_USE_DEEP_GEMM=0 vllm serve")


def test_attention_that_ignores_the_kv_scales(tmp_path, monkeypatch):
    monkeypatch.chdir(needs.ROOT)
    runpy.run_path(str(needs.shared("tools/report_cases.py")))["attention_ignores_kv_scales"](tmp_path)
    (found,) = checked(tmp_path / "model", tmp_path / "faulty", launch=None).errors
    assert found.details["cause"] == "kv-scales-ignored" and "read without its scales" in found.message
    assert checked(tmp_path / "model", tmp_path / "healthy", launch=None).status == "sound"
