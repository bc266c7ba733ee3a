"""Runs in ModelOpt's environment: writes a model in several formats, and what its own decoder reads back.

Usage: PYTHON run_modelopt.py BF16_FOLDER OUT
"""

import copy
import os
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def with_fp8_attention(config):
    fp8 = {"num_bits": (4, 3), "axis": None}
    rules = [{"quantizer_name": f"*self_attn.*_proj.{kind}_quantizer", "cfg": fp8} for kind in ("weight", "input")]
    return {**config, "quant_cfg": [*config["quant_cfg"], *rules]}


VARIANTS = {
    "modelopt-nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "modelopt-mxfp8": mtq.MXFP8_DEFAULT_CFG,
    "modelopt-fp8": mtq.FP8_DEFAULT_CFG,
    "modelopt-mixed": with_fp8_attention(mtq.NVFP4_DEFAULT_CFG),
}


def quantize(source, folder, config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    ids = torch.randint(model.config.vocab_size, (2, 128))
    mtq.quantize(model, copy.deepcopy(config), lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=folder)


def decode(weight, scale, global_scale):
    if global_scale is not None:
        packed = NVFP4QTensor(torch.Size([len(weight), 2 * weight.shape[1]]), torch.float32, weight)
        return packed.dequantize(scale=scale, double_scale=global_scale, block_sizes={-1: 16})
    kind = MXFP8QTensor if scale.dtype == torch.uint8 else FP8QTensor
    return kind(weight.shape, torch.float32, weight).dequantize(scale=scale)


def decode_all(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        name: decode(weight, tensors[f"{name}_scale"], tensors.get(f"{name}_scale_2")).contiguous()
        for name, weight in tensors.items()
        if f"{name}_scale" in tensors
    }


if __name__ == "__main__":
    source, out = sys.argv[1], Path(sys.argv[2])
    for variant, config in VARIANTS.items():
        quantize(source, out / variant, config)
        save_file(decode_all(out / variant), out / f"{variant}.decoded.safetensors")
