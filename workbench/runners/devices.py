"""Chooses the device that a job computes on, and refuses one that does not compute what the CPU does."""

import re
from functools import cache

import torch

from workbench.errors import WorkbenchError
from workbench.runners.runtime import Runtime, usable_memory
from workbench.sizes import parse_size

GPU_READERS = 4  # a card outruns one thread's reads, and a fast disk needs several in flight


def make_runtime(device: str | None = None, memory: str | int | None = None) -> Runtime:
    chosen = _device(device)
    budget = usable_memory(chosen) if memory is None else parse_size(memory)
    if chosen.type == "cpu":
        return Runtime(chosen, budget)
    if difference := _difference_from_cpu(chosen):
        raise WorkbenchError(
            f"{chosen} ({torch.cuda.get_device_name(chosen)}) does not compute what the CPU does, so it is not used. "
            f"On a small test layer, {difference}. This says nothing about the checkpoint. Use --device cpu."
        )
    return _on_card(chosen, budget)


def _on_card(device: torch.device, budget: int) -> Runtime:
    return Runtime(device, budget, batch_experts=True, readers=GPU_READERS)


@cache
def _difference_from_cpu(device: torch.device) -> str | None:
    from workbench.runners.device_check import BUDGET, difference_from_cpu  # `quantize` needs no transformers

    return difference_from_cpu(_on_card(device, BUDGET))


def _device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    match = re.fullmatch(r"cpu|cuda(?::(\d{1,2}))?", str(name))
    if not match:
        raise WorkbenchError(f"--device {name!r} is not supported. Use cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    if int(match[1] or 0) >= torch.cuda.device_count():
        raise WorkbenchError(f"--device {name}: torch sees {torch.cuda.device_count()} CUDA devices. Use --device cpu.")
    return torch.device("cuda", int(match[1] or 0))
