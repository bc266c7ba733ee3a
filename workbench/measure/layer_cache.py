"""The last comparison's layers, with their outputs on disk, so that the next starts at the first change."""

import tempfile
from collections.abc import Callable, Hashable
from itertools import takewhile
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from workbench.measure.measurement import LayerOutcome
from workbench.runners.emulation.side_by_side import Streams
from workbench.runners.torch_private import pytree


class LayerCache:
    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="fp8-workbench-")
        self._folder = Path(self._temporary.name)
        self.layers: list[tuple[Hashable, LayerOutcome]] = []
        self._structures: dict[int, tuple[list[Any], Any]] = {}  # of each layer's outputs, less the tensors

    def outcomes(self, fingerprint: Callable[[int], Hashable]) -> list[LayerOutcome]:
        """Of the layers before the first change."""
        unchanged = takewhile(lambda at: self.layers[at][0] == fingerprint(at), range(len(self.layers)))
        return [self.layers[at][1] for at in unchanged]

    def record(self, index: int, fingerprint: Hashable, outcome: LayerOutcome, streams: Streams) -> None:
        del self.layers[index:]
        leaves, structure = pytree().tree_flatten([state and (state.hidden, state.carried) for state in streams])
        tensors = {str(at): leaf.contiguous().clone() for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        save_file(tensors, self._path(index))
        self._structures[index] = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
        self.layers.append((fingerprint, outcome))

    def streams_after(self, index: int, starts: Streams) -> Streams:
        """`starts` has each stream before the first layer."""
        (leaves, structure), device = self._structures[index], starts.model.embedded.device
        tensors = {int(at): tensor.to(device, copy=True) for at, tensor in load_file(self._path(index)).items()}
        outputs = pytree().tree_unflatten([tensors.get(at, leaf) for at, leaf in enumerate(leaves)], structure)
        states: list[Any] = [
            start and output and start._replace(hidden=output[0], carried=output[1])
            for start, output in zip(starts, outputs, strict=True)
        ]
        return Streams(*states)

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"
