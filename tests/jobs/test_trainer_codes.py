"""`sync --trainer-fp8`. The quantizers here share no code with ours."""

import json

import pytest
import torch
from safetensors.torch import save_file

import workbench
from tests import needs
from tests.engines import tiny
from tests.jobs.test_sync import fuse
from tests.models import tensors_of

E4M3 = torch.float8_e4m3fn
QUERY, ROUTER, UP = (f"model.layers.0.{part}" for part in ("self_attn.q_proj", "mlp.gate", "mlp.experts.1.up_proj"))
SHAPES = tiny.plain("qwen3_moe", num_hidden_layers=1)
LINEARS = {name.removesuffix(".weight") for name in SHAPES.tensors if name.endswith("_proj.weight")}


def drawn(seed, size):
    generator = torch.Generator().manual_seed(seed)
    return {name: size * torch.randn(one.shape, generator=generator) for name, one in SHAPES.tensors.items()}


MASTER = drawn(0, 0.02)
BF16 = {name: tensor.bfloat16() for name, tensor in MASTER.items()}


def moved(size):
    return {name: (MASTER[name] + step).bfloat16() for name, step in drawn(1, size).items()}


def divided(values, scale):
    return values / scale


def truncated(values, scale):
    return ((values / scale).view(torch.int32) & ~0xFFFFF).view(torch.float32)


def powers(amax):
    return (amax / 448).log2().ceil().exp2()


def quantized(
    source, block=(128, 128), scale=lambda amax: amax / 448, codes=divided, dtype=E4M3, only=LINEARS, kept=None
):
    tensors = dict(BF16)
    for name in only:
        blocks = source[f"{name}.weight"].float().unflatten(1, (-1, block[1]))
        blocks = blocks.unflatten(0, (-1, min(block[0], len(blocks))))
        scales = scale(blocks.abs().amax((1, 3), keepdim=True))
        tensors[f"{name}.weight"] = codes(blocks, scales).clamp(-448, 448).to(dtype).flatten(2).flatten(0, 1)
        tensors[f"{name}.weight_scale_inv"] = scales[:, 0, :, 0].to(kept or torch.float32)
    ignored = [name for name in SHAPES.modules if name not in only]
    return tensors, tiny.configured(SHAPES, "block", ignored, weight_block_size=list(block)).config


@pytest.fixture
def sync(tmp_path):
    def sync(rollout, trainer, master=MASTER, **options):
        for name, (tensors, config) in {"model": rollout, "fp8": trainer, "master": (master, SHAPES.config)}.items():
            (tmp_path / name).mkdir(exist_ok=True)
            save_file({n: t.contiguous() for n, t in tensors.items()}, tmp_path / name / "model.safetensors")
            (tmp_path / name / "config.json").write_text(json.dumps(config))
        given = {"trainer_fp8": tmp_path / "fp8", "measure": False, "engine": "rules", "device": "cpu"}
        return workbench.sync(tmp_path / "model", tmp_path / "master", **given | options)

    return sync


def causes(result):
    return {(found.details["cause"], found.details["side"]): set(found.modules) for found in result.findings}


@pytest.mark.parametrize("options", [{}, {"scale": powers}], ids=["plain", "powers of two"])
@pytest.mark.parametrize("master", [MASTER, BF16], ids=["given", "not given"])
@pytest.mark.parametrize("wide", ["trainer", "rollout"])
def test_the_side_that_rounds_from_fp32_is_named(sync, wide, master, options):
    sides = {"rollout": quantized(BF16, **options), "trainer": quantized(BF16, **options)}
    sides[wide] = quantized(MASTER, **options)
    (found,) = sync(**sides, master=master).findings
    assert (found.severity, found.details["cause"], set(found.modules)) == ("error", "source-precision", LINEARS)
    assert {side: found.details[side] for side in sides} == dict.fromkeys(sides, "BF16") | {wide: "FP32"}
    assert ("were not given" in found.message) == (master is BF16)
    rollout, trainer = ([sides[side][0][f"{name}.weight"].float() for name in LINEARS] for side in sides)
    shares = [(one != other).float().mean().item() for one, other in zip(rollout, trainer, strict=True)]
    assert found.details["codes_differ"] == pytest.approx(sum(shares) / len(shares))


def in_bf16(values, scale):
    return (values.bfloat16() / scale.bfloat16()).float()


CAUSES = {
    "rows": (BF16, {"block": (1, 128)}, [("block-shape", "")]),
    "rows, from FP32": (MASTER, {"block": (1, 128)}, [("block-shape", ""), ("source-precision", "")]),
    "E5M2": (BF16, {"dtype": torch.float8_e5m2}, [("format", "")]),
    "powers of two": (BF16, {"scale": powers}, [("power-of-two", "side")]),
    "powers of two, from FP32": (MASTER, {"scale": powers}, [("power-of-two", "side"), ("source-precision", "")]),
    "a margin": (BF16, {"scale": lambda amax: amax / 240}, [("scale-rule", "")]),
    "scales kept in BF16": (BF16, {"kept": torch.bfloat16}, [("scale-dtype", "side")]),
    "divided in BF16": (BF16, {"codes": in_bf16}, [("arithmetic", "side")]),
    "truncated": (BF16, {"codes": truncated}, [("rounding-mode", "side")]),
    "one small step": (moved(2e-6), {}, [("other-step", "side")]),
    "many steps": (moved(1e-3), {}, [("other-step", "side")]),
    "another model": (drawn(2, 0.02), {}, [("unknown", "side")]),
}


