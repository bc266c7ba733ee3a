"""Changes between two matrices in a row: AWQ's factors from up to down and from v to o, and SpinQuant's on each head.

Letters: C channels between the two, D a head's width.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.intent.reader import Rows
from workbench.measure.weights.equivalence.rotation import nearest_rotation
from workbench.measure.weights.equivalence.transform import MatrixPair, Transform, sliced
from workbench.measure.weights.equivalence.wiring import leaf_of
from workbench.measure.weights.expected_error import rounding_error_of
from workbench.thresholds import CLEAR_IMPROVEMENT, FACTOR_AGREEMENT, FEW_ROWS_MARGIN, LEAST_FACTOR, MATRIX_MARGIN

_NEXT = {"up_proj": "down_proj", "v_proj": "o_proj"}
_PREVIOUS = {second: first for first, second in _NEXT.items()}
_SAMPLED_ROWS = 16


class _Change(NamedTuple):
    mixing: Tensor  # factors [C] or a rotation [D, D], for the first matrix's outputs
    head_width: int  # each head of the first matrix may feed several of the second

    def of_first(self, values: Tensor) -> Tensor:
        """[C, inputs], or a bias [C]."""
        matrix = values.reshape(len(values), -1)
        if self.mixing.ndim == 1:
            return (matrix * self.mixing[:, None]).view(values.shape)
        return (self.mixing.T @ matrix.unflatten(0, (-1, self.head_width))).reshape(values.shape)

    def of_second(self, values: Tensor) -> Tensor:
        if self.mixing.ndim == 2:
            return (values.unflatten(1, (-1, self.head_width)) @ self.mixing).flatten(1)
        by_head = self.mixing.view(-1, self.head_width)
        return values / by_head.repeat_interleave(values.shape[1] // len(self.mixing), 0).flatten()


class InnerTransform(Transform):
    description = "factors or rotations between up and down, or v and o (as by AWQ or SpinQuant)"

    def changes(self, key: Key) -> bool:
        return self._change(key) is not None

    def _changed(self, key: Key, rows: Rows) -> Tensor:
        change = self._change(key)
        assert change is not None
        if key.part == "down" or leaf_of(key) in _PREVIOUS:
            return change.of_second(self._values(key, rows))
        return sliced(change.of_first(self._values(key)), rows)

    def _change(self, key: Key) -> _Change | None:
        leaf = leaf_of(key)
        if key.expert is not None and key.part in ("up", "down"):
            first, second = key._replace(part="up"), key._replace(part="down")
        elif leaf in _NEXT or (leaf in _PREVIOUS and key.part.endswith(".weight")):
            parent, name = key.part.rpartition(leaf)[0], _PREVIOUS.get(leaf, leaf)
            first, second = (key._replace(part=f"{parent}{part}.weight") for part in (name, _NEXT[name]))
        else:
            return None
        return self._once(first, partial(self._fit, first, second))

    def _fit(self, first_key: Key, second_key: Key) -> _Change | None:
        if not all(self._readable(key) and len(self.slots[key].shape) == 2 for key in (first_key, second_key)):
            return None
        sampled = self._pair(first_key, _SAMPLED_ROWS)
        if sampled.error() < FEW_ROWS_MARGIN * self._model.scheme(first_key).rounding_error:
            return None
        first, second = self._pair(first_key), self._pair(second_key)
        schemes = map(self._model.scheme, (first_key, second_key))
        limit = MATRIX_MARGIN * max(map(rounding_error_of, (first.model, second.model), schemes))
        channels, inputs, heads = len(first.model), second.model.shape[1], self.checkpoint.size("num_attention_heads")
        attention = leaf_of(first_key) == "v_proj" and 0 < heads <= inputs and inputs % heads == 0
        width = inputs // heads if attention else channels
        if inputs % channels or channels % width:
            return None

        def explained(change: _Change) -> int:
            """How many of the two it brings within the limit. It must also do much for them, as noise would not."""
            pairs = (first, change.of_first), (second, change.of_second)
            errors = [MatrixPair(pair.model, apply(pair.reference)).error() for pair, apply in pairs]
            return sum(
                after < min(limit, CLEAR_IMPROVEMENT * before) for after, before in zip(errors, unchanged, strict=True)
            )

        unchanged = first.error(), second.error()
        if any(error < FEW_ROWS_MARGIN * limit / MATRIX_MARGIN for error in unchanged):
            return None  # one of them is as it was, so any change of the other is a fault
        by_rows = first.gains(1).nan_to_num(1, 1, 1)
        # Rounding keeps a row's size, and may lose most of a small column. So rows are believed where columns allow.
        inverse = _Change(by_rows, width).of_second(torch.ones_like(second.model[:1]))[0]
        leeway = self._gain_noise(second_key, second.reference, inverse) + FACTOR_AGREEMENT * inverse.abs()
        allowed = by_rows.all() and not ((second.gains(0) - inverse).abs() > leeway).any()
        mixings = list(_factors(first, second, width, bool(allowed)))
        if attention:
            joint, *alone = _rotations(first, second, width)
            mixings += [joint] if explained(_Change(joint, width)) == 2 else alone
        best = max((_Change(mixing, width) for mixing in mixings), key=explained, default=None)
        return best if best is not None and explained(best) else None


def _factors(first: MatrixPair, second: MatrixPair, width: int, rows_allowed: bool) -> Iterator[Tensor]:
    """The likeliest first."""
    by_rows = first.gains(1)
    by_columns = 1 / second.gains(0).view(len(by_rows) // width, -1, width).nanmean(1).flatten()
    # A channel that is dead in one takes the other's factor.
    by_rows, by_columns = (
        by_rows.where(by_rows.isfinite(), by_columns).nan_to_num(1, 1, 1),
        by_columns.where(by_columns.isfinite(), by_rows).nan_to_num(1, 1, 1),
    )
    ratios = by_rows / by_columns
    if ((ratios - 1).abs() < FACTOR_AGREEMENT).all() and by_rows.all():
        yield (by_rows + by_columns) / 2
    elif rows_allowed:
        yield by_rows
    # One of the two may have a fault besides. A wrong scale never changes neighbouring columns differently.
    elif (by_columns > 0).all() and by_columns.log().diff().abs().mean() > LEAST_FACTOR:
        steady = (by_rows > 0).all() and (ratios / ratios.median() - 1).abs().median() < FACTOR_AGREEMENT
        # A gain could lie in either. AWQ centres its factors on 1.
        candidates = [by_columns, by_rows] if steady else [by_columns]
        yield from sorted(candidates, key=lambda factors: (factors.max() * factors.min()).log().abs())


def _rotations(first: MatrixPair, second: MatrixPair, width: int) -> Iterator[Tensor]:
    """One for all heads: fitted to both matrices, then to each alone in case the other is damaged."""
    covariances = []
    for pair in (MatrixPair(first.model.T, first.reference.T), second):
        model, reference = (side.reshape(-1, width) / side.norm() for side in pair)
        covariances.append(reference.T @ model)
    yield from map(nearest_rotation, (torch.stack(covariances).sum(0), *covariances[::-1]))
