"""Cards and launch lines, by the rules and by the real vLLM. Set ENGINE_SEEDS to try more of them."""

import json
import os
import random
import runpy

import pytest

import workbench
from tests import needs
from tests.diagnosis.test_published import QWEN3_30B, rebuilt
from tests.engines import tiny
from tests.models import problems
from workbench.checkpoint.tensors import DTYPES, byte_size, dtype_name
from workbench.engines import choose_engine
from workbench.progress import silent

pytestmark = pytest.mark.slow

FLASHINFER, DEEP_GEMM = "FlashInferFp8DeepGEMMDynamicBlockScaledKernel", "DeepGemmFp8BlockScaledMMKernel"
MARLIN = "MarlinFP8ScaledMMLinearKernel"
# As `shared/tools/vllm_kernels.py` gives them for block FP8: linears, experts, and experts under expert parallelism.
KERNELS = {
    "8.0": (MARLIN, "MARLIN", "MARLIN"),
    "8.9": (MARLIN, "TRITON", "TRITON"),
    "9.0": (FLASHINFER, "TRITON", "FLASHINFER_CUTLASS"),
    "10.0": (DEEP_GEMM, "FLASHINFER_TRTLLM", "FLASHINFER_TRTLLM"),
    "12.0": (DEEP_GEMM, "DEEPGEMM", "DEEPGEMM"),
}
LAUNCHES = [
    *(
        "-tp 2",
        "-tp 4",
        "-tp 4 -ep",
        "-dp 2",
        "-dp 2 -ep",
        "--kv-cache-dtype fp8",
        "--kv-cache-dtype fp8_e5m2",
        "-q fp8",
    ),
    *(f"--moe-backend {name}" for name in ("triton", "marlin", "deep_gemm", "flashinfer_cutlass", "flashinfer_trtllm")),
    *(f"--linear-backend {name}" for name in ("triton", "marlin", "deep_gemm", "cutlass")),
    *("VLLM_USE_DEEP_GEMM=0", "VLLM_MOE_USE_DEEP_GEMM=1", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=0", "--dtype float16"),
]


@pytest.fixture(params=["rules", "vllm"])
def engine(request):
    return "rules" if request.param == "rules" else request.getfixturevalue("newest")


def kernels(result, role):
    return {row.kernel for row in result.modules if row.role == role and row.engine == "FP8"}


def account(result):
    blamed = {(found.severity, name) for found in result.findings for name in found.modules if found.severity != "info"}
    started = {row.name: (row.engine, row.kernel) for row in result.modules if row.engine == "FP8"} if result.ok else {}
    return result.ok, started, result.deployment.kv_cache if result.ok else "", blamed if result.ok else None


@pytest.mark.parametrize("gpu", KERNELS)
def test_block_fp8_gets_each_cards_kernels(engine, gpu):
    linears, *experts = KERNELS[gpu]
    for launch, wanted in zip(("-tp 2", "-tp 2 --enable-expert-parallel"), experts, strict=True):
        result = workbench.audit(tiny.quantized("qwen3_moe"), engine=engine, gpu=gpu, launch=launch)
        assert (result.status, problems(result)) == ("sound", {})
        assert (kernels(result, "attention"), kernels(result, "expert")) == ({linears}, {wanted})


@pytest.mark.parametrize("gpu", KERNELS)
def test_the_rules_agree_with_vllm_on_every_scheme_and_the_step_after_loading_runs(newest, gpu):
    for dialect in (*tiny.DIALECTS, *tiny.MORE_DIALECTS):
        predicted, observed = (
            workbench.audit(tiny.quantized("qwen3_moe", dialect), engine=e, gpu=gpu) for e in ("rules", newest)
        )
        assert account(predicted) == account(observed), dialect
        assert not any("after loading" in line for line in observed.not_checked), dialect


@pytest.mark.parametrize("seed", range(int(os.environ.get("ENGINE_SEEDS", 60))))
def test_the_rules_agree_with_vllm_on_launch_lines(newest, seed):
    draw = random.Random(seed)
    family = draw.choice(["qwen3_moe", "qwen3_moe", "mixtral", "deepseek_v3", "glm4_moe", "granitemoe", "qwen3"])
    dialect = draw.choice(
        ["block", "block", "static", "tensor", "compressed-channel", "compressed-block", "modelopt", None]
    )
    launch = draw.choice(LAUNCHES) if dialect else draw.choice(["-q fp8", "-q fp8_per_block", "-q fp8_per_channel"])
    checkpoint = tiny.quantized(family, dialect) if dialect else tiny.plain(family)
    options = {"gpu": draw.choice(list(KERNELS)), "launch": launch}
    predicted, observed = (workbench.audit(checkpoint, engine=engine, **options) for engine in ("rules", newest))
    assert account(predicted) == account(observed), (family, dialect, options)


@pytest.mark.parametrize(
    "dialect", ["channel weights, static inputs", "tensor weights, token inputs", "modelopt-channel", "modelopt-block"]
)
def test_a_scheme_that_vllm_cannot_start_is_an_error_of_the_experts(engine, dialect):
    (found,) = workbench.audit(tiny.quantized("qwen3_moe", dialect), engine=engine, gpu="h100").errors
    assert found.code == "engine-refuses" and found.details["refusal"]
    assert found.modules and all(".experts." in name for name in found.modules)


def test_the_deployment_case_is_fixed_with_dynamic_inputs(engine, tmp_path):
    (build,) = runpy.run_path(needs.shared("tools/cases.py"))["CASES"]["deployment"].values()
    result = workbench.fix(build().write(tmp_path / "case"), tmp_path / "fixed", engine=engine, gpu="h100", tokens=32)
    assert not result.before.ok and result.status == "sound"


@pytest.mark.parametrize(
    ("gpu", "launch", "corrected"),
    [
        ("a100", "-tp 4", "--tensor-parallel-size 4 --enable-expert-parallel"),
        ("h100", "--moe-backend flashinfer_trtllm --max-model-len 4096", "--max-model-len 4096"),
        ("h100", "-q compressed-tensors -tp 2", "--tensor-parallel-size 2"),
        ("l40s", "VLLM_USE_DEEP_GEMM=1 vllm serve x --enforce-eager", "--enforce-eager"),
        ("h100", "-tp 3", "--tensor-parallel-size 2"),
    ],
)
def test_a_refused_launch_gets_a_corrected_line_that_starts(engine, gpu, launch, corrected):
    checkpoint = tiny.quantized("qwen3_moe")
    result = workbench.audit(checkpoint, engine=engine, gpu=gpu, launch=launch)
    line = result.errors[0].details["launch"]
    assert line == f"vllm serve qwen3_moe {corrected}" and line in result.errors[0].message
    assert problems(workbench.audit(checkpoint, engine=engine, gpu=gpu, launch=line)) == {}


def test_under_expert_parallelism_another_ranks_expert_is_still_checked(newest):
    lost = "model.layers.1.mlp.experts.0.up_proj"
    checkpoint = tiny.quantized("qwen3_moe").with_tensors({f"{lost}.weight_scale_inv": None})
    assert problems(workbench.audit(checkpoint, engine=newest, launch="-tp 4 -ep")) == {"missing-scale": {lost}}


def test_a_value_that_vllms_own_parser_refuses_is_quoted(newest):
    (found,) = workbench.audit(tiny.quantized("qwen3_moe"), engine=newest, launch="--kv-cache-dtype fp9").errors
    assert "fp9" in found.message


def test_quantization_at_load_is_no_fault_and_shows_what_is_quantized(release):
    result = workbench.audit(tiny.plain("qwen3_moe"), engine=release, launch="--quantization fp8")
    assert (result.status, problems(result)) == ("sound", {})
    held = {row.role: (row.stored, row.engine) for row in result.modules}
    assert held["expert"] == held["attention"] == ("BF16", "FP8") and held["head"] == ("BF16", "BF16")


@pytest.mark.parametrize("launch", ["--quantization bitsandbytes", "--moe-backend tritn", "--load-format dummy"])
def test_a_flag_that_is_not_followed_leaves_the_verdict_open(launch):
    assert workbench.audit(tiny.plain("qwen3_moe"), engine="rules", launch=launch).status == "undecided"


def test_an_amd_card_is_loaded_by_vllm_and_its_kernels_are_said_to_be_predicted(newest):
    result = workbench.audit(tiny.quantized("qwen3_moe"), engine=newest, gpu="mi300x")
    assert (result.engine.basis, result.status, kernels(result, "expert")) == ("observed", "sound", {"TRITON"})
    assert any("AMD" in line for line in result.not_checked)


def test_dots_is_built_with_transformers_class_as_vllm_does(newest, tmp_path):
    result = workbench.audit(rebuilt("rednote-hilab--dots.llm1.inst-FP8-dynamic").write(tmp_path), engine=newest)
    assert (result.engine.basis, result.status, problems(result)) == ("observed", "sound", {})


def test_mistral_small_4_is_undecided_since_vllm_serves_its_other_files(newest, tmp_path):
    result = workbench.audit(rebuilt("mistralai--Mistral-Small-4-119B-2603").write(tmp_path), engine=newest)
    assert (result.engine.basis, result.status) == ("observed", "undecided")
    assert "Mistral's own format" in result.findings[0].message


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_the_predicted_memory_is_that_of_vllms_parameters(newest, family):
    checkpoint, engine = tiny.quantized(family), choose_engine(newest, tp=2)
    layers = engine._probe._answer(checkpoint, engine.deployment, silent)["layers"].values()
    held = [(dtype_name(dtype), shape) for layer in layers for dtype, shape, _ in layer["parameters"].values()]
    total = sum(byte_size(dtype, shape) for dtype, shape in held if dtype in DTYPES)
    assert engine.weight_bytes(checkpoint, engine.load(checkpoint)) == pytest.approx(total, rel=0.02)


def test_the_matrix_of_qwen3_30b(newest, tmp_path):
    model = needs.sparse_checkpoint(QWEN3_30B, tmp_path)
    predicted, observed = (workbench.matrix(model, engine=engine) for engine in ("rules", newest))
    cells = [{(c.gpu, c.tp, c.expert_parallel): c for c in result.matrix} for result in (predicted, observed)]
    assert len(cells[0]) == 42 and predicted.status == observed.status == "sound"
    for at, cell in cells[1].items():
        assert (cell.status, cell.kernel) == (cells[0][at].status, cells[0][at].kernel) or cell.status == "broken", at
        assert cell.status == cells[0][at].status and bool(cell.reason) >= (cell.status == "broken"), at
        assert bool(cell.working_launch) == (cell.status == "broken") and "Error:" not in cell.reason, at
    assert (cells[1]["a100", 8, False].status, cells[1]["a100", 8, True].status) == ("broken", "sound")
    assert cells[1]["h100", 1, False].weight_bytes == pytest.approx(31.2e9, rel=0.01)
    assert {"gpu", "tp", "status"} <= json.loads(observed.to_json())["matrix"][0].keys()
    assert "| b200 | TP 4, EP | sound |" in observed.to_markdown() and "FLASHINFER_TRTLLM" in observed.to_html()


def test_a_cell_whose_weights_do_not_fit_says_so(tmp_path):
    model = needs.sparse_checkpoint("zai-org--GLM-4.5-FP8", tmp_path)
    one, eight, spread = workbench.matrix(model, gpu="h200", tp=[1, 8], engine="rules").matrix
    assert (one.status, eight.status, spread.status) == ("broken", "sound", "sound") and "do not fit" in one.reason
