"""What llm-compressor, ModelOpt, Quark and AutoRound make of the demo model, healthy and with faults planted."""

import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import workbench
from tests import needs
from tests.models import edited, problems, tensors_of
from workbench.checkpoint.sources import open_checkpoint
from workbench.intent.weights import Weights
from workbench.weight_sync.update import as_lazy

QUICK = {"engine": "rules", "tokens": 64, "device": "cpu"}
SCRIPTS = {"ct": "llmcompressor", "modelopt": "modelopt", "quark": "quark", "gptq": "gptq_awq", "awq": "gptq_awq"}
NVFP4 = ["ct-nvfp4", "modelopt-nvfp4"]
INT4 = ["ct-w4a16", "ct-w4a16-asym", "gptq", "awq"]
PACKED = [*NVFP4, "ct-mxfp4", "quark-mxfp4", *INT4]
INT8 = ["ct-w8a8", "ct-w8a16", "ct-w8a16-channel"]
LOADED = [
    *PACKED,
    *INT8,
    "ct-w8a16-w4a16",
    *("ct-nvfp4a16", "ct-mxfp8", "ct-mixed", "modelopt-mxfp8", "modelopt-fp8", "modelopt-mixed"),
    *("quark-fp8-channel", "quark-fp8-tensor"),
]
EVERY = [*LOADED, "gptq-asym", "ct-w8a8-static"]
LAYER = "model.layers.1."
GATE, UP, DOWN = (f"{LAYER}mlp.experts.5.{name}_proj" for name in ("gate", "up", "down"))
OTHER, QUERY, ROUTER = f"{LAYER}mlp.experts.2.down_proj", f"{LAYER}self_attn.q_proj", f"{LAYER}mlp.gate"


@pytest.fixture(scope="module")
def made(demo_bf16, tmp_path_factory):
    folder = tmp_path_factory.mktemp("produced")

    def made(variant):
        if not (folder / variant).exists():
            script = SCRIPTS[variant.partition("-")[0]]
            python = needs.tool(f"{script.replace('gptq_awq', 'llmcompressor')}/bin/python")
            subprocess.run([python, Path(__file__).with_name(f"run_{script}.py"), demo_bf16, folder], check=True)
        return folder / variant

    return made


@pytest.mark.parametrize("variant", EVERY)
def test_each_decoder_gives_the_producers_own_values_bit_for_bit(made, variant):
    weights = Weights.of(open_checkpoint(made(variant)))
    decoded = load_file(made(variant).with_name(f"{variant}.decoded.safetensors"))
    assert len(decoded) == 3 * (4 + 8 * 3)
    for name, wanted in decoded.items():
        (key,) = weights.catalog.keys_of(name.removesuffix(".weight"))
        assert torch.equal(weights.stored(key).values().to(wanted.dtype), wanted), name


@pytest.mark.parametrize("variant", LOADED)
def test_a_healthy_checkpoint_is_sound_and_is_left_alone(made, demo_bf16, variant):
    result = workbench.fix(made(variant), reference=demo_bf16, dry_run=True, **QUICK)
    assert (result.status, problems(result), result.fixes) == ("sound", {}, [])
    assert 0 < result.output.kl == result.output.kl_expected
    assert problems(workbench.audit(made(variant), values=True, engine="rules")) == {}
    assert problems(workbench.compare(made(variant), **QUICK)) == {}


