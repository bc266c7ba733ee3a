"""What the transforms share."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats import format_of
from workbench.formats.quantize import convert
from workbench.formats.scheme import Scheme
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.thresholds import FACTOR_DEVIATIONS

Fitted = TypeVar("Fitted")


class MatrixPair(NamedTuple):
    model: Tensor
    reference: Tensor

    def error(self) -> float:
        return ((self.model - self.reference).norm() / self.reference.norm()).item()

    def gains(self, dim: int) -> Tensor:
        """The least-squares factor from the reference to the model, summed over `dim`. NaN for a dead channel."""
        return (self.model * self.reference).sum(dim) / self.reference.square().sum(dim)


class Transform(ABC):
    """A change of `source`, fitted to `model`. Changed weights come as float32."""

    description: str  # of what it recognises, for a note

    def __init__(self, source: Weights, model: Weights) -> None:
        self.source, self._model = source, model
        self.checkpoint, self.catalog, self.slots = source.checkpoint, source.catalog, source.slots
        self._fits: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    @abstractmethod
    def changes(self, key: Key) -> bool: ...

    @abstractmethod
    def _changed(self, key: Key, rows: Rows) -> Tensor: ...

    def is_defined(self, key: Key) -> bool:
        """Whether the checkpoint says enough to change the reference's weight too."""
        return True

    def applied(self) -> Weights:
        def read(key: Key, rows: Rows = None) -> Weight:
            return Weight(self._changed(key, rows)) if self.changes(key) else self.source.stored(key, rows)

        def scheme(key: Key) -> Scheme:
            return PLAIN if self.changes(key) else self.source.scheme(key)

        return replace(self.source, read=read, stored=read, scheme=scheme)

    def _once(self, name: Hashable, fit: Callable[[], Fitted]) -> Fitted:
        with self._lock:  # experts are read by several threads
            if name not in self._fits:
                self._fits[name] = fit()
            return self._fits[name]

    def _values(self, key: Key, rows: Rows = None) -> Tensor:
        return self.source.stored(key, rows).values()

    def _readable(self, key: Key) -> bool:
        slot, own = self._model.slots.get(key), self.slots.get(key)
        if slot is None or own is None or slot.shape != own.shape or 0 in slot.shape:
            return False
        return all(
            side.readable(key) and (format_of(s.module).plain or side.reader.scale_fits(s))
            for side, s in ((self._model, slot), (self.source, own))
        )

    def _pair(self, key: Key, first_rows: int | None = None) -> MatrixPair:
        rows = None if first_rows is None else (0, min(first_rows, self.slots[key].shape[0]))
        return MatrixPair(self._model.stored(key, rows).values(), self._values(key, rows))

    def _gain_noise(self, key: Key, reference: Tensor, factors: Tensor) -> Tensor:
        """How far rounding may move each column's gain from its factor. In 4 bits a small column is mostly zeros."""
        meant = reference * factors
        moved = (convert(Weight(meant), self._model.scheme(key)).values() - meant) * reference
        noise = (moved.sum(0).abs() + FACTOR_DEVIATIONS * moved.norm(dim=0)) / reference.square().sum(0)
        return noise.nan_to_num(0, 0, 0)

    @property
    def _norm_offset(self) -> int:
        """What a norm adds to its weight before it multiplies."""
        return int(self.checkpoint.has_zero_centred_norms)


def sliced(values: Tensor, rows: Rows) -> Tensor:
    return values if rows is None else values[rows[0] : rows[1]]
