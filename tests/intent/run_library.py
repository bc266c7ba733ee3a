"""Runs in llm-compressor's environment: what the compressed-tensors library makes of the cases in a folder."""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file


def strategies(names, settings):
    model = torch.nn.Module()
    for name in names:
        parent, (*path, leaf) = model, name.split(".")
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        parent.add_module(leaf, torch.nn.Linear(128, 128, bias=False))
    apply_quantization_config(model, QuantizationConfig.model_validate(settings))
    schemes = {name: getattr(model.get_submodule(name), "quantization_scheme", None) for name in names}
    return {name: scheme and scheme.weights.strategy for name, scheme in schemes.items()}


def dequantized(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    arguments = QuantizationArgs.model_validate(settings["config_groups"]["group_0"]["weights"])
    tensors = load_file(folder / "model.safetensors")
    return {
        name: dequantize(codes.float(), tensors[f"{name}_scale"].float(), args=arguments).contiguous()
        for name, codes in tensors.items()
        if codes.dtype == torch.float8_e4m3fn
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    question = json.loads((folder / "question.json").read_text())
    answer = [strategies(question["names"], settings) for settings in question["configs"]]
    (folder / "answer.json").write_text(json.dumps(answer))
    for name, checkpoint in question["checkpoints"].items():
        save_file(dequantized(Path(checkpoint)), folder / f"{name}.safetensors")
