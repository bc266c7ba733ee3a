"""SpinQuant's and QuaRot's first rotation: norms are folded into the next matrices, and the hidden state is rotated."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, FINAL_NORM, HEAD, Key
from workbench.intent.reader import Rows
from workbench.measure.metrics import relative_error
from workbench.measure.weights.equivalence.transform import MatrixPair, Transform, sliced
from workbench.measure.weights.equivalence.wiring import is_hidden_norm, norm_before, writes_hidden
from workbench.thresholds import LEAST_ROTATED_LENGTH, ROTATION_TOLERANCE, UNRELATED_ERROR

_HEAD_SHARE = 1e-3


class _Rotation(NamedTuple):
    matrix: Tensor  # [H, H]
    centred: bool  # llm-compressor first takes the mean out of each row of the embedding


class ResidualRotation(Transform):
    description = "a rotation of the hidden state (as by SpinQuant or QuaRot)"

    def changes(self, key: Key) -> bool:
        rotation = self._once(EMBEDDING, self._fit)
        if rotation is None:
            return False
        if writes_hidden(key):
            return self.slots[key].shape[:1] == rotation.matrix.shape[:1]
        return key == EMBEDDING or is_hidden_norm(norm_before(self.source, key) or key)

    def _changed(self, key: Key, rows: Rows) -> Tensor:
        rotation = self._once(EMBEDDING, self._fit)
        assert rotation is not None
        if writes_hidden(key):
            return sliced(rotation.matrix.T @ self._values(key), rows)
        values = self._values(key, rows)
        if key == EMBEDDING:
            return (_centred(values) if rotation.centred else values) @ rotation.matrix
        if norm := norm_before(self.source, key):
            return (values * (self._values(norm) + self._norm_offset)) @ rotation.matrix
        return torch.full_like(values, 1 - self._norm_offset)

    def _fit(self) -> _Rotation | None:
        """A rotated embedding has other rows of the same lengths."""
        if not self._readable(EMBEDDING) or len(self.slots[EMBEDDING].shape) != 2:
            return None
        model, reference = self._pair(EMBEDDING, 256)
        ratios = (model.norm(dim=1) / reference.norm(dim=1)).nanmedian()
        unrelated = relative_error(model, reference).nanmedian() > UNRELATED_ERROR
        if not (unrelated and LEAST_ROTATED_LENGTH < ratios < 1 + ROTATION_TOLERANCE):
            return None
        count = 3 * reference.shape[1]
        model, reference = self._pair(EMBEDDING, count)
        head = torch.tensor(0.0)
        if self._readable(HEAD) and FINAL_NORM in self.slots:  # settles the directions that the embedding leaves open
            own, wanted = self._pair(HEAD, count)
            head = _HEAD_SHARE * _covariance(MatrixPair(own, wanted * (self._values(FINAL_NORM) + self._norm_offset)))
        fits = []
        for centred in (False, True):
            rows = _centred(reference) if centred else reference
            matrix = nearest_rotation(_covariance(MatrixPair(model, rows)) + head)
            fits.append((relative_error(model, rows @ matrix).nanmedian().item(), _Rotation(matrix, centred)))
        error, rotation = min(fits, key=lambda fit: fit[0])
        return rotation if error < ROTATION_TOLERANCE else None


def nearest_rotation(covariance: Tensor) -> Tensor:
    """The orthogonal R that best gives model ≈ reference @ R, from referenceᵀ @ model."""
    left, _, right = torch.linalg.svd(covariance.nan_to_num(0, 0, 0).double())
    return (left @ right).float()


def _covariance(pair: MatrixPair) -> Tensor:
    """With every row at length 1, so that no damaged one outweighs the rest."""
    model, reference = ((side / side.norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0) for side in pair)
    return reference.T @ model


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(1, keepdim=True)
