"""`compare --server` against a mock that is wrong on one kind of traffic, and what it then suggests."""

import threading

import pytest
import torch

import workbench
from tests import needs
from tests.engines.mock_server import mocked
from tests.engines.test_forward import TRITON
from tests.faults import LAYER, W
from tests.models import edited
from workbench.jobs.connect import connect
from workbench.options import Options
from workbench.runners import traffic
from workbench.views.terminal import show_result

pytestmark = pytest.mark.slow

CHUNK = 96
QUICK = {"engine": "rules", "gpu": "h100", "tokens": 64, "launch": f"{TRITON} --max-num-batched-tokens {CHUNK}"}
FAULTS = {
    "load": (lambda asked: asked.others, "under load", "--max-num-seqs 1"),
    "prefix": (lambda asked: asked.cached, "on a repeated prefix", "--no-enable-prefix-caching"),
    "long": (lambda asked: len(asked.prompt) > CHUNK, "one prefill chunk", "--no-enable-chunked-prefill"),
}
METRICS = 'vllm:cache_config_info{{block_size="16",cache_dtype="auto",enable_prefix_caching="{}"}} 1.0\n'


@pytest.fixture(scope="module")
def wrong(demo_fp8, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic") / "wrong"
    return edited(demo_fp8, folder, lambda tensors, _: tensors[f"{LAYER}.input_layernorm{W}"].neg_())


@pytest.fixture
def mock(demo_fp8):
    with mocked(demo_fp8) as server:
        server.owner, server.alternatives, server.length = "vllm", True, 200
        server.batch = threading.Barrier(traffic.AT_ONCE)
        server.pages = {"/version": {"version": "0.35.0"}, "/metrics": METRICS.format(True)}
        yield server


def gaps(result):
    return {gap.what: gap for gap in result.coverage.unchecked if "server" in gap.what}


def test_a_healthy_server_is_sound_and_leads_the_summary(mock, demo_fp8, capsys):
    result = workbench.compare(demo_fp8, server=mock.url, **QUICK)
    assert result.status == "sound" and not gaps(result)
    assert [one.kind for one in result.server.requests] == ["prefill", "decoding", "load", "prefix", "long"]
    assert sum(bool(asked.others) for asked in mock.asked) == traffic.AT_ONCE
    assert not any(asked.echo for asked in mock.asked if len(asked.prompt) > CHUNK)
    show_result(result)
    short = capsys.readouterr().out
    assert len(short.splitlines()) <= 20 and "computes this checkpoint: at worst" in " ".join(short.split())
    show_result(result, verbose=True)
    for text in (capsys.readouterr().out, result.to_markdown()):
        assert text.index("Server: vLLM 0.35.0") < text.index("Emulated") < text.index("many at once")
        assert "worst expert" not in text and "Perplexity" not in text


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_in_one_kind_of_traffic_is_named_with_its_flag(mock, demo_fp8, wrong, kind):
    condition, words, flag = FAULTS[kind]
    mock.wrong_if(condition, wrong)
    result = workbench.compare(demo_fp8, server=mock.url, **QUICK)
    (found,) = result.errors
    assert (result.status, result.server.agrees, found.details["traffic"]) == ("broken", False, [kind])
    assert words in found.summary and found.details["next"][-1].endswith(flag)


def test_one_wrong_request_in_a_batch_is_enough(mock, demo_fp8, wrong):
    mock.wrong_if(lambda asked: asked.others and len(asked.prompt) == traffic.AT_ONCE_PROMPT, wrong)
    (found,) = workbench.compare(demo_fp8, server=mock.url, **QUICK).errors
    assert found.details["traffic"] == ["load"]


def test_nan_under_load_is_a_finding(mock, demo_fp8):
    mock.values = lambda rows, _, asked: rows.log_softmax(-1) + (torch.nan if asked.others else 0)
    (found,) = workbench.compare(demo_fp8, server=mock.url, **QUICK).errors
    assert found.details["traffic"] == ["load"] and "NaN" in found.message


def test_measured_prompts_that_pass_a_chunk_are_blamed_on_it(mock, demo_fp8, wrong):
    mock.wrong_if(FAULTS["long"][0], wrong)
    prompts = ["The harbour was quiet that morning, and the boats lay still. " * 12]
    (found,) = workbench.compare(demo_fp8, server=mock.url, prompts=prompts, **QUICK | {"tokens": 160}).errors
    assert found.details["traffic"] == ["long"]


def test_traffic_is_not_blamed_for_what_is_wrong_alone_too(mock, demo_fp8, wrong):
    mock.wrong_if(lambda asked: asked.count == traffic.AT_ONCE_DECODED, wrong)
    (found,) = workbench.compare(demo_fp8, server=mock.url, **QUICK).errors
    assert found.details["traffic"] == [] and "also wrong" in found.message and "fp8-workbench trace" in found.fix


def test_with_no_chunk_known_the_longest_prompt_is_tried(mock, demo_fp8, wrong):
    mock.wrong_if(lambda asked: len(asked.prompt) > CHUNK, wrong)
    result = workbench.compare(demo_fp8, server=mock.url, **QUICK | {"launch": TRITON})
    (found,) = result.errors
    assert found.details["traffic"] == ["long"] and "on long prompts" in found.summary
    assert "8,192 tokens by default" in gaps(result)["the server on prompts longer than one prefill chunk"].why


def test_what_is_off_is_listed_and_what_is_refused_leaves_it_undecided(mock, demo_fp8):
    mock.pages["/metrics"] = METRICS.format(False)
    mock.refusal = lambda asked: asked.count == traffic.AT_ONCE_DECODED and (429, {}, {"x-should-retry": "false"})
    result = workbench.compare(demo_fp8, server=mock.url, **QUICK | {"launch": f"{TRITON} --no-enable-chunked-prefill"})
    assert result.status == "undecided" and {what: gap.attempted for what, gap in gaps(result).items()} == {
        "the server under load": True,
        "the server on a repeated prefix": False,
        "the server on prompts longer than one prefill chunk": False,
    }


def test_sglang_is_asked_by_its_own_api_and_given_its_own_flags(mock, demo_fp8, wrong):
    needs.sglang()
    mock.owner, mock.alternatives = "sglang", False
    mock.pages = {"/server_info": {"version": "1.0.1", "chunked_prefill_size": CHUNK, "disable_radix_cache": False}}
    mock.wrong_if(lambda asked: asked.cached, wrong)
    result = workbench.compare(demo_fp8, server=mock.url, tokens=64, gpu="h100")
    (found,) = result.errors
    assert {asked.path for asked in mock.asked} == {"/generate"} and str(result.server) == "SGLang 1.0.1"
    assert found.details["next"] == [f"sglang serve --model-path {demo_fp8} --disable-radix-cache"]
    assert result.engine.name == "sglang" and "vllm" not in found.message.lower()
    assert any("it reused 48 tokens" in line for line in result.checked)


@pytest.mark.parametrize(("given", "used"), [(None, "cpu"), ("auto", "cpu"), ("cuda:1", "cuda:1")])
def test_the_card_of_a_server_on_this_machine_is_left_to_it(mock, monkeypatch, given, used):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert connect(mock.url, "m", Options(engine="rules", device=given))[1].device == used
