"""Our lists of flags, and the lines that we suggest, against each engine's own parser."""

import json
import shlex
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from tests import needs
from tests.engines import tiny
from workbench.engines import ENGINES, choose_engine, read_launch
from workbench.engines.deployment import Deployment
from workbench.engines.gpus import parse_gpu
from workbench.engines.serving import DECODING, LOAD, LONG, PREFILL, PREFIX, Serving
from workbench.engines.sglang import launch as sglang_launch
from workbench.engines.sglang import safer as sglang_safer
from workbench.engines.sglang.vocabulary import VOCABULARY as SGLANG
from workbench.engines.vllm import launch as vllm_launch
from workbench.engines.vllm import safer as vllm_safer
from workbench.engines.vllm.vocabulary import VOCABULARY as VLLM

KNOWN = {"vllm": VLLM, "sglang": SGLANG}
GIVEN = {
    "vllm": [
        "vllm serve m",
        "vllm serve m -tp 4 -ep -dp 2 -q fp8 --kv-cache-dtype fp8 --disable-log-requests --swap-space 4 -O3 -pcp 2"
        " --no-enable-prefix-caching --max-model-len 32k --hf-overrides.hidden_act gelu --enable-lora",
    ],
    "sglang": [
        "sglang serve m",
        "sglang serve m --tp 8 --ep 8 --dp 8 --enable-dp-attention --disable-cuda-graph --cuda-graph-max-bs 8"
        """ --mem-frac 0.8 --kv-cache-dtype fp8_e4m3 --json-model-override-args '{"hidden_act": "gelu"}'""",
    ],
}


def safer(name, given):
    """With every feature in use."""
    checkpoint = tiny.quantized("qwen3_moe")
    report = choose_engine("rules", gpu=given.gpu).predict(checkpoint)
    serving = Serving(quantized_cache=True, flags={"moe-runner-backend": "deep_gemm"})
    steps = {"vllm": vllm_safer, "sglang": sglang_safer}[name].safer_deployments
    kinds = [PREFILL], [DECODING], [LOAD], [PREFIX, LONG]
    return [one for wrong in kinds for one in steps(given, checkpoint, report, serving, wrong)]


def suggested(name):
    launch = {"vllm": vllm_launch, "sglang": sglang_launch}[name]
    for line in GIVEN[name]:
        for gpu in ("a100", "h100"):
            given = Deployment(name, None, parse_gpu(gpu), **read_launch(line)[1])
            others = [given, replace(given, kv_cache_dtype="bfloat16"), *launch.other_deployments(given)]
            others += safer(name, given)
            yield from (launch.launch_line(deployment, "m") for deployment in others)


@cache
def parser(name, version=None):
    python = needs.vllm(version or needs.NEWEST_VLLM) if name == "vllm" else None
    if name == "sglang":
        needs.sglang()
        python = ENGINES[name].package.python_for(ENGINES[name].package.tested)
    lines = [] if version else sorted(set(suggested(name)))
    words = json.dumps([shlex.split(line.partition(" serve ")[2]) for line in lines])
    command = [python, Path(__file__).with_name("run_parser.py"), name]
    done = subprocess.run(command, input=words, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    answer = json.loads(done.stdout.splitlines()[-1])
    return answer | {"refusals": dict(zip(lines, answer["refusals"], strict=True))}


@pytest.mark.parametrize("name", KNOWN)
def test_every_suggested_line_is_accepted(name):
    refusals = parser(name)["refusals"]
    assert len(refusals) > 10 and {line: said for line, said in refusals.items() if said} == {}


@pytest.mark.parametrize("name", KNOWN)
def test_each_listed_flag_exists_and_takes_as_many_values(name):
    known, flags = KNOWN[name], parser(name)["flags"]
    counts = {flag[2:]: {None: 1, 0: 0}.get(count) for flag, (_, count) in flags.items()}
    listed = {*known.followed, *known.switches, *known.valued, *known.lists, *known.usual} - {"enable-dp-attention"}
    assert {flag: counts.get(flag, "absent") for flag in listed if counts.get(flag, "") != known.counts[flag]} == {}
    assert {*known.unfollowed} <= counts.keys()


@pytest.mark.parametrize("name", KNOWN)
def test_no_flag_is_taken_for_another_and_those_not_listed_are_unfollowed(name):
    known, flags = KNOWN[name], parser(name)["flags"]
    for word in {*flags, *known.aliases}:
        (meant, _), *others = [flags[word]] if word in flags else (flags[f] for f in flags if f.startswith(word))
        assert not others, word
        if (ours := known.full_name(word)) in known.counts:
            assert flags[f"--{ours}"][0] == meant, word
        else:
            assert read_launch(f"{name} serve m {word}")[1]["unfollowed"] == (word,)


@pytest.mark.parametrize("name", KNOWN)
def test_each_listed_variable_exists_and_the_engines_others_are_unfollowed(name):
    known, variables = KNOWN[name], parser(name)["variables"]
    listed = {*known.harmless_variables, *known.followed_variables}
    assert listed - {*variables} <= ({*parser(name, "0.10.1")["variables"]} if name == "vllm" else set())
    for variable in {one for one in variables if one.startswith(f"{name.upper()}_")} - listed:
        assert read_launch(f"{variable}=1 {name} serve m")[1]["unfollowed"] == (f"{variable}=...",)


def test_the_flags_that_are_dropped_are_or_were_the_engines():
    flags = {*parser("vllm")["flags"], *parser("vllm", "0.10.1")["flags"]}
    assert {f"--{flag}" for flag in VLLM.dropped} - flags == {"--enable-reasoning"}  # older, and on Qwen3's cards
    assert all(any(flag.startswith(f"--{old}") for flag in parser("sglang")["flags"]) for old in SGLANG.dropped)
