"""`vllm serve` lines: from one to a deployment's fields, and back.

Only the flags and variables that decide what is built are kept. So no secret is, and no flag that names code to load.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.engines.deployment import Deployment
from workbench.engines.flags import read_flags, write_line
from workbench.engines.launch import ELIDED, Command, read_command
from workbench.engines.vllm.vocabulary import (
    EXPERT_PARALLEL,
    KERNEL_CONFIG,
    KERNEL_FLAGS,
    NAMED,
    OVERRIDES,
    SIZES,
    VOCABULARY,
)

_IMAGE = re.compile(r"\w[\w.:-]*/(?:[\w.-]+/)*vllm[\w.-]*(?:[:@][\w.:@-]+)?")


def command_of(line: str) -> Command | None:
    command = read_command(line, _after_program, _after_image)
    if command is None:
        return None
    # Its parser rewrites `-O3` before it reads it.
    words = [re.sub(r"^-O=?(\d)$", r"--optimization-level=\1", word) for word in command.arguments]
    words = ["--optimization-level" if word == "-O" else word for word in words]
    return command._replace(arguments=words)


def read_launch(line: str) -> dict[str, Any] | None:
    if (command := command_of(line)) is None:
        return None
    launch = read_flags(command, VOCABULARY)
    for key, value in launch.settings(KERNEL_CONFIG).items():
        if (flag := key.replace("_", "-")) in ("moe-backend", "linear-backend"):
            launch.flags.setdefault(flag, [str(value)])
        elif not key.endswith(("_autotune", "_warmup")):
            launch.unfollowed.append(f"--{KERNEL_CONFIG} {ELIDED}")
    return launch.fields(SIZES, NAMED, KERNEL_FLAGS, OVERRIDES) | {"expert_parallel": EXPERT_PARALLEL in launch.flags}


def arguments_of(deployment: Deployment) -> list[str]:
    """All that matters, as vLLM's parser takes it. Overrides reach the probe in the config itself."""
    usual = Deployment(deployment.engine, deployment.version)
    fields = (SIZES | NAMED).items()
    pairs = [(flag, str(getattr(deployment, f))) for flag, f in fields if getattr(deployment, f) != getattr(usual, f)]
    words = [word for flag, value in (*pairs, *deployment.flags) for word in (f"--{flag}", value)]
    return [*words, f"--{EXPERT_PARALLEL}"] if deployment.expert_parallel else words


def launch_line(deployment: Deployment, model: str) -> str:
    overrides = [f"--{OVERRIDES}", deployment.overrides] if deployment.overrides else []
    return write_line(deployment, ["vllm", "serve", model, *arguments_of(deployment), *overrides])


def other_deployments(given: Deployment) -> Iterator[Deployment]:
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
    others += [given.with_flag("linear-backend", "triton"), given.with_flag("moe-backend", "triton")]
    yield from (other for other in dict.fromkeys(others) if other != given)


def _after_program(words: list[str]) -> int | None:
    for at, word in enumerate(words):
        serves = words[at + 1 : at + 2] == ["serve"]
        if re.fullmatch(r"(?:\S*/)?vllm[./]entrypoints[./]\S+", word) or (serves and word.split("/")[-1] == "vllm"):
            return at + 1 + serves
    return None


def _after_image(words: list[str]) -> int | None:
    """Its images start the server by themselves."""
    return next((at + 1 for at, word in enumerate(words) if _IMAGE.fullmatch(word) and "run" in words[:at]), None)
