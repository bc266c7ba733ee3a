"""Our matching and dequantizing, held to the compressed-tensors library."""

import json
import random
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import needs
from tests.checkpoint.listings import DIALECTS, bf16_moe
from workbench.checkpoint.sources import open_checkpoint
from workbench.intent import read_intent
from workbench.intent.weights import Weights

NAMES = bf16_moe().modules("layers|lm_head")
GROUPS = {
    group["weights"]["strategy"]: group
    for dialect in ("block", "channel", "static")
    for group in DIALECTS[f"compressed-{dialect}"][0]["config_groups"].values()
}
ENTRIES = ["lm_head", "gate", "mlp.gate", "model.layers.1", "model.layers.*", "re:gate$", "re:.*gate$", "re:.*gate"]
ENTRIES += [r"re:.*self_attn", r"re:model\.layers\.[02]\.", "re:.*down_proj$", "re:.*[qk]_proj", r"re:.*experts\.\d"]
GRIDS = {"block": (3, 2), "channel": (320, 1), "tensor": (1,)}  # of a ragged 320 x 256


def generated_config(seed):
    draw = random.Random(seed)
    entries = [*ENTRIES, *draw.sample([name for name in NAMES if ".experts." not in name and name not in ENTRIES], 4)]
    draw.shuffle(entries)
    targets = iter(["Linear", *entries[3:]][draw.random() < 0.3 :])
    groups = {
        name: GROUPS[name] | {"targets": [next(targets) for _ in range(draw.randint(1, 3))]}
        for name in draw.sample(list(GROUPS), draw.randint(1, 3))
    }
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": entries[: draw.randrange(4)]}


def random_checkpoint(strategy, folder):
    folder.mkdir()
    torch.manual_seed(0)
    codes, scales = (100 * torch.randn(320, 256)).clamp(-448, 448), torch.rand(GRIDS[strategy]).bfloat16()
    tensors = {"up_proj.weight": codes.to(torch.float8_e4m3fn), "up_proj.weight_scale": scales}
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": GROUPS[strategy]}}
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return str(folder)


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    python, folder = needs.tool("llmcompressor/bin/python"), tmp_path_factory.mktemp("library")
    checkpoints = {strategy: random_checkpoint(strategy, folder / strategy) for strategy in GRIDS}
    question = {"names": NAMES, "configs": list(map(generated_config, range(100))), "checkpoints": checkpoints}
    (folder / "question.json").write_text(json.dumps(question))
    subprocess.run([python, Path(__file__).with_name("run_library.py"), folder], check=True)
    return folder


def test_each_module_gets_the_librarys_scheme(asked, tmp_path):
    plain, answers = open_checkpoint(bf16_moe().write(tmp_path)), json.loads((asked / "answer.json").read_text())
    assert {strategy for answer in answers for strategy in answer.values()} == {None, *GROUPS}
    for seed, theirs in enumerate(answers):
        intent = read_intent(replace(plain, config=plain.config | {"quantization_config": generated_config(seed)}))
        schemes = {name: intent.decide(plain.modules[name]).scheme for name in NAMES}
        assert {name: s.granularity if s.format.quantized else None for name, s in schemes.items()} == theirs, seed


@pytest.mark.parametrize("strategy", GRIDS)
def test_values_equal_the_librarys(asked, strategy):
    weights = Weights.of(open_checkpoint(asked / strategy))
    (key,) = weights.slots
    assert torch.equal(weights.stored(key).values(), load_file(asked / f"{strategy}.safetensors")["up_proj.weight"])
