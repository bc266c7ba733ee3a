"""Builds a whole engine from a launch line's flags, and records it. It answers one question."""

from __future__ import annotations

import json
import os
import re
import signal
import threading
import traceback
from collections.abc import Iterator
from importlib import metadata
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NoReturn

from workbench.engines.worker.exchange import Unsupported, publish, questions, summary

_SECRET = re.compile(r"(?!.*_PER_TOKEN).*(?:KEY|TOKEN|SECRET|PASSWORD)")
# The probe's ban on connections would also part the ranks. Each library is told to stay on this machine instead.
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_USE_MODELSCOPE": "0",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that it takes our functions with no insecure serialization
}


class _Refusal(Exception):
    """The message is all that the user needs."""


def serve() -> None:
    # SIGHUP ends the engine and its workers at once. Python's resource tracker stays, to free their shared memory.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    resource_tracker.ensure_running()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    asked = questions()
    for folder in asked:
        watcher = threading.Thread(target=_end_with_caller, args=(asked,), daemon=True)
        watcher.start()
        try:
            answer = _answer(folder)
        except _Refusal as refusal:
            answer = {"refusal": str(refusal)}
        except Unsupported as error:
            answer = {"refusal": f"This engine cannot be traced: {error}."}
        except BaseException as error:
            traceback.print_exc()
            answer = {"failure": summary(error)}
        publish(folder / "answer.json", answer)
        watcher.join()
        return


def _end_with_caller(asked: Iterator[Path]) -> None:
    """A caller that was killed cannot end the workers, which would keep their devices."""
    for _ in asked:
        pass
    os.killpg(0, signal.SIGHUP)


def _answer(folder: Path) -> dict[str, Any]:
    def report(task: str, done: int = 0, total: int = 0) -> None:
        publish(folder / "progress", [task.lower(), done, total])

    question = json.loads((folder / "question.json").read_bytes())
    for name in list(filter(_SECRET.fullmatch, os.environ)):
        del os.environ[name]
    os.environ.update(question["variables"] | _VARIABLES)  # before torch is imported
    metadata.version("vllm")  # a Python that lacks it ends here
    import vllm

    from .recording import record, weight_digests

    arguments, unknown = _parsed(question)
    report("loading the model")
    llm = vllm.LLM(**vars(arguments))
    prompts, layers, count, fused = (question[name] for name in ("prompts", "layers", "layer_count", "fused"))
    answer = record(llm, prompts, layers, count, fused, Path(question["folder"]), report)
    report("reading its weights")
    return answer | {"digests": weight_digests(llm, fused), "unknown": unknown}


def _parsed(question: dict[str, Any]) -> tuple[Any, list[str]]:
    """The engine's arguments, and the flags that this release does not have."""
    import torch
    from vllm.platforms import current_platform

    if not current_platform.device_type or (current_platform.is_cuda_alike() and not torch.cuda.device_count()):
        raise RuntimeError("no usable device")
    from vllm.engine.arg_utils import EngineArgs

    from .arguments import PARSER

    def refuse(message: str) -> NoReturn:
        raise _Refusal(f"--launch: vLLM's parser refuses the line: {message[:400].rstrip('.')}.")

    PARSER.error = refuse
    # Only whole names, since the parser would take one that is cut short for any flag that starts so.
    flags = {name: values for name, values in question["flags"].items() if f"--{name}" in PARSER._option_string_actions}
    words = [word for name, values in flags.items() for word in (f"--{name}", *values)]
    arguments = EngineArgs.from_cli_args(PARSER.parse_args([*words, f"--model={question['model']}", "--enforce-eager"]))
    arguments.skip_tokenizer_init, arguments.disable_log_stats = not question["needs_tokenizer"], True
    ranks = arguments.tensor_parallel_size * arguments.pipeline_parallel_size
    if current_platform.is_cuda_alike() and ranks > (found := torch.cuda.device_count()):
        raise _Refusal(f"--launch needs {ranks} GPUs, and vLLM finds {found}. Check CUDA_VISIBLE_DEVICES.")
    if ranks > 1:
        arguments.distributed_executor_backend = "mp"  # never a Ray cluster
    return arguments, [name for name in question["flags"] if name not in flags]
