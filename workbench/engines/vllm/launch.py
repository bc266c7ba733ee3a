"""`vllm serve` lines: from one to a deployment's fields, and back.

Only the flags and variables that decide what is built are kept. So no secret is, and no flag that names code to load.
"""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.engines.deployment import Deployment
from workbench.engines.flags import Flags, harmless_words, plain_value, read_flags, whole_number
from workbench.engines.launch import read_command
from workbench.errors import WorkbenchError

_SIZES = {"tensor-parallel-size": "tp", "pipeline-parallel-size": "pp", "data-parallel-size": "dp"}
_NAMED = {"quantization": "quantization", "kv-cache-dtype": "kv_cache_dtype"}
_EXPERT_PARALLEL = "enable-expert-parallel"
_KERNEL_FLAGS = ("moe-backend", "linear-backend", "all2all-backend", "dtype")
_UNFOLLOWED = ("quantization-config", "hf-overrides", "hf-config-path", "kv-cache-dtype-skip-layers", "model-impl")
_KNOWN = (*_SIZES, *_NAMED, _EXPERT_PARALLEL, *_KERNEL_FLAGS, *_UNFOLLOWED, "kernel-config")
_SHORT = {f"-{field}": flag for flag, field in _SIZES.items()} | {"-ep": _EXPERT_PARALLEL, "-q": "quantization"}
_KERNEL_VARIABLE = re.compile(
    r"VLLM_(?!.*(?:KEY|TOKEN|SECRET|DIR|PATH|URL|FOLDER|WARMUP))\w*"
    r"(?:DEEP_GEMM|FLASHINFER|MARLIN|CUTLASS|TRITON|AITER|HUMMING|DISABLED_KERNELS|BATCH_INVARIANT|MOE|FP8)\w*"
)
_IMAGE = re.compile(r"\w[\w.:-]*/(?:[\w.-]+/)*vllm[\w.-]*(?:[:@][\w.:@-]+)?")


def read_launch(line: str) -> dict[str, Any] | None:
    command = read_command(line, _arguments_start)
    if command is None:
        return None
    flags = read_flags(command.arguments, _KNOWN, _SHORT)
    flags = _kernel_config(flags) | flags
    fields: dict[str, Any] = {field: whole_number(flag, flags) for flag, field in _SIZES.items() if flag in flags}
    fields |= {field: plain_value(f"--{flag}", flags[flag]) for flag, field in _NAMED.items() if flag in flags}
    if fields.get("quantization") == "None":
        del fields["quantization"]
    named = sorted(filter(_KERNEL_VARIABLE.fullmatch, command.variables))
    return fields | {
        "expert_parallel": flags.get(_EXPERT_PARALLEL, ["false"]) != ["false"],
        "flags": tuple(
            (flag, plain_value(f"--{flag}", flags[flag]).lower()) for flag in _KERNEL_FLAGS if flag in flags
        ),
        "variables": tuple((name, plain_value(name, [command.variables[name]])) for name in named),
        "other_words": harmless_words(flags, _KNOWN),
        "unfollowed": tuple(sorted({f"--{name}" for flag in flags if (name := flag.partition(".")[0]) in _UNFOLLOWED})),
    }


def arguments_of(deployment: Deployment) -> list[str]:
    """All that matters, as vLLM's parser takes it."""
    usual = Deployment(deployment.engine, deployment.version)
    fields = ((flag, field) for flag, field in (_SIZES | _NAMED).items())
    pairs = [(flag, str(getattr(deployment, f))) for flag, f in fields if getattr(deployment, f) != getattr(usual, f)]
    words = [word for flag, value in (*pairs, *deployment.flags) for word in (f"--{flag}", value)]
    return [*words, *[f"--{_EXPERT_PARALLEL}"] * deployment.expert_parallel]


def launch_line(deployment: Deployment, model: str) -> str:
    variables = [f"{name}={value}" for name, value in deployment.variables]
    others = [*deployment.other_words, *(word for flag in deployment.unfollowed for word in (flag, "..."))]
    return shlex.join([*variables, "vllm", "serve", model, *arguments_of(deployment), *others])


def other_deployments(given: Deployment) -> Iterator[Deployment]:
    def with_flag(name: str, value: str) -> Deployment:
        return replace(given, flags=tuple((dict(given.flags) | {name: value}).items()))

    others = [
        replace(given, quantization=""),
        replace(given, kv_cache_dtype="auto"),
        replace(given, expert_parallel=False),
    ]
    others += [replace(given, flags=tuple(f for f in given.flags if f != flag)) for flag in given.flags]
    others += [replace(given, variables=()), replace(given, variables=(), flags=())]
    if given.expert_ranks > 1:
        others.append(replace(given, expert_parallel=True))
    others += given.with_smaller_tp()
    others += [with_flag("linear-backend", "triton"), with_flag("moe-backend", "triton")]
    yield from (other for other in dict.fromkeys(others) if other != given)


def safer_deployments(given: Deployment, decoding: bool) -> Iterator[Deployment]:
    """Each keeps the changes before it. CUDA graphs and the cache come first where only decoding is wrong."""
    backend = "triton" if given.gpu.capability >= (8, 9) else "marlin"
    kernels: list[dict[str, Any]] = [
        {"variables": tuple((dict(given.variables) | {"VLLM_USE_DEEP_GEMM": "0"}).items())},
        {"flags": tuple((dict(given.flags) | {"moe-backend": backend, "linear-backend": backend}).items())},
    ]
    steps: list[dict[str, Any]] = [
        {"other_words": (*(word for word in given.other_words if word != "--enforce-eager"), "--enforce-eager")},
        {"kv_cache_dtype": "bfloat16"},
    ]
    return given.step_by_step([*steps, *kernels] if decoding else [*kernels, *steps])


def _arguments_start(words: list[str]) -> int | None:
    for at, word in enumerate(words):
        if word.rpartition("/")[2] == "vllm" and words[at + 1 : at + 2] == ["serve"]:
            return at + 2
        if re.match(r"(?:.*/)?vllm[./]entrypoints[./]", word):
            return at + 1
    if any("vllm serve" in word or "vllm.entrypoints" in word for word in words):
        return None  # quoted, for an inner shell
    images = (at + 1 for at, word in enumerate(words) if _IMAGE.fullmatch(word) and "run" in words[:at])
    return next(images, None)


def _kernel_config(flags: Flags) -> Flags:
    """The backends may also be set inside `--kernel-config`, as JSON or by dotted names."""
    try:
        settings = dict(json.loads(" ".join(flags.get("kernel-config", ["{}"]))))
    except (ValueError, TypeError, RecursionError):
        raise WorkbenchError("--launch: --kernel-config is not a JSON object.") from None
    settings |= {flag.partition(".")[2]: " ".join(flags[flag]) for flag in flags if flag.startswith("kernel-config.")}
    return {
        name: [str(value)] for key, value in settings.items() if (name := str(key).replace("_", "-")) in _KERNEL_FLAGS
    }
