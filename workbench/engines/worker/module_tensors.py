"""Reaching the tensors of transformers' modules, be it in a live model or in the emulation."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.nn.functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


def token_axis(tensor: Tensor, length: int) -> int:
    """Of one sequence's tensor. Attention has [1, heads, length, width], and may keep it transposed in memory."""
    if tensor.ndim < 3 or len(tensor) != 1:
        return 0
    if tensor.ndim == 4 and tensor.shape[2] == length:
        return 2 if tensor.shape[1] != length or tensor.stride(2) > tensor.stride(1) else 1
    return 1


class ResultsOf(TorchFunctionMode):
    """While it is entered, what these functions give goes through `change`."""

    def __init__(self, functions: Collection[Callable[..., Any]], change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._functions, self._change = functions, change

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return self._change(result) if function in self._functions else result


@contextmanager
def hooked_logits(router: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """A router multiplies and chooses in one call, so its logits are caught where they are made."""
    running = ExitStack()

    def enter(*_: Any) -> None:
        running.enter_context(ResultsOf(_PRODUCTS, change))

    leaving = router.register_forward_hook(lambda *_: running.close(), prepend=True, always_call=True)
    with leaving, router.register_forward_pre_hook(enter), running:
        yield
