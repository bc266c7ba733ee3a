"""Values beyond float16, in models that compute the same as ever in BF16."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench
from tests.models import edited, problems, reconfigured, tiny_model, with_json
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import OBSERVED, unknown_report
from workbench.engines.sglang.loader import SglangLoader
from workbench.engines.vllm.loader import VllmLoader

QUICK = {"engine": "rules", "tokens": 32, "device": "cpu"}
LAYER = "model.layers.1"
# One matrix is made 2^17 times larger, and the next one as much smaller.
PLACES = {
    "experts": (rf"{LAYER}.mlp.experts.\d.up_proj", rf"{LAYER}.mlp.experts.\d.down_proj", f"{LAYER}.mlp.experts"),
    "attention": (f"{LAYER}.self_attn.v_proj", f"{LAYER}.self_attn.o_proj", f"{LAYER}.self_attn.v_proj"),
    "final norm": ("model.norm", "lm_head", "model.norm"),
}


def moved(source, out, larger, smaller="$^", factor=2**17, dtype="float16"):
    def move(tensors, _):
        for name, tensor in tensors.items():
            tensor *= factor if re.search(larger, name) else 1 / factor if re.search(smaller, name) else 1

    with_json(edited(source, out, move) / "config.json", dtype=dtype)
    return out


@pytest.mark.parametrize("place", PLACES)
def test_an_overflow_is_found_where_it_starts_and_bfloat16_mends_it(demo_bf16, tmp_path, place):
    larger, smaller, module = PLACES[place]
    model = moved(demo_bf16, tmp_path / "model", larger, smaller)
    reference = reconfigured(model, tmp_path / "reference", dtype="bfloat16")
    result = workbench.fix(model, tmp_path / "fixed", reference=reference, **QUICK)
    assert problems(result.before) == {"float16-overflow": {module}} and result.before.status == "broken"
    assert "--dtype bfloat16" in result.before.errors[0].details["launch"]
    assert (result.status, problems(result)) == ("sound", {})
    assert json.loads((tmp_path / "fixed/config.json").read_text())["dtype"] == "bfloat16"


def test_transformers_in_float16_gives_nan_exactly_where_an_error_is_reported(demo_bf16, tmp_path):
    for factor, overflows in ((2**8, False), (2**17, True)):
        model = moved(demo_bf16, tmp_path / str(factor), *PLACES["experts"][:2], factor)
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float16)(torch.arange(32)[None]).logits
        assert bool(workbench.compare(model, **QUICK).errors) == overflows == (not logits.isfinite().all())


def test_the_launch_line_overrides_the_config_both_ways(demo_bf16, tmp_path):
    narrow = moved(demo_bf16, tmp_path / "narrow", *PLACES["attention"][:2])
    assert problems(workbench.compare(narrow, launch="vllm serve m --dtype bfloat16", **QUICK)) == {}
    wide = reconfigured(narrow, tmp_path / "wide", dtype="bfloat16")
    result = workbench.fix(wide, reference=narrow, dry_run=True, launch="vllm serve m --dtype half", **QUICK)
    (found,) = result.errors
    assert (found.code, result.fixes) == ("float16-overflow", [])
    assert "--dtype bfloat16" in found.details["launch"] and "half" not in found.details["launch"]


def test_near_the_limit_is_a_warning(demo_bf16, tmp_path):
    far = workbench.compare(moved(demo_bf16, tmp_path / "far", *PLACES["final norm"][:2]), **QUICK)
    factor = 2**17 * 50_000 / far.errors[0].details["largest"]
    result = workbench.compare(moved(demo_bf16, tmp_path / "near", *PLACES["final norm"][:2], factor), **QUICK)
    assert result.errors == [] and list(problems(result)) == ["float16-overflow"]


def test_large_values_after_a_faulty_weight_are_no_further_error(demo_bf16, tmp_path):
    model = moved(demo_bf16, tmp_path / "model", f"{LAYER}.self_attn.o_proj", factor=2**24)
    assert list(problems(workbench.compare(model, demo_bf16, **QUICK))) == ["scale-gain"]


def test_a_dense_models_product_of_gate_and_up_is_seen(tmp_path):
    tiny_model("llama", tmp_path / "bf16")
    model = moved(tmp_path / "bf16", tmp_path / "model", rf"{LAYER}.mlp.(gate|up)_proj", factor=2**10)
    assert problems(workbench.compare(model, **QUICK)) == {"float16-overflow": {f"{LAYER}.mlp"}}


@pytest.mark.parametrize(
    ("changes", "in_vllm", "in_sglang"),
    [
        ({"dtype": "float32"}, "float32", "float16"),
        ({"dtype": None}, "bfloat16", "float16"),
        ({"dtype": None, "torch_dtype": "float16"}, "float16", "float16"),
        ({"dtype": "float16", "model_type": "gemma3_text"}, "bfloat16", "float16"),
    ],
)
def test_each_engine_reads_the_config_in_its_own_way(demo_bf16, tmp_path, changes, in_vllm, in_sglang):
    checkpoint = open_checkpoint(reconfigured(demo_bf16, tmp_path / "model", **changes))
    report = unknown_report(checkpoint, "", OBSERVED)
    for weights, wanted in ((VllmLoader, in_vllm), (SglangLoader, in_sglang)):
        assert (weights(checkpoint, report, Deployment("", None)).dtype == "float16") == (wanted == "float16")


def test_fix_sees_an_overflow_with_no_reference(demo_bf16, tmp_path):
    result = workbench.fix(moved(demo_bf16, tmp_path / "m", *PLACES["experts"][:2]), dry_run=True, **QUICK)
    assert list(problems(result.before)) == ["float16-overflow"] and result.ok
