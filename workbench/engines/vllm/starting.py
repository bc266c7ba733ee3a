"""Starts vLLM as a launch line does, records it, and ends it."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from workbench.checkpoint.model import Checkpoint
from workbench.engines.process import EngineProcess, ProbeError
from workbench.engines.tracing.trace import Request, Trace
from workbench.engines.vllm import PACKAGE
from workbench.engines.vllm.launch import command_of
from workbench.engines.vllm.live import FUSED, trace_of
from workbench.engines.vllm.passing import Passed, passed_on
from workbench.engines.worker.exchange import MAX_MESSAGE
from workbench.errors import WorkbenchError
from workbench.paths import cleaning_up_on_termination

SILENCE_SECONDS = 3 * 3600.0  # it says nothing while it loads a model and compiles its kernels
_LOG_BYTES = 1 << 20
_RAISED = re.compile(r"(?m)^(?:(?!.*WARNING).*?[\])] )?((?:\w+\.)*\w*(?:Error|Exception): .+)$")
_ELSEWHERE = re.compile(r"(?i)root cause|initialization failed|cancelled|RPC call to|Executor failed|gloo|NCCL error")
_LOST_WORKER = "one of its workers was killed"
_NO_DEVICE = re.compile(r"(?i)no usable device|infer device type|libcuda\.so|no (?:NVIDIA driver|CUDA GPUs|HIP GPUs)")
_NO_MEMORY = re.compile(
    r"(?i)out ?of ?memory|MemoryError|(?:free|available) memory|available KV cache|(?:can't|cannot) allocate memory"
)


def started(line: str, checkpoint: Checkpoint, version: str | None) -> Callable[[Request], Trace]:
    command = command_of(line)
    assert command is not None  # `read_launch` has found this engine in it
    passed = passed_on(command, os.environ)
    if version == "rules":
        raise WorkbenchError("`trace --launch` starts a real engine, and `--engine rules` is none.")
    if checkpoint.folder is None or not all((checkpoint.folder / shard).exists() for shard in checkpoint.shards):
        raise WorkbenchError(f"{checkpoint.name} is not a folder that an engine can load. Save it first.")
    return partial(_record, PACKAGE.python_for(None if version == "auto" else version).absolute(), passed, checkpoint)


def _record(python: Path, passed: Passed, checkpoint: Checkpoint, request: Request) -> Trace:
    assert checkpoint.folder
    question = {
        "model": str(checkpoint.folder.absolute()),
        "flags": passed.flags,
        "variables": passed.variables,
        "needs_tokenizer": checkpoint.text_config is not checkpoint.config,  # for the processor of images
        "prompts": request.prompts,
        "layers": request.layers,
        "layer_count": request.layer_count,
        "fused": FUSED,
        "folder": str(request.folder),
    }
    process = EngineProcess(PACKAGE, python, "trace", ())
    process.silence_seconds = SILENCE_SECONDS
    with cleaning_up_on_termination():
        try:
            answer = process.ask({"question.json": json.dumps(question).encode()}, request.progress)
        except ProbeError as error:
            raise WorkbenchError(_failure(error, recording=any(request.folder.iterdir()))) from None
        finally:
            process.end()
    if "refusal" in answer:
        raise WorkbenchError(answer["refusal"])
    trace = trace_of(request, answer, partial(list, answer["digests"]))
    unknown = {f"--{name}": f"vLLM {trace.engine.version}'s engine has no such flag" for name in answer["unknown"]}
    left_out = [
        (f"the effect of `{name}`", f"it was left out of the line: {why}")
        for name, why in (passed.left_out | unknown).items()
    ]
    used = replace(passed, flags={name: one for name, one in passed.flags.items() if name not in answer["unknown"]})
    engine = replace(
        trace.engine,
        model=checkpoint.name,
        launch=used.line,
        compiles=passed.compiles,
        unchecked=[*trace.engine.unchecked, *left_out],
    )
    return replace(trace, engine=engine)


def _failure(error: ProbeError, recording: bool) -> str:
    """A worker's own error is only in the log."""
    cause, where = error.cause.rstrip("."), f" Its log is {error.log}." if error.log else ""
    if error.log and _ELSEWHERE.search(cause):
        log = error.log.read_bytes()[-_LOG_BYTES:].decode(errors="replace")
        if raised := [said for said in _RAISED.findall(log) if not _ELSEWHERE.search(said)]:
            cause = raised[-1][:MAX_MESSAGE].rstrip(".")
        elif "died unexpectedly" in log:
            cause = _LOST_WORKER
    if _NO_DEVICE.search(cause):
        return (
            "vLLM finds no device to run on. Trace on a machine with a GPU, and check CUDA_VISIBLE_DEVICES. "
            f"What `--save DIR` keeps there can be judged here with `--dump DIR`.{where}"
        )
    if _NO_MEMORY.search(cause):
        return (
            f"vLLM does not have enough memory ({cause}). Stop any server that holds the device, "
            f"or give the line more devices or a lower --max-model-len.{where}"
        )
    when = "died while it was being traced" if recording else "could not start"
    hint = " The system may do that when memory runs out." if cause.endswith(("signal 9", _LOST_WORKER)) else ""
    return f"vLLM {when}: {cause}.{hint}{where}"
