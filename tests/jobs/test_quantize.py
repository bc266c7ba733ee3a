"""`quantize` says sound only of finite weights, for the engines that it asked."""

import math
import subprocess
import sys

import pytest
import torch

import workbench
from tests.models import edited, problems, tensors_of
from workbench import WorkbenchError
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.tensors import total_bytes
from workbench.formats import SCHEMES

LAYER = "model.layers.1"
EXPERT = f"{LAYER}.mlp.experts.3"


def spoilt(source, out, name, value):
    return edited(source, out, lambda tensors, _: tensors[name].view(-1)[-1:].fill_(value))


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_bad_weight_is_named_in_every_scheme(demo_bf16, tmp_path, scheme, value):
    source = spoilt(demo_bf16, tmp_path / "bf16", f"{EXPERT}.up_proj.weight", value)
    result = workbench.quantize(source, tmp_path / "out", scheme=scheme)
    assert (result.status, problems(result)) == ("broken", {"nan-weight": {f"{EXPERT}.up_proj"}})


@pytest.mark.parametrize("module", ["model.embed_tokens", "model.norm", f"{LAYER}.mlp.gate"])
def test_so_is_one_in_a_tensor_that_is_only_copied(demo_bf16, tmp_path, module):
    result = workbench.quantize(spoilt(demo_bf16, tmp_path / "bf16", f"{module}.weight", math.inf), tmp_path / "out")
    assert (result.status, problems(result)) == ("broken", {"nan-weight": {module}})


def test_a_healthy_source_is_read_once_and_the_engines_are_named(demo_bf16, tmp_path):
    source, sizes = open_checkpoint(demo_bf16), []
    for shard in {tensor.shard for tensor in source.tensors.values()}:
        shard.on_read = lambda shard, offset, data: sizes.append(len(data))
    result = workbench.quantize(source, tmp_path / "out")
    assert (result.status, result.findings, sum(sizes)) == ("sound", [], total_bytes(source.tensors))
    assert "for vLLM" in result.verdict
    assert all(f"Whether {title} loads it" in " ".join(result.not_checked) for title in ("SGLang", "transformers"))


@pytest.mark.parametrize(
    ("options", "powers"),
    [
        ({"gpu": "h100"}, True),
        ({"gpu": "a100"}, False),
        ({"gpu": "h100", "launch": "VLLM_USE_DEEP_GEMM_E8M0=0 vllm serve m"}, False),
        ({"gpu": "h100", "pow2_scales": False}, False),
        ({"gpu": "h100", "scheme": "channel"}, False),
    ],
)
def test_scales_are_powers_of_two_where_others_would_be_rounded_again(demo_bf16, tmp_path, options, powers):
    result = workbench.quantize(demo_bf16, tmp_path / "out", **{"pow2_scales": None} | options)
    exponents = torch.cat([t.log2().flatten() for name, t in tensors_of(tmp_path / "out").items() if "scale" in name])
    assert (result.status, torch.equal(exponents, exponents.round())) == ("sound", powers)


def test_what_an_ignored_part_keeps_in_bf16_with_it_is_named(demo_bf16, tmp_path):
    result = workbench.quantize(demo_bf16, tmp_path / "out", ignore=[EXPERT, f"{LAYER}.self_attn.q_proj"])
    written = open_checkpoint(tmp_path / "out").modules
    plain = {name for name, module in written.items() if module.dtype == "BF16" and name.endswith("_proj")}
    asked = {name for name in plain if name.startswith(f"{EXPERT}.") or name.endswith("q_proj")}
    assert len(plain - asked) == 23 and problems(result) == {"ignore-widened": plain - asked}
    assert workbench.quantize(demo_bf16, tmp_path / "whole", ignore=[f"{LAYER}.mlp.experts"]).findings == []


def test_a_pattern_that_matches_nothing_is_refused(demo_bf16, tmp_path):
    with pytest.raises(WorkbenchError, match="experts.99.*matches no module"):
        workbench.quantize(demo_bf16, tmp_path / "out", ignore=[EXPERT, "*.experts.99.*"])
    assert not (tmp_path / "out").exists()


def test_transformers_is_not_imported(demo_bf16, tmp_path):
    script = (
        "import sys, workbench; workbench.quantize(*sys.argv[1:], engine='rules'); exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, demo_bf16, tmp_path / "out"], check=True)
    assert (tmp_path / "out/config.json").exists()
