"""Lets vLLM's Triton kernels run on a CPU. The products, their scaling and the rounding of groups are vLLM's own code.

The small helpers around them exist only as CUDA, so they are written out here in torch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

from . import fake_gpu

_LARGEST = 448.0
_listeners: list[Callable[[str, int, int], None]] = []


def install() -> None:
    """Call before anything imports torch or vLLM."""
    os.environ["TRITON_INTERPRET"] = "1"
    fake_gpu.install(capability=(9, 0))  # any card with FP8 would do
    import torch
    from vllm import _custom_ops
    from vllm.platforms import current_platform

    _patch_interpreter()
    fused_moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    vars(fused_moe)["moe_align_block_size"] = _align
    _custom_ops.scaled_fp8_quant = _quantize
    _custom_ops.moe_sum = lambda parts, output: output.copy_(parts.float().sum(1))
    vars(torch.ops._C)["silu_and_mul"] = _silu_and_mul
    # Off CUDA, vLLM rounds groups of inputs with a Triton kernel.
    for query in ("is_cuda", "is_cuda_alike", "is_integrated_gpu"):
        setattr(type(current_platform), query, staticmethod(lambda *args: False))


@contextlib.contextmanager
def reporting(report: Callable[[str, int, int], None]) -> Iterator[None]:
    """The interpreter can take minutes over one call, which must not look like a hang."""
    _listeners.append(report)
    try:
        yield
    finally:
        _listeners.remove(report)


def _patch_interpreter() -> None:
    from triton.runtime import interpreter

    interpreter._convert_float = _convert_float  # its own rounds wrongly, by several percent in FP8
    # The overflow checks take half the time, and report only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    begin_program, programs = builder.set_grid_idx, itertools.count()

    def set_grid_idx(*index: int) -> None:
        for report in _listeners:
            report("interpreting the kernel", next(programs), 0)
        begin_program(*index)

    builder.set_grid_idx = set_grid_idx


def _convert_float(values: Any, source: Any, target: Any, rounding: Any) -> Any:
    """From and to numpy arrays of bits."""
    import numpy as np
    import torch

    dtypes = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    floats = torch.frombuffer(bytearray(values.tobytes()), dtype=dtypes[source.name]).float()
    if target.name == "fp8e4nv":
        floats = floats.clamp(-_LARGEST, _LARGEST)  # a GPU saturates
    bits = floats.to(dtypes[target.name]).view(torch.uint8).numpy()
    return bits.view(np.dtype(f"uint{target.primitive_bitwidth}")).reshape(values.shape)


def _align(topk_ids: Any, block: int, experts: int, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    """Token-expert pairs by expert, each expert's padded to whole blocks; each block's expert; the padded count."""
    import torch

    chosen = topk_ids.flatten()
    pairs = [(chosen == expert).nonzero().flatten() for expert in range(experts)]
    padded = [torch.nn.functional.pad(some, (0, -len(some) % block), value=len(chosen)) for some in pairs]
    owners = torch.arange(experts).repeat_interleave(torch.tensor([len(some) // block for some in padded]))
    return torch.cat(padded).int(), owners.int(), torch.tensor([len(owners) * block], dtype=torch.int32)


def _quantize(x: Any, scale: Any = None, use_per_token_if_dynamic: bool = False) -> tuple[Any, Any]:
    import torch

    if scale is None:
        amax = x.abs().amax(-1, keepdim=True) if use_per_token_if_dynamic else x.abs().max().reshape(1)
        scale = amax.float().clamp(min=1e-10) / _LARGEST
    return (x.float() / scale).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn), scale


def _silu_and_mul(output: Any, both: Any) -> None:
    import torch

    gate, up = both.chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)
