"""Runs in llm-compressor's environment: writes a model as FP8 with each recipe that changes weights on purpose."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, QuIPModifier, SmoothQuantModifier, SpinQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORE = ["lm_head", "re:.*mlp.gate$"]
FP8 = {"targets": "Linear", "scheme": "FP8_DYNAMIC", "ignore": IGNORE}
RECIPES = {
    "smoothquant": lambda: [SmoothQuantModifier(smoothing_strength=0.8), QuantizationModifier(**FP8)],
    "awq": lambda: [AWQModifier(n_grid=4), QuantizationModifier(**FP8)],
    "gptq": lambda: [GPTQModifier(**FP8)],
    "spinquant": lambda: [
        SpinQuantModifier(rotations=["R1", "R2"], transform_type="random-hadamard"),
        QuantizationModifier(**FP8),
    ],
    "gptq-undamped": lambda: [GPTQModifier(**FP8, dampening_frac=0.0005)],
    "quip": lambda: [
        QuIPModifier(transform_type="random-hadamard", transform_block_size=64, ignore=IGNORE),
        QuantizationModifier(**FP8),
    ],
}

if __name__ == "__main__":
    torch.Tensor.pin_memory = lambda tensor: tensor  # AWQ pins its cache even with no GPU
    texts = [
        record["text"] for record in map(json.loads, Path(sys.argv[1]).read_text().splitlines()) if "text" in record
    ]
    for name, source, out in json.loads(sys.argv[2]):
        tokenizer = AutoTokenizer.from_pretrained(source)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        calibration = Dataset.from_dict(dict(tokenizer(texts)))
        data = {} if name in ("spinquant", "quip") else {"dataset": calibration, "num_calibration_samples": len(texts)}
        oneshot(model=model, processor=tokenizer, recipe=RECIPES[name](), **data)
        model.save_pretrained(out, save_compressed=True)
        tokenizer.save_pretrained(out)
