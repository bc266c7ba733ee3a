"""The config and the tokenizer against the reference's."""

import json
import shutil

import pytest

import workbench
from tests.faults import OUT, W, make_static
from tests.models import edited, problems, reconfigured, tiny_model, with_json
from workbench.checkpoint.catalog import Key
from workbench.checkpoint.sources import open_checkpoint
from workbench.diagnosis.divergence import kl_out_of_range
from workbench.engines import choose_engine
from workbench.measure.measurement import Measurement
from workbench.measure.records import OutputMetrics
from workbench.measure.weights.pair import ModelPair

QUICK = {"engine": "rules", "tokens": 128, "device": "cpu"}
ROPE = {"rope_theta": 10000.0, "rope_type": "default"}
HARMFUL = {
    "rope_theta": {"rope_parameters": ROPE | {"rope_theta": 10}},
    "rope_theta, as transformers 4 has it": {"rope_parameters": None, "rope_theta": 10},
    "rope_type": {"rope_parameters": ROPE | {"rope_type": "linear", "factor": 4.0}},
    "rms_norm_eps": {"rms_norm_eps": 1.0},
    "tie_word_embeddings": {"tie_word_embeddings": True},
    "num_experts_per_tok": {"num_experts_per_tok": 4},
    "norm_topk_prob": {"norm_topk_prob": None},
    "hidden_act": {"hidden_act": "gelu", "use_cache": False},
    "sliding_window": {"use_sliding_window": True, "sliding_window": 4},
}
HARMLESS = [
    {"rope_parameters": None, "rope_theta": 10000, "rope_scaling": None},
    {"num_local_experts": None, "num_experts": 8},
    {"dtype": None, "torch_dtype": "bfloat16", "transformers_version": "4.51.0", "use_cache": False},
    {"hidden_act": "swish", "rms_norm_eps": None, "attention_bias": None},
    {"attention_dropout": 0.1, "router_aux_loss_coef": 0.5, "initializer_range": 1.0, "pad_token_id": 3},
    {"sliding_window": 4, "max_position_embeddings": 4096, "intermediate_size": 999},
]


@pytest.fixture(scope="module")
def healthy(demo_fp8, demo_bf16):
    return workbench.compare(demo_fp8, demo_bf16, **QUICK)


@pytest.mark.parametrize("name", HARMFUL)
@pytest.mark.slow
def test_a_field_that_changes_the_output_is_named_and_restored(demo_fp8, demo_bf16, healthy, tmp_path, name):
    broken = reconfigured(demo_fp8, tmp_path / "broken", **HARMFUL[name])
    result = workbench.fix(broken, tmp_path / "fixed", reference=demo_bf16, **QUICK)
    (found,) = result.before.errors
    assert found.code == "config-mismatch" and f"`{name.partition(',')[0]}`" in found.message
    assert "use_cache" not in found.message
    assert result.before.output.reference_perplexity == healthy.output.reference_perplexity
    assert result.before.output.kl != healthy.output.kl == result.before.output.kl_expected
    assert result.status == "sound"
    assert workbench.compare(tmp_path / "fixed", demo_bf16, **QUICK).output == healthy.output


@pytest.mark.parametrize("changes", HARMLESS)
@pytest.mark.slow
def test_a_field_that_moved_or_has_no_effect_is_no_fault(demo_fp8, demo_bf16, healthy, tmp_path, changes):
    result = workbench.compare(reconfigured(demo_fp8, tmp_path / "respelt", **changes), demo_bf16, **QUICK)
    assert (result.status, problems(result), result.output) == ("sound", {}, healthy.output)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("granitemoe", "logits_scaling", 1.0),
        ("granitemoe", "embedding_multiplier", 1.0),
        ("granitemoe", "residual_multiplier", 0.5),
        ("granitemoe", "num_experts_per_tok", 1),
        ("deepseek_v3", "routed_scaling_factor", 1.0),
        ("deepseek_v3", "rope_interleave", False),
        ("mixtral", "sliding_window", 4),
        ("llama", "num_hidden_layers", 1),
    ],
)
def test_other_families_fields_are_found_with_no_list_of_them(tmp_path, family, field, value):
    tiny_model(family, tmp_path / "bf16")
    result = workbench.compare(
        reconfigured(tmp_path / "bf16", tmp_path / "m", **{field: value}), tmp_path / "bf16", **QUICK
    )
    assert [found.details["fields"] for found in result.errors if found.code == "config-mismatch"] == [[field]]


@pytest.mark.parametrize(
    ("field", "value"),
    [("hidden_size", 512), ("vocab_size", 500), ("num_key_value_heads", 4), ("num_experts_per_tok", 9)],
)
@pytest.mark.slow
def test_a_size_that_contradicts_the_tensors_is_one_error_and_is_fixed(demo_fp8, demo_bf16, tmp_path, field, value):
    broken = reconfigured(demo_fp8, tmp_path / "broken", **{field: value})
    result = workbench.fix(broken, reference=demo_bf16, dry_run=True, **QUICK)
    for checked in (workbench.audit(broken, engine="rules"), workbench.compare(broken, **QUICK), result.before):
        (found,) = checked.errors
        assert found.code == "size-mismatch" and f"`{field}`" in found.message
    assert result.status == "sound"
    with pytest.raises(workbench.WorkbenchError, match=field):
        workbench.generate(broken, "Hello", engine="rules")


