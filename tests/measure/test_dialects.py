"""Each FP8 form, written here as its producer writes it, runs with its own activation scheme."""

import json

import pytest
import torch

import workbench
from tests import needs
from tests.faults import OUT, ROUTERS, expert
from tests.models import edited, problems

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 64, "device": "cpu"}
LEFT_OUT = ["lm_head", *ROUTERS]


def group(weights, inputs):
    fp8 = {"num_bits": 8, "type": "float"}
    targets = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": inputs and fp8 | inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": targets}, "ignore": LEFT_OUT}


NATIVE = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": LEFT_OUT}
# name: config, block, scale's name, how it is stored, whether there are input scales
FORMS = {
    "tensor-dynamic": (NATIVE, None, "weight_scale", "float", False),
    "tensor-static": (NATIVE | {"activation_scheme": "static"}, None, "weight_scale", "float", True),
    "bf16-scales": (NATIVE | {"weight_block_size": [128, 128]}, (128, 128), "weight_scale_inv", "bf16", False),
    "ue8m0": (
        NATIVE | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
        *((128, 128), "weight_scale_inv", "power", False),
    ),
    "mxfp8": ({"quant_method": "mxfp8", "ignored_layers": LEFT_OUT}, (1, 32), "weight_scale", "exponent", False),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": LEFT_OUT},
        *((1, 0), "weight_scale", "float", False),
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head", "*.mlp.gate"]},
        *(None, "weight_scale", "float", True),
    ),
    "ct-static": (group({"strategy": "tensor"}, {"strategy": "tensor"}), None, "weight_scale", "bf16", True),
    "ct-weights-only": (group({"strategy": "channel"}, None), (1, 0), "weight_scale", "bf16", False),
}


def write_form(form, tensors, config):
    settings, block, leaf, stored, static = FORMS[form]
    config.update(json.loads(json.dumps(settings)))
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        if form == "fbgemm" and ".experts." in module:  # vLLM has no MoE method for this dialect
            continue
        weight = tensors[f"{module}.weight"].float()
        rows, columns = (block[0], block[1] or weight.shape[1]) if block else weight.shape
        blocks = weight.view(-1, rows, weight.shape[1] // columns, columns)
        scale = blocks.abs().amax((1, 3)) / 448
        scale = scale.bfloat16() if stored == "bf16" else scale if stored == "float" else scale.log2().ceil().exp2()
        codes = (blocks / scale.float()[:, None, :, None]).clamp(-448, 448).view(weight.shape)
        scale = (scale.log2() + 127).to(torch.uint8) if stored == "exponent" else scale
        tensors[f"{module}.weight"] = codes.to(torch.float8_e4m3fn)
        tensors[f"{module}.{leaf}"] = scale if block else scale.reshape(())
        if static:
            tensors[f"{module}.input_scale"] = torch.tensor(0.5)


@pytest.mark.parametrize("form", FORMS)
def test_form_is_healthy_and_a_fault_in_it_is_found_and_fixed(form, demo_bf16, tmp_path):
    healthy = edited(demo_bf16, tmp_path / "healthy", lambda *saved: write_form(form, *saved))
    result = workbench.compare(healthy, demo_bf16, **QUICK)
    refused = ["engine-refuses"] * (form == "ct-weights-only")  # vLLM has no such method for experts
    assert [found.code for found in result.errors] == refused
    assert all(0.01 < layer.parts["attention"].isolated < 0.15 for layer in result.layers)
    for layer in result.layers if form != "fbgemm" else []:
        assert 0.01 < layer.moe_error < 0.07
        assert (layer.weight_share > 0.9) == (form in ("ct-weights-only", "mxfp8"))  # Marlin rounds no inputs
    if refused:
        return
    module = OUT if form == "fbgemm" else expert(3, "down")

    def double(tensors, config):
        scale = tensors[f"{module}.{FORMS[form][2]}"]
        scale.add_(1 if scale.dtype == torch.uint8 else scale.clone())

    fixed = workbench.fix(edited(healthy, tmp_path / "broken", double), tmp_path / "out", reference=demo_bf16, **QUICK)
    assert [(found.code, found.modules) for found in fixed.before.errors] == [("scale-gain", [module])]
    assert fixed.ok and workbench.compare(tmp_path / "out", demo_bf16, **QUICK).ok


@pytest.mark.parametrize("form", ["tensor-static", "modelopt", "ct-static"])
def test_clipping_is_found_with_no_reference_and_fixed(form, demo_bf16, tmp_path):
    module = "model.layers.2.self_attn.o_proj"

    def clip(tensors, config):
        write_form(form, tensors, config)
        tensors[f"{module}.input_scale"] = torch.tensor(1e-4)

    result = workbench.fix(edited(demo_bf16, tmp_path / "clipped", clip), tmp_path / "out", **QUICK)
    assert problems(result.before) == {"activation-clipping": {module}}
    assert result.before.layers[2].clipped > 0.01
    assert problems(workbench.compare(tmp_path / "out", demo_bf16, **QUICK)) == {}


@pytest.mark.parametrize("made", ["fp8-block", "fp8-dynamic"])
def test_llm_compressors_output_compares_healthy_on_random_ids(made):
    result = workbench.compare(needs.shared(f"produced/{made}"), needs.shared("produced/bf16"), **QUICK)
    assert problems(result) == {}
    assert any("random ids" in note for note in result.notes)
