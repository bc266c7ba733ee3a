"""`compare --server` against a mock, for the answers and refusals that a real server seldom gives."""

import pytest
import torch

import workbench
from tests.engines.mock_server import mocked
from tests.engines.test_forward import TRITON
from tests.faults import LAYER, W
from tests.models import edited, problems
from workbench.engines import server as client

pytestmark = pytest.mark.slow

QUICK = {"engine": "rules", "device": "cpu", "gpu": "h100", "launch": TRITON}
KEY = "sk-" + "k" * 20


@pytest.fixture
def mock(demo_fp8, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with mocked(demo_fp8) as server:
        yield server


def wrong_norm(model, folder):
    return edited(model, folder / "other", lambda tensors, _: tensors[f"{LAYER}.input_layernorm{W}"].neg_())


def penalized(rows, ids, asked):
    """As `--logprobs-mode processed_logprobs` does, where generation_config.json has a repetition penalty."""
    penalty, made = asked.body.get("repetition_penalty", 2), rows[len(asked.prompt) - 1 :]
    made[:, ids] = torch.where(made[:, ids] > 0, made[:, ids] / penalty, made[:, ids] * penalty)
    return rows.log_softmax(-1)


def greedy(rows, ids, asked):
    rows[len(asked.prompt) - 1 :] *= 1e9
    return rows.log_softmax(-1).clamp(min=-9999)


VALUES = {
    "logits": lambda rows, *_: rows,
    "negative logits": lambda rows, *_: rows - 100,
    "logits in decoding": lambda rows, _, asked: rows.log_softmax(-1) if asked.echo else rows,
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

    mock.wrong_if(lambda asked: True, edited(demo_fp8, tmp_path / "doubled", double))
    mock.values, mock.alternatives = VALUES["logits"], True
    (found,) = workbench.compare(demo_fp8, server=mock.url, tokens=48, **QUICK).errors
    assert (found.code, found.details["cause"]) == ("server-mismatch", "scale-gain")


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
    mock.owner = owner
    with pytest.raises(workbench.WorkbenchError, match=said):
        workbench.compare(demo_fp8, server=mock.url, **given)


def test_a_server_that_hides_its_engine_is_given_no_engines_lines(mock, demo_fp8, tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_WORKBENCH_HOME", str(tmp_path))
    mock.owner = "a gateway"
    mock.values = lambda rows, *_: rows * torch.nan
    result = workbench.compare(demo_fp8, server=mock.url, tokens=48, gpu="h100")
    (found,) = result.errors
    assert not found.details["next"] and "the server's own loader" in [gap.what for gap in result.coverage.unchecked]


def test_a_server_that_names_no_ids_and_states_no_limit_is_still_checked(mock, demo_fp8):
    result = workbench.compare(demo_fp8, server=mock.url.replace("//", "//me:password@"), tokens=128, **QUICK)
    assert result.status == "sound" and result.server.decode_tokens
    assert mock.keys == {f"Bearer {KEY}"} and KEY not in result.to_json() and "password" not in result.to_json()


def test_a_fault_in_decoding_alone_points_at_cuda_graphs(mock, demo_fp8, tmp_path):
    mock.wrong_if(lambda asked: not asked.echo, wrong_norm(demo_fp8, tmp_path))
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