@pytest.mark.parametrize("side", ["trainer", "rollout"])
@pytest.mark.parametrize("case", CAUSES)
def test_each_cause_is_named_with_its_side(sync, case, side):
    source, options, wanted = CAUSES[case]
    result = sync(**{"rollout": quantized(BF16), "trainer": quantized(BF16), side: quantized(source, **options)})
    found = {
        (one.details["cause"], one.details["side"]): set(one.modules)
        for one in result.errors
        if "cause" in one.details and one.code == "trainer-fp8-differs"
    }
    assert found == {(cause, whose and side): LINEARS for cause, whose in wanted}


def test_ties_that_fall_the_other_way_are_only_a_warning(sync):
    result = sync(quantized(BF16, codes=lambda values, scale: values * (1 / scale)), quantized(BF16))
    assert result.status == "sound" and list(causes(result)) == [("ties", "")]


def test_llmcompressor_divides_in_bf16_and_keeps_its_scales_so(tmp_path):
    theirs, master = needs.shared("produced/fp8-dynamic"), needs.shared("produced/bf16")
    workbench.quantize(master, tmp_path / "ours", scheme="channel", engine="rules")
    result = workbench.sync(theirs, master, trainer_fp8=tmp_path / "ours", measure=False, engine="rules", device="cpu")
    assert set(causes(result)) == {("arithmetic", "rollout"), ("scale-dtype", "rollout")}


def test_weights_of_a_third_step_explain_nothing(sync):
    assert causes(sync(quantized(BF16), quantized(MASTER), moved(1e-4))) == {("other-master", ""): LINEARS}


DAMAGE = {
    "scale": lambda tensors: tensors[f"{UP}.weight_scale_inv"].mul_(1.1),
    "one block's scale": lambda tensors: tensors[f"{UP}.weight_scale_inv"][0, 0].mul_(2),
    "zero scale": lambda tensors: tensors[f"{UP}.weight_scale_inv"].zero_(),
    "NaN": lambda tensors: tensors[f"{UP}.weight"].view(torch.uint8)[3, 5].fill_(0x7F),
    "one row": lambda tensors: tensors[f"{UP}.weight"].view(torch.uint8)[3].zero_(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_not_put_down_to_the_cause_that_the_others_have(sync, damage):
    DAMAGE[damage]((trainer := quantized(MASTER))[0])
    result = sync(quantized(BF16), trainer)
    assert causes(result) == {("source-precision", ""): LINEARS - {UP}, ("unknown", "trainer"): {UP}}
    assert "no known cause fits" in result.to_json()


def test_equal_codes_are_sound_in_any_layout_and_a_second_rounding_is_told(sync):
    tensors, config = quantized(BF16)
    scales = {
        name.removesuffix("_scale_inv"): tensors.pop(name)
        for name in list(tensors)
        if "experts" in name and "scale" in name
    }
    codes = fuse({name: t.view(torch.uint8) if t.dtype == E4M3 else t for name, t in tensors.items()}, None, 1, 4)
    fused = {name: t.view(E4M3) if t.dtype == torch.uint8 else t for name, t in codes.items()}
    fused |= {f"{name}_scale_inv": scale for name, scale in fuse(scales, None, 1, 4).items()}
    result = sync(quantized(BF16), (fused, config), gpu="b200")
    assert (result.status, result.findings) == ("sound", []) and "16 of 16 matrices are equal" in " ".join(
        result.checked
    )
    assert "rounds them again" in " ".join(result.not_checked)


def test_modules_that_one_side_quantizes_are_named(sync):
    result = sync(quantized(BF16), quantized(BF16, only=LINEARS - {QUERY} | {ROUTER}))
    assert {(found.code, found.details["side"], *found.modules) for found in result.findings} == {
        ("quantized-on-one-side", "rollout", QUERY),
        ("quantized-on-one-side", "trainer", ROUTER),
    }


@pytest.mark.parametrize(
    ("lost", "why"), [(QUERY, "tensors lack them"), (f"{QUERY}.weight_scale", "scales are absent")]
)
def test_what_cannot_be_compared_is_undecided(sync, lost, why):
    tensors, config = quantized(BF16)
    result = sync(quantized(BF16), ({name: t for name, t in tensors.items() if not name.startswith(lost)}, config))
    (gap,) = result.coverage.open_gaps
    assert (result.status, result.findings) == ("undecided", []) and QUERY in gap.what and why in gap.why


def test_the_sent_tensors_are_the_rollouts_where_they_are_given(sync, tmp_path):
    def quantize(pairs):
        return workbench.SyncQuantizer(tmp_path / "model")(pairs)

    assert sync(quantized(BF16), quantized(MASTER), sender=quantize).status == "sound"


def test_another_model_and_unquantized_weights_are_refused(sync, demo_fp8):
    with pytest.raises(workbench.WorkbenchError, match="has nothing quantized"):
        sync(quantized(BF16), (BF16, SHAPES.config))
    with pytest.raises(workbench.WorkbenchError, match="is not the model that"):
        sync(quantized(BF16), (tensors_of(demo_fp8), quantized(BF16)[1]))


def test_every_view_shows_it_and_it_is_saved(sync, tmp_path):
    result = sync(quantized(BF16), quantized(MASTER))
    assert all("source-precision" in text for text in (result.to_markdown(), result.to_html()))
    assert result.table("trainer_fp8")["count"].sum() == 16 and "--trainer-fp8" in result.reproduce
    (tmp_path / "result.json").write_text(result.to_json())
    assert workbench.load_result(tmp_path / "result.json").trainer_fp8 == result.trainer_fp8
