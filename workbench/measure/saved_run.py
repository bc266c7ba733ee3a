"""A comparison's finished layers, kept between processes, so that an interrupted one resumes."""

import json
import shutil
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file

from workbench.checkpoint.catalog import Key
from workbench.measure.layer_cache import LayerCache
from workbench.measure.measurement import LayerOutcome
from workbench.runners.emulation.side_by_side import Streams
from workbench.runners.torch_private import pytree

_BY_KEY = ("checks", "clipping")


class SavedRun(LayerCache):
    def __init__(self, folder: Path) -> None:
        """The folder's name must stand for everything that the figures depend on."""
        super().__init__()
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._restore()
        except (OSError, ValueError, KeyError, TypeError, SafetensorError):  # it only saves time, so start again
            self.layers = []
            self.discard()
            folder.mkdir(exist_ok=True)

    def _restore(self) -> None:
        while (path := self._path(index := len(self.layers)).with_suffix(".json")).exists():
            outcome, leaves, structure = json.loads(path.read_bytes())
            outcome |= {name: {Key(*key): value for key, value in outcome[name]} for name in _BY_KEY}
            self.layers.append((None, TypeAdapter(LayerOutcome).validate_python(outcome)))
            self._structures[index] = leaves, pytree().treespec_loads(structure)
        if self.layers:
            load_file(self._path(len(self.layers) - 1))

    def outcomes(self, fingerprint: Callable[[int], Hashable]) -> list[LayerOutcome]:
        return [outcome for _, outcome in self.layers]

    def record(self, index: int, fingerprint: Hashable, outcome: LayerOutcome, streams: Streams) -> None:
        super().record(index, fingerprint, outcome, streams)
        fields: dict[str, Any] = vars(outcome) | {name: list(getattr(outcome, name).items()) for name in _BY_KEY}
        leaves, structure = self._structures[index]
        document = fields | {"suspects": list(outcome.suspects)}, leaves, pytree().treespec_dumps(structure)
        (partial := self._path(index).with_suffix(".part")).write_text(json.dumps(document, default=vars))
        partial.replace(partial.with_suffix(".json"))
        self._path(index - 1).unlink(missing_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
