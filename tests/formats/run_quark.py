"""Runs in Quark's environment: writes a model in several formats, and what its own decoder reads back.

Usage: PYTHON run_quark.py BF16_FOLDER OUT
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
# Quark builds a C++ extension on first import. This finds its ninja and keeps the build in the environment.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["TORCH_EXTENSIONS_DIR"] = str(Path(sys.prefix) / "extensions")

import torch
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
from quark.torch.utils.llm.model_preparation import preprocess_for_quantization
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

VARIANTS = {"quark-mxfp4": "mxfp4", "quark-fp8-channel": "ptpc_fp8", "quark-fp8-tensor": "fp8"}


def load(source):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    preprocess_for_quantization(model)
    return model


def quantize(source, folder, scheme):
    torch.manual_seed(0)
    model = load(source)
    records = map(json.loads, Path(source).with_name("prompts.jsonl").read_text().splitlines())
    texts = AutoTokenizer.from_pretrained(source)([record["text"] for record in records if "text" in record])
    ids = list(map(torch.tensor, texts.input_ids))
    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(scheme))
    export_safetensors(quantizer.freeze(quantizer.quantize_model(model, DataLoader(ids))), folder)


def decode_all(source, folder):
    model = import_model_from_safetensors(load(source), str(folder), device="cpu")
    return {
        f"{name}.weight": module.weight_quantizer(module.weight.data).contiguous()
        for name, module in model.named_modules()
        if isinstance(module, QParamsLinear)
    }


if __name__ == "__main__":
    source, out = sys.argv[1], Path(sys.argv[2])
    for variant, scheme in VARIANTS.items():
        quantize(source, out / variant, scheme)
        save_file(decode_all(source, out / variant), out / f"{variant}.decoded.safetensors")
