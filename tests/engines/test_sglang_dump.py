"""SGLang's own model runner and dumper on the CPU, started by the recipe that users are given."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import workbench
from tests import needs
from tests.models import tiny_model
from workbench import WorkbenchError
from workbench.engines.sglang import PACKAGE, dump_recipe
from workbench.resources import DEMO_MODEL

pytestmark = pytest.mark.slow

ON_CPU = "--device cpu --attention-backend torch_native --max-total-tokens 512"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 1e4}
FAMILIES = {
    "deepseek_v3": {
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    },
    "qwen2_moe": {},
}
ONE_LAYER = dump_recipe.LAYERS_FILTER
# On a GPU, kernels do the work of these modules without calling them.
UNCALLED = "not search('[qk]_norm|fused_qkv_a', name)"
ENGINES = {  # by model and flags: each dump's name, which may be one of `run_sglang.CHANGES`, and its filter
    ("demo", ""): {"qwen3": None, "fused-norms": UNCALLED, "one-layer": ONE_LAYER}
    | dict.fromkeys(("softmax-scale", "not-renormalised", "epsilon", "fp8-cache")),
    ("demo", "--tp 2 --ep-size 2"): dict.fromkeys(("expert-parallel", "experts-of-a-rank")),
    ("deepseek_v3", "--tp 2"): dict.fromkeys(("deepseek", "factor-in-topk", "no-scaling-factor", "shared-activation")),
    ("deepseek_v3", "--enforce-shared-experts-fusion"): {"fused-shared-expert": UNCALLED},
    ("qwen2_moe", ""): {"gated-shared-expert": None},
}


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    needs.sglang()
    folder, models = tmp_path_factory.mktemp("sglang"), {"demo": DEMO_MODEL}
    for family, settings in FAMILIES.items():
        tiny_model(family, models.setdefault(family, folder / family), **settings)
        for path in DEMO_MODEL.glob("tokenizer*"):
            shutil.copy(path, models[family])
    ids = torch.randint(3, 300, (3, 18), generator=torch.Generator().manual_seed(0)).tolist()
    requests, engines, dumps = {"batches": [[ids[0], ids[1][:13]], [ids[2][:9]]], "decoded": 2}, [], {}
    for (model, flags), own in ENGINES.items():
        flags = f"{flags} {ON_CPU} {dump_recipe.FLAGS}"
        engines.append({"arguments": ["--model-path", str(models[model]), *flags.split()], "dumps": own, **requests})
        dumps |= dict.fromkeys(own, (models[model], f"{dump_recipe.VARIABLES} sglang serve --model-path M {flags}"))
    (folder / "engines.json").write_text(json.dumps(engines))
    variables = dict(word.split("=") for word in dump_recipe.VARIABLES.split()) | {"PYTHONPATH": str(needs.ROOT)}
    command = [PACKAGE.python_for(PACKAGE.tested), Path(__file__).with_name("run_sglang.py"), "engines.json"]
    run = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr[-4000:]

    def trace(name, flags="", **options):
        """With `flags` None, the launch line is not given."""
        model, line = dumps[name]
        launch = None if flags is None else f"{line} {flags}"
        return workbench.trace(model, dump=folder / "dump" / name, launch=launch, **options)

    return trace


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "fused-norms",
        "one-layer",
        "expert-parallel",
        "deepseek",
        "factor-in-topk",
        "fused-shared-expert",
        "gated-shared-expert",
    ],
)
def test_a_healthy_engine_is_sound(traced, name):
    result = traced(name)
    assert (result.status, result.findings, result.coverage.open_gaps) == ("sound", [], [])
    assert [token.decoded for token in result.traced.tokens].count(True) == 6 and len(result.traced.tokens) == 46
    steps = {row.step for row in result.trace if row.layer == 1}
    assert steps >= {"norm", "projection", "rope", "attention", "router", "routing", "experts", "residual"}
    assert name != "one-layer" or {row.layer for row in result.trace} == {1, None}


@pytest.mark.parametrize(
    ("name", "module", "words"),
    [
        ("softmax-scale", "self_attn", "softmax"),
        ("not-renormalised", "mlp.gate", "renormalised"),
        ("epsilon", "post_attention_layernorm", "epsilon"),
        ("no-scaling-factor", "mlp.experts", "gain of 0.4"),
        ("shared-activation", "mlp.shared_experts", "gain of 2"),
        ("experts-of-a-rank", "mlp.experts", "rank 1"),
    ],
)
def test_a_fault_is_located_and_nothing_else_is_blamed(traced, name, module, words):
    (finding,) = traced(name).errors
    assert finding.modules and all(one.startswith(f"model.layers.1.{module}") for one in finding.modules)
    assert words in finding.message


def test_with_no_launch_line_rounding_is_no_fault_and_a_fault_still_is(traced, tmp_path):
    assert traced("qwen3", None).status == "sound"
    assert traced("fp8-cache", "--kv-cache-dtype fp8_e4m3").status == "sound"
    assert traced("fp8-cache").status == "broken"
    unsure = traced("fp8-cache", None, reproducer=tmp_path / "reproducer")
    assert (unsure.status, unsure.findings) == ("undecided", [])
    assert "--launch" in str(unsure.coverage.open_gaps[0]) and not (tmp_path / "reproducer").exists()
    assert [one.modules for one in traced("softmax-scale", None).errors] == [["model.layers.1.self_attn"]]


def test_a_dump_can_be_saved_and_judged_again(traced, tmp_path):
    first = traced("experts-of-a-rank", save=tmp_path / "saved")
    assert workbench.trace(DEMO_MODEL, dump=tmp_path / "saved").findings == first.findings != []
    with pytest.raises(WorkbenchError, match="leave out --launch"):
        workbench.trace(DEMO_MODEL, dump=tmp_path / "saved", launch="sglang serve --model-path M")
