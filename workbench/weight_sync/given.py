"""The weights that an engine should hold, as they may be given: a folder, a state dict or a stream."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import find_modules, owner_of
from workbench.checkpoint.names import locate
from workbench.checkpoint.sources import HasCheckpoint, Source, open_checkpoint
from workbench.checkpoint.tensors import LazyTensor
from workbench.errors import WorkbenchError
from workbench.formats import format_of
from workbench.intent.weights import Weights
from workbench.weight_sync.update import NamedTensors, as_lazy, require_whole

Given = Source | Mapping[str, Tensor] | NamedTensors


def in_parts(given: Given, served: Checkpoint) -> Iterator[Weights]:
    """A stream is held a layer at a time. Quantized tensors in memory are read by the served model's config."""
    if isinstance(given, str | os.PathLike | Checkpoint | HasCheckpoint):
        yield Weights.of(open_checkpoint(given))
        return
    waiting: dict[str, LazyTensor] = {}
    layer, streamed = None, not isinstance(given, Mapping)
    for name, tensor in _pairs(given):
        if streamed and (here := locate(name, 0)[0].layer) != layer:
            ready, waiting = _split(waiting)
            layer = here
            yield Weights.of(replace(served, tensors=ready))
        kept = tensor.detach().clone() if streamed else tensor.detach()  # a sender may reuse its buffers
        waiting[name] = as_lazy(kept)
    ready, waiting = _split(waiting)
    if unscaled := find_modules(waiting, 0):
        raise WorkbenchError(f"`{min(unscaled)}` is given quantized, with no scale.")
    yield Weights.of(replace(served, tensors=ready))


def _pairs(given: Mapping[str, Tensor] | NamedTensors) -> NamedTensors:
    pairs = given.items() if isinstance(given, Mapping) else given if isinstance(given, Iterable) else [None]
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and isinstance(pair[0], str) and isinstance(pair[1], Tensor)):
            raise WorkbenchError("`weights` must be a folder, a state dict, or an iterator of (name, tensor) pairs.")
        yield pair[0], require_whole(*pair)


def _split(tensors: dict[str, LazyTensor]) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
    """What can be read now; and weights that wait for their scale, with scales that wait for their weight."""
    modules = find_modules(tensors, 0)
    waits = {m.name for m in modules.values() if format_of(m).quantized and not m.scale}
    waits |= {owner_of(name) for name in tensors if "scale" in name.rpartition(".")[2]}.difference(modules)
    ready = {name: tensor for name, tensor in tensors.items() if owner_of(name) not in waits}
    return ready, {name: tensor for name, tensor in tensors.items() if name not in ready}
