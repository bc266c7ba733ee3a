"""What llm-compressor makes with recipes that change weights on purpose: healthy, and with a fault planted."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import workbench
from tests import needs
from tests.engines.test_forward import kl, logits, run_whole_model
from tests.faults import LAYER, OUT, Q, V, W, expert
from tests.models import FAMILIES, edited, problems, tiny_model
from workbench.checkpoint.sources import open_checkpoint
from workbench.intent.weights import Weights
from workbench.measure.weights.equivalence.wiring import is_hidden_norm, norm_before, writes_hidden

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 256, "device": "cpu"}
SCALE = ".weight_scale"
NORM = f"{LAYER}.input_layernorm"
ROUTERS = {f"model.layers.{layer}.mlp.gate" for layer in range(3)}
RECOGNISED = {
    "smoothquant": "SmoothQuant",
    "awq": "between up and down",
    "gptq": "as after GPTQ",
    "gptq-undamped": "as after GPTQ",
    "spinquant": "rotation of the hidden state",
}


@pytest.fixture(scope="module")
def made(demo_bf16, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llmcompressor")
    tiny_model("llama", folder / "dense-bf16", vocab_size=512, tie_word_embeddings=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(demo_bf16 / name, folder / "dense-bf16")
    jobs = [(name, demo_bf16, folder / name) for name in (*RECOGNISED, "quip")]
    jobs.append(("spinquant", folder / "dense-bf16", folder / "dense"))
    script = Path(__file__).with_name("run_llmcompressor.py")
    command = [needs.tool("llmcompressor/bin/python"), script, demo_bf16.parent / "prompts.jsonl"]
    subprocess.run([*command, json.dumps(jobs, default=str)], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    (folder / "spinquant").rename(folder / "routers-unrotated")
    workbench.fix(folder / "routers-unrotated", folder / "spinquant", reference=demo_bf16, **QUICK)
    return folder


@pytest.mark.parametrize("recipe", RECOGNISED)
def test_an_equivalent_model_is_sound_is_recognised_and_is_left_alone(made, demo_bf16, demo_fp8, recipe):
    result = workbench.fix(made / recipe, reference=demo_bf16, dry_run=True, **QUICK)
    assert (result.status, problems(result), result.fixes) == ("sound", {}, [])
    assert sum(RECOGNISED[recipe] in note for note in result.notes) == 1
    assert any("on purpose" in note for note in result.notes) == ("gptq" not in recipe)
    plain = workbench.compare(demo_fp8, demo_bf16, **QUICK)
    assert result.output.reference_perplexity == pytest.approx(plain.output.reference_perplexity, rel=1e-3)


def test_spinquant_of_a_tied_dense_model_is_sound(made):
    result = workbench.compare(made / "dense", made / "dense-bf16", **QUICK)
    assert (result.status, problems(result)) == ("sound", {})


def test_the_routers_that_llmcompressors_spinquant_forgets_to_rotate_are_named(made, demo_bf16):
    result = workbench.fix(made / "routers-unrotated", reference=demo_bf16, dry_run=True, **QUICK)
    assert problems(result.before) == {"unexplained-error": ROUTERS}
    assert result.output.kl < result.before.output.kl / 5


def test_quip_is_sound_once_its_experts_are_not_rotated_and_its_faults_are_found(made, demo_bf16, tmp_path):
    result = workbench.fix(made / "quip", tmp_path / "fixed", reference=demo_bf16, **QUICK)
    assert list(problems(result.before)) == ["rotation-not-undone"] and result.before.output.kl > 1
    assert result.status == "sound" and result.output.kl < 0.1
    broken = edited(tmp_path / "fixed", tmp_path / "broken", lambda tensors, _: tensors[OUT + SCALE].mul_(2))
    assert problems(workbench.compare(broken, demo_bf16, **QUICK)) == {"scale-gain": {OUT}}
    assert workbench.audit(tmp_path / "fixed", engine="rules", tp=2).errors[0].details["of_deployment"]


def test_vllms_whole_model_undoes_the_rotations_that_the_emulation_does(made, demo_bf16, tmp_path):
    workbench.fix(made / "quip", tmp_path / "fixed", reference=demo_bf16, **QUICK)
    jobs = {"as made": (made / "quip", None), "fixed": (tmp_path / "fixed", None)}
    ids, answers = run_whole_model(jobs, demo_bf16, tmp_path)
    wanted = logits(demo_bf16, ids)
    assert kl(wanted, answers["as made"]) > 1 and kl(wanted, answers["fixed"]) < 0.05
    assert all(kl(answers[name], logits(folder, ids)) < 0.05 for name, (folder, _) in jobs.items())


def rolled(module):
    return lambda tensors: tensors[module + W].copy_(tensors[module + W].float().roll(1, 1))


PLANTED = {
    "q doubled": ("scale-gain", Q, lambda tensors: tensors[Q + SCALE].mul_(2)),
    "v inverted": ("scale-inverted", V, lambda tensors: tensors[V + SCALE].reciprocal_()),
    "gate too large": ("scale-gain", expert(3, "gate"), lambda tensors: tensors[expert(3, "gate") + SCALE].mul_(1.25)),
    "down doubled": ("scale-gain", expert(2, "down"), lambda tensors: tensors[expert(2, "down") + SCALE].mul_(2)),
    "up rolled": ("unexplained-error", expert(0, "up"), rolled(expert(0, "up"))),
    "norm scrambled": ("unexplained-error", NORM, lambda tensors: tensors[NORM + W][::2].mul_(-1)),
    "norm erased": ("zero-weight", NORM, lambda tensors: tensors[NORM + W].zero_()),
    "norm lost": ("missing-tensor", NORM, lambda tensors: tensors.pop(NORM + W)),
}


@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.parametrize("recipe", ["smoothquant", "awq", "gptq-undamped", "spinquant"])
def test_a_fault_in_an_equivalent_model_is_named_and_fixed(made, demo_bf16, tmp_path, recipe, fault):
    code, module, plant = PLANTED[fault]
    broken = edited(made / recipe, tmp_path / "broken", lambda tensors, _: plant(tensors))
    result = workbench.fix(broken, reference=demo_bf16, dry_run=True, **QUICK)
    assert problems(result.before) == {code: {module}}
    assert (result.status, problems(result)) == ("sound", {})
    assert result.output.kl < 0.2


def test_smoothing_that_missed_the_router_is_a_fault_of_the_router(demo_bf16, tmp_path):
    factors = torch.linspace(0.5, 2, 256)

    def smooth(tensors, _):
        tensors[f"{LAYER}.post_attention_layernorm{W}"].div_(factors)
        for module in (expert(number, part) for number in range(8) for part in ("gate", "up")):
            tensors[module + W].mul_(factors)

    result = workbench.compare(edited(demo_bf16, tmp_path / "broken", smooth), demo_bf16, **QUICK)
    assert problems(result) == {"unexplained-error": {f"{LAYER}.mlp.gate"}}


@pytest.mark.parametrize("family", [name for name in FAMILIES if "vl" not in name and "3_5" not in name])
def test_each_familys_wiring_keeps_its_function_under_smoothing_and_rotation(family, tmp_path):
    """If a reader or writer of the hidden state were missed, the changed model would give other logits."""
    tiny_model(family, tmp_path / "bf16", tie_word_embeddings=False)
    weights = Weights.of(open_checkpoint(tmp_path / "bf16"))
    offset, random = int(weights.checkpoint.has_zero_centred_norms), torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(256, 256, generator=random)).Q
    factors = torch.rand(256, generator=random) * 2 + 0.5

    def change(tensors, _):
        for key, slot in weights.slots.items():
            values, norm = weights.read(key).values(), norm_before(weights, key)
            if is_hidden_norm(key):
                values = 1 / factors - offset
            elif norm and is_hidden_norm(norm):
                values = values * (weights.read(norm).values() + offset) @ rotation * factors
            elif writes_hidden(key):
                values = rotation.T @ values
            elif "embed" in key.part:
                values = values @ rotation
            target = tensors[slot.module.weight] if slot.index is None else tensors[slot.module.weight][slot.index]
            (target if slot.half is None else target.chunk(2)[slot.half]).copy_(values)

    result = workbench.compare(edited(tmp_path / "bf16", tmp_path / "changed", change), tmp_path / "bf16", **QUICK)
    assert (result.status, problems(result)) == ("sound", {})
    assert result.output.kl < 2e-3
