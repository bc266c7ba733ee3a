"""Runs vLLM's own Triton fused-MoE kernel: on a CUDA device as it is served, or on a CPU under Triton's interpreter.

A question holds `options.json`. Its tensors come over the socket, named as `fused_experts_impl` takes them. All are
answered in this one process, since a CUDA context does not survive a fork, and compiled kernels are worth keeping.
"""

from __future__ import annotations

import inspect
import json
import os
import socket
import traceback
from pathlib import Path
from typing import Any

from workbench.engines.worker.exchange import publish, questions, reporter, summary
from workbench.engines.worker.tensor_stream import receive_tensors, send_tensors

from . import triton_interpreter
from .offline import go_offline


def serve(device: str) -> None:
    go_offline()
    # Where DeepGEMM could run, vLLM rounds the inputs' scales to powers of two even for the Triton kernel.
    os.environ.update(VLLM_USE_DEEP_GEMM="0", VLLM_USE_DEEP_GEMM_E8M0="0")
    if device == "cpu":
        triton_interpreter.install()
    else:
        os.environ.pop("TRITON_INTERPRET", None)
        _claim(device)
    import vllm

    stream = socket.socket(fileno=int(os.environ["FP8_WORKBENCH_SOCKET"])).makefile("rwb")
    for folder in questions():
        received = receive_tensors(stream)  # a failure here ends the process, since the stream is then out of step
        try:
            output = _run(folder, received, device)
        except Exception as error:
            traceback.print_exc()
            publish(folder / "answer.json", {"failure": summary(error)})
        else:
            # The parent reads the socket only after it sees the answer.
            publish(folder / "answer.json", {"version": vllm.__version__})
            send_tensors({"output": output}, stream)


def _claim(device: str) -> None:
    import torch

    torch.cuda.set_device(torch.device(device).index or 0)  # Triton launches on the current device, not the tensors'


def _run(folder: Path, received: dict[str, Any], device: str) -> Any:
    import torch
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl

    options = json.loads((folder / "options.json").read_bytes())
    if "inplace" in inspect.signature(fused_experts_impl).parameters:
        options["inplace"] = False
    tensors = {name: tensor.to(device) for name, tensor in received.items()}
    with torch.no_grad(), triton_interpreter.reporting(reporter(folder)):
        output = fused_experts_impl(tensors.pop("x"), use_fp8_w8a8=True, **tensors, **options).cpu()
    tensors.clear()
    if device != "cpu":
        torch.cuda.empty_cache()  # the comparison needs this card's memory too
    return output
