"""What each speed figure is held against. Each runs as its own process: `python baselines.py NAME ARGUMENT...`."""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

CHUNK = 1 << 24


def parse_headers(folder: str) -> None:
    index = json.loads(Path(folder, "model.safetensors.index.json").read_bytes())
    for shard in set(index["weight_map"].values()):
        with Path(folder, shard).open("rb") as file:
            json.loads(file.read(int.from_bytes(file.read(8), "little")))


def _read_into(buffer: memoryview, *folders: str) -> Iterator[int]:
    for path in (path for folder in folders for path in Path(folder).glob("*.safetensors")):
        with path.open("rb") as file:
            while size := file.readinto(buffer):
                yield size


def sum_bytes(folder: str) -> None:
    import numpy as np

    buffer = np.empty(CHUNK, np.uint8)
    print(sum(int(buffer[:size].sum()) for size in _read_into(buffer.data, folder)))


def copy_to_card(*folders: str) -> None:
    import torch

    buffer = torch.empty(CHUNK, dtype=torch.uint8, pin_memory=True)
    for size in _read_into(buffer.numpy().data, *folders):
        buffer[:size].cuda()


def one_pass(folder: str, tokens: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        model(torch.randint(model.config.vocab_size, (1, int(tokens)), generator=torch.Generator().manual_seed(0)))


def layer_products(folder: str, tokens: str, sample: str = "") -> None:
    """A layer's products: the reference in BF16, and two quantized streams in float32.

    With a `sample` of tokens for the second stream's experts, and all in float32, they are just those of `compare`.
    """
    import torch
    from safetensors import safe_open

    config = json.loads(Path(folder, "config.json").read_bytes())
    shapes: Counter[tuple[int, ...]] = Counter()  # the rows of a stream, those of the second, and the matrix's sides
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in filter(lambda name: ".layers." in name, file.keys()):
                share = config["n_routed_experts"] // config["num_experts_per_tok"] if ".experts." in name else 1
                if len(shape := file.get_slice(name).get_shape()) > 1:
                    second = int(sample if sample and share > 1 else tokens)
                    shapes[int(tokens) // share, second // share, *shape[-2:]] += math.prod(shape[:-2])
    for (rows, second, outputs, inputs), count in shapes.items():
        for height, dtype in ((rows, torch.float32 if sample else torch.bfloat16), (rows + second, torch.float32)):
            x, matrix = torch.ones(height, inputs, dtype=dtype), torch.ones(outputs, inputs, dtype=dtype)
            for _ in range(count):
                torch.nn.functional.linear(x, matrix)


def llm_compressor(source: str, out: str, scheme: str, *ignore: str) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM

    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=list(ignore or ("lm_head", "re:.*router.*")))
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(out)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
