"""Runs in llm-compressor's environment. Arguments: BF16_FOLDER OUT. Rows of token ids come on standard input."""

import json
import os
import sys

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, out, rows = *sys.argv[1:], json.load(sys.stdin)
model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16"), AutoTokenizer.from_pretrained(source)
recipe = GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head", "re:.*mlp.gate$"])
data = Dataset.from_dict({"input_ids": rows})
oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=data, num_calibration_samples=len(rows))
model.save_pretrained(out, save_compressed=True)
tokenizer.save_pretrained(out)
