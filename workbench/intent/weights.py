"""A model's matrices, as functions of one key.

An engine's loading, a planted fault, a module kept in BF16 and a smoothed reference each `replace` some of those
functions. What they do not name carries over.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from workbench.checkpoint.catalog import Catalog, Key, Slot
from workbench.checkpoint.model import Checkpoint
from workbench.formats import DEFAULT_SCHEME
from workbench.formats.kv_cache import KvCache
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent.reader import Reader, Rows
from workbench.intent.record import Intent
from workbench.intent.rotations import Rotation


class Read(Protocol):
    def __call__(self, key: Key, rows: Rows = None) -> Weight: ...


@dataclass(frozen=True, eq=False)
class Weights:
    reader: Reader
    read: Read  # as it is multiplied by
    stored: Read  # with its own scales, whatever an engine makes of it
    readable: Callable[[Key], bool]
    scheme: Callable[[Key], Scheme]
    rotations: Callable[[Key], list[Rotation]]  # undone on its inputs and outputs as the model runs
    input_scale: Callable[[Key], Tensor | None] = lambda key: None
    kv_cache: Callable[[int], KvCache | None] = lambda layer: None
    obstacle: str = ""  # a clause, if the engine multiplies by them in a way that cannot be emulated

    @staticmethod
    def of(checkpoint: Checkpoint) -> Weights:
        reader = Reader(checkpoint)
        return Weights(reader, reader.read, reader.read, reader.readable, reader.scheme, reader.rotations)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.reader.checkpoint

    @property
    def intent(self) -> Intent:
        return self.reader.intent

    @property
    def catalog(self) -> Catalog:
        return self.reader.catalog

    @property
    def slots(self) -> dict[Key, Slot]:
        return self.reader.slots

    @property
    def format_name(self) -> str:
        """The model's quantized format, for messages."""
        schemes = (self.intent.default, *self.intent.others)
        names = dict.fromkeys(scheme.format_name for scheme in schemes if scheme.format.quantized)
        return " and ".join(names) or DEFAULT_SCHEME.format.name

    def dequantized(self) -> Weights:
        """All in BF16, as a reference is run."""
        return replace(self, read=lambda key, rows=None: self.stored(key, rows).dequantized())

    def keeping(self, keys: Collection[Key], reference: Weights) -> Weights:
        """With these matrices taken from the reference, in BF16."""
        return replace(
            self,
            read=lambda key, rows=None: (
                reference.read(key, rows).dequantized() if key in keys else self.read(key, rows)
            ),
            scheme=lambda key: PLAIN if key in keys else self.scheme(key),
            input_scale=lambda key: None if key in keys else self.input_scale(key),
        )
