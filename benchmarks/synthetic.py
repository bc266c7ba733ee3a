"""Random models at real layer sizes, never whole in memory: `python -m benchmarks.synthetic SIZE LAYERS FOLDER`."""

import math
import random
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import workbench
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Computed
from workbench.checkpoint.writer import write_checkpoint

QWEN = {"model_type": "qwen3_moe", "head_dim": 128, "num_key_value_heads": 4, "num_experts_per_tok": 8}
SIZES: dict[str, dict[str, Any]] = {
    "small": QWEN | {"hidden_size": 1024, "num_attention_heads": 8, "num_experts": 32, "moe_intermediate_size": 512},
    "qwen3-30b": QWEN
    | {"hidden_size": 2048, "num_attention_heads": 32, "num_experts": 128, "moe_intermediate_size": 768},
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 0,
    },  # transformers' defaults are the real sizes
}
VOCABULARY = 4096  # small, so that the layers are what is measured


def random_model(size: str, layers: int) -> Checkpoint:
    config = AutoConfig.for_model(**SIZES[size], num_hidden_layers=layers, vocab_size=VOCABULARY)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    # Each matrix is a window on one pool: drawing 11 billion numbers would take longer than the benchmark.
    slack, largest = 1 << 20, max(math.prod(shape[-2:]) for shape in shapes.values())
    pool = torch.randn(largest + slack, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()

    def values(name: str, expert: int = 0) -> Tensor:
        start = random.Random(f"{name} {expert}").randrange(slack)
        return pool[start : start + math.prod(shapes[name][-2:])] + name.endswith("norm.weight")

    tensors = {name: Computed("BF16", shape, partial(values, name), len(shape) == 3) for name, shape in shapes.items()}
    return Checkpoint(size, config.to_diff_dict(), tensors)


def write_pair(size: str, layers: int, folder: Path) -> None:
    model = random_model(size, layers)
    write_checkpoint(model, folder / "bf16")
    workbench.quantize(folder / "bf16", folder / "fp8", pow2_scales=False)


if __name__ == "__main__":
    write_pair(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
