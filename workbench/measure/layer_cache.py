"""The last comparison's layers, with their outputs on disk, so that the next starts at the first change."""

import json
import shutil
import tempfile
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save_file
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.measure.measurement import LayerOutcome
from workbench.runners.emulation.side_by_side import Streams
from workbench.runners.torch_private import pytree

_BY_KEY = ("checks", "clipping")


class LayerCache:
    def __init__(self, relatives: Sequence["LayerCache"] = ()) -> None:
        """It starts from whichever of its `relatives` has the most layers in common with the first comparison."""
        self._relatives = relatives
        self._temporary = tempfile.TemporaryDirectory(prefix="fp8-workbench-")
        self._folder = Path(self._temporary.name)
        self.layers: list[tuple[Hashable, LayerOutcome]] = []
        self._structures: dict[int, tuple[list[Any], Any]] = {}  # of each layer's outputs, less the tensors

    def outcomes(self, fingerprint: Callable[[int], Hashable]) -> list[LayerOutcome]:
        """Of the layers before the first change."""
        wanted = cache(fingerprint)

        def unchanged(other: LayerCache) -> int:
            return len(list(takewhile(lambda at: other.layers[at][0] == wanted(at), range(len(other.layers)))))

        if nearest := max(self._relatives, key=unchanged, default=None):
            self.layers, self._structures = nearest.layers[: unchanged(nearest)], dict(nearest._structures)
            for at in range(len(self.layers)):
                self._path(at).hardlink_to(nearest._path(at))
        self._relatives = ()
        return [outcome for _, outcome in self.layers[: unchanged(self)]]

    def record(self, index: int, fingerprint: Hashable, outcome: LayerOutcome, streams: Streams) -> None:
        del self.layers[index:]
        leaves, structure = pytree().tree_flatten([state and (state.hidden, state.carried) for state in streams])
        tensors = {str(at): leaf.contiguous().clone() for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self._path(index).unlink(missing_ok=True)  # it may be a relative's file too
        save_file(tensors, self._path(index))
        self._structures[index] = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
        self.layers.append((fingerprint, outcome))

    def streams_after(self, index: int, starts: Streams) -> Streams:
        """`starts` has each stream before the first layer."""
        (leaves, structure), device = self._structures[index], starts.model.embedded.device
        tensors = {int(at): tensor.to(device, copy=True) for at, tensor in self._tensors(index).items()}
        outputs = pytree().tree_unflatten([tensors.get(at, leaf) for at, leaf in enumerate(leaves)], structure)
        states: list[Any] = [
            start and output and start._replace(hidden=output[0], carried=output[1])
            for start, output in zip(starts, outputs, strict=True)
        ]
        return Streams(*states)

    def _tensors(self, index: int) -> dict[str, Tensor]:
        return load_file(self._path(index))

    def _path(self, index: int) -> Path:
        return self._folder / f"{index}.safetensors"


class SavedRun(LayerCache):
    """Kept between processes, so that an interrupted comparison resumes.

    A like run may write or remove the folder meanwhile, so it is read once, and a layer that cannot be saved is not.
    """

    def __init__(self, folder: Path) -> None:
        """The folder's name must stand for everything that the figures depend on."""
        super().__init__()
        self._folder, self._last = folder, dict[str, Tensor]()
        try:
            self._restore()
        except (OSError, ValueError, KeyError, TypeError, SafetensorError):  # it only saves time, so start again
            self.layers = []
            self.discard()

    def _restore(self) -> None:
        while (path := self._path(index := len(self.layers)).with_suffix(".json")).exists():
            outcome, leaves, structure = json.loads(path.read_bytes())
            outcome |= {name: {Key(*key): value for key, value in outcome[name]} for name in _BY_KEY}
            self.layers.append((None, TypeAdapter(LayerOutcome).validate_python(outcome)))
            self._structures[index] = leaves, pytree().treespec_loads(structure)
        if self.layers:
            self._last = load(self._path(len(self.layers) - 1).read_bytes())

    def _tensors(self, index: int) -> dict[str, Tensor]:
        return self._last

    def outcomes(self, fingerprint: Callable[[int], Hashable]) -> list[LayerOutcome]:
        return [outcome for _, outcome in self.layers]

    def record(self, index: int, fingerprint: Hashable, outcome: LayerOutcome, streams: Streams) -> None:
        self._last = {}
        with suppress(OSError, SafetensorError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._save(index, fingerprint, outcome, streams)

    def _save(self, index: int, fingerprint: Hashable, outcome: LayerOutcome, streams: Streams) -> None:
        super().record(index, fingerprint, outcome, streams)
        fields: dict[str, Any] = vars(outcome) | {name: list(getattr(outcome, name).items()) for name in _BY_KEY}
        leaves, structure = self._structures[index]
        document = fields | {"suspects": list(outcome.suspects)}, leaves, pytree().treespec_dumps(structure)
        (partial := self._path(index).with_suffix(".part")).write_text(json.dumps(document, default=vars))
        partial.replace(partial.with_suffix(".json"))
        self._path(index - 1).unlink(missing_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
