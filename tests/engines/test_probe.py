"""What the real vLLM does with small checkpoints, told in the checkpoint's names."""

import gc
import json
import re
import sys
from dataclasses import replace

import pytest
import torch

import workbench
from tests.engines import tiny
from tests.faults import FAULTS
from tests.models import edited, problems, tiny_model
from workbench import cli
from workbench.engines import choose_engine
from workbench.engines.load_report import Unloaded
from workbench.engines.process import EngineProcess
from workbench.engines.vllm.engine_names import expert_layout, ignore_entries
from workbench.formats.fp8 import FP8
from workbench.formats.unquantized import UNQUANTIZED

LAYER = "model.layers.1"
Q, OUT, COLD = f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.experts.2.up_proj"
ROUTERS = {f"model.layers.{layer}.mlp.gate" for layer in range(2)}
FLOAT32_MIN = torch.finfo(torch.float32).min


def load_report(checkpoint, version):
    return choose_engine(version).load(checkpoint)


def listing(checkpoint, *entries):
    listed = checkpoint.config["quantization_config"]["modules_to_not_convert"]
    return tiny.configured(checkpoint, "block", [*listed, *entries])


def experts_of(checkpoint):
    return {name for name, module in checkpoint.modules.items() if module.place.role == "expert"}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_healthy_checkpoint_of_each_family_has_no_finding(newest, family):
    result = workbench.audit(
        tiny.quantized(family, layout="fused" if family == "qwen3_vl_moe" else None), engine=newest
    )
    assert (result.engine.basis, problems(result)) == ("observed", {})


@pytest.mark.parametrize("dialect", tiny.DIALECTS)
def test_a_healthy_checkpoint_of_each_dialect_has_no_finding(newest, dialect):
    assert problems(workbench.audit(tiny.quantized("qwen3_moe", dialect), engine=newest)) == {}


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "mixtral", "deepseek_v3", "glm4_moe", "llama"])
def test_the_oldest_release_raises_no_false_alarm(oldest, family):
    result = workbench.audit(tiny.quantized(family), engine=oldest)
    assert (result.engine.version, result.engine.basis, problems(result)) == (oldest, "observed", {})


def test_each_module_has_its_method_and_holder(release):
    built = load_report(tiny.quantized("qwen3_moe"), release).built
    assert built[Q][:3] == (FP8, f"{LAYER}.self_attn.qkv_proj", "Fp8LinearMethod")
    assert built[COLD][:3] == (FP8, f"{LAYER}.mlp.experts", "Fp8MoEMethod")
    assert built[f"{LAYER}.mlp.gate"][:3] == (UNQUANTIZED, f"{LAYER}.mlp.gate", "UnquantizedLinearMethod")


@pytest.mark.parametrize(("module", "fill"), [(COLD, 1.0), (Q, FLOAT32_MIN)])
def test_one_missing_scale_is_traced_to_its_expert_or_shard(release, module, fill):
    broken = tiny.quantized("qwen3_moe").with_tensors({f"{module}.weight_scale_inv": None})
    (gap,) = load_report(broken, release).unloaded
    assert gap == Unloaded(gap.parameter, (f"{module}.weight_scale_inv",), fill)
    assert problems(workbench.audit(broken, engine=release)) == {"missing-scale": {module}}


def test_a_half_ignored_qkv_is_refused_in_vllm_s_words_and_hides_nothing(release):
    broken = listing(tiny.quantized("qwen3_moe"), Q).with_tensors({f"{COLD}.weight_scale_inv": None})
    result = workbench.audit(broken, engine=release)
    assert problems(result) == {"mixed-fused-module": {Q}, "missing-scale": {COLD}}
    (mixed,) = (found for found in result.errors if found.code == "mixed-fused-module")
    assert f"vLLM {release} refuses" in mixed.message and "some but not all shards" in mixed.message


def test_what_vllm_refused_to_build_is_marked_predicted(release):
    result = workbench.audit(listing(tiny.quantized("qwen3_moe"), Q), engine=release)
    predicted = {row.name for row in result.modules if row.engine_basis != "observed"}
    assert predicted == {f"{LAYER}.self_attn.{name}_proj" for name in "qkv"}
    assert any("observed, but predicted for 3 modules" in line for line in result.checked)
    assert result.to_html().count("(predicted)") == 3


