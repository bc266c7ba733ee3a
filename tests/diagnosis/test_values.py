"""Each fault in the stored values names its module, or its expert of a fused tensor."""

import math
import tracemalloc

import numpy as np
import pytest

import workbench
from tests.checkpoint.listings import DIALECTS, FP8, error, fp8_moe, problems

OUT = "model.layers.1.self_attn.o_proj"
EXPERT = "model.layers.2.mlp.experts.3.down_proj"
FUSED = "model.layers.2.mlp.experts.gate_up_proj"
FLOAT_SCALES = [dialect for dialect in DIALECTS if dialect != "mxfp8"]


@pytest.fixture
def found(tmp_path):
    return lambda listing: problems(listing.audit(tmp_path, values=True))


@pytest.fixture
def tiny(tmp_path):
    """This vLLM raises tiny scales itself, so they are no problem."""

    def named(listing):
        result = listing.audit(tmp_path, values=True)
        assert problems(result) == []
        return [name for found in result.findings if found.code == "tiny-scale" for name in found.modules]

    return named


def plant(listing, name, value, at=None):
    """One value among ones: a number, or of an 8-bit dtype the byte. By default in the last place."""
    dtype, shape = listing.tensors[name]
    values = np.full(shape, {FP8: 0x38, "U8": 127}.get(dtype, 1), np.uint8 if dtype in (FP8, "U8") else np.float32)
    values[(-1,) * len(shape) if at is None else at] = value
    if dtype == "BF16":
        values = (values.view(np.uint32) >> 16).astype(np.uint16)
    listing.values[name] = values.tobytes()
    return listing


@pytest.mark.parametrize("dialect", DIALECTS)
def test_sound_values_have_no_finding(dialect, found):
    listing = plant(fp8_moe(dialect), f"{OUT}.weight", [0x7E, 0xFE, 0x00, 0x80], at=(0, slice(4)))  # ±448 and ±0
    assert found(listing) == []


@pytest.mark.parametrize("dialect", FLOAT_SCALES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -1.0, 0.0])
def test_a_bad_scale(dialect, value, found):
    listing = fp8_moe(dialect)
    modules = [OUT] if dialect == "fbgemm" else [OUT, EXPERT]
    for module in modules:
        plant(listing, listing.scale(module), value)
    assert found(listing) == [error("bad-scale", *modules)]


@pytest.mark.parametrize("exponent", [255, 0])
def test_a_bad_e8m0_scale(exponent, found):
    assert found(plant(fp8_moe("mxfp8"), f"{EXPERT}.weight_scale", exponent)) == [error("bad-scale", EXPERT)]


@pytest.mark.parametrize("dialect", ["block", "compressed-channel"])
@pytest.mark.parametrize("value", [math.nan, 0.0])
def test_a_bad_scale_names_its_expert_of_a_fused_tensor(dialect, value, found):
    listing = fp8_moe(dialect, fused=True)
    assert found(plant(listing, listing.scale(FUSED), value, at=(2, 0, 0))) == [error("bad-scale", f"{FUSED}[2]")]
    assert found(plant(listing, listing.scale(FUSED), value, at=(..., 0, 0))) == [error("bad-scale", FUSED)]


@pytest.mark.parametrize(
    ("dialect", "module", "scale_at", "block"),
    [
        ("block", OUT, (1, 2), np.s_[128:, 256:384]),
        ("block", FUSED, (1, 4, 1), np.s_[1, 512:640, 128:]),
        ("compressed-channel", OUT, (7, 0), np.s_[7]),
        ("mxfp8", OUT, (7, 1), np.s_[7, 32:64]),
        ("tensor", OUT, (), np.s_[:]),
    ],
)
def test_a_zero_scale_on_a_block_of_zeros_is_sound(dialect, module, scale_at, block, found):
    listing = fp8_moe(dialect, fused=module == FUSED)
    plant(listing, listing.scale(module), 0, at=scale_at)
    assert found(plant(listing, listing.weight(module), 0x80, at=block)) == []


