"""Runs in vLLM's Python: its whole model on each checkpoint of a question, and two of its conversions of weights."""

import importlib
import json
import sys
from pathlib import Path

from real_vllm import ROOT, lend_stand_ins

folder = Path(sys.argv[1])
lend_stand_ins()
forward = importlib.import_module("vllm_forward")
forward.install(ROOT)


def conversions(values):
    import torch
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace
    from vllm.model_executor.layers.quantization.utils.w8a8_utils import normalize_e4m3fn_to_e4m3fnuz

    blocks = values.view(2, 128, 3, 128)
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn).view(256, 384)
    fnuz, doubled, _ = normalize_e4m3fn_to_e4m3fnuz(codes.clone(), scales.clone())
    requant_weight_ue8m0_inplace(codes, scales)
    decoded = (fnuz.float().view(blocks.shape) * doubled[:, None, :, None]).view(256, 384)
    return {"deepgemm codes": codes.float(), "deepgemm scales": scales, "fnuz values": decoded}


def main():
    from safetensors.torch import load_file, save_file

    question = json.loads((folder / "question.json").read_text())
    answers = conversions(load_file(folder / "matrix.safetensors")["values"])
    for name, (checkpoint, quantization) in question["jobs"].items():
        answers[name] = forward.logits(
            *forward.load(checkpoint, quantization=quantization), question["ids"]
        ).contiguous()
    save_file(answers, folder / "answer.safetensors")


main()
