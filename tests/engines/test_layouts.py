"""`verify` of Marlin's and MXFP8's layouts, as vLLM's own loader and step after loading leave them."""

import json
import subprocess
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

from tests import needs
from tests.engines.tiny import DIALECTS
from tests.models import tensors_of, tiny_model
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.tensors import torch_dtype
from workbench.fixes.rewriting import rewrite
from workbench.intent.weights import Weights

KEPT = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
SHAPES = {
    "whole": {"moe_intermediate_size": 256},
    "ragged": {"moe_intermediate_size": 96, "head_dim": 40},  # no side of these fills Marlin's tiles
}
MARLIN_FP8, MARLIN_INT4 = ["MarlinFP8ScaledMMLinearKernel", "MARLIN"], ["MarlinLinearKernel", "MARLIN"]
MARLIN_NVFP4, MARLIN_MXFP4 = ["MarlinNvFp4LinearKernel", "MARLIN"], ["MarlinMxFp4LinearKernel", "MARLIN"]
MARLIN_MXFP8 = ["MarlinMxfp8LinearKernel", "MARLIN"]


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True, "strategy": "group"} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": group}, "ignore": KEPT}


GPTQ_AWQ = {"bits": 4, "group_size": 64, "modules_to_not_convert": KEPT}
CONFIGS = {
    **{name: DIALECTS[name][0] | {DIALECTS[name][1]: KEPT} for name in ("block", "compressed-channel", "mxfp8")},
    "tensor": {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": KEPT},
    "nvfp4": compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
    "modelopt": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16, "ignore": KEPT},
    "mxfp4": compressed("mxfp4-pack-quantized", type="float", group_size=32, scale_dtype="torch.uint8"),
    "int4": compressed("pack-quantized", type="int", group_size=32),
    "int4, zero points": compressed("pack-quantized", type="int", group_size=128, symmetric=False),
    "gptq": GPTQ_AWQ | {"quant_method": "gptq", "sym": True, "desc_act": False},
    "awq": GPTQ_AWQ | {"quant_method": "awq", "zero_point": True, "version": "gemm"},
}


class Case(NamedTuple):
    config: str  # empty where the engine quantizes at load
    kernels: list[str]
    shape: str = "whole"
    flags: str = ""
    card: int = 80


TP = "--tensor-parallel-size 2"
CASES = {
    "block": Case("block", MARLIN_FP8),
    "channel, padded": Case("compressed-channel", MARLIN_FP8, "ragged"),
    "tensor, on two ranks": Case("tensor", MARLIN_FP8, flags=TP),
    "block, float16": Case("block", MARLIN_FP8, flags="--dtype float16"),
    "tensor, at load": Case("", MARLIN_FP8, flags="--quantization fp8"),
    "NVFP4, padded": Case("nvfp4", MARLIN_NVFP4, "ragged"),
    "ModelOpt's NVFP4, on two ranks": Case("modelopt", MARLIN_NVFP4, flags=TP),
    "NVFP4, float16": Case("nvfp4", MARLIN_NVFP4, flags="--dtype float16"),
    "MXFP4": Case("mxfp4", MARLIN_MXFP4),
    "INT4, padded": Case("int4", MARLIN_INT4, "ragged"),
    "INT4 with zero points": Case("int4, zero points", MARLIN_INT4),
    "GPTQ": Case("gptq", MARLIN_INT4),
    "AWQ": Case("awq", MARLIN_INT4),
    "MXFP8, padded": Case("mxfp8", MARLIN_MXFP8, "ragged"),
    "MXFP8 on Blackwell": Case("mxfp8", ["FlashInferCutedslMxfp8LinearKernel", "FLASHINFER_TRTLLM"], card=100),
    "MXFP8, at load": Case("", MARLIN_MXFP8, flags="--quantization mxfp8"),
    **{
        f"MXFP8, {backend}": Case(
            "mxfp8", [kernel, "DEEPGEMM"], flags=f"--linear-backend {backend} --moe-backend deep_gemm", card=100
        )
        for backend, kernel in {
            "flashinfer_cutlass": "FlashInferCutlassMxfp8LinearKernel",
            "flashinfer_trtllm": "FlashInferTrtllmMxfp8LinearKernel",
            "torch": "TorchMxFp8LinearKernel",
            "emulation": "EmulationMxfp8LinearKernel",
        }.items()
    },
}
PRODUCED = ["fp8-block", "fp8-static-kv", "nvfp4", "mxfp4", "w4a16"]
LAYER_0, LAYER_1 = "model.layers.0.", "model.layers.1."
STALE = [f"{LAYER_0}mlp.experts.1.down_proj", f"{LAYER_0}self_attn.o_proj"]
UNSCALED = [f"{LAYER_1}mlp.experts.2.down_proj", f"{LAYER_1}self_attn.o_proj"]
SWAPPED = [
    (f"{LAYER_0}self_attn.k_proj", f"{LAYER_0}self_attn.v_proj"),
    (f"{LAYER_1}mlp.experts.3.gate_proj", f"{LAYER_1}mlp.experts.3.up_proj"),
]


