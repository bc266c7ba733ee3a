"""The device, the memory budget, and reading ahead of the arithmetic."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch

from workbench.engines.vllm.fused_moe import Kernel
from workbench.errors import WorkbenchError
from workbench.formats.weight import Weight

Item = TypeVar("Item")
Done = TypeVar("Done")
MOST_WORKERS = 4  # more would wait for the interpreter's lock
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    memory: int  # bytes on that device
    kernel: Kernel | None = None
    batch_experts: bool = False  # a GPU wants few large products; a CPU wants matrices that stay in its cache

    def experts_at_once(self, matrix: tuple[int, ...], rows: int) -> int:
        # Both sides, the next group in flight, float32 copies, and padded inputs and outputs.
        per_expert = 20 * matrix[0] * matrix[1] + 10 * rows * sum(matrix)
        return max(self.memory // 3 // per_expert, 1)

    def require(self, needed: int, what: str) -> None:
        if needed > self.memory:
            raise WorkbenchError(
                f"{what} needs about {needed / 1e9:.2f} GB, and the memory budget is {self.memory / 1e9:.2f} GB. "
                "Raise --memory or lower --tokens."
            )

    def side_by_side(self, items: Iterable[Item], work: Callable[[Item], Done], most: int) -> Iterator[Done]:
        """On a CPU, threads that each read and multiply one small matrix beat threads that share each product."""
        cores = torch.get_num_threads()
        workers = min(cores, most, MOST_WORKERS)
        try:
            with ThreadPoolExecutor(workers, initializer=_use_cores, initargs=(cores // workers,)) as pool:
                yield from pool.map(work, items)
        finally:
            torch.set_num_threads(cores)  # or new threads would inherit the workers' setting

    def read_ahead(
        self, items: Iterable[Item], read: Callable[[Item], list[Weight]]
    ) -> Iterator[tuple[Item, list[Weight]]]:
        """Each item's weights on the device, the next being read and copied while the caller computes."""
        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

        def fetch(item: Item) -> tuple[Item, list[Weight]]:
            if stream is None:
                return item, read(item)
            with torch.cuda.stream(stream):
                weights = [weight.to(self.device) for weight in read(item)]
            stream.synchronize()
            return item, weights

        def claimed(item: Item, weights: list[Weight]) -> tuple[Item, list[Weight]]:
            if stream is not None:  # or the allocator may hand their memory to the next copy too early
                for tensor in (tensor for weight in weights for tensor in weight.tensors().values()):
                    tensor.record_stream(torch.cuda.current_stream(self.device))
            return item, weights

        with ThreadPoolExecutor(1) as reader:
            pending = None
            for item in items:
                ready, pending = pending, reader.submit(fetch, item)
                if ready is not None:
                    yield claimed(*ready.result())
            if pending is not None:
                yield claimed(*pending.result())

    @contextmanager
    def computing(self) -> Iterator[None]:
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")  # TF32 would add error of its own to every sum
        try:
            with torch.no_grad():
                yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise WorkbenchError(
                    f"Out of memory on {self.device}, with a budget of {self.memory / 1e9:.1f} GB. "
                    "Lower --memory or --tokens, or choose another --device."
                ) from None
            raise
        finally:
            torch.set_float32_matmul_precision(precision)


def _use_cores(count: int) -> None:
    torch.get_num_threads()  # a thread's first call resets it to the global setting
    torch.set_num_threads(count)


def make_runtime(device: str | None = None, memory: str | int | None = None) -> Runtime:
    chosen = _device(device)
    budget = int(0.8 * _free_memory(chosen)) if memory is None else parse_size(memory)
    return Runtime(chosen, budget, batch_experts=chosen.type == "cuda")


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def parse_size(size: str | int) -> int:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([KMGT]I?|)B?\s*", str(size).upper())
    if not match:
        raise WorkbenchError(f"--memory {size!r} is not a size. Write it like 4GB or 512MiB.")
    return int(float(match[1]) * _UNITS[match[2]])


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
