"""A fix is called one only if the engine loads the result and the output is no worse."""

import json
import random
from contextlib import suppress

import pytest

import workbench
from tests import needs
from tests.faults import FAULTS, OUT
from tests.models import FAMILIES, edited, problems, tensors_of, tiny_model, with_json

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "tokens": 128, "device": "cpu"}
CONFIG_FAULTS = {"rms_norm_eps": 0.1, "num_experts_per_tok": 1, "tie_word_embeddings": True, "norm_topk_prob": False}


@pytest.mark.parametrize("seed", range(8))
def test_a_healthy_model_is_left_unchanged(tmp_path, seed):
    draw = random.Random(seed)
    tiny_model(draw.choice(list(FAMILIES)), tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8", scheme=draw.choice(["block", "channel", "tensor"]))
    result = workbench.fix(
        tmp_path / "fp8", tmp_path / "out", reference=draw.choice([None, tmp_path / "bf16"]), **QUICK
    )
    assert result.ok and result.fixes == []
    assert all(
        path.read_bytes() == (tmp_path / "out" / path.name).read_bytes() for path in (tmp_path / "fp8").iterdir()
    )


@pytest.mark.parametrize("seed", range(24))
def test_the_kl_of_a_broken_model_never_rises(demo_fp8, demo_bf16, tmp_path, seed):
    draw = random.Random(seed)

    def plant(tensors, config):
        for fault in draw.sample(list(FAULTS.values()), draw.randint(1, 3)):
            with suppress(KeyError):  # an earlier fault took its tensor away
                fault.plant(tensors, config)

    broken = edited(demo_fp8, tmp_path / "broken", plant)
    with_json(broken / "config.json", **dict(draw.sample(list(CONFIG_FAULTS.items()), draw.randint(0, 1))))
    result = workbench.fix(broken, tmp_path / "fixed", reference=demo_bf16 if seed % 3 else None, **QUICK)
    before, after = (workbench.compare(folder, demo_bf16, **QUICK) for folder in (broken, result.out or broken))
    if before.output and before.output.kl is not None:
        assert after.output.kl <= before.output.kl + 2 * before.output.kl_standard_error
    if result.reference:
        assert after.status == result.status


def test_a_plan_that_does_harm_is_left_out(demo_fp8, demo_bf16, tmp_path):
    harmful = {"action": "invert-scales", "title": "Invert", "modules": [OUT]}
    (tmp_path / "plan.json").write_text(json.dumps({"schema_version": 1, "fixes": [harmful]}))
    result = workbench.fix(demo_fp8, tmp_path / "out", reference=demo_bf16, plan=tmp_path / "plan.json", **QUICK)
    assert result.fixes == [] and any('"Invert" was tried and left out' in note for note in result.notes)
    assert problems(workbench.compare(tmp_path / "out", demo_bf16, **QUICK)) == {}


@pytest.mark.parametrize("engine", ["rules", needs.NEWEST_VLLM])
def test_a_misnamed_vision_tower_is_renamed_so_that_vllm_loads_it(tmp_path, engine):
    needs.vllm()
    tiny_model("qwen3_5_moe", tmp_path / "bf16")
    workbench.quantize(tmp_path / "bf16", tmp_path / "fp8")

    def misname(tensors, _):
        for name in [name for name in tensors if "visual." in name]:
            tensors["model.language_model.visual." + name.partition("visual.")[2]] = tensors.pop(name)

    result = workbench.fix(edited(tmp_path / "fp8", tmp_path / "broken", misname), tmp_path / "fixed", engine=engine)
    assert not result.before.ok and result.ok
    assert problems(workbench.audit(tmp_path / "fixed", engine=needs.NEWEST_VLLM)) == {}
    assert len(tensors_of(tmp_path / "fixed")) == len(tensors_of(tmp_path / "fp8"))
