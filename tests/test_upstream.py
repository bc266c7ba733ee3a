"""A change in transformers or torch leaves a run undecided, with the cause. vLLM's: engines/test_kernel_names.py."""

import pkgutil

import pytest
from transformers import AttentionInterface, PreTrainedModel

import workbench
from tests.architectures import tiny_architecture
from tests.models import reconfigured
from workbench.checkpoint import conversion
from workbench.errors import WorkbenchError

QUICK = {"engine": "rules", "tokens": 64, "device": "cpu"}
QWEN = "transformers.models.qwen3_moe.modeling_qwen3_moe"
FP8_CACHE = "--kv-cache-dtype fp8"
PRIVATE_NAMES = [
    "transformers.PreTrainedModel._get_dtype_plan",
    "transformers.PreTrainedConfig._decode_special_floats",
    "transformers.PreTrainedModel._from_config",
    f"{QWEN}.Qwen3MoeExperts._apply_gate",
    "transformers.modeling_outputs.MoeModelOutputWithPast",
    "transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS",
    "transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "transformers.conversion_mapping.get_checkpoint_conversion_mapping",
    "transformers.core_model_loading.WeightConverter",
    "transformers.core_model_loading.WeightTransform.rename_source_key",
    "transformers.core_model_loading.WeightTransform.add_tensor",
    "transformers.utils.chat_template_utils.render_jinja_template",
    "torch.utils._pytree.tree_map_only",
    "torch.utils._pytree.treespec_dumps",
]


@pytest.fixture
def remove(monkeypatch):
    def removed(path):
        pkgutil.resolve_name(QWEN)  # a release that drops a name still imports
        owner, _, name = path.rpartition(".")
        monkeypatch.delattr(pkgutil.resolve_name(owner), name)
        return name

    conversion._transforms.cache_clear()
    yield removed
    conversion._transforms.cache_clear()
    conversion._tensor_names.cache_clear()


def assert_undecided(result, cause):
    assert (result.status, result.errors, result.output) == ("undecided", [], None)
    assert cause in result.not_checked[0] and "config.json" not in result.not_checked[0]


@pytest.mark.parametrize("path", PRIVATE_NAMES)
def test_a_private_name_that_is_gone_is_given_as_the_cause(path, remove, demo_fp8, demo_bf16):
    name = remove(path)
    assert_undecided(workbench.compare(demo_fp8, demo_bf16, **QUICK), name)


@pytest.mark.parametrize("path", [*PRIVATE_NAMES[:2], *PRIVATE_NAMES[6:8]])
def test_every_command_gives_the_cause(path, remove, demo_fp8, demo_bf16, tmp_path):
    name = remove(path)
    assert workbench.audit(demo_fp8, engine="rules", values=True).status == "sound"  # it runs no model
    assert_undecided(workbench.compare(demo_fp8, **QUICK), name)
    assert_undecided(workbench.diff(demo_fp8, demo_fp8, **QUICK), name)
    for command in (
        lambda: workbench.plan(demo_fp8, demo_bf16, **QUICK),
        lambda: workbench.record(demo_bf16, tmp_path / "recording", tokens=64),
        lambda: workbench.generate(demo_fp8, "Hello", engine="rules"),
    ):
        with pytest.raises(WorkbenchError, match=name) as refusal:
            command()
        assert "config.json" not in str(refusal.value)


def test_a_changed_signature_is_not_blamed_on_the_config(demo_fp8, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "_from_config", classmethod(lambda cls, config: cls(config)))
    assert_undecided(workbench.compare(demo_fp8, **QUICK), "unexpected keyword argument 'dtype'")


def test_a_bad_config_still_is(demo_fp8, tmp_path):
    with pytest.raises(WorkbenchError, match="config.json: transformers cannot build this model"):
        workbench.compare(reconfigured(demo_fp8, tmp_path / "bad", hidden_act="none of them"), **QUICK)


def test_buffers_that_are_no_longer_computed_are_not_run(demo_fp8, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "_init_weights", lambda self, module: None)
    assert_undecided(workbench.compare(demo_fp8, **QUICK), "inv_freq")


def test_attention_that_bypasses_the_registry_matters_only_to_a_quantized_cache(demo_fp8, demo_bf16, monkeypatch):
    before = workbench.compare(demo_fp8, demo_bf16, **QUICK)
    monkeypatch.setattr(f"{QWEN}.ALL_ATTENTION_FUNCTIONS", AttentionInterface())
    after = workbench.compare(demo_fp8, demo_bf16, **QUICK)
    assert (after.status, after.output.kl) == ("sound", before.output.kl)
    cause = "Qwen3MoeAttention bypasses"
    assert_undecided(workbench.compare(demo_fp8, demo_bf16, launch=FP8_CACHE, **QUICK), cause)
    assert_undecided(workbench.compare(demo_fp8, launch=FP8_CACHE, **QUICK), cause)
    assert_undecided(workbench.diff(demo_fp8, demo_fp8, launch=FP8_CACHE, **QUICK), cause)
    with pytest.raises(WorkbenchError, match=cause):
        workbench.generate(demo_fp8, "Hello", engine="rules", launch=FP8_CACHE)


def test_latent_attention_that_bypasses_the_registry_is_half_rounded_and_so_undecided(tmp_path, monkeypatch):
    tiny_architecture("deepseek_v3", tmp_path)
    registry = "transformers.models.deepseek_v3.modeling_deepseek_v3.ALL_ATTENTION_FUNCTIONS"
    monkeypatch.setattr(registry, AttentionInterface())
    assert_undecided(workbench.compare(tmp_path, launch=FP8_CACHE, **QUICK), "DeepseekV3Attention bypasses")


@pytest.mark.parametrize("model_type", ["minimax", "nemotron_h", "kimi_linear"])
def test_layers_that_keep_no_kv_cache_are_no_bypass(model_type, tmp_path):
    tiny_architecture(model_type, tmp_path)
    assert workbench.compare(tmp_path, launch=FP8_CACHE, **QUICK).output.kl > 0
