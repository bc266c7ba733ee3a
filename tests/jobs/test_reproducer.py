"""`trace --reproducer`, on faults planted in transformers' modules."""

import contextlib
import json
import re
import runpy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import workbench
from tests.models import tiny_model
from workbench.checkpoint.catalog import Key
from workbench.checkpoint.sources import open_checkpoint
from workbench.intent.weights import Weights
from workbench.reproducer import folder as reproducer_folder

pytestmark = pytest.mark.slow
LAYER = "model.layers.1"
PROMPT = "My diary is under the third floorboard from the window, behind a tin of buttons."


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def tiny(family, folder):
    tiny_model(family, folder / family)
    return loaded(folder / family)


@pytest.fixture
def model(demo_bf16):
    return loaded(demo_bf16)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "reproducer"


def traced(engine, out, **options):
    return workbench.trace(engine, reproducer=out, **{"tokens": 32, "layers": "1"} | options)


def output_of(name, change):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *call: change(call[-1]), prepend=True)


def setting(name, **values):
    return lambda model: vars(model.get_submodule(name)).update(values)


def run(out, capsys):
    """The script's exit status, and the figures that it prints."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(out / "reproduce.py"), run_name="__main__")
    return ended.value.code, list(map(float, re.findall(r"(\S+)%", capsys.readouterr().out)))


def shows_the_fault(out, capsys, function):
    """And passes once the engine's output is right."""
    status, (theirs, ours, limit) = run(out, capsys)
    assert status == 1 and ours <= limit and not theirs <= limit
    assert f"reference = {function}(" in (out / "reproduce.py").read_text()
    tensors = load_file(out / "tensors.safetensors")
    save_file(tensors | {"actual": tensors["expected"].clone()}, out / "mended")
    (out / "mended").replace(out / "tensors.safetensors")
    assert run(out, capsys)[0] == 0
    return tensors


def other_rope_base(model):
    model.model.rotary_emb.inv_freq **= 1.5


FAULTS = {
    "projection": output_of(f"{LAYER}.self_attn.v_proj", lambda made: made.roll(1, -1)),
    "rms_norm": setting(f"{LAYER}.self_attn.k_norm", variance_epsilon=0.5),
    "rope": other_rope_base,
    "attention": setting(f"{LAYER}.self_attn", scaling=0.25),
    "routing": setting(f"{LAYER}.mlp.gate", norm_topk_prob=False),
    "experts": output_of(f"{LAYER}.mlp.experts", lambda made: made * torch.nan),
    "head": output_of("lm_head", lambda made: made * 1.2),
}


@pytest.mark.parametrize("function", FAULTS)
def test_the_script_computes_the_step_for_one_token(model, out, capsys, function):
    FAULTS[function](model)
    assert traced(model, out).traced.reproducer == str(out)
    tensors = shows_the_fault(out, capsys, function)
    assert len(tensors["actual"]) == 1 and len(tensors.get("key", ())) <= 4
    assert len(re.findall(r"(?m)^def ", (out / "reproduce.py").read_text())) <= 3


@pytest.mark.parametrize(
    ("family", "function", "plant"),
    [
        ("deepseek_v3", "grouped_routing", setting(f"{LAYER}.mlp.gate", routed_scaling_factor=1.0)),
        ("deepseek_v3", "attention", setting(f"{LAYER}.self_attn", scaling=5.0)),
        ("deepseek_v3", "rope", other_rope_base),
        ("deepseek_v3", "silu_and_mul", output_of(f"{LAYER}.mlp.shared_experts.act_fn", torch.abs)),
        ("gemma2", "rms_norm", output_of("model.norm", lambda made: made * 2)),
    ],
)
def test_other_families(tmp_path, out, capsys, family, function, plant):
    plant(model := tiny(family, tmp_path))
    traced(model, out)
    shows_the_fault(out, capsys, function)


