"""`compare --server` against vLLM's real OpenAI server, and against a mock for what that one never does."""

import json
import random
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import torch

import workbench
from tests import needs
from tests.engines.test_forward import TRITON, logits
from tests.faults import LAYER, W, expert, swap
from tests.models import edited, problems
from workbench.checkpoint.sources import open_checkpoint
from workbench.engines import server as client
from workbench.inputs.prompts import read_prompts
from workbench.inputs.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "device": "cpu", "gpu": "h100", "launch": TRITON}
HALVES = {expert(number, part) for number in range(8) for part in ("gate", "up")}
KEY = "sk-" + "k" * 20


def swap_halves(tensors, _):
    for number in range(8):
        swap(tensors, expert(number, "gate"), expert(number, "up"))


@contextmanager
def served(folder, *flags):
    needs.shared("tools")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).with_name("real_vllm.py")
    with psutil.Popen([needs.vllm(), script, folder, f"--port={port}", *flags], stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(0.5)
            assert process.poll() is None, "the server did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    each.kill()


@pytest.fixture(scope="module")
def url(demo_fp8):
    with served(demo_fp8, "--served-model-name=renamed", "--max-logprobs=5") as url:
        yield url


@pytest.fixture(scope="module")
def swapped(demo_fp8, tmp_path_factory):
    return edited(demo_fp8, tmp_path_factory.mktemp("server") / "swapped", swap_halves)


@pytest.mark.parametrize("seed", range(20))
def test_the_right_checkpoint_passes(url, demo_fp8, seed):
    draw = random.Random(seed)
    texts = [prompt for prompt in read_prompts(None) if isinstance(prompt, str)]
    rest = draw.choice(texts)
    # Decoding starts from the opening and takes most of the time, so the seeds share three openings.
    prompt = texts[seed % 3][:48] + rest[draw.randrange(len(rest) // 2) :]
    result = workbench.compare(demo_fp8, server=url, prompts=[prompt], tokens=64, **QUICK)
    assert (result.status, result.server.agrees, result.server.model) == ("sound", True, "renamed")
    assert result.server.tokens > 8 and result.server.decode_tokens == 4


def test_it_passes_whichever_card_is_assumed(url, demo_fp8):
    for gpu in ("h100", "a100", "12.0"):
        result = workbench.compare(demo_fp8, server=f"{url}/v1/", engine="rules", gpu=gpu, tokens=64)
        assert result.status == "sound" and json.loads(result.to_json())["server"]["kl"] < 0.1


def test_a_layers_swapped_gate_and_up_fail_and_are_named(url, swapped):
    """The server has the healthy weights, so beside this checkpoint its halves are swapped."""
    result = workbench.compare(swapped, server=url, tokens=256, **QUICK)
    assert problems(result) == {"server-mismatch": HALVES} and result.errors[0].details["cause"] == "gate-up-swapped"
    assert "look in the engine" in result.to_markdown()


def test_with_no_known_cause_the_next_lines_are_given(url, demo_fp8, tmp_path):
    other = wrong_norm(demo_fp8, tmp_path)
    (found,) = workbench.compare(other, server=url, tokens=64, engine="rules", gpu="h100").errors
    assert found.details["cause"] is None and found.details["next"][0].startswith("VLLM_USE_DEEP_GEMM=0 vllm serve")


def test_a_nan_router_is_a_finding_and_its_place_is_told(demo_fp8, tmp_path):
    broken = edited(demo_fp8, tmp_path / "nan", lambda tensors, _: tensors[f"{LAYER}.mlp.gate{W}"].fill_(torch.nan))
    with served(broken) as url:
        own, healthy = (workbench.compare(model, server=url, tokens=32, **QUICK) for model in (broken, demo_fp8))
    assert problems(own) == {"server-nan": set(), "nan-weight": {f"{LAYER}.mlp.gate"}} and own.server.agrees
    assert problems(healthy) == {"server-nan": set()} and healthy.server.agrees is False


class Mock(BaseHTTPRequestHandler):
    """Answers as SGLang does, with tokens as text and no ids, or as vLLM does if it gives `alternatives`.

    Its numbers come from our own decoder, through `values`.
    """

    def do_GET(self):
        self.server.keys.add(self.headers["authorization"])
        self.answer(*self.server.listing)

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        ids, count = asked["prompt"], asked["max_tokens"]
        time.sleep(self.server.delay)
        if len(ids) + count > 48:
            return self.answer(400, {"message": "This model's maximum context length is 48 tokens."})
        start = len(ids)
        for _ in range(count):
            ids.append(int(logits(self.server.decoding, ids)[-1].argmax()))
        folder = self.server.prefill if asked["echo"] else self.server.decoding
        rows = self.server.values(logits(folder, ids)[:-1], ids, asked)
        values = [None, *rows[range(len(ids) - 1), ids[1:]].tolist()]
        shown = slice(0 if asked["echo"] else start, None)
        scored = {"tokens": [self.server.tokenizer.decode([id]) for id in ids[shown]], "token_logprobs": values[shown]}
        if self.server.alternatives:
            tops = [{f"token_id:{id}": row[id].item() for id in row.topk(10).indices.tolist()} for row in rows]
            scored |= {"tokens": [f"token_id:{id}" for id in ids[shown]], "top_logprobs": [None, *tops][shown]}
        return self.answer(200, {"choices": [{"logprobs": scored}]})

    def answer(self, status, document, headers=()):
        self.send_response(status)
        for name, value in {"content-type": "application/json", **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock(demo_fp8, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.prefill = server.decoding = demo_fp8
        server.keys, server.delay, server.listing = set(), 0, (200, {"data": [{"id": "m"}]})
        server.tokenizer, server.url = (
            Tokenizer.find(open_checkpoint(demo_fp8)),
            f"http://127.0.0.1:{server.server_port}",
        )
        server.values, server.alternatives = lambda rows, *_: rows.log_softmax(-1), False
        server.handle_error, server.daemon_threads = lambda *arguments: None, False
        (thread := threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)).start()
        yield server
        server.shutdown()
        thread.join()


def owned_by(owner):
    return 200, {"data": [{"id": "m", "owned_by": owner}]}


def wrong_norm(model, folder):
    return edited(model, folder / "other", lambda tensors, _: tensors[f"{LAYER}.input_layernorm{W}"].neg_())


def penalized(rows, ids, asked):
    """As `--logprobs-mode processed_logprobs` does, where generation_config.json has a repetition penalty."""
    penalty = 1 if asked["echo"] else asked.get("repetition_penalty", 2)
    rows[:, ids] = torch.where(rows[:, ids] > 0, rows[:, ids] / penalty, rows[:, ids] * penalty)
    return rows.log_softmax(-1)


def greedy(rows, ids, asked):
    return (rows if asked["echo"] else rows * 1e9).log_softmax(-1).clamp(min=-9999)


VALUES = {
    "logits": lambda rows, *_: rows,
    "negative logits": lambda rows, *_: rows - 100,
    "logits in decoding": lambda rows, _, asked: rows.log_softmax(-1) if asked["echo"] else rows,
    "penalized": penalized,
    "greedy": greedy,
}


@pytest.mark.parametrize(
    ("values", "alternatives", "status"),
    [
        ("logits", True, "sound"),
        ("negative logits", True, "sound"),
        ("logits in decoding", True, "sound"),
        ("penalized", True, "sound"),
        ("logits", False, "undecided"),
        ("negative logits", False, "undecided"),
        ("greedy", True, "undecided"),
        ("greedy", False, "undecided"),
    ],
)
def test_values_that_are_not_raw_log_probabilities_are_no_error(mock, demo_fp8, values, alternatives, status):
    mock.values, mock.alternatives = VALUES[values], alternatives
    result = workbench.compare(demo_fp8, server=mock.url, tokens=48, **QUICK)
    assert (result.status, problems(result)) == (status, {})


def test_a_fault_and_its_cause_show_in_logits_too(mock, demo_fp8, tmp_path):
    def double(tensors, _):
        tensors.update({name: 2 * tensor for name, tensor in tensors.items() if name.endswith("scale_inv")})

    mock.prefill = mock.decoding = edited(demo_fp8, tmp_path / "doubled", double)
    mock.values, mock.alternatives = VALUES["logits"], True
    (found,) = workbench.compare(demo_fp8, server=mock.url, tokens=48, **QUICK).errors
    assert (found.code, found.details["cause"]) == ("server-mismatch", "scale-gain")


def test_an_sglang_server_is_held_against_sglangs_loader_and_given_its_lines(mock, demo_fp8, tmp_path):
    needs.sglang()
    mock.listing = owned_by("sglang")
    result = workbench.compare(wrong_norm(demo_fp8, tmp_path), server=mock.url, tokens=48, gpu="h100")
    (found,) = result.errors
    assert result.engine.name == "sglang" and "vllm" not in found.message.lower()
    assert found.details["next"] and all("sglang serve" in line for line in found.details["next"])


@pytest.mark.parametrize(
    ("owner", "given", "said"),
    [
        ("sglang", {"engine": "rules"}, "runs SGLang, but --engine or --launch asks for vLLM"),
        ("sglang", {"launch": "vllm serve m"}, "runs SGLang, but --engine or --launch asks for vLLM"),
        ("sglang", {}, "runs SGLang. SGLang is not installed"),
        ("vllm", {"engine": ["transformers", "rules"]}, "runs vLLM, but .* transformers: put it first"),
    ],
)
def test_a_server_is_never_judged_by_another_engine(mock, demo_fp8, tmp_path, monkeypatch, owner, given, said):
    monkeypatch.setenv("FP8_WORKBENCH_HOME", str(tmp_path))
    mock.listing = owned_by(owner)
    with pytest.raises(workbench.WorkbenchError, match=said):
        workbench.compare(demo_fp8, server=mock.url, **given)


def test_a_server_that_hides_its_engine_is_given_no_engines_lines(mock, demo_fp8, tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_WORKBENCH_HOME", str(tmp_path))
    mock.listing = owned_by("a gateway")
    result = workbench.compare(wrong_norm(demo_fp8, tmp_path), server=mock.url, tokens=48, gpu="h100")
    (found,) = result.errors
    assert not found.details["next"] and "the server's own loader" in [gap.what for gap in result.coverage.unchecked]


def test_a_server_that_names_no_ids_and_states_no_limit_is_still_checked(mock, demo_fp8):
    result = workbench.compare(demo_fp8, server=mock.url.replace("//", "//me:password@"), tokens=128, **QUICK)
    assert result.status == "sound" and result.server.decode_tokens
    assert mock.keys == {f"Bearer {KEY}"} and KEY not in result.to_json() and "password" not in result.to_json()


def test_a_fault_in_decoding_alone_points_at_cuda_graphs(mock, demo_fp8, tmp_path):
    mock.decoding = wrong_norm(demo_fp8, tmp_path)
    (found,) = workbench.compare(demo_fp8, server=mock.url, tokens=256, **QUICK).errors
    assert found.details["phases"] == ["decoding"] and found.details["next"][0].endswith("--enforce-eager")


@pytest.mark.parametrize(
    ("listing", "said"),
    [
        ((401, {"error": f"bad key {KEY}"}), "refused access"),
        ((500, {"error": f"it broke on {KEY}"}), "HTTP 500: .*it broke"),
        ((200, {"data": []}), "lists no model"),
        ((200, "a page"), "no OpenAI-style answer"),
        ((307, {}, {"location": "/elsewhere"}), "HTTP 307"),
    ],
)
def test_a_refusing_server_gets_one_message(mock, demo_fp8, listing, said):
    mock.listing = listing
    with pytest.raises(workbench.WorkbenchError, match=said) as refusal:
        workbench.compare(demo_fp8, server=mock.url, **QUICK)
    assert KEY not in str(refusal.value)


def test_a_slow_or_absent_server_gets_one_message(mock, demo_fp8, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.05)
    mock.delay = 1
    with pytest.raises(workbench.WorkbenchError, match="did not answer in time"):
        workbench.compare(demo_fp8, server=mock.url, tokens=16, **QUICK)
    mock.shutdown()
    mock.server_close()
    for url, said in ((mock.url, "cannot be reached"), ("ftp://", "takes a URL")):
        with pytest.raises(workbench.WorkbenchError, match=said):
            workbench.compare(demo_fp8, server=url, **QUICK)
