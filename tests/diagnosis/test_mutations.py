"""Mutated configs and headers give a result or our own error. Set MUTATION_SEEDS to try more."""

import copy
import json
import os
import random

import pytest

import workbench
from tests.checkpoint.listings import DIALECTS, FP8, fp8_moe, shard_bytes, split_shard

SEEDS = range(int(os.environ.get("MUTATION_SEEDS", 12)))
VALUES = [None, True, -1, 0, 3, 2**70, 1.5, float("nan"), "", "fp8", "static", "re:(", "*", "\ud800", [], [0, 0], {}]
VALUES += [[1, 32], [[]], ["Linear"], ["mlp"], {"a": {}}, "block", "group", "MIXED_PRECISION", "compressed-tensors"]
KEYS = ["text_config", "quantization_config", "quantization", "quantized_layers", "ignored_layers", "expert_dtype"]
KEYS += ["weight_block_size", "config_groups", "mlp_only_layers", "num_nextn_predict_layers", "auto_map", "group_size"]
SHAPES = [(), (0,), (1,), (0, 0), (1, 1), (3, 5), (256, 0), (2, 3, 5), (4, 0, 3), (4, 768, 256), (1, 2, 3, 4), (1,) * 6]
RENAMES = [("model.", ""), (".weight", ""), ("layers", "mtp.layers"), (".1.", ".77."), (".0.", ".²."), ("_inv", "")]
RENAMES += [("gate_proj", "gate_up_proj"), ("experts.1.", "experts."), ("mlp", "[*]"), ("experts", "experts.2")]


def mutate(document, draw):
    node = document
    while draw.random() < 0.75:
        children = node.values() if isinstance(node, dict) else node
        if inner := [child for child in children if child and isinstance(child, dict | list)]:
            node = draw.choice(inner)
    key = draw.choice([*node, draw.choice(KEYS)] if isinstance(node, dict) else range(len(node)))
    node[key] = copy.deepcopy(draw.choice(VALUES))
    if draw.random() < 0.2:
        del node[key]


def mutate_tensors(tensors, draw):
    first = draw.choice(list(tensors))
    alike = [name for name in tensors if name.split(".")[-2:] == first.split(".")[-2:]]
    how, (old, new) = draw.randrange(4), draw.choice(RENAMES)
    new_dtype, new_shape = draw.choice([FP8, "BF16", "F32", "U8", "I64", "F8_E5M2"]), draw.choice(SHAPES)
    for name in draw.choice([[first], alike]):
        dtype, shape = tensors.pop(name)
        tensors |= [
            {},
            {name: (new_dtype, shape)},
            {name: (dtype, new_shape)},
            {name.replace(old, new): (dtype, shape)},
        ][how]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("part", ["config", "tensors", "header", "index"])
def test_an_audit_gives_a_result_or_our_own_error(tmp_path, part, seed):
    draw = random.Random(f"{part} {seed}")
    for dialect in DIALECTS:
        listing = fp8_moe(dialect, fused=draw.random() < 0.3)
        for _ in range(draw.randint(1, 3)):
            if part == "config":
                mutate(listing.config, draw)
            elif part == "tensors":
                mutate_tensors(listing.tensors, draw)
        folder = listing.write(tmp_path / dialect, shards=2)
        if part == "header":
            header, data = split_shard(shard := min(folder.glob("*.safetensors")))
            mutate(header, draw)
            shard.write_bytes(shard_bytes(header, data))
        elif part == "index":
            index = json.loads((path := folder / "model.safetensors.index.json").read_text())
            mutate(index, draw)
            path.write_text(json.dumps(index))
        try:
            result = workbench.audit(folder, engine="rules", values=part == "tensors", tp=draw.choice([1, 2]))
        except workbench.WorkbenchError as error:
            assert str(folder) in str(error)
        else:
            assert json.loads(result.to_json())["verdict"] == result.verdict
