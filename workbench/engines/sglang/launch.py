"""`sglang serve` and `python -m sglang.launch_server` lines: from one to a deployment's fields, and back."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.engines.deployment import Deployment
from workbench.engines.flags import harmless_words, plain_value, read_flags, whole_number
from workbench.engines.launch import read_command

_SIZES = {"tp-size": "tp", "pp-size": "pp"}  # its data-parallel ranks are whole copies
_NAMED = {"quantization": "quantization", "kv-cache-dtype": "kv_cache_dtype"}
_BACKENDS = ("moe-runner-backend", "moe-a2a-backend", "fp8-gemm-backend", "fp4-gemm-backend", "dtype")
_UNFOLLOWED = ("json-model-override-args", "model-impl", "load-format")
_EAGER = "--disable-cuda-graph"
_KNOWN = (*_SIZES, "ep-size", *_NAMED, *_BACKENDS, *_UNFOLLOWED)
_ALIASES = {
    alias: f"{short}-size"
    for short, long in (("tp", "tensor"), ("pp", "pipeline"), ("ep", "expert"))
    for alias in (short, f"{long}-parallel-size")
}


def read_launch(line: str) -> dict[str, Any] | None:
    command = read_command(line, _arguments_start)
    if command is None:
        return None
    flags = read_flags(command.arguments, _KNOWN, _ALIASES)
    fields: dict[str, Any] = {field: whole_number(flag, flags) for flag, field in _SIZES.items() if flag in flags}
    fields |= {field: plain_value(f"--{flag}", flags[flag]) for flag, field in _NAMED.items() if flag in flags}
    backends = {flag: plain_value(f"--{flag}", flags[flag]).lower() for flag in _BACKENDS if flag in flags}
    tp, ep = fields.get("tp", 1), whole_number("ep-size", flags) if "ep-size" in flags else 1
    ep = tp if backends.get("moe-a2a-backend", "none") != "none" else ep
    unfollowed = [f"--{flag}" for flag in _UNFOLLOWED if flag in flags] + ["--ep-size"] * (ep not in (1, tp))
    return fields | {
        "expert_parallel": ep == tp > 1,
        "flags": tuple(backends.items()),
        "other_words": harmless_words(flags, _KNOWN),
        "unfollowed": tuple(unfollowed),
    }


def launch_line(deployment: Deployment, model: str) -> str:
    usual = Deployment(deployment.engine, deployment.version)
    pairs = [(flag, getattr(deployment, field), field) for flag, field in (_SIZES | _NAMED).items()]
    flags = [(flag, str(value)) for flag, value, field in pairs if value != getattr(usual, field)]
    flags += [("ep-size", str(deployment.tp))] * deployment.expert_parallel
    # A size is kept as one that is not followed, so that the line reads back the same.
    flags += [(flag[2:], "0" if flag.endswith("size") else "...") for flag in deployment.unfollowed]
    words = [word for flag, value in (*flags, *deployment.flags) for word in (f"--{flag}", value)]
    return shlex.join(["sglang", "serve", "--model-path", model, *words, *deployment.other_words])


def other_deployments(given: Deployment) -> Iterator[Deployment]:
    if given.tp > 1:
        yield replace(given, expert_parallel=not given.expert_parallel)
    yield from given.with_smaller_tp()


def safer_deployments(given: Deployment, decoding: bool) -> Iterator[Deployment]:
    """Each keeps the changes before it. CUDA graphs and the cache come first where only decoding is wrong."""
    triton = {"moe-runner-backend": "triton", "fp8-gemm-backend": "triton"}
    kernels: list[dict[str, Any]] = [{"flags": tuple((dict(given.flags) | triton).items())}]
    steps: list[dict[str, Any]] = [
        {"other_words": (*(word for word in given.other_words if word != _EAGER), _EAGER)},
        {"kv_cache_dtype": "bf16"},
    ]
    return given.step_by_step([*steps, *kernels] if decoding else [*kernels, *steps])


def _arguments_start(words: list[str]) -> int | None:
    for at, word in enumerate(words):
        if word.rpartition("/")[2] == "sglang" and words[at + 1 : at + 2] == ["serve"]:
            return at + 2
        if re.fullmatch(r"(?:.*/)?sglang[./]launch_server(?:\.py)?", word):
            return at + 1
    return None
