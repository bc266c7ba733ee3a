"""A launch line is suggested only if it changes something that is in use."""

from itertools import pairwise

import pytest

from tests.engines import tiny
from workbench.engines import choose_engine, read_launch
from workbench.engines.deployment import Deployment
from workbench.engines.gpus import parse_gpu
from workbench.engines.serving import DECODING, KV_CACHE, LOAD, LONG, PREFILL, PREFIX, Serving
from workbench.engines.sglang import launch as sglang_launch
from workbench.engines.sglang.safer import safer_deployments

TRITON = "--linear-backend triton --moe-backend triton"


def added(given, lines):
    """The words that each line has and the one before it lacks."""
    words = [line.split() for line in (given, *lines)]
    return [" ".join(w for w in new if w not in old) for old, new in pairwise(words)]


@pytest.mark.parametrize(
    ("gpu", "line", "wrong", "serving", "steps"),
    [
        ("h100", "", PREFILL, {}, ["VLLM_USE_DEEP_GEMM=0", "--linear-backend triton", "--enforce-eager"]),
        ("h100", TRITON, PREFILL, {}, ["--enforce-eager"]),
        ("h100", f"{TRITON} --enforce-eager -ep", PREFILL, {}, []),
        ("a100", "-O0 --linear-backend triton", PREFILL, {}, []),
        ("h100", f"{TRITON} --kv-cache-dtype fp8", DECODING, {}, ["--enforce-eager", "bfloat16"]),
        ("h100", TRITON, KV_CACHE, {"quantized_cache": True}, ["--kv-cache-dtype bfloat16"]),
        ("h100", f"{TRITON} --max-num-seqs 64", LOAD, {}, ["--enforce-eager", "1"]),
        ("h100", "", PREFIX, {"prefix_cache": False}, []),
    ],
)
def test_vllms_steps(gpu, line, wrong, serving, steps):
    checkpoint = tiny.quantized("qwen3_moe")
    engine = choose_engine("rules", gpu=parse_gpu(gpu), **read_launch(f"vllm serve m {line}")[1])
    safer = engine.safer_deployments(checkpoint, engine.load(checkpoint), Serving(**serving), [wrong])
    given, *lines = (engine.launch_line(one, "m") for one in (engine.deployment, *safer))
    assert added(given, lines) == steps


def test_chunks_are_turned_off_with_the_flags_that_would_then_be_refused():
    checkpoint, line = tiny.quantized("qwen3_moe"), "vllm serve m --max-num-batched-tokens 2k --enable-chunked-prefill"
    engine = choose_engine("rules", **read_launch(line)[1])
    (safer,) = engine.safer_deployments(checkpoint, engine.load(checkpoint), Serving(chunk=2000), [LONG])
    assert engine.launch_line(safer, "m") == "vllm serve m --no-enable-chunked-prefill"


def test_sglangs_steps_follow_what_the_server_states():
    checkpoint = tiny.quantized("qwen3_moe")
    report, given = choose_engine("rules").load(checkpoint), Deployment("sglang", None)

    def steps(**flags):
        serving = Serving(flags={name.replace("_", "-"): value for name, value in flags.items()})
        safer = safer_deployments(given, checkpoint, report, serving, [PREFILL])
        return added("sglang serve --model-path m", [sglang_launch.launch_line(one, "m") for one in safer])

    eager = {"disable_decode_cuda_graph": "True", "disable_prefill_cuda_graph": "True"}
    assert steps() == ["--fp8-gemm-backend triton", "--disable-decode-cuda-graph --disable-prefill-cuda-graph"]
    assert steps(fp8_gemm_backend="triton", **eager) == []
    assert steps(fp8_gemm_backend="triton", moe_runner_backend="deep_gemm", **eager) == ["--moe-runner-backend triton"]