@pytest.mark.parametrize("variant", [*PACKED, "ct-mixed", "modelopt-mixed", "gptq-asym", "ct-w8a16-w4a16"])
def test_an_update_has_the_producers_tensors_and_is_as_near_to_the_trainer(made, demo_bf16, variant):
    trained, served = tensors_of(demo_bf16), tensors_of(made(variant))
    sent = dict(workbench.SyncQuantizer(made(variant))(trained.items()))
    assert {name: t.shape for name, t in sent.items()} == {name: t.shape for name, t in served.items()}
    for name in (name for name in sent if sent[name] is not trained.get(name)):
        beside_fp8 = variant == "ct-mixed" and name.endswith("scale") and "self_attn" in name  # as vLLM holds those
        assert sent[name].dtype == (torch.float32 if beside_fp8 else served[name].dtype), name
    theirs = open_checkpoint(made(variant))
    sides = [Weights.of(one) for one in (theirs.with_tensors({n: as_lazy(t) for n, t in sent.items()}), theirs)]
    for name in (GATE, UP, DOWN, QUERY):
        (key,) = sides[0].catalog.keys_of(name)
        ours, producers = ((side.stored(key).values() - trained[f"{name}.weight"]).norm() for side in sides)
        assert ours < 1.15 * producers, name
    assert all(row.ok for row in workbench.sync(theirs, demo_bf16, sent.items(), measure=False, engine="rules").sync)


def outcome(folder, engine, **options):
    result = workbench.audit(folder, engine=engine, **options)
    return (
        result.status,
        {(found.code, *found.modules) for found in result.errors},
        {(row.name, row.engine, row.kernel) for row in result.modules if result.ok and row.engine != "BF16"},
    )


@pytest.mark.parametrize(
    "options",
    [{"gpu": "a100"}, {"gpu": "h100"}, {"gpu": "h100", "tp": 2}, {"gpu": "h100", "tp": 4}, {"gpu": "b200"}],
    ids=str,
)
def test_the_rules_agree_with_vllm(made, options):
    needs.vllm()
    for variant in EVERY:
        assert outcome(made(variant), "rules", **options) == outcome(made(variant), needs.NEWEST_VLLM, **options), (
            variant
        )


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
def test_groups_that_tensor_parallelism_would_cut_get_a_launch_line(made, engine):
    needs.vllm()
    (found,) = workbench.audit(made("ct-w4a16"), engine=engine, tp=2).errors
    assert found.code == "block-vs-tp" and "--enable-expert-parallel" in found.details["launch"]


def test_rounding_inputs_to_4_bits_costs_more_on_a_card_that_does_it(made, demo_bf16):
    hopper, blackwell = (workbench.compare(made("ct-nvfp4"), demo_bf16, gpu=gpu, **QUICK) for gpu in ("h100", "b200"))
    assert blackwell.status == "sound"
    assert all(a.moe_error * 1.15 < b.moe_error for a, b in zip(hopper.layers, blackwell.layers, strict=True))


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
def test_w8a8_on_blackwell_gets_a_launch_line_that_avoids_cutlass(made, engine):
    needs.vllm()
    (found,) = workbench.audit(made("ct-w8a8"), engine=engine, gpu="b200").errors
    assert "predicted to load but fail" in found.message and "--linear-backend triton" in found.details["launch"]
    assert workbench.audit(made("ct-w8a8"), engine=engine, gpu="b200", launch=found.details["launch"]).status == "sound"


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
def test_static_int8_experts_are_refused_and_made_dynamic(made, tmp_path, engine):
    needs.vllm()
    result = workbench.fix(made("ct-w8a8-static"), tmp_path / "fixed", engine=engine)
    (found,) = result.before.errors
    assert found.code == "engine-refuses" and all(".experts." in name for name in found.modules)
    assert result.status == "sound" and tensors_of(tmp_path / "fixed").keys() == tensors_of(made("ct-w8a8")).keys()


@pytest.mark.parametrize(("factor", "codes"), [(1, set()), (1 / 8, {"activation-clipping"}), (80, {"kl-out-of-range"})])
def test_static_int8_input_scales_are_held_to_real_activations(made, demo_bf16, tmp_path, factor, codes):
    def in_attention_only(tensors, config):
        static = config["config_groups"]["group_0"]
        dynamic = static["input_activations"] | {"dynamic": True, "strategy": "token"}
        config["config_groups"]["experts"] = static | {"targets": ["re:.*experts.*"], "input_activations": dynamic}
        for name in [name for name in tensors if name.endswith("input_scale")]:
            tensors.pop(name) if ".experts." in name else tensors[name].mul_(factor)

    model = edited(made("ct-w8a8-static"), tmp_path / "model", in_attention_only)
    result = workbench.compare(model, demo_bf16, **QUICK)
    assert set(problems(result)) == codes and result.output.kl_expected < 0.01


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
def test_int8_with_asymmetric_inputs_is_undecided(made, demo_bf16, engine):
    needs.vllm()
    result = workbench.compare(made("ct-w8a8-asym"), demo_bf16, **QUICK | {"engine": engine})
    assert (result.status, problems(result)) == ("undecided", {})
    assert "INT8 with asymmetric inputs" in " ".join(result.not_checked)