def test_nothing_is_marked_observed_in_a_model_that_vllm_never_built(newest):
    model = tiny.quantized("qwen3_moe")
    del (settings := dict(model.config["quantization_config"]))["activation_scheme"]
    result = workbench.audit(replace(model, config=model.config | {"quantization_config": settings}), engine=newest)
    assert (result.engine.basis, result.errors[0].code) == ("observed", "engine-refuses")
    assert {row.engine_basis for row in result.modules} == {"predicted"}


def test_loading_goes_on_past_each_refused_tensor(release):
    strays = ["model.layers.0.self_attn.stray.weight", "model.layers.1.mlp.stray.weight"]
    changes = dict.fromkeys(strays, tiny.header("BF16", 8)) | {f"{OUT}.weight_scale_inv": None}
    result = workbench.audit(tiny.quantized("qwen3_moe").with_tensors(changes), engine=release)
    refused = {name.removesuffix(".weight") for name in strays}
    assert problems(result) == {"engine-refuses": refused, "missing-scale": {OUT}}
    assert any(f"at `{strays[0]}`" in found.message for found in result.errors)


def test_granite_s_numbered_experts_are_silently_dropped(newest):
    granite = tiny.quantized("granitemoe", layout="w1")
    result = workbench.audit(granite, engine=newest)
    assert problems(result) == {"tensor-not-loaded": experts_of(granite)}
    assert "silently drops" in result.errors[0].message


@pytest.mark.parametrize(
    ("layout", "verdicts"),
    [
        ("w1", [[], ["tensor-not-loaded"]]),
        ("gate_proj", [["engine-refuses"], []]),
        ("fused", [["engine-refuses"], []]),
        ("granite", [["engine-refuses"], ["engine-refuses"]]),
    ],
)
def test_granite_s_verdict_differs_by_release(oldest, newest, layout, verdicts):
    result = workbench.audit(tiny.quantized("granitemoe", layout=layout), engine=[oldest, newest])
    rows = [(row.version, row.basis, row.loads, row.codes) for row in result.engines]
    assert rows == [(v, "observed", not codes, codes) for v, codes in zip((oldest, newest), verdicts, strict=True)]


