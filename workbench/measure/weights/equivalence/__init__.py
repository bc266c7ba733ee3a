"""The reference, changed as the model's quantizer changed it, so that weights can still be compared one by one.

SmoothQuant, AWQ, SpinQuant and QuIP change weights and keep the function. Each transform here fits its own factors or
rotation to the model, and applies them to the reference in full. So one that the model has only in part is a fault.
"""

from collections.abc import Iterable
from typing import NamedTuple

from workbench.checkpoint.catalog import EMBEDDING, HEAD, Key
from workbench.checkpoint.model import Checkpoint
from workbench.intent.weights import Weights
from workbench.measure.weights.equivalence.inner import InnerTransform
from workbench.measure.weights.equivalence.online import OnlineRotations
from workbench.measure.weights.equivalence.rotation import ResidualRotation
from workbench.measure.weights.equivalence.smoothing import NormSmoothing
from workbench.measure.weights.equivalence.transform import Transform


class Reference(NamedTuple):
    original: Weights
    weights: Weights  # with any smoothing or rotation that the model has
    transforms: tuple[Transform, ...] = ()

    def is_defined(self, key: Key) -> bool:
        return all(transform.is_defined(key) for transform in self.transforms)

    def recognised(self, keys: Iterable[Key]) -> list[str]:
        """What was done to any of these weights on purpose, in words."""
        keys = [key for key in keys if key in self.original.slots]
        return [transform.description for transform in self.transforms if any(map(transform.changes, keys))]


def equivalent_reference(reference: Checkpoint, model: Weights) -> Reference:
    weights = original = Weights.of(reference)
    tied = reference.config.get("tie_word_embeddings", reference.text_config.get("tie_word_embeddings"))
    if tied is not False and EMBEDDING in original.slots:  # a quantizer may untie the head, and then change it
        original.slots.setdefault(HEAD, original.slots[EMBEDDING])
    transforms = []
    for kind in (ResidualRotation, NormSmoothing, OnlineRotations, InnerTransform):
        transforms.append(transform := kind(weights, model))
        weights = transform.applied()
    return Reference(original, weights, tuple(transforms))
