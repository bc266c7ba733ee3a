"""`verify` through SGLang's weight checker: a real `sglang.Engine`, and a server that repeats its answers."""

import json
import os
import subprocess
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

import workbench
from tests import needs
from tests.engines.mock_server import Handler
from tests.engines.test_layouts import quantized, write
from tests.engines.test_sglang_dump import FAMILIES
from tests.models import tensors_of, tiny_model
from workbench.engines.sglang import PACKAGE

pytestmark = pytest.mark.slow

SOUND = {"status": "sound", "findings": {}, "gaps": ""}
OUT = "model.layers.1.self_attn.o_proj"
EXPERTS = {
    f"model.layers.{layer}.mlp.experts.{number}.{part}_proj"
    for layer in range(2)
    for number in range(4)
    for part in ("gate", "up", "down")
}


def changed(source, name, change):
    return write(source.with_name(name), json.loads((source / "config.json").read_text()), change(tensors_of(source)))


def engines_in(folder):
    """Each engine's options, and for each step what is sent to it, if anything, and what `verify` is given."""
    torch.manual_seed(0)
    # Its vocabulary is padded, and two ranks share its one key head.
    tiny_model("qwen3_moe", first := folder / "first", vocab_size=300, num_key_value_heads=1, head_dim=128)
    tiny_model("deepseek_v3", deepseek := folder / "deepseek", **FAMILIES["deepseek_v3"])

    def trained(tensors):
        return {name: (one * (1 + 0.02 * torch.randn(one.shape))).to(one.dtype) for name, one in tensors.items()}

    second = changed(first, "second", trained)
    served, update = quantized(first, "block"), quantized(second, "block")
    skipped = changed(update, "skipped", lambda sent: {k: v for k, v in sent.items() if ".experts." not in k})
    cast = changed(skipped, "cast", lambda sent: sent | {k: v for k, v in tensors_of(second).items() if "experts" in k})
    odd = changed(update, "odd", lambda sent: sent | {f"{OUT}.weight": tensors_of(served)[f"{OUT}.weight"]})
    head = changed(update, "head", lambda sent: sent | {"lm_head.weight": 2 * sent["lm_head.weight"]})
    steps = {
        "fresh": (None, served),
        "fresh, BF16": (None, first),
        "skipped": (skipped, second),
        "cast": (cast, second),
        "old codes": (odd, update),
        "other head": (head, update),
        "updated": (update, update),
        "updated, BF16 stream": (None, second / "model.safetensors"),
    }
    channel = {"model_path": quantized(first, "compressed-channel"), "tp_size": 2}
    fused = {"model_path": deepseek, "enforce_shared_experts_fusion": True}
    return {
        "block": ({"model_path": served, "tp_size": 2, "ep_size": 2}, steps),
        "channel": (channel, {"fresh": (None, first)}),
        "deepseek": (fused, {"fresh": (None, deepseek)}),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    needs.sglang()
    folder = tmp_path_factory.mktemp("sglang-verify")
    (folder / "engines.json").write_text(json.dumps(engines_in(folder), default=str))
    command = [PACKAGE.python_for(PACKAGE.tested), Path(__file__).with_name("run_sglang_engine.py"), "engines.json"]
    variables = os.environ | {"PYTHONPATH": str(needs.ROOT)}
    run = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-4000:]
    return folder


def said(folder, engine="block"):
    return json.loads((folder / f"{engine}.json").read_text())


@pytest.mark.parametrize("engine", ["block", "channel", "deepseek"])
def test_a_fresh_engine_is_sound(folder, engine):
    assert said(folder, engine)["fresh"] == SOUND


@pytest.mark.parametrize("step", ["fresh, BF16", "updated", "updated, BF16 stream"])
def test_an_update_is_sound_however_the_weights_are_given(folder, step):
    assert said(folder)[step] == SOUND


