"""Routing replay: a layer takes given experts, and weighs them by its own scores. Letters: T tokens, K a token's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.runners.emulation.layer import Layer
from workbench.runners.emulation.runner import Alteration
from workbench.runners.emulation.streaming import SequenceBatch


class _GivenTopK(TorchFunctionMode):
    """Families score and weigh in many ways, and nearly all choose by `topk`."""

    def __init__(self, ids: Tensor, expert_count: int) -> None:
        super().__init__()
        self._ids, self._expert_count = ids, expert_count

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk) or not args or args[0].shape[-1] != self._expert_count:
            return result
        if result.indices.shape[-1] != self._ids.shape[-1] or result.indices.numel() != self._ids.numel():
            return result
        given = self._ids.view_as(result.indices)
        ids = given.where(given >= 0, result.indices)
        return type(result)((args[0].gather(-1, ids), ids))


def replaying(routing: Mapping[int, Tensor], batches: Sequence[SequenceBatch]) -> Alteration:
    """`routing` has each layer's ids [T, K], with -1 where the layer may choose."""

    @contextmanager
    def applied(layer: Layer) -> Iterator[None]:
        if layer.index not in routing:
            yield
            return
        waiting, running = iter(batches), ExitStack()

        def enter(*_: Any) -> None:
            rows = next(waiting).rows.flatten()
            running.enter_context(_GivenTopK(routing[layer.index].to(rows)[rows], layer.expert_count))

        # Some families keep the router outside the MoE block, so the whole layer runs under it.
        leaving = layer.module.register_forward_hook(lambda *_: running.close(), always_call=True)
        with leaving, layer.module.register_forward_pre_hook(enter), running:
            yield

    return Alteration(applied)


def changed_share(one: Mapping[int, Tensor], other: Mapping[int, Tensor]) -> float:
    """Of the experts that `one` chose, those that `other` did not. Tokens that `one` has none for are left out."""
    changed = [(ids[:, :, None] != other[layer][:, None]).all(2)[ids[:, 0] >= 0] for layer, ids in one.items()]
    return torch.cat(changed).float().mean().item() if changed else 0
