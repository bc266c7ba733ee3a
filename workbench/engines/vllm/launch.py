"""`vllm serve` lines: from one to a deployment's fields, and back.

Only the flags and variables that decide what is built are kept. So no secret is, and no flag that names code to load.
"""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.checkpoint.parsing import MAX_CONFIG_BYTES, read_limited
from workbench.engines.deployment import Deployment
from workbench.engines.launch import UNEXPANDED, read_command
from workbench.errors import WorkbenchError
from workbench.paths import user_path

_SIZES = {"tensor-parallel-size": "tp", "pipeline-parallel-size": "pp", "data-parallel-size": "dp"}
_NAMED = {"quantization": "quantization", "kv-cache-dtype": "kv_cache_dtype"}
_EXPERT_PARALLEL = "enable-expert-parallel"
_KERNEL_FLAGS = ("moe-backend", "linear-backend", "all2all-backend", "dtype")
_UNFOLLOWED = ("quantization-config", "hf-overrides", "hf-config-path", "kv-cache-dtype-skip-layers", "model-impl")
_KNOWN = (*_SIZES, *_NAMED, _EXPERT_PARALLEL, *_KERNEL_FLAGS, *_UNFOLLOWED, "config", "kernel-config")
_SHORT = {f"-{field}": flag for flag, field in _SIZES.items()} | {"-ep": _EXPERT_PARALLEL, "-q": "quantization"}
_KERNEL_VARIABLE = re.compile(
    r"VLLM_(?!.*(?:KEY|TOKEN|SECRET|DIR|PATH|URL|FOLDER|WARMUP))\w*"
    r"(?:DEEP_GEMM|FLASHINFER|MARLIN|CUTLASS|TRITON|AITER|HUMMING|DISABLED_KERNELS|BATCH_INVARIANT|MOE|FP8)\w*"
)
_IMAGE = re.compile(r"\w[\w.:-]*/(?:[\w.-]+/)*vllm[\w.-]*(?:[:@][\w.:@-]+)?")
_PLAIN_VALUE = re.compile(r"[\w,.-]{0,200}")
_SECRET = re.compile(r"key|token$|secret|password")
_NUMBER = re.compile(r"[\d.]{1,9}[kKmM]?")

Flags = dict[str, list[str]]


def read_launch(line: str) -> dict[str, Any] | None:
    command = read_command(line, _arguments_start)
    if command is None:
        return None
    flags = _flags(command.arguments)
    if "config" in flags:
        flags = _from_file(" ".join(flags.pop("config"))) | flags
    flags = _kernel_config(flags) | flags
    fields: dict[str, Any] = {field: _size(flag, flags) for flag, field in _SIZES.items() if flag in flags}
    fields |= {field: _value(f"--{flag}", flags[flag]) for flag, field in _NAMED.items() if flag in flags}
    if fields.get("quantization") == "None":
        del fields["quantization"]
    named = sorted(filter(_KERNEL_VARIABLE.fullmatch, command.variables))
    return fields | {
        "expert_parallel": flags.get(_EXPERT_PARALLEL, ["false"]) != ["false"],
        "flags": tuple((flag, _value(f"--{flag}", flags[flag]).lower()) for flag in _KERNEL_FLAGS if flag in flags),
        "variables": tuple((name, _value(name, [command.variables[name]])) for name in named),
        "other_words": tuple(
            word for flag in flags if _is_harmless(flag, flags[flag]) for word in (f"--{flag}", *flags[flag])
        ),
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
    for tp in (size for size in (16, 8, 4, 2, 1) if size < given.tp):  # on as many cards, where the sizes allow it
        others.append(replace(given, tp=tp, pp=given.pp * (given.tp // tp if given.tp % tp == 0 else 1)))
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
    ranks: list[dict[str, Any]] = [{"expert_parallel": False}, {"tp": 1, "dp": 1, "pp": given.pp * given.expert_ranks}]
    for change in (*steps, *kernels, *ranks) if decoding else (*kernels, *steps, *ranks):
        if (safer := replace(given, **change)) != given:
            yield (given := safer)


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


def _flags(arguments: list[str]) -> Flags:
    """By full name. As in vLLM, underscores stand for dashes, a name may be cut short, and the last one wins."""
    flags: Flags = {}
    values: list[str] = []
    for word in arguments:
        if not re.match(r"--?[A-Za-z]", word):
            values.append(word)
            continue
        name, equals, value = word.partition("=")
        head, dot, rest = _SHORT.get(name, name.removeprefix("--")).partition(".")
        head, values = head.replace("_", "-"), [value] if equals else []
        longer = [known for known in _KNOWN if known.startswith(head)]
        head = longer[0] if len(longer) == 1 and len(head) > 5 else head
        if head == f"no-{_EXPERT_PARALLEL}":
            flags[_EXPERT_PARALLEL] = ["false"]
        else:
            flags[head + dot + rest] = values
    return flags


def _from_file(name: str) -> Flags:
    import yaml

    path = user_path(name)
    try:
        document = yaml.safe_load(read_limited(path, MAX_CONFIG_BYTES // 50)) or {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # its own message would quote the file
        mark = getattr(error, "problem_mark", None)
        raise WorkbenchError(f"{path}{f', line {mark.line + 1}' if mark else ''}: broken YAML.") from None
    if not isinstance(document, dict):
        raise WorkbenchError(f"{path}: expected a mapping of flags to values.")
    words: list[str] = []
    for key, value in document.items():
        for name, leaf in ((f".{k}", v) for k, v in value.items()) if isinstance(value, dict) else [("", value)]:
            if leaf is not None and leaf is not False:
                scalar = isinstance(leaf, str | int | float)
                words.append(f"--{key}{name}" + ("" if leaf is True else f"={leaf if scalar else UNEXPANDED}"))
    return _flags(words)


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


def _value(name: str, values: list[str]) -> str:
    if values and UNEXPANDED in values[0]:
        raise WorkbenchError(f"--launch: {name} is set from the shell, which is never run. Write its value out.")
    if not values or not _PLAIN_VALUE.fullmatch(values[0]):
        raise WorkbenchError(f"--launch: {name} needs a plain value.")
    return values[0]


def _size(flag: str, flags: Flags) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value := _value(f"--{flag}", flags[flag])):
        raise WorkbenchError(f"--launch: --{flag} needs a whole number.")
    return int(value)


def _is_harmless(flag: str, values: list[str]) -> bool:
    plain = re.fullmatch(r"[a-z][a-z0-9-]*", flag) and flag not in _KNOWN and not _SECRET.search(flag)
    return bool(plain) and len(values) <= 1 and all(map(_NUMBER.fullmatch, values))