@pytest.mark.parametrize(("step", "modules"), [("skipped", EXPERTS), ("old codes", {OUT})])
def test_what_it_was_started_from_is_named_as_stale(folder, step, modules):
    result = said(folder)[step]
    assert (result["status"], result["gaps"], list(result["findings"])) == ("broken", "", ["weight-stale"])
    assert set(result["findings"]["weight-stale"]) == modules


def test_experts_that_were_sent_as_bf16_are_named_as_unscaled(folder):
    result = said(folder)["cast"]
    assert (result["status"], result["gaps"], list(result["findings"])) == ("broken", "", ["weight-unscaled"])
    assert set(result["findings"]["weight-unscaled"]) == EXPERTS


def test_a_checksum_that_fits_nothing_is_undecided(folder):
    result = said(folder)["other head"]
    assert (result["status"], result["findings"]) == ("undecided", {}) and "(`lm_head`)" in result["gaps"]


class Repeating(Handler):
    def do_POST(self):
        self.server.asked.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        if self.headers["authorization"] != "Bearer admin":
            return self.answer(401, {"error": "Unauthorized"})
        page = self.server.pages.get(self.path)
        return self.answer(*(404, {}) if page is None else (200 if page.get("success", True) else 400, page))


@pytest.fixture
def server(folder, monkeypatch):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin")
    with ThreadingHTTPServer(("127.0.0.1", 0), Repeating) as server:
        server.pages, server.owner, server.listing, server.keys, server.asked = said(folder), "sglang", None, set(), []
        server.url, server.weights = f"http://127.0.0.1:{server.server_port}", folder / "second"
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        yield server
        server.shutdown()
        thread.join()


def test_a_server_is_asked_only_for_checksums(server):
    assert workbench.verify(server.url, server.weights).status == "sound"
    assert server.asked == [{"action": "raw_checksum", "selector": "target"}]
    assert "Bearer admin" not in server.keys  # other pages refuse that key


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"moe_runner_backend": "flashinfer_trtllm"}, "rearranges them"),
        ({"enable_eplb": True}, "load balancing"),
        ({"pp_size": 2}, "every rank"),
        ({"tp_size": 4}, "every rank"),
    ],
)
def test_a_checksum_that_may_fit_by_mistake_is_undecided(server, settings, words):
    server.pages["/server_info"] |= settings
    result = workbench.verify(server.url, server.weights)
    assert (result.status, result.findings) == ("undecided", []) and words in str(result.coverage.open_gaps)


@pytest.mark.parametrize("name", [f"{OUT}.weight", "model.layers.0.mlp.experts.w2_weight_scale_inv", "lm_head.weight"])
def test_every_rank_must_fit(server, name):
    server.pages["/weights_checker"]["ranks"][1]["checksums"][name] = "0" * 64
    result = workbench.verify(server.url, server.weights)
    assert (result.status, result.findings) == ("undecided", [])


def test_weights_that_are_not_given_are_not_called_sound(server):
    weights = {name: tensor for name, tensor in tensors_of(server.weights).items() if "lm_head" not in name}
    result = workbench.verify(server.url, weights)
    assert (result.status, [found.modules for found in result.findings]) == ("undecided", [["lm_head"]])


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (None, "needs SGLang 1.0.1"),
        ({"success": False, "message": "Unsupported action='raw_checksum'"}, "Unsupported action"),
        ({"success": True, "ranks": [{"checksums": 3}]}, "gave no checksums"),
    ],
)
def test_a_server_with_no_checksums_gets_one_message(server, answer, words):
    server.pages["/weights_checker"] = answer
    with pytest.raises(workbench.WorkbenchError, match=words):
        workbench.verify(server.url, server.weights)


def test_without_the_admin_key_the_message_says_how_to_give_it(server, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    with pytest.raises(workbench.WorkbenchError, match="--admin-api-key, and set SGLANG_ADMIN_API_KEY"):
        workbench.verify(server.url, server.weights)


def test_a_digest_ahead_of_the_update_is_refused(server):
    with pytest.raises(workbench.WorkbenchError, match="only checksums"):
        workbench.digest(server.url, tensors_of(server.weights))
