"""`sglang serve` and `python -m sglang.launch_server` lines: from one to a deployment's fields, and back."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
from workbench.engines.flags import read_flags, write_line
from workbench.engines.launch import ELIDED, read_command
from workbench.engines.sglang.vocabulary import BACKENDS, CACHES, EXPERT_PARALLEL, NAMED, OVERRIDES, SIZES, VOCABULARY
from workbench.intent import read_intent
from workbench.intent.kv_cache import cache_dtype, declared_cache


def read_launch(line: str) -> dict[str, Any] | None:
    command = read_command(line, _arguments_start)
    if command is None:
        return None
    launch = read_flags(command, VOCABULARY)
    tp, ep = (launch.number(flag) if flag in launch.flags else 1 for flag in ("tp-size", EXPERT_PARALLEL))
    if launch.flags.get("moe-a2a-backend", ["none"]) != ["none"]:
        ep = tp
    if ep not in (1, tp):
        launch.unfollowed.append(f"--{EXPERT_PARALLEL} {ep}")
    if "enable-dp-attention" in launch.flags:  # with `--dp-size`, how earlier releases spelt `--attn-dp-size`
        words = launch.other_words
        at = words.index("--dp-size") if "--dp-size" in words else len(words)
        size = words[at + 1] if words[at:] else ELIDED
        launch.unfollowed += [f"--attn-dp-size {size}"] if size != "1" else []
        del words[at : at + 2]
    return launch.fields(SIZES, NAMED, [*BACKENDS, "dtype"], OVERRIDES) | {"expert_parallel": ep == tp > 1}


def launch_line(deployment: Deployment, model: str) -> str:
    usual = Deployment(deployment.engine, deployment.version)
    pairs = [(flag, getattr(deployment, field), field) for flag, field in (SIZES | NAMED).items()]
    flags = [(flag, str(value)) for flag, value, field in pairs if value != getattr(usual, field)]
    flags += [(EXPERT_PARALLEL, str(deployment.tp))] if deployment.expert_parallel else []
    flags += [(OVERRIDES, deployment.overrides)] if deployment.overrides else []
    words = [word for flag, value in (*flags, *deployment.flags) for word in (f"--{flag}", value)]
    return write_line(deployment, ["sglang", "serve", "--model-path", model, *words])


def unfollowed_backends(deployment: Deployment) -> list[str]:
    """The probe stops before kernels are chosen and the cache is made."""
    flags = (*deployment.flags, ("kv-cache-dtype", deployment.kv_cache_dtype))
    return [f"--{flag} {value}" for flag, value in flags if value not in (BACKENDS | CACHES).get(flag, (value,))]


def cache_of(given: Deployment, checkpoint: Checkpoint) -> str:
    """The KV cache's dtype, if it is quantized."""
    intent = read_intent(checkpoint)
    declared = declared_cache(intent) if given.kv_cache_dtype == "auto" and intent.dialect == "modelopt" else ""
    return declared or cache_dtype(given.kv_cache_dtype)


def other_deployments(given: Deployment) -> Iterator[Deployment]:
    if given.tp > 1:
        yield replace(given, expert_parallel=not given.expert_parallel)
    yield from given.with_smaller_tp()


def _arguments_start(words: list[str]) -> int | None:
    for at, word in enumerate(words):
        if word.rpartition("/")[2] == "sglang" and words[at + 1 : at + 2] == ["serve"]:
            return at + 2
        if re.fullmatch(r"(?:\S*/)?sglang[./]launch_server(?:\.py)?", word):
            return at + 1
    return None
