"""The weights that an engine should hold, as they may be given: a folder, a state dict or a stream."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import find_modules, owner_of
from workbench.checkpoint.names import locate
from workbench.checkpoint.sources import HasCheckpoint, Source, open_checkpoint
from workbench.checkpoint.tensors import LazyTensor
from workbench.engines.held import EVERY_LAYER
from workbench.errors import WorkbenchError
from workbench.formats import format_of
from workbench.intent.weights import Weights
from workbench.weight_sync.update import NamedTensors, as_lazy, require_whole

Given = Source | Mapping[str, Tensor] | NamedTensors
_MOST_BYTES = 1 << 28  # of a stream, copied and not yet digested


def in_parts(
    given: Given, served: Checkpoint, whole_layers: bool = False, layers: range = EVERY_LAYER
) -> Iterator[Weights]:
    """At most a layer of a stream is held. Quantized tensors in memory are read by the served model's config."""
    if isinstance(given, str | os.PathLike | Checkpoint | HasCheckpoint):
        yield Weights.of(open_checkpoint(given, access="once"))
        return
    # An iterator may reuse its buffers, and a collection cannot.
    parts = Parts(served, streamed=not isinstance(given, Collection), whole_layers=whole_layers, layers=layers)
    for name, tensor in pairs_of(given):
        yield from parts.add(name, tensor)
    yield parts.rest()


class Parts:
    """Gathers named tensors until they can be read together."""

    def __init__(
        self, served: Checkpoint, streamed: bool, whole_layers: bool = False, layers: range = EVERY_LAYER
    ) -> None:
        """Tensors of other layers are dropped."""
        self._served, self._streamed, self._whole_layers = served, streamed, whole_layers
        self._layers = layers
        self._waiting: dict[str, LazyTensor] = {}
        self._layer: int | None = None
        self._expert: int | None = None
        self._bytes = 0

    def add(self, name: str, tensor: Tensor) -> Iterator[Weights]:
        """Gives those before it, if it starts another layer or, in a large layer, another expert."""
        place, expert = locate(name, 0)
        if place.layer is not None and place.layer not in self._layers:
            return
        if self._streamed:
            is_full = self._bytes > _MOST_BYTES and not self._whole_layers
            if place.layer != self._layer or (expert != self._expert and is_full):
                yield self._ready()
            self._layer, self._expert, self._bytes = place.layer, expert, self._bytes + tensor.nbytes
        self._waiting[name] = as_lazy(tensor.detach().clone() if self._streamed else tensor.detach())

    def rest(self) -> Weights:
        ready = self._ready()
        if unscaled := find_modules(self._waiting, 0):
            raise WorkbenchError(f"`{min(unscaled)}` is given quantized, with no scale.")
        return ready

    def _ready(self) -> Weights:
        (ready, self._waiting), self._bytes = _split(self._waiting), 0
        return Weights.of(replace(self._served, tensors=ready))


def pairs_of(given: Mapping[str, Tensor] | NamedTensors) -> NamedTensors:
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