@pytest.mark.parametrize(("variant", "other"), [("ct-w8a8", "ct-w8a16-channel"), ("ct-w8a16-channel", "ct-w8a8")])
def test_int8_in_another_layout_than_the_config_says_is_refused(made, demo_bf16, tmp_path, variant, other):
    model = edited(made(variant), tmp_path / "model", lambda tensors, config: None)
    (model / "config.json").write_bytes((made(other) / "config.json").read_bytes())
    result = workbench.fix(model, reference=demo_bf16, dry_run=True, **QUICK)
    assert result.status == "broken" and "engine-refuses" in problems(result)


def test_int8_with_no_config_is_declared(made, tmp_path):
    model = edited(made("ct-w8a8"), tmp_path / "model", lambda _, config: config.clear())
    result = workbench.fix(model, tmp_path / "fixed", engine="rules")
    assert [found.details["stored"] for found in result.before.errors] == ["INT8"] and result.status == "sound"


def test_a_recording_holds_int8_to_the_cost_of_fp8_and_of_its_own_inputs(made, demo_bf16, tmp_path):
    workbench.record(demo_bf16, recording := tmp_path / "reference.safetensors", tokens=64, device="cpu")
    results = [workbench.compare(made(one), recording, engine="rules", device="cpu") for one in ("ct-mxfp8", *INT8[:2])]
    assert [result.status for result in results] == ["sound"] * 3
    fp8, *int8 = (result.output.kl_expected for result in results)
    assert all(fp8 < expected < 2 * fp8 for expected in int8)


def test_int8_rounds_outliers_badly_and_that_is_no_fault(demo_bf16, tmp_path):
    def with_outliers(tensors, _):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name][:, 7] = 16 * tensors[name].std()

    source = edited(demo_bf16, tmp_path / "source", with_outliers)
    workbench.quantize(source, tmp_path / "int8", scheme="int8", engine="rules")
    result = workbench.compare(tmp_path / "int8", source, **QUICK)
    assert (result.status, problems(result)) == ("sound", {}) and not any("GPTQ" in note for note in result.notes)
    assert all(0.022 < layer.weight_error < layer.weight_limit for layer in result.layers)


def named(tensors, module, *leaves):
    return next(name for leaf in leaves if (name := f"{module}.{leaf}") in tensors)


def scale(tensors, module):
    return named(tensors, module, "weight_scale", "scales")


def global_scale(tensors, module):
    return tensors[named(tensors, module, "weight_global_scale", "weight_scale_2")]


def input_scale(tensors, module):
    return named(tensors, module, "input_global_scale", "input_scale")


def codes(tensors, module):
    return tensors[named(tensors, module, "weight_packed", "qweight", "weight")]


def halve(tensors, module=DOWN):
    stored = tensors[scale(tensors, module)]
    stored.copy_(stored - 1 if stored.dtype == torch.uint8 else stored.float() / 2)


def nan_scale(tensors):
    stored = tensors[scale(tensors, UP)]
    stored[0, 0] = 255 if stored.dtype == torch.uint8 else torch.nan


def exchange(tensors, first, second):
    for name in [name for name in tensors if name.startswith(f"{first}.")]:
        other = second + name.removeprefix(first)
        tensors[name], tensors[other] = tensors[other], tensors[name]


def swap_nibbles(tensors):
    stored = codes(tensors, DOWN).view(torch.uint8)
    stored.copy_(stored << 4 | stored >> 4)


