"""Runs in AutoRound's environment: writes a model in the GPTQ and AWQ layouts, and what its own decoder reads back.

Usage: PYTHON run_gptq_awq.py BF16_FOLDER OUT
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

BITS, GROUP = 4, 128
VARIANTS = {"gptq": ("auto_gptq", True), "gptq-asym": ("auto_gptq", False), "awq": ("auto_awq", False)}


def quantize(source, folder, layout, sym):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(source)
    rounding = {"iters": 0, "disable_opt_rtn": True, "enable_torch_compile": False, "device_map": "cpu"}
    quantizer = AutoRound(model, tokenizer, bits=BITS, group_size=GROUP, sym=sym, **rounding)
    with tempfile.TemporaryDirectory() as parent:  # It picks the name of the checkpoint's folder itself.
        quantizer.quantize_and_save(parent, format=layout)
        [written] = Path(parent).iterdir()
        shutil.copytree(written, folder, dirs_exist_ok=True)


def decode(stored):
    """Both decoders multiply in the dtype of the scales, so float32 scales keep the product exact."""
    if "g_idx" not in stored:
        return dequantize_gemm(stored["qweight"], stored["qzeros"], stored["scales"].float(), BITS, GROUP)
    inputs, outputs = len(stored["g_idx"]), stored["scales"].shape[1]
    # Given a `g_idx`, it drops the outputs beyond the number of inputs. The groups are in order, so it needs none.
    assert torch.equal(stored.pop("g_idx"), torch.arange(inputs) // GROUP)
    linear = QuantLinear(BITS, GROUP, inputs, outputs, bias=False).float()
    linear.load_state_dict(stored)
    return linear(torch.eye(inputs))  # It unpacks only inside `forward`.


def decode_all(folder):
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    decoded = {}
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        stored = {name.rpartition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{module}.")}
        decoded[f"{module}.weight"] = decode(stored).T.contiguous()
    return decoded


if __name__ == "__main__":
    source, out = sys.argv[1], Path(sys.argv[2])
    for variant, (layout, sym) in VARIANTS.items():
        quantize(source, out / variant, layout, sym)
        save_file(decode_all(out / variant), out / f"{variant}.decoded.safetensors")
