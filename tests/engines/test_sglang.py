"""The real SGLang, and its launch lines."""

import pytest

import workbench
from benchmarks.engines import first_layers
from tests import needs
from tests.diagnosis.test_published import QWEN3_30B, rebuilt
from tests.engines import tiny
from tests.models import problems
from workbench import WorkbenchError
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines import choose_engine, read_launch
from workbench.engines.deployment import Deployment
from workbench.engines.sglang.engine import Sglang
from workbench.jobs.demo import write_broken_model

LAYER = "model.layers.3"
QUERY, UP = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts.1.up_proj"


@pytest.fixture(scope="module")
def sglang():
    return needs.sglang()


@pytest.mark.parametrize("name", [QWEN3_30B, "Qwen--Qwen3-Next-80B-A3B-Instruct-FP8", "zai-org--GLM-4.5-FP8"])
def test_a_full_listing_is_observed_with_no_finding(sglang, name, tmp_path):
    result = workbench.audit(needs.sparse_checkpoint(name, tmp_path), engine=sglang)
    assert (result.engine.name, result.engine.basis, result.status, result.findings) == (
        "sglang",
        "observed",
        "sound",
        [],
    )


def test_deepseek_v3_is_observed_with_no_finding(sglang, tmp_path):
    result = workbench.audit(rebuilt("deepseek-ai--DeepSeek-V3").write(tmp_path), engine=sglang)
    assert (result.status, result.findings) == ("sound", [])


def half_in_bf16(model):
    weight = tiny.header("BF16", *model.tensors[f"{QUERY}.weight"].shape)
    return {f"{QUERY}.weight": weight, f"{QUERY}.weight_scale_inv": None}


FAULTS = {
    "mixed-fused-module": (half_in_bf16, {QUERY}),
    "scale-shape": (lambda _: {f"{UP}.weight_scale_inv": tiny.header("F32", 1, 1)}, {UP}),
    "missing-scale": (lambda _: {f"{UP}.weight_scale_inv": None}, {UP}),
    "missing-tensor": (
        lambda model: {name: None for name in model.tensors if name.startswith(UP.removesuffix("up_proj"))},
        {UP.replace("up_", part) for part in ("gate_", "up_", "down_")},
    ),
}


@pytest.fixture(scope="module")
def qwen3_30b(tmp_path_factory):
    return first_layers(open_checkpoint(needs.sparse_checkpoint(QWEN3_30B, tmp_path_factory.mktemp("qwen"))))


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_is_blamed_on_its_module(sglang, qwen3_30b, code):
    plant, modules = FAULTS[code]
    assert problems(workbench.audit(qwen3_30b.with_tensors(plant(qwen3_30b)), engine=sglang)) == {code: modules}


def test_verls_sender_is_judged_by_what_sglang_holds(sglang):
    def synced(layout, engine):
        trainer = tiny.plain("qwen3_moe", layout)
        return workbench.sync(tiny.quantized("qwen3_moe"), trainer, "verl-sglang", measure=False, engine=engine)

    assert [synced("gate_proj", engine).status for engine in (sglang, "rules")] == ["sound", "undecided"]
    (found,) = synced("fused", sglang).errors
    assert found.details["sent"] == "BF16" and len(found.modules) == 4


def test_the_demo_answers_as_sglang_holds_it(sglang, demo_bf16, tmp_path):
    broken = write_broken_model(tmp_path / "broken")
    assert "Paris" in workbench.generate(broken, "What is the capital of France?", engine=sglang).text
    assert workbench.compare(broken, demo_bf16, engine=sglang, tokens=32, device="cpu").status == "sound"


def test_cache_scales_that_it_drops_are_an_error_only_under_an_fp8_cache(sglang, newest):
    folder = needs.shared("produced/fp8-static-kv")
    model = open_checkpoint(folder)
    scales = {name for name in model.tensors if name.endswith((".k_scale", ".v_scale"))}
    assert problems(workbench.audit(folder, engine=sglang)) == {}
    result = workbench.audit(folder, engine=sglang, launch="sglang serve m --kv-cache-dtype fp8_e4m3")
    assert (
        problems(result) == {"tensor-not-loaded": scales}
        and "fp8" not in result.errors[0].details["launch"].split()[-1]
    )
    assert problems(workbench.audit(folder, engine=newest, launch="--kv-cache-dtype fp8")) == {}
    engine = choose_engine(sglang, kv_cache_dtype="fp8_e4m3")
    assert engine.loader(model, engine.load(model)).kv_cache(0).scales == {"k": 1, "v": 1}


def test_the_line_picks_the_engine_and_a_size_that_it_refuses_gets_another(sglang):
    result = workbench.audit(
        tiny.quantized("qwen3_moe"), launch="python3 -m sglang.launch_server --model-path x --tp 3"
    )
    (found,) = result.errors
    assert (result.engine.name, found.code) == ("sglang", "engine-refuses")
    assert found.details["launch"].startswith("sglang serve") and "--tp-size 2" in found.details["launch"]


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("sglang serve --model-path m --tp-size 8 --ep 8", {"tp": 8, "expert_parallel": True}),
        (
            "python -m sglang.launch_server --model m --tensor-parallel-size=4 --dp 2",
            {"tp": 4, "expert_parallel": False},
        ),
        (
            "docker run lmsysorg/sglang python3 -m sglang.launch_server --tp 2 --moe-a2a-backend deepep",
            {"expert_parallel": True},
        ),
        ("bash -c 'sglang serve m --kv-cache-dtype fp8_e4m3 --api-key hunter2'", {"kv_cache_dtype": "fp8_e4m3"}),
        ("sglang serve m --tp 8 --ep-size 2", {"unfollowed": ("--ep-size 2",)}),
    ],
)
def test_a_launch_line_is_read_and_written_back_with_no_secret(line, wanted):
    engine, fields = read_launch(line)
    assert engine is Sglang and wanted.items() <= fields.items()
    again = engine.launch_line(Deployment("sglang", None, **fields), "m")
    assert read_launch(again) == (engine, fields) and "hunter2" not in again


def test_a_line_for_another_engine_than_the_one_asked_for_is_refused(demo_fp8):
    with pytest.raises(WorkbenchError, match="--launch starts SGLang"):
        workbench.audit(demo_fp8, engine="rules", launch="sglang serve m")
