"""Runs the model's own `load_weights` over meta tensors, and watches every write to a parameter."""

from __future__ import annotations

import re
import traceback
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from .exchange import summary
from .forking import Question
from .layers import offset_of, storage_of, targets_of
from .no_gpu import is_our_failure
from .origins import Origins

MAX_LOGGED_REFUSALS = 20
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
_ops = torch.ops.aten
_WRITES = (_ops.copy_.default, _ops.fill_.Tensor)


class _Watch(Origins):
    def __init__(self, model: torch.nn.Module, question: Question) -> None:
        super().__init__(question.headers)
        self.targets: dict[int, list[tuple[int, str]]] = defaultdict(list)  # parameters can share a storage
        for (storage, offset), name in targets_of(model).items():
            self.targets[storage].append((offset, name))
        self.last_read: frozenset[int] = frozenset()
        self.writes: dict[str, dict[Any, int]] = defaultdict(dict)  # values written, by offset and origins
        self.used: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _ops._local_scalar_dense.default and args[0].is_meta:
            # A loader reads a value only to store it, or to check it against another.
            self.last_read = self.origins_of(args)
            return False if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _note(self, op: Any, args: Any, made: Any) -> None:
        if not isinstance(made, torch.Tensor) or storage_of(made) not in self.targets:
            super()._note(op, args, made)
        elif op is _ops.fill_.Scalar:
            origins, self.last_read = self.last_read, frozenset()
            self._note_write(made, origins)
        elif op in _WRITES:
            self._note_write(made, self.origins_of(args))

    def _note_write(self, view: torch.Tensor, origins: frozenset[int]) -> None:
        offset = offset_of(view)
        starts = [target for target in self.targets[storage_of(view)] if target[0] <= offset]
        if origins and starts:
            name = max(starts, key=lambda target: target[0])[1]
            self.writes[name][offset, origins] = view.numel()
            self.used |= origins


def load(model: Any, question: Question) -> dict[str, Any]:
    watch, headers, report = _Watch(model, question), question.headers, question.report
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
                yield headers[at][0], watch.tensors[at]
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
        name: [[offset, count, *origins] for (offset, origins), count in seen.items()]
        for name, seen in watch.writes.items()
    }
    return {"writes": writes, "refusals": refusals}


def _in_hand(error: Exception, watch: _Watch) -> int:
    """The tensor that the innermost frame holds, or -1."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        in_engine = frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "workbench")
        if in_engine and (origins := watch.origins_of(frame.f_locals.values())):
            return min(origins - watch.used or origins)
    return -1