def regauge(tensors, module):
    """It still decodes rightly on its own."""
    global_scale(tensors, module).mul_(1 / 4 if f"{module}.weight_global_scale" in tensors else 4)
    halve(tensors, module), halve(tensors, module)


def cut(tensors):
    tensors[scale(tensors, QUERY)] = tensors[scale(tensors, QUERY)][:-1]


def lose(tensors):
    for name in [name for name in tensors if name.startswith(f"{DOWN}.")]:
        del tensors[name]


def exchange_experts(tensors):
    exchange(tensors, f"{LAYER}mlp.experts.5", f"{LAYER}mlp.experts.2")


EXCHANGED = {f"{LAYER}mlp.experts.{e}.{name}_proj" for e in (2, 5) for name in ("gate", "up", "down")}
FAULTS = {
    "halved": (PACKED + INT8, "scale-gain", {DOWN}, halve),
    "NaN scale": (PACKED + INT8, "bad-scale", {UP}, nan_scale),
    "no scale": (PACKED + INT8, "missing-scale", {UP}, lambda t: t.pop(scale(t, UP))),
    "cut scale": (PACKED + INT8, "scale-shape", {QUERY}, cut),
    "lost": (PACKED + INT8, "missing-tensor", {DOWN}, lose),
    "swapped": (PACKED + INT8, "gate-up-swapped", {GATE, UP}, lambda t: exchange(t, GATE, UP)),
    "exchanged": (PACKED + INT8, "experts-permuted", EXCHANGED, exchange_experts),
    "nibbles": (PACKED[:-1], "nibbles-swapped", {DOWN}, swap_nibbles),
    "rolled": (PACKED + INT8, "unexplained-error", {UP}, lambda t: codes(t, UP).copy_(codes(t, UP).roll(1, 0))),
    "a little large": (INT8, "scale-gain", {DOWN}, lambda t: t[scale(t, DOWN)].mul_(1.04)),
    "inverted": (INT8, "scale-inverted", {UP}, lambda t: t[scale(t, UP)].reciprocal_()),
    "no zero point": (
        ["ct-w4a16-asym", "awq"],
        "missing-scale",
        {UP},
        lambda t: t.pop(named(t, UP, "qzeros", "weight_zero_point")),
    ),
    "global inverted": (NVFP4, "global-scale-inverted", {UP}, lambda t: global_scale(t, UP).reciprocal_()),
    "global zero": (NVFP4, "bad-scale", {DOWN}, lambda t: global_scale(t, DOWN).zero_()),
    "global lost": (
        NVFP4,
        "missing-scale",
        {DOWN},
        lambda t: t.pop(named(t, DOWN, "weight_global_scale", "weight_scale_2")),
    ),
    "up apart": (NVFP4, "global-scale-mismatch", {UP}, lambda t: regauge(t, UP)),
    "q apart": (NVFP4, "global-scale-mismatch", {QUERY}, lambda t: regauge(t, QUERY)),
    "input NaN": (NVFP4, "bad-scale", {DOWN}, lambda t: t[input_scale(t, DOWN)].fill_(torch.nan)),
    "input zero": (NVFP4, "bad-scale", {DOWN}, lambda t: t[input_scale(t, DOWN)].zero_()),
    "input lost": (NVFP4, "missing-scale", {DOWN}, lambda t: t.pop(input_scale(t, DOWN))),
}


@pytest.mark.parametrize(("fault", "variant"), [(fault, variant) for fault in FAULTS for variant in FAULTS[fault][0]])
def test_a_planted_fault_is_named_and_fixed(made, demo_bf16, tmp_path, fault, variant):
    _, code, modules, plant = FAULTS[fault]
    broken = edited(made(variant), tmp_path / "broken", lambda tensors, _: plant(tensors))
    result = workbench.fix(broken, tmp_path / "fixed", reference=demo_bf16, **QUICK | {"tokens": 16})
    assert problems(result.before or result) == {code: modules}
    assert (result.status, problems(result), len(result.fixes)) == ("sound", {}, 1)
    headers = ({name: t.shape for name, t in tensors_of(f).items()} for f in (made(variant), tmp_path / "fixed"))
    assert next(headers) == next(headers)