def edit_tokenizer(folder, change):
    document = json.loads((folder / "tokenizer.json").read_text())
    change(document)
    (folder / "tokenizer.json").write_text(json.dumps(document))


def exchange_ids(document):
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]


def retemplate(folder, change):
    (folder / "chat_template.jinja").write_text(change((folder / "chat_template.jinja").read_text()))


TOKENIZER_FAULTS = {
    "ids exchanged": ("vocabulary", lambda f: edit_tokenizer(f, exchange_ids)),
    "merges lost": ("vocabulary", lambda f: edit_tokenizer(f, lambda document: document["model"].update(merges=[]))),
    "template lost": ("template", lambda f: (f / "chat_template.jinja").unlink()),
    "template changed": ("template", lambda f: retemplate(f, lambda text: f"System.{text}")),
    "template broken": ("template", lambda f: retemplate(f, lambda text: text + "{% if %}")),
    "stop token changed": ("stop-tokens", lambda f: with_json(f / "generation_config.json", eos_token_id=7)),
    "end token changed": ("stop-tokens", lambda f: with_json(f / "tokenizer_config.json", eos_token="a")),
}


@pytest.mark.parametrize("name", TOKENIZER_FAULTS)
def test_a_changed_tokenizer_is_named_and_restored(demo_fp8, demo_bf16, tmp_path, name):
    fault, plant = TOKENIZER_FAULTS[name]
    plant(broken := shutil.copytree(demo_fp8, tmp_path / "broken"))
    result = workbench.fix(broken, tmp_path / "fixed", reference=demo_bf16, **QUICK)
    assert [(f.code, f.details["fault"]) for f in result.before.errors] == [("tokenizer-mismatch", fault)]
    assert problems(workbench.compare(tmp_path / "fixed", demo_bf16, **QUICK)) == {}


def test_a_tokenizer_saved_another_way_is_no_fault(demo_fp8, demo_bf16, tmp_path):
    folder = shutil.copytree(demo_fp8, tmp_path / "saved")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    with_json(folder / "tokenizer_config.json", chat_template="{# moved #}" + template)
    with_json(folder / "generation_config.json", eos_token_id=[511], temperature=0.6)
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_tokenizer(folder, lambda document: document.update(truncation=truncation))
    assert problems(workbench.compare(folder, demo_bf16, **QUICK)) == {}


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "minimax_m2"])
def test_a_router_bias_dropped_from_every_layer_is_an_error(tmp_path, family):
    tiny_model(family, tmp_path / "bf16")
    dropped = []

    def drop(tensors, _):
        dropped.extend(name for name in tensors if name.endswith("correction_bias"))
        for name in dropped:
            del tensors[name]

    result = workbench.fix(
        edited(tmp_path / "bf16", tmp_path / "m", drop), reference=tmp_path / "bf16", dry_run=True, **QUICK
    )
    assert problems(result.before) == {"missing-tensor": set(dropped)}
    assert result.status == "sound"


@pytest.mark.parametrize("module", ["model.norm", "lm_head", "model.layers.0.self_attn.k_norm"])
def test_an_audit_of_values_sees_zeros(demo_fp8, tmp_path, module):
    broken = edited(demo_fp8, tmp_path / "broken", lambda tensors, _: tensors[module + W].zero_())
    assert problems(workbench.audit(broken, values=True, engine="rules")) == {"zero-weight": {module}}


def test_input_scales_that_flush_the_activations_are_never_sound(demo_fp8, demo_bf16, tmp_path):
    def flush(tensors, config):
        make_static(tensors, config)
        tensors[f"{OUT}.input_scale"].fill_(1e4)

    result = workbench.fix(edited(demo_fp8, tmp_path / "m", flush), reference=demo_bf16, dry_run=True, **QUICK)
    assert result.before.status != "sound" and OUT in problems(result.before)["kl-out-of-range"]
    assert result.status == "sound"


def test_a_few_ruined_tokens_do_not_hide_in_their_own_standard_error(demo_fp8):
    engine, model = choose_engine("rules"), open_checkpoint(demo_fp8)
    pair = ModelPair.of(engine.loader(model, engine.predict(model)), None)
    output = OutputMetrics(64, kl=0.18, top1_agreement=0.97, kl_standard_error=0.17, kl_expected=0.0007)
    (found,) = kl_out_of_range(pair, Measurement({}, [], output, suspects={Key(1, "self_attn.o_proj.weight")}))
    assert (found.severity, found.modules) == ("error", [OUT])


def test_many_small_errors_that_add_up_are_never_sound(tmp_path):
    tiny_model("llama", tmp_path / "bf16", initializer_range=0.1)

    def drift(tensors, _):
        for name in tensors:
            if name.endswith("norm.weight"):
                tensors[name] *= 1.025

    result = workbench.compare(edited(tmp_path / "bf16", tmp_path / "m", drift), tmp_path / "bf16", **QUICK)
    assert result.status != "sound" and set(problems(result)) == {"kl-out-of-range"}
