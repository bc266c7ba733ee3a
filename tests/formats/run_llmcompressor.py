"""Runs in llm-compressor's environment: writes a model in several formats, and what its own decoder reads back.

Usage: PYTHON run_llmcompressor.py BF16_FOLDER OUT
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize, preset_name_to_scheme
from compressed_tensors.utils.match import match_name
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

IGNORE = ["lm_head", "re:.*mlp.gate$"]
VARIANTS = {
    "ct-nvfp4": {"NVFP4": "Linear"},
    "ct-nvfp4a16": {"NVFP4A16": "Linear"},
    "ct-mxfp4": {"MXFP4": "Linear"},
    "ct-mxfp8": {"MXFP8": "Linear"},
    "ct-w4a16": {"W4A16": "Linear"},
    "ct-w4a16-asym": {"W4A16_ASYM": "Linear"},
    "ct-mixed": {"FP8_BLOCK": r"re:.*self_attn\..*_proj$", "NVFP4": r"re:.*experts\..*_proj$"},
    "ct-w8a8": {"W8A8": "Linear"},
    "ct-w8a8-static": {"W8A8": "Linear"},
    "ct-w8a8-asym": {"W8A8": "Linear"},
    "ct-w8a16": {"W8A16": "Linear"},
    "ct-w8a16-channel": {"W8A16": "Linear"},
    "ct-w8a16-w4a16": {"W8A16": r"re:.*self_attn\..*_proj$", "W4A16": r"re:.*experts\..*_proj$"},
}
# What differs from the preset, by the end of a variant's name.
CHANGES = {
    "w8a8-static": ("input_activations", {"strategy": "tensor", "dynamic": False}),
    "w8a8-asym": ("input_activations", {"strategy": "token", "dynamic": True, "symmetric": False}),
    "w8a16-channel": ("weights", {"strategy": "channel"}),
}


def quantize(source, folder, presets):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    groups = {f"group_{i}": preset_name_to_scheme(name, [presets[name]]) for i, name in enumerate(presets)}
    if change := CHANGES.get(folder.name.removeprefix("ct-")):
        setattr(groups["group_0"], change[0], QuantizationArgs(num_bits=8, type="int", **change[1]))
    data = {}
    if "NVFP4" in presets or folder.name.endswith("static"):  # The only ones with input scales to calibrate.
        ids = torch.randint(model.config.vocab_size, (2, 128)).tolist()
        data = {"dataset": Dataset.from_dict({"input_ids": ids}), "num_calibration_samples": len(ids)}
    # It insists on a tokenizer, though the data are ids already.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"0": 0}, "0")), pad_token="0")
    oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(config_groups=groups, ignore=IGNORE), **data)
    model.save_pretrained(folder, save_compressed=True)


def decode(stored, scheme):
    """The compressor's own steps, kept in float32. Its `decompress` rounds the same numbers to BF16."""
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    native = compressor.decompress(stored, scheme)
    scale = native["weight_scale"].float()
    if "fp4" in scheme.format:
        rows, pairs = stored["weight_packed"].shape
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, dtype=torch.float32)
        weight = dequantize(codes, scale, args=scheme.weights, global_scale=stored.get("weight_global_scale"))
    elif "mxfp8" in scheme.format:
        weight = dequantize(stored["weight"], scale, args=scheme.weights)
    else:
        weight = compressor.decompress({**stored, "weight_scale": scale}, scheme)["weight"]
    assert torch.equal(weight.to(native["weight"].dtype), native["weight"])
    return weight.detach().contiguous()


def decode_all(folder):
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    schemes = [QuantizationScheme.model_validate(group) for group in config["config_groups"].values()]
    decoded = {}
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        [scheme] = [each for each in schemes if each.targets == ["Linear"] or match_name(module, each.targets[0])]
        stored = {name.rpartition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{module}.")}
        decoded[f"{module}.weight"] = decode(stored, scheme)
    return decoded


if __name__ == "__main__":
    source, out = sys.argv[1], Path(sys.argv[2])
    for variant, presets in VARIANTS.items():
        quantize(source, out / variant, presets)
        save_file(decode_all(out / variant), out / f"{variant}.decoded.safetensors")