def unlist(_, config):
    key = "ignore" if "ignore" in config else "exclude"
    config[key] = [entry for entry in config[key] if "mlp.gate" not in entry] + [ROUTER.replace("1", n) for n in "02"]


def repeat_prefix(tensors, _):
    for name in [name for name in tensors if name.startswith("model.layers.")]:
        tensors[f"model.{name}"] = tensors.pop(name)


def respell(tensors, _):
    tensors[f"{QUERY}.weight_scale_inv"] = tensors.pop(f"{QUERY}.weight_scale")


def as_in_quarks_memory(tensors, _):
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        tensors[name.replace("weight_scale", "weight_quantizer.scale")] = tensors.pop(name)


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
@pytest.mark.parametrize(
    ("variant", "plant", "code"),
    [
        *((variant, unlist, "unquantized-in-fp8-module") for variant in (*NVFP4, "ct-w4a16", "quark-mxfp4", *INT8[:2])),
        *((variant, repeat_prefix, "engine-refuses") for variant in ("ct-w4a16", "gptq", "awq")),
        *((variant, respell, "missing-scale") for variant in ("quark-fp8-channel", "quark-mxfp4", "ct-nvfp4")),
        *((variant, as_in_quarks_memory, "missing-scale") for variant in ("quark-fp8-channel", "quark-mxfp4")),
    ],
)
def test_a_fault_of_names_is_fixed_from_the_headers(made, tmp_path, variant, plant, code, engine):
    needs.vllm()
    result = workbench.fix(edited(made(variant), tmp_path / "broken", plant), tmp_path / "fixed", engine=engine)
    assert [found.code for found in (result.before or result).errors] == [code]
    assert result.status == "sound" and tensors_of(tmp_path / "fixed").keys() == tensors_of(made(variant)).keys()


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
def test_each_shared_case_is_blamed_on_its_module_and_fixed(tmp_path, engine):
    needs.vllm()
    options = QUICK | {"engine": engine, "reference": needs.shared("produced/bf16")}
    for name, build in runpy.run_path(needs.shared("tools/cases.py"))["CASES"]["formats"].items():
        case = build()
        result = workbench.fix(case.write(tmp_path / name), tmp_path / f"{name}-fixed", **options)
        (found,) = result.before.errors
        assert all(module.startswith(case.blame) for module in found.modules) and result.status == "sound", name


@pytest.mark.parametrize(
    ("scheme", "variant"), [("nvfp4", "ct-nvfp4a16"), ("mxfp4", "ct-mxfp4"), ("int4", "ct-w4a16"), ("int8", "ct-w8a8")]
)
def test_quantize_writes_what_llmcompressor_does_and_the_model_still_answers(
    made, demo_bf16, tmp_path, scheme, variant
):
    needs.vllm()
    assert workbench.quantize(demo_bf16, tmp_path / "ours", scheme=scheme, engine=needs.NEWEST_VLLM).status == "sound"
    ours, theirs = tensors_of(tmp_path / "ours"), tensors_of(made(variant))
    if scheme == "int8":  # ours has float32 scales, as vLLM holds them
        theirs = {n: t.float() if n.endswith("scale") else t for n, t in theirs.items()}
    assert {n: (t.dtype, t.shape) for n, t in ours.items()} == {n: (t.dtype, t.shape) for n, t in theirs.items()}
    errors = [
        workbench.compare(f, demo_bf16, **QUICK).layers[1].weight_error for f in (tmp_path / "ours", made(variant))
    ]
    assert errors[0] == pytest.approx(errors[1], rel=0.1 if scheme == "int8" else 0.03)  # theirs divides in BF16
    assert "Paris" in workbench.generate(tmp_path / "ours", "What is the capital of France?", engine="rules").text
