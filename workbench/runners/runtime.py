"""The device, the memory budget, and reading ahead of the arithmetic."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import psutil
import torch

from workbench.engines.moe_kernel import MoeKernel
from workbench.errors import WorkbenchError
from workbench.formats.weight import Weight
from workbench.torch_state import Settings, ieee_float32, use_cores

Item = TypeVar("Item")
Done = TypeVar("Done")
MOST_WORKERS = 4  # more would wait for the interpreter's lock
FAST_BF16 = ContextVar("FAST_BF16", default=False)  # as in the runtime that is computing


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    memory: int  # bytes on that device
    kernel: MoeKernel | None = None
    batch_experts: bool = False  # a GPU wants few large products; a CPU wants matrices that stay in its cache
    readers: int = 1  # threads in `read_ahead`
    fast_bf16: bool = True  # BF16 products may be summed in another order than transformers' are

    def experts_at_once(self, matrix: tuple[int, ...], rows: int) -> int:
        # Both sides, float32 copies, each reader's group in flight, and padded inputs and outputs.
        per_expert = (17 + 3 * self.readers) * matrix[0] * matrix[1] + 10 * rows * sum(matrix)
        return max(self.memory // 3 // per_expert, 1)

    def require(self, needed: int, what: str) -> None:
        if needed > self.memory:
            raise WorkbenchError(
                f"{what} needs about {needed / 1e9:.2f} GB, and the memory budget is {self.memory / 1e9:.2f} GB. "
                "Raise --memory or lower --tokens."
            )

    def map(self, work: Callable[[Item], Done], items: Iterable[Item], most: int) -> Iterator[Done]:
        """On a CPU, threads that each read and multiply one small matrix beat threads that share each product."""
        cores = torch.get_num_threads()
        workers = min(cores, most, MOST_WORKERS)

        def start(fast_bf16: bool) -> None:
            use_cores(cores // workers)
            FAST_BF16.set(fast_bf16)

        with ThreadPoolExecutor(workers, initializer=start, initargs=(FAST_BF16.get(),)) as pool:
            yield from pool.map(Settings().applied()(work), items)

    def read_ahead(
        self, items: Iterable[Item], read: Callable[[Item], list[Weight]]
    ) -> Iterator[tuple[Item, list[Weight]]]:
        """Each item's weights on the device, the next ones being read and copied while the caller computes."""
        stream = _copy_stream(self.device) if self.device.type == "cuda" else None

        @Settings().applied()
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

        with ThreadPoolExecutor(self.readers) as pool:
            pending: deque[Future[tuple[Item, list[Weight]]]] = deque()
            for item in items:
                pending.append(pool.submit(fetch, item))
                if len(pending) > self.readers:
                    yield claimed(*pending.popleft().result())
            while pending:
                yield claimed(*pending.popleft().result())

    @contextmanager
    def computing(self) -> Iterator[None]:
        before = FAST_BF16.set(self.fast_bf16)
        try:
            with Settings().applied(), ieee_float32():
                yield
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise WorkbenchError(
                    f"Out of memory on {self.device}, with a budget of {self.memory / 1e9:.1f} GB. "
                    "Lower --memory or --tokens, or choose another --device."
                ) from None
            raise
        finally:
            FAST_BF16.reset(before)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the whole process, since torch's allocator reuses a block only on the stream that it was made for."""
    return torch.cuda.Stream(device)


def usable_memory(device: torch.device) -> int:
    """The default budget: most of what is free."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or what torch has kept from an earlier run counts as used
        return int(0.8 * torch.cuda.mem_get_info(device)[0])
    return int(0.8 * psutil.virtual_memory().available)
