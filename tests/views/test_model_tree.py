"""A loaded model as a tree, and its names under Tab."""

import sys
import time

import pytest
import torch
from bs4 import BeautifulSoup
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench
from tests import needs
from tests.models import edited
from workbench.jobs.audit import Audit


def rows(model):
    return [" ".join(line.split()) for line in repr(model).splitlines()]


def test_like_layers_and_experts_are_folded_with_no_value_read_and_no_engine_asked(demo_fp8, monkeypatch):
    monkeypatch.setattr(Audit, "of", None)
    model = workbench.load_model(demo_fp8)
    before = model.checkpoint.traffic.bytes
    assert {"layers.{0-2}", "experts.{0-7}", "gate 8 × 256 BF16"} <= set(rows(model))
    assert sum(row.startswith("down_proj") and row.endswith("FP8 block 128x128") for row in rows(model)) == 1
    assert "experts.{0-7}" in model._repr_html_() and model.checkpoint.traffic.bytes == before


def test_a_variant_shows_what_it_changed(demo_fp8, demo_bf16):
    variant = workbench.load_model(demo_fp8, demo_bf16, engine="rules").keep_bf16("model.layers.1.self_attn.o_proj")
    assert {".keep_bf16('model.layers.1.self_attn.o_proj')", "layers.{0,2}", "layers.1"} <= set(rows(variant))
    (changed,) = (row for row in rows(variant) if "changed" in row)
    assert changed.startswith("o_proj") and changed.endswith("BF16 (changed)")


def test_names_stay_text_and_many_are_cut_short(demo_fp8, tmp_path):
    names = ["<img src=x>\x1b[31m.weight", *(f"more.x{number}.weight" for number in range(500))]
    folder = edited(demo_fp8, tmp_path / "<u>", lambda tensors, _: tensors.update({n: torch.ones(2) for n in names}))
    model = workbench.load_model(folder)
    page = BeautifulSoup(model._repr_html_(), "html.parser")
    assert not page.select("img, u") and "<img src=x>" in page.get_text() and "\x1b" not in repr(model)
    assert len(rows(model)) == 202 and "more lines" in rows(model)[-1]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell puts its own there
        config = Config(HistoryManager={"enabled": False}, Completer={"use_jedi": False})
        yield InteractiveShell.instance(config=config)
        InteractiveShell.clear_instance()


@pytest.fixture(scope="module")
def model(shell, demo_fp8, demo_bf16):
    workbench.load_model(demo_bf16)
    shell.user_ns["fp8"] = workbench.load_model(demo_fp8, demo_bf16, engine="rules")
    return shell.user_ns["fp8"]


def completed(shell, code):
    """What the last string would be after each choice."""
    with provisionalcompleter():
        choices = [one for one in shell.Completer.completions(code, len(code)) if one.type == "module"]
    return [(code[: one.start] + one.text).replace("'", '"').rpartition('"')[2] for one in choices]


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ('fp8.weight("', ["lm_head", "model."]),
        ("x = fp8.reference.weight(name='model.layers.1.ml", ["model.layers.1.mlp."]),
        ('fp8.inspect("model.layers.1.ml', ["model.layers.1.mlp"]),
        ('fp8.activations(["a, (", "b"],  # it\'s\n  "model.layers.*.self_attn.o', ["model.layers.*.self_attn.o_proj"]),
        ('fp8.keep_bf16("lm_head", "*.self_attn.v', ["*.self_attn.v_proj"]),
        ('fp8.keep_bf16("*.o_proj").requantize("model.lay', ["model.layers."]),
        ('print(fp8.replace("model.layers.2.mlp.experts.7.d', ["model.layers.2.mlp.experts.7.down_proj"]),
        ('fp8.names("model.layers.', [f"model.layers.{index}" for index in range(3)]),
        ('fp8.activations("mod', []),
        ('fp8.activations(None, ["mod', []),
        ('fp8.requantize("lm_head", "mod', []),
        ('fp8.weight("model.layers.*.ml', []),
        ('"text".replace("mod', []),
        ('other.fp8.weight("mod', []),
    ],
)
def test_names_complete_where_a_method_takes_one(shell, model, code, wanted):
    assert completed(shell, code) == wanted and len(shell.Completer.custom_matchers) == 1


def test_completion_runs_none_of_the_users_code(shell, model):
    ran = []
    shell.user_ns["get"] = lambda: ran.append(1) or model
    assert not completed(shell, 'get().weight("mod') and completed(shell, 'fp8.keep_bf16(get()).weight("mod')
    assert not ran


@pytest.mark.slow
def test_deepseek_is_small_and_quick(shell, tmp_path):
    shell.user_ns["big"] = model = workbench.load_model(
        needs.sparse_checkpoint("deepseek-ai--DeepSeek-V3.2", tmp_path / "m")
    )
    before, start = model.checkpoint.traffic.bytes, time.process_time()
    assert {"layers.{0-2}", "layers.{3-60}", "experts.{0-255}"} <= set(rows(model)) and len(rows(model)) < 120
    assert len(completed(shell, 'big.weight("model.layers.30.mlp.experts.')) == 256
    assert len(model._repr_html_()) < 15_000 and model.checkpoint.traffic.bytes == before
    assert time.process_time() - start < 15
