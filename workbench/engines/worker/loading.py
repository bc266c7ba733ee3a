"""Runs the model's own `load_weights` over meta tensors, and watches every write to a parameter."""

from __future__ import annotations

import re
import traceback
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .exchange import summary
from .forking import Question
from .layers import offset_of, storage_of, targets_of
from .no_gpu import is_our_failure

MAX_LOGGED_REFUSALS = 20
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
_ops = torch.ops.aten
_WRITES = (_ops.copy_.default, _ops.fill_.Scalar, _ops.fill_.Tensor)


class _Watch(TorchDispatchMode):
    """Tensors are known by their position among the headers."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.targets: dict[int, list[tuple[int, str]]] = defaultdict(list)  # parameters can share a storage
        for (storage, offset), name in targets_of(model).items():
            self.targets[storage].append((offset, name))
        self.origins: dict[int, frozenset[int]] = {}  # by storage: the tensors that it was made from
        self.alive: list[torch.Tensor] = []  # so that no storage's address is used twice
        self.last_read: frozenset[int] = frozenset()
        self.writes: dict[str, dict[Any, tuple[frozenset[int], int]]] = defaultdict(dict)
        self.used: set[int] = set()

    def adopt(self, tensor: torch.Tensor, origins: frozenset[int]) -> torch.Tensor:
        self.origins[storage_of(tensor)] = origins
        self.alive.append(tensor)
        return tensor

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
        if op is _ops._local_scalar_dense.default and args[0].is_meta:
            # A loader reads a value only to store it, or to check it against another.
            self.last_read = self.origins_of(args)
            return False if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        fits = op is _ops.copy_.default and args[0].shape == args[1].shape
        made = args[0] if fits else op(*args, **(kwargs or {}))  # torch's own meta copy is slow
        origins = self.origins_of(args)
        if op in _WRITES and storage_of(args[0]) in self.targets:
            if op is _ops.fill_.Scalar:
                origins, self.last_read = self.last_read, frozenset()
            self._note_write(args[0], origins)
        elif origins:
            for tensor in made if isinstance(made, (list, tuple)) else (made,):
                if isinstance(tensor, torch.Tensor) and storage_of(tensor) not in self.targets:
                    self.adopt(tensor, origins)
        return made

    def _note_write(self, view: torch.Tensor, origins: frozenset[int]) -> None:
        offset = offset_of(view)
        starts = [target for target in self.targets[storage_of(view)] if target[0] <= offset]
        if origins and starts:
            name = max(starts, key=lambda target: target[0])[1]
            self.writes[name][offset, origins] = (origins, view.numel())
            self.used |= origins


def meta_tensors(question: Question) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=_dtype(dtype), device="meta") for _, dtype, shape in question.headers]


def load(model: Any, question: Question) -> dict[str, Any]:
    watch, headers, report = _Watch(model), question.headers, question.report
    tensors = [watch.adopt(tensor, frozenset([at])) for at, tensor in enumerate(meta_tensors(question))]
    # One layer's experts are refused alike, and starting the loader again for each would take minutes.
    kinds = [(_EXPERT_NUMBER.sub("", name), dtype, *shape) for name, dtype, shape in headers]
    first_of_kind = {kind: at for at, kind in reversed(list(enumerate(kinds)))}
    refusals: list[tuple[str, list[int]]] = []
    refused_kinds: dict[Any, list[int]] = {}
    waiting = list(range(len(headers)))
    position = 0

    def named_tensors() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal position
        for position, at in enumerate(waiting):  # noqa: B007
            if kinds[at] in refused_kinds:
                refused_kinds[kinds[at]].append(at)
            else:
                report("loading the headers", at, len(headers))
                yield headers[at][0], tensors[at]
        position = len(waiting)

    while waiting:
        position = 0
        try:
            with torch.no_grad(), watch:
                model.load_weights(named_tensors())
            break
        except Exception as error:
            if is_our_failure(error):
                raise
            if len(refusals) < MAX_LOGGED_REFUSALS:
                traceback.print_exc()
            if position < len(waiting):
                culprit, waiting = waiting[position], waiting[position + 1 :]
            elif (found := _in_hand(error, watch)) in waiting:  # this loader takes in everything before it begins
                culprit, waiting = found, [at for at in waiting if at != found and at not in watch.used]
            else:
                refusals += [] if refusals else [(summary(error), [])]  # a later pass is offered only a part
                break
            refusals.append((summary(error), [culprit]))
            if first_of_kind[kinds[culprit]] == culprit:
                refused_kinds[kinds[culprit]] = refusals[-1][1]

    writes = {
        name: [[offset, count, *origins] for (offset, _), (origins, count) in seen.items()]
        for name, seen in watch.writes.items()
    }
    return {"writes": writes, "refusals": refusals}


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name or "uint8", torch.uint8)


def _in_hand(error: Exception, watch: _Watch) -> int:
    """The tensor that the innermost frame holds, or -1."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        in_engine = frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "workbench")
        if in_engine and (origins := watch.origins_of(frame.f_locals.values())):
            return min(origins - watch.used or origins)
    return -1
