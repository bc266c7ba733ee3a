"""`--save` and `--dump`, and traces that are edited to stand for engines that cannot run here."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import workbench
from tests.models import edited, tiny_model, with_json
from tests.trace.test_transformers import only_error, site
from workbench.engines.tracing.files import read_trace, write_trace
from workbench.progress import silent


@pytest.fixture(scope="module")
def saved(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "trace"
    return folder, workbench.trace(demo, tokens=48, save=folder)


def rewritten(source, out, change=lambda layer, tensors: None, **engine):
    trace = read_trace(source)

    def read(layer):
        change(layer, tensors := trace.read(layer))
        return tensors

    write_trace(replace(trace, engine=replace(trace.engine, **engine), read=read), 3, out, silent)
    return out


def test_a_saved_trace_gives_the_same_result_and_opens_with_safetensors(saved, demo_bf16):
    folder, live = saved
    again = workbench.trace(demo_bf16, dump=folder)
    assert again.status == "sound" and again.trace == live.trace and again.reproduce.endswith(f"--dump {folder}")
    assert load_file(folder / "layer-1.safetensors")["self_attn.q_proj.output/0"].shape == (52, 256)
    assert {"module", "error", "limit"} <= json.loads(again.to_json())["trace"][0].keys()


def test_a_fault_and_the_state_of_its_weights_travel_with_it(demo, demo_bf16, undo, tmp_path):
    site(demo, undo).output("self_attn.k_proj", lambda x: 0.9 * x)
    live = only_error(demo, save=tmp_path / "trace")
    assert workbench.trace(demo_bf16, dump=tmp_path / "trace").errors == [live] and live.details["weights"] == "right"


DAMAGE = {
    "cut short or damaged": lambda folder: (folder / "layer-1.safetensors").write_bytes(b"\0" * 100),
    "layer-2.safetensors is missing": lambda folder: (folder / "layer-2.safetensors").unlink(),
    "no trace.json": lambda folder: (folder / "trace.json").unlink(),
    "broken JSON": lambda folder: (folder / "trace.json").write_text('{"format": '),
    "newer fp8-workbench": lambda folder: with_json(folder / "trace.json", version=2),
    "does not fit": lambda folder: with_json(folder / "trace.json", sequences=[{"ids": [1, 2], "prefilled": 2}]),
    "damaged: layers": lambda folder: with_json(folder / "trace.json", layers="all"),
    "neither a trace": lambda folder: [path.unlink() for path in folder.iterdir()],
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_damaged_trace_gets_one_message(saved, demo_bf16, tmp_path, said):
    DAMAGE[said](folder := shutil.copytree(saved[0], tmp_path / "trace"))
    with pytest.raises(workbench.WorkbenchError, match=f"{folder}.*{said}"):
        workbench.trace(demo_bf16, dump=folder)


@pytest.mark.parametrize("sizes", [{"hidden_size": 128}, {"num_hidden_layers": 2}, {"vocab_size": 64}, {}])
def test_a_trace_of_another_model_gets_one_message(saved, tmp_path, sizes):
    tiny_model("qwen3_moe", tmp_path, **{"vocab_size": 512, "num_hidden_layers": 3, "num_experts": 8} | sizes)
    with pytest.raises(workbench.WorkbenchError, match="tensors of another model"):
        workbench.trace(tmp_path, dump=saved[0])


@pytest.mark.parametrize(
    ("tensor", "module"),
    [("self_attn.k_norm.output", "self_attn.k_norm"), ("mlp.experts.output", "mlp.experts"), ("topk_ids", "mlp.gate")],
)
def test_a_module_that_was_not_recorded_leaves_it_undecided(saved, demo_bf16, tmp_path, tensor, module):
    folder = rewritten(saved[0], tmp_path / "trace", lambda layer, tensors: layer == 1 and tensors.pop(tensor))
    result = workbench.trace(demo_bf16, dump=folder)
    assert result.status == "undecided"
    assert [gap.what for gap in result.coverage.open_gaps] == [f"`model.layers.1.{module}`"]


@pytest.mark.slow
def test_a_kernel_that_routes_by_itself_is_judged_by_its_output(demo, demo_bf16, saved, undo, tmp_path):
    def hide(layer, tensors):
        tensors.pop("topk_ids", None)

    assert workbench.trace(demo_bf16, dump=rewritten(saved[0], tmp_path / "right", hide, fused=["topk_ids"])).ok
    site(demo, undo).set(demo.model.layers[1].mlp.gate, norm_topk_prob=False)
    workbench.trace(demo, tokens=48, save=tmp_path / "trace")
    (found,) = workbench.trace(
        demo_bf16, dump=rewritten(tmp_path / "trace", tmp_path / "wrong", hide, fused=["topk_ids"])
    ).errors
    assert found.details["cause"] == "routing-not-renormalised"


@pytest.mark.slow
def test_kv_scales_that_are_ignored_are_named(demo_bf16, undo, tmp_path):
    def add_scales(tensors, _):
        tensors |= {f"model.layers.{at}.self_attn.{kind}_scale": torch.tensor(0.05) for at in range(3) for kind in "kv"}

    folder = edited(demo_bf16, tmp_path / "model", add_scales)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def cached(x, read_scale):
        return ((x.float() / 0.05).clamp(-448, 448).to(torch.float8_e4m3fn).float() * read_scale).to(x.dtype)

    for layer, scale in enumerate((0.05, 1, 0.05)):
        site(model, undo, layer).attention(lambda q, k, v, scale=scale: (q, cached(k, scale), cached(v, scale)))
    workbench.trace(model, tokens=64, save=tmp_path / "trace")
    (found,) = workbench.trace(folder, dump=rewritten(tmp_path / "trace", tmp_path / "fp8", kv_cache="fp8_e4m3")).errors
    assert (found.modules, found.details["cause"]) == (["model.layers.1.self_attn"], "kv-scales-ignored")


@pytest.mark.parametrize("engine", [{"kv_cache": "nvfp4"}, {"quantization": "bitsandbytes"}])
def test_rounding_that_is_not_known_leaves_it_undecided(saved, demo_bf16, tmp_path, engine):
    result = workbench.trace(demo_bf16, dump=rewritten(saved[0], tmp_path / "trace", **engine))
    assert result.status == "undecided" and next(iter(engine.values())) in result.coverage.open_gaps[0].why


def test_nothing_is_saved_over_a_folder_or_into_the_checkpoint(demo, demo_bf16, saved):
    for folder, said in ((saved[0], "already exists"), (demo_bf16 / "trace", "inside the source checkpoint")):
        with pytest.raises(workbench.WorkbenchError, match=said):
            workbench.trace(demo, tokens=16, save=folder)
