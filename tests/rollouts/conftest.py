from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench
from tests.rollouts import making


@pytest.fixture(scope="session")
def run(demo_bf16, tmp_path_factory):
    """An RL run whose engine was started on the demo, and whose trainer is now a few steps on."""
    folder, tokenizer = tmp_path_factory.mktemp("rl"), AutoTokenizer.from_pretrained(demo_bf16)
    old = AutoModelForCausalLM.from_pretrained(demo_bf16)
    (new := making.trained(old, tokenizer, 4e-4)).save_pretrained(folder / "trainer")
    workbench.quantize(demo_bf16, folder / "served", scheme="channel")
    prompts, engine = making.prompts(tokenizer, 12), making.as_engine(new)

    def mismatch(rollouts, **options):
        return workbench.mismatch(
            folder / "served", folder / "trainer", rollouts, engine="rules", device="cpu", **options
        )

    rows = making.sampled(engine, prompts, 32)
    made = {"folder": folder, "old": old, "new": new, "prompts": prompts, "engine": engine, "rows": rows}
    return SimpleNamespace(**made, mismatch=mismatch, healthy=mismatch(making.scored(new, rows)))