def test_a_zero_scale_beside_a_block_of_zeros_is_not(found):
    listing = plant(fp8_moe(), f"{OUT}.weight_scale_inv", 0, at=(0, 1))
    assert found(plant(listing, f"{OUT}.weight", 0, at=np.s_[128:, :128])) == [error("bad-scale", OUT)]


@pytest.mark.parametrize("dialect", FLOAT_SCALES)
def test_a_tiny_scale_is_noted(dialect, tiny):
    listing = fp8_moe(dialect)
    assert tiny(plant(listing, listing.scale(OUT), 1e-23, at=...)) == [OUT]
    assert tiny(plant(listing, listing.scale(OUT), 1e-13, at=...)) == []


@pytest.mark.parametrize("dialect", FLOAT_SCALES)
def test_one_tiny_scale_is_noted_unless_it_is_a_dead_row(dialect, tiny):
    listing = fp8_moe(dialect)
    expected = [] if dialect in ("compressed-channel", "fbgemm") else [OUT]
    assert tiny(plant(listing, listing.scale(OUT), 1e-23)) == expected
    assert tiny(plant(listing, listing.scale(OUT), 1e-13)) == []


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_nan_bytes(code, found):
    assert found(plant(fp8_moe(), f"{EXPERT}.weight", code)) == [error("nan-weight", EXPERT)]
    assert found(plant(fp8_moe(fused=True), FUSED, code, at=(1, 5, 5))) == [error("nan-weight", f"{FUSED}[1]")]


@pytest.mark.parametrize("module", ["model.layers.0.mlp.gate", "model.norm"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_an_unquantized_weight_that_is_not_finite(module, value, found):
    assert found(plant(fp8_moe(), f"{module}.weight", value)) == [error("nan-weight", module)]


def test_an_infinite_bound_is_no_weight(found):
    listing = fp8_moe()
    listing.config["architectures"] = ["NewMoeForCausalLM"]
    listing.tensors[f"{OUT}.input_max"] = "F32", ()
    assert found(plant(listing, f"{OUT}.input_max", math.inf)) == [("warning", "unknown-architecture", [])]


@pytest.mark.parametrize("dialect", ["static", "compressed-static", "modelopt"])
def test_a_bad_input_scale(dialect, found):
    assert found(plant(fp8_moe(dialect), f"{EXPERT}.input_scale", math.nan)) == [error("bad-scale", EXPERT)]


def test_a_bad_kv_cache_scale(found):
    listing, name = fp8_moe("modelopt"), "model.layers.1.self_attn.k_proj.k_scale"
    listing.tensors[name] = "F32", ()
    assert found(listing) == []
    assert found(plant(listing, name, math.nan)) == [error("bad-scale", name)]


def test_a_fault_in_a_draft_layer_is_a_warning(found):
    listing = fp8_moe()
    listing.config |= {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
    listing.tensors["mtp.norm.weight"] = "BF16", (256,)
    assert found(plant(listing, "mtp.norm.weight", math.nan)) == [("warning", "nan-weight", ["mtp.norm"])]


def test_faults_of_several_kinds_are_all_found(found):
    listing = plant(fp8_moe(), f"{OUT}.weight", 0x7F)
    plant(listing, listing.scale(EXPERT), [-1, 1e-23], at=(0, slice(2)))
    listing.ignore_list().remove("model.layers.0.mlp.gate")
    assert found(listing) == [
        error("bad-scale", EXPERT),
        error("nan-weight", OUT),
        error("unquantized-in-fp8-module", "model.layers.0.mlp.gate"),
    ]


def test_a_large_tensor_is_streamed_to_its_end_with_progress(tmp_path):
    listing = fp8_moe()
    listing.tensors["lm_head.weight"] = "BF16", (400_001, 256)
    listing.tensors["lm_head.weight"] = listing.tensors.pop("lm_head.weight")  # now last in the file
    with (listing.write(tmp_path) / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\xc0\x7f")
    steps = []
    tracemalloc.start()
    result = workbench.audit(tmp_path, engine="rules", values=True, progress=lambda *step: steps.append(step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert error("nan-weight", "lm_head") in problems(result)  # the other tensors are holes, so zeros
    assert peak < 20e6
    assert steps[0][1] == 0
    assert steps[-1][1] == steps[-1][2] > 200e6
