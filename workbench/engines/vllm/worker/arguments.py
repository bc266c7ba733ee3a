"""From the launch line's flags to vLLM's configs, through its own parser."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, NoReturn

import vllm.config
from vllm.engine.arg_utils import EngineArgs

_OURS = ("--skip-tokenizer-init", "--enforce-eager", "--max-model-len=64")


def _make_parser() -> Any:
    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    is_old = hasattr(vllm.utils, "FlexibleArgumentParser")
    home = vllm.utils if is_old else importlib.import_module("vllm.utils.argparse_utils")
    parser = EngineArgs.add_cli_args(home.FlexibleArgumentParser())
    parser.error = refuse
    return parser


PARSER = _make_parser()  # in the parent, since it takes a second


def parse_arguments(folder: Path, words: list[str]) -> Any:
    """Raises ValueError with the parser's own message."""
    arguments = EngineArgs.from_cli_args(PARSER.parse_args([f"--model={folder}", "--dtype=bfloat16", *_OURS, *words]))
    arguments.allow_deprecated_quantization = True
    return arguments


def engine_config(arguments: Any, model_config: Any) -> Any:
    """Only the parts that shape the model: the whole of `create_engine_config` looks for Ray and for free ports."""

    def given(*names: str) -> dict[str, Any]:
        return {name: getattr(arguments, name) for name in names if getattr(arguments, name, None)}

    sizes = given("tensor_parallel_size", "data_parallel_size", "enable_expert_parallel", "all2all_backend")
    resolve = getattr(vllm.engine.arg_utils, "resolve_kv_cache_dtype_string", lambda dtype, config: dtype)
    parts = {
        "parallel_config": vllm.config.ParallelConfig(**sizes, distributed_executor_backend="uni"),
        "cache_config": vllm.config.CacheConfig(cache_dtype=resolve(arguments.kv_cache_dtype, model_config)),
    }
    if hasattr(vllm.config, "KernelConfig"):
        parts["kernel_config"] = vllm.config.KernelConfig(**given("moe_backend", "linear_backend"))
    return vllm.config.VllmConfig(model_config=model_config, **parts)
