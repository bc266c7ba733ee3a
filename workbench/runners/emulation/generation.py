"""Greedy decoding with the same arithmetic as the comparison."""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.tensors import byte_size
from workbench.formats.weight import Weight, row_tiles
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.progress import Progress, silent
from workbench.runners.emulation.calls import Arguments
from workbench.runners.emulation.layer import Layer, load_layer
from workbench.runners.emulation.linear import linear
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.requirements import PROCESS_BYTES
from workbench.runners.runtime import Runtime

Loaded = TypeVar("Loaded")


class Decoder:
    """Keeps what it has read while that fits in the budget, and reads the rest again for each token."""

    def __init__(self, weights: Weights, meta_model: MetaModel, runtime: Runtime) -> None:
        self._weights, self._meta_model = weights, meta_model
        self._room = (runtime.memory - PROCESS_BYTES) // 2
        self._resident: dict[Hashable, Any] = {}
        self._outer = meta_model.outer_weights(weights)
        self._cache: list[Any] = []
        self._tick: Callable[[], None] = lambda: None  # for each layer, since from the hub one token may take long

    def logits(self, ids: list[int]) -> Tensor:
        """[tokens, vocabulary] for these tokens, following those given before."""
        return self._head(self._hidden(ids))

    def generate(self, prompt: list[int], most: int, stops: Collection[int], progress: Progress = silent) -> list[int]:
        made: list[int] = []
        while len(made) < most:
            self._tick = partial(progress, "Generating", len(made), most)
            # Of all-NaN logits argmax gives token 0, as the engine's sampler does.
            token = int(self._head(self._hidden(made[-1:] or prompt)[-1:]).argmax())
            if token in stops:
                break
            made.append(token)
        return made

    def _hidden(self, ids: list[int]) -> Tensor:
        batch = torch.tensor([ids]).to(self._meta_model.device)
        embedded = self._meta_model.embed(self._weights, batch, self._outer)
        normed = self._meta_model.head_input(batch, embedded, self._outer, self._run_layer, self._cache)
        assert normed is not None
        return normed[0]

    def _head(self, normed: Tensor) -> Tensor:
        key = self._meta_model.head_key(self._weights)
        slices = [linear(normed, self._weight(key, rows)) for rows in row_tiles(self._weights.slots[key].shape)]
        return self._meta_model.logits(torch.cat(slices, -1))

    def _run_layer(self, index: int, arguments: Arguments) -> Any:
        def load() -> tuple[Layer, int]:
            slots = (self._weights.slots[key] for key in self._weights.catalog.layers[index] if key.expert is None)
            return load_layer(self._weights, self._meta_model, index), sum(byte_size("BF16", s.shape) for s in slots)

        self._tick()
        return self._kept(index, load).run_whole(arguments, lambda name, expert: self._weight(Key(index, name, expert)))

    def _weight(self, key: Key, rows: Rows = None) -> Weight:
        def load() -> tuple[Weight, int]:
            weight = self._weights.read(key, rows).to(self._meta_model.device)
            return weight, weight.data.nbytes

        return self._kept((key, rows), load)

    def _kept(self, name: Hashable, load: Callable[[], tuple[Loaded, int]]) -> Loaded:
        if name in self._resident:
            return self._resident[name]
        loaded, size = load()
        if size <= self._room:
            self._resident[name], self._room = loaded, self._room - size
        return loaded
