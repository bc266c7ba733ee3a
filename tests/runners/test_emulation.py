import pytest
import torch

from tests.models import tiny_model
from workbench.checkpoint.sources import open_checkpoint
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.progress import silent
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.runner import Emulation, runnable
from workbench.runners.runner import run_layers

TOKENS = Tokens([list(range(5, 17)), list(range(40, 50)), [7, 8, 9]], None)  # two batches, one with padding


@pytest.mark.parametrize("family", ["qwen2_moe", "llama"])
@torch.no_grad()
def test_each_modules_tensors_are_those_of_hooks_on_transformers(family, tmp_path):
    model, seen = tiny_model(family, tmp_path), {}
    names = "input_layernorm", "self_attn.q_proj", "self_attn.o_proj", "post_attention_layernorm", "mlp"
    for name in names:

        def hook(module, args, output, name=name):
            for end, tensor in (("input", args[0]), ("output", output)):
                seen.setdefault(f"{name}.{end}", []).append(tensor[0])

        model.model.layers[0].get_submodule(name).register_forward_hook(hook)
    for ids in TOKENS.sequences:
        model(torch.tensor([ids]))

    weights, runtime = Weights.of(open_checkpoint(tmp_path)), make_runtime("cpu")
    runner = Emulation.start(weights, runnable(weights, runtime), TOKENS, runtime, modules=["*"])
    for _, (tensors,) in run_layers([runner], [0], silent, ""):
        assert {len(tensor) for tensor in tensors.values()} == {TOKENS.count}
        assert ("topk_ids" in tensors) == (family != "llama")
        assert torch.equal(tensors["attention.output"], tensors["self_attn.o_proj.output"])
        for name, wanted in seen.items():
            torch.testing.assert_close(tensors[name], torch.cat(wanted), atol=0.01, rtol=0.02)


def test_a_change_of_weights_carries_over_what_it_does_not_name(demo_bf16, demo_fp8, tmp_path):
    from tests.faults import make_static
    from tests.models import edited
    from workbench.checkpoint.catalog import Key
    from workbench.engines import choose_engine

    engine, static = choose_engine("rules"), open_checkpoint(edited(demo_fp8, tmp_path / "static", make_static))
    loaded, kept, other = engine.loader(static, engine.predict(static)).weights, Key(0, "up", 0), Key(1, "up", 0)
    changed = loaded.keeping({kept}, Weights.of(open_checkpoint(demo_bf16)))
    assert (changed.read(kept).scale, changed.input_scale(kept), changed.scheme(kept).format.plain) == (
        None,
        None,
        True,
    )
    assert changed.input_scale(other) == 0.5 and changed.scheme(other) == loaded.scheme(other)