@pytest.fixture
def served_fp8(demo_fp8, model):
    """An engine that dequantizes the FP8 copy."""
    weights, experts = Weights.of(open_checkpoint(demo_fp8)), model.get_submodule(f"{LAYER}.mlp.experts")
    for expert in range(8):
        gate, up, down = (weights.read(Key(1, part, expert)).bf16() for part in ("gate", "up", "down"))
        experts.gate_up_proj.data[expert], experts.down_proj.data[expert] = torch.cat([gate, up]), down
    for name in "qkvo":
        part = f"self_attn.{name}_proj.weight"
        model.get_parameter(f"{LAYER}.{part}").data = weights.read(Key(1, part)).bf16()
    return model


def test_fp8_experts_as_stored_where_workbench_cannot_be_imported(served_fp8, demo_fp8, out):
    output_of(f"{LAYER}.mlp.experts", lambda made: made * 1.5)(served_fp8)
    result = traced(served_fp8, out, model=demo_fp8)
    code = "import runpy, sys; sys.modules.update(workbench=None, transformers=None); "
    code += "runpy.run_path(sys.argv[1], run_name='__main__')"
    done = subprocess.run([sys.executable, "-I", "-c", code, out / "reproduce.py"], capture_output=True, text=True)
    theirs, ours, limit = map(float, re.findall(r"(\S+)%", done.stdout))
    assert done.returncode == 1 and not done.stderr and ours < limit < theirs == pytest.approx(50, abs=3)

    tensors, checkpoint = load_file(out / "tensors.safetensors"), open_checkpoint(demo_fp8)
    chosen = tensors["topk_ids"].flatten().tolist()
    assert {int(name.split(".")[1]) for name in tensors if name.startswith("experts.")} == {*chosen} and len(
        chosen
    ) == 2
    name = f"experts.{chosen[0]}.down.weight"
    stored = json.loads((out / "step.json").read_text())["stored_as"][name]
    for ending, theirs in (("", "weight"), ("_scale", "weight_scale_inv")):
        own = checkpoint.tensors[f"{stored}.{theirs}"].read()
        assert torch.equal(tensors[name + ending].view(torch.uint8), own.view(torch.uint8))
    readme = (out / "README.md").read_text()
    assert "a constant gain of 1.5" in readme and result.engine.version in readme and "Qwen3MoeExperts" in readme


def one_expert_louder(model):
    model.get_submodule(f"{LAYER}.mlp.experts").down_proj.data[2] *= 1.08


def some_channels_off(made):
    return torch.cat([made[..., :32].roll(1, -1) * 0.09 + made[..., :32], made[..., 32:]], -1)


@pytest.mark.parametrize(
    ("plant", "statistic", "function"),
    [
        (output_of(f"{LAYER}.mlp.experts", lambda made: made * 1.05), "gain", "experts"),
        (one_expert_louder, "expert", "experts"),
        (output_of(f"{LAYER}.self_attn.o_proj", lambda made: made + made.roll(1, -1) * 0.06), "median", "projection"),
        (output_of(f"{LAYER}.self_attn.o_proj", some_channels_off), "channels", "projection"),
    ],
)
def test_a_fault_within_each_tokens_limit(served_fp8, demo_fp8, out, capsys, plant, statistic, function):
    plant(served_fp8)
    result = traced(served_fp8, out, model=demo_fp8, tokens=64)
    assert [row.statistic for row in result.trace if row.is_wrong] == [statistic]
    assert len(shows_the_fault(out, capsys, function)["actual"]) <= 16


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_moe", LAYER), ("gpt_oss", f"{LAYER}.mlp.experts")], ids=["residual", "clamped"]
)
def test_a_step_that_plain_torch_does_not_give_is_compared_as_stored(tmp_path, out, capsys, family, name):
    output_of(name, lambda made: made * 1.5)(model := tiny(family, tmp_path))
    traced(model, out)
    status, (theirs, limit) = run(out, capsys)
    assert status == 1 and limit < theirs == pytest.approx(50, abs=2)
    assert "does not compute" in (out / "README.md").read_text()
    assert "not computed here" in (out / "reproduce.py").read_text()