def test_the_command_prints_one_table_of_the_releases(oldest, newest, tmp_path, monkeypatch, capsys):
    tiny_model("granitemoe", tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", engine=oldest)
    engines = ["--engine", oldest, "--engine", newest]
    monkeypatch.setattr(sys, "argv", ["", "audit", f"{tmp_path}/fp8", *engines, "--json", f"{tmp_path}/out.json"])
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    gc.enable()
    rows = [re.findall(r"[\w.-]+", line) for line in capsys.readouterr().out.splitlines()]
    assert ["vLLM", oldest, "observed", "yes"] in rows and [
        "vLLM",
        newest,
        "observed",
        "NO",
        "tensor-not-loaded",
    ] in rows
    assert [row["loads"] for row in json.loads((tmp_path / "out.json").read_text())["engines"]] == [True, False]


def test_hiding_the_list_casts_the_routers_and_leaves_their_scales(release):
    result = workbench.audit(tiny.quantized("qwen3_moe"), engine=release, hide_modules_to_not_convert=True)
    assert problems(result) == {"unquantized-in-fp8-module": ROUTERS}
    assert any(note.startswith("What-if") for note in result.notes)
    seen = load_report(tiny.configured(tiny.quantized("qwen3_moe"), "block", []), release)
    assert set(seen.cast) == {f"{name}.weight" for name in ROUTERS}
    assert {gap[1:] for gap in seen.unloaded} == {((f"{name}.weight_scale_inv",), FLOAT32_MIN) for name in ROUTERS}


def test_whole_blocks_on_every_rank_are_no_finding(release):
    assert problems(workbench.audit(tiny.quantized("qwen3_moe"), engine=release, tp=2)) == {}


def test_cut_blocks_are_an_error_or_a_warning_as_the_release_behaves(oldest, newest):
    model = tiny.quantized("qwen3_moe")
    for version, severity in ((oldest, "error"), (newest, "warning")):
        (found,) = workbench.audit(model, engine=version, tp=4).findings
        assert (found.code, found.severity, set(found.modules)) == ("block-vs-tp", severity, experts_of(model))
        assert found.details["working_sizes"] == [1, 2]


def test_a_size_that_the_heads_do_not_allow_hides_nothing(release):
    broken = tiny.quantized("qwen3_moe").with_tensors({f"{COLD}.weight_scale_inv": None})
    result = workbench.audit(broken, engine=release, tp=3)
    assert problems(result) == {"engine-refuses": set(), "missing-scale": {COLD}}


def test_a_family_newer_than_the_release_is_named_as_that(oldest):
    (found,) = workbench.audit(tiny.quantized("qwen3_next"), engine=oldest).errors
    assert found.code == "engine-refuses" and "Try a newer vLLM" in found.message


def test_an_unknown_quant_method_is_vllm_s_refusal(newest):
    model = tiny.quantized("qwen3_moe")
    unknown = replace(model, config=model.config | {"quantization_config": {"quant_method": "home-made"}})
    assert any("Unknown quantization method" in f.message for f in workbench.audit(unknown, engine=newest).errors)


@pytest.mark.parametrize(
    ("family", "dialect"),
    [("qwen3_moe", "block"), ("minimax_m2", "block"), ("deepseek_v3", "compressed-block"), ("qwen3_5_moe", "block")],
)
def test_our_spelling_of_an_ignore_list_reaches_exactly_those_modules(newest, family, dialect):
    source = tiny.plain(family)
    kept = [module for module in source.modules.values() if module.place.layer == 1 or tiny.usually_plain(module)]
    listed = tiny.configured(source, dialect, [])
    listed = tiny.configured(source, dialect, ignore_entries(listed, kept, newest))
    mixed = tiny.stored_as_fp8(listed, dialect, [module for module in source.modules.values() if module not in kept])
    assert problems(workbench.audit(mixed, engine=newest)) == {}


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_our_choice_of_expert_names_loads(release, family):
    model = tiny.quantized(family, layout=expert_layout(tiny.plain(family), release))
    assert problems(workbench.audit(model, engine=release)) == {}


def test_compare_and_generate_compute_with_the_unloaded_scales(newest, demo_fp8, demo_bf16, tmp_path):
    broken = edited(demo_fp8, tmp_path / "broken", FAULTS["routers_unlisted"].plant)
    result = workbench.compare(broken, demo_bf16, engine=newest, tokens=32, device="cpu")
    assert (result.engine.basis, list(problems(result))) == ("observed", ["unquantized-in-fp8-module"])
    assert result.output.first_non_finite == "layer 0, router"
    sound, garbage = (workbench.generate(m, "The", max_tokens=6, engine=newest).text for m in (demo_fp8, broken))
    assert len(set(garbage)) == 1 < len(set(sound))


def test_compare_follows_the_release_that_was_asked(oldest, newest, tmp_path):
    """The newest drops these experts and the oldest loads them. The rules know only the first."""
    tiny_model("granitemoe", tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", engine=oldest)
    loaded, dropped = (
        workbench.compare(tmp_path / "fp8", tmp_path / "bf16", engine=version, tokens=32, device="cpu").layers
        for version in (oldest, newest)
    )
    assert max(layer.moe_error for layer in loaded) < 0.1
    assert [layer.moe_error for layer in dropped] == pytest.approx([1, 1])


def test_a_fix_asks_vllm_once_before_and_once_after(newest, demo_fp8, tmp_path, monkeypatch):
    broken = edited(demo_fp8, tmp_path / "broken", FAULTS["routers_unlisted"].plant)
    asked, ask = [], EngineProcess.ask
    monkeypatch.setattr(EngineProcess, "ask", lambda *given: asked.append(given) or ask(*given))
    result = workbench.fix(broken, dry_run=True, engine=newest)
    assert (result.before.ok, result.ok, len(asked)) == (False, True, 2)
