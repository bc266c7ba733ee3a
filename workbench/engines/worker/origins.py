"""Follows meta tensors through a loader. Each is known by its position among the headers."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .forking import Header
from .layers import storage_of


class Origins(TorchDispatchMode):
    def __init__(self, headers: list[Header]) -> None:
        super().__init__()
        self.alive: list[torch.Tensor] = []  # so that no storage's address is used twice
        self.tensors = [
            torch.empty(shape, dtype=getattr(torch, dtype or "", torch.uint8), device="meta")
            for _, dtype, shape in headers
        ]
        # By storage: the tensors that it was made from.
        self.origins = {storage_of(tensor): frozenset([at]) for at, tensor in enumerate(self.tensors)}

    def origins_of(self, values: Any) -> frozenset[int]:
        found: frozenset[int] = frozenset()
        for value in values:
            if isinstance(value, torch.Tensor):
                found |= self.origins.get(storage_of(value), frozenset())
            elif isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
                found |= self.origins_of(value)
        return found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:
            return op(*args, **(kwargs or {}))
        fits = op is torch.ops.aten.copy_.default and args[0].shape == args[1].shape
        made = args[0] if fits else op(*args, **(kwargs or {}))  # torch's own meta copy is slow
        self._note(op, args, made)
        return made

    def _note(self, op: Any, args: Any, made: Any) -> None:
        if origins := self.origins_of(args):
            for tensor in made if isinstance(made, (list, tuple)) else (made,):
                if isinstance(tensor, torch.Tensor):
                    self.origins[storage_of(tensor)] = origins
                    self.alive.append(tensor)