def test_a_sound_engine_gets_a_note_and_no_folder(model, out):
    result = traced(model, out)
    assert result.ok and not result.traced.reproducer and not list(out.parent.iterdir())
    assert any(note.startswith("No reproducer") for note in result.notes)


def test_a_failed_write_leaves_nothing_and_keeps_the_finding(model, out, monkeypatch):
    def full(tensors):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(reproducer_folder, "save", full)
    FAULTS["head"](model)
    result = traced(model, out)
    assert result.errors and not result.traced.reproducer and not list(out.parent.iterdir())
    assert any("No space left" in note for note in result.notes)


def test_names_are_data_and_the_readme_has_no_home_path(demo_bf16, tmp_path, out, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (odd := tmp_path / '"""<b>import os').symlink_to(demo_bf16)
    FAULTS["projection"](model := loaded(demo_bf16))
    model.get_submodule(f"{LAYER}.self_attn.v_proj").__class__ = type("<i>Linear", (torch.nn.Linear,), {})
    traced(model, out, model=odd)
    readme = (out / "README.md").read_text()
    assert '`~/"""<b>import os`' in readme and "`<i>Linear`" in readme and str(tmp_path) not in readme
    assert not re.search("import os|<i>|v_proj", (out / "reproduce.py").read_text())


@contextlib.contextmanager
def only_for_the_prompt(model, plant):
    """The fault is there only while the first prompt, which is the user's, is prefilled."""
    undo = []

    def switch(*_):
        undo[-1].remove() if undo else undo.append(plant(model))

    with model.register_forward_pre_hook(switch):
        yield


def attention_off(model):
    projection = model.get_submodule(f"{LAYER}.self_attn.o_proj")
    return projection.register_forward_pre_hook(lambda _, args: args[0].roll(1, -1), prepend=True)


def token_ids(out):
    return [token["token_ids"] for token in json.loads((out / "step.json").read_text())["tokens"]]


def test_built_in_tokens_stand_in_for_the_users(model, tmp_path, capsys):
    FAULTS["attention"](model)
    traced(model, tmp_path / "own", prompts=[PROMPT])
    traced(model, tmp_path / "other", prompts=["Something else entirely, and of another length."])
    assert token_ids(tmp_path / "own") == token_ids(tmp_path / "other") != []
    assert len({(tmp_path / name / "tensors.safetensors").read_bytes() for name in ("own", "other")}) == 1
    shows_the_fault(tmp_path / "own", capsys, "attention")


@pytest.mark.parametrize(("quote", "kept"), [(False, set()), (True, {"query", "key", "value", "mask"})])
def test_the_users_context_is_written_only_if_they_ask(model, out, capsys, quote, kept):
    with only_for_the_prompt(model, attention_off):
        result = traced(model, out, prompts=[PROMPT], quote_prompts=quote)
    tensors = load_file(out / "tensors.safetensors")
    assert tensors.keys() == kept | {"expected", "actual"} and len(tensors["actual"]) == 1
    assert bool(token_ids(out)) == quote != any("--quote-prompts" in note for note in result.notes)
    assert run(out, capsys)[0] == 1 and "diary" not in (out / "README.md").read_text()


def test_several_of_the_users_tokens_are_not_written(served_fp8, demo_fp8, out):
    faint = output_of(f"{LAYER}.self_attn.o_proj", lambda made: made + made.roll(1, -1) * 0.06)
    with only_for_the_prompt(served_fp8, faint):
        result = traced(served_fp8, out, model=demo_fp8, prompts=[PROMPT * 4], tokens=256)
    assert result.errors and not out.exists() and any("--quote-prompts" in note for note in result.notes)