def write(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def trainers(folder, shape):
    """The trainer's weights, and those that reached the engine."""
    tiny_model("qwen3_moe", folder / shape, attention_bias=True, **SHAPES[shape])
    config, tensors = json.loads((folder / shape / "config.json").read_text()), tensors_of(folder / shape)
    tensors = {name: tensor for name, tensor in tensors.items() if "o_proj.bias" not in name}  # vLLM builds none
    # A huge value and tiny rows give NVFP4 subnormal scales.
    skewed = tensors[f"{LAYER_1}mlp.experts.0.down_proj.weight"]
    skewed[0, 0], skewed[8:] = 4, skewed[8:] / 512
    sent, noise = dict(tensors), partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for name in (f"{module}.weight" for module in STALE):
        sent[name] = (tensors[name] * (1 + 0.1 * noise(tensors[name].shape))).bfloat16()
    for name in (f"{module}.weight" for module in UNSCALED):
        sent[name] = 2 * tensors[name]
    for first, second in ((f"{module}.weight" for module in pair) for pair in SWAPPED):
        sent[first], sent[second] = tensors[second], tensors[first]
    return write(folder / f"{shape}, trained", config, tensors), write(folder / f"{shape}, sent", config, sent)


def quantized(source, dialect):
    plain = Weights.of(open_checkpoint(source))
    config = plain.checkpoint.config | {"quantization_config": CONFIGS[dialect]}
    sources = {
        key: partial(plain.stored, key) for key, slot in plain.slots.items() if slot.module.name.endswith("proj")
    }
    made = rewrite(Weights.of(replace(plain.checkpoint, config=config)), sources, quantize=True)
    tensors = {name: tensor.read().to(torch_dtype(tensor.dtype)) for name, tensor in made.tensors.items()}
    return write(source.with_name(f"{source.name}, {dialect}"), config, tensors)


def with_ties(source):
    """A matrix full of ties, and NVFP4 of it from a quantizer whose global scale is off in its last bits."""
    config, tensors = json.loads((source / "config.json").read_text()), tensors_of(source)
    tensors[f"{STALE[1]}.weight"] = tensors[f"{STALE[1]}.weight"].clamp(-3 / 64, 3 / 64)
    nudged = tensors | {f"{STALE[1]}.weight": tensors[f"{STALE[1]}.weight"].float()}
    largest = nudged[f"{STALE[1]}.weight"].abs() == 3 / 64
    nudged[f"{STALE[1]}.weight"][largest] *= 1 + 2**-21
    other = write(source.with_name("nudged"), config, nudged)
    return write(source.with_name("tied"), config, tensors), quantized(other, "nvfp4")


def all_cases(folder):
    cases, weights_of, served_as = {}, cache(partial(trainers, folder)), cache(quantized)
    for name, case in CASES.items():
        trained, sent = weights_of(case.shape)
        served = served_as(sent, case.config) if case.config else sent
        cases[name] = case._asdict() | {"served": served, "given": {"own": served, "trained": trained}}
    cases["another release"] = cases["block"] | {"release": "0.36.0"}
    cases["Machete"] = cases["INT4 with zero points"] | {"card": 90}
    cases["block, at load"] = cases["tensor, at load"] | {"flags": "--quantization fp8_per_block"}
    tied = with_ties(weights_of("whole")[1])
    cases["ties"] = cases["NVFP4, float16"] | {"served": tied[1], "given": {"BF16": tied[0]}}
    for name in PRODUCED if needs.SHARED.exists() else ():
        served, bf16 = needs.shared(f"produced/{name}"), needs.shared("produced/bf16")
        cases[name] = {"served": served, "given": {"own": served, "BF16": bf16}, "flags": "", "card": 80}
    return cases


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    python, folder = needs.vllm(), tmp_path_factory.mktemp("layouts")
    (folder / "cases.json").write_text(json.dumps(all_cases(folder), default=str))
    script = Path(__file__).with_name("run_layouts.py")
    subprocess.run([python, script, folder / "cases.json", folder / "said.json"], check=True)
    return json.loads((folder / "said.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_layout_is_read_exactly_and_left_as_it_is(said, name):
    assert said[name]["kernels"] == CASES[name].kernels and said[name]["unchanged"]
    assert said[name]["own"] == {"status": "sound", "findings": {}, "gaps": ""}


@pytest.mark.parametrize("name", CASES)
def test_stale_swapped_and_unscaled_matrices_are_named_and_nothing_else(said, name):
    result = said[name]["trained"]
    assert (result["status"], result["gaps"]) == ("broken", "")
    assert {code: set(modules) for code, modules in result["findings"].items()} == {
        "weight-stale": set(STALE),
        "weight-unscaled": set(UNSCALED),
        "weight-swapped": {module for pair in SWAPPED for module in pair},
    }


@pytest.mark.parametrize(("name", "kernel"), [("another release", "MarlinFP8"), ("Machete", "Machete")])
def test_a_layout_that_is_not_known_is_undecided(said, name, kernel):
    result = said[name]["own"]
    assert (result["status"], result["findings"]) == ("undecided", {}) and kernel in result["gaps"]


def test_another_quantizers_ties_are_no_fault(said):
    result = said["ties"]["BF16"]
    assert (result["status"], result["findings"]) == ("undecided", {}) and STALE[1] in result["gaps"]
    assert said["block, at load"]["own"]["findings"] == {}


@pytest.mark.parametrize("name", PRODUCED)
def test_llm_compressors_checkpoints_raise_no_alarm(said, name):
    needs.shared("produced")
    own, from_bf16 = said[name]["own"], said[name]["BF16"]
    assert own["findings"] == from_bf16["findings"] == {}
    # These INT4 experts are one group wide, which is the case that vLLM's source leaves in doubt.
    assert own["status"] == ("undecided" if name == "w4a16" else "sound")
    # It rounds NVFP4 and INT4 so differently from us that an update could hide there.
    assert from_bf16["status"] == ("undecided" if name in ("nvfp4", "w4a16") else "sound")
