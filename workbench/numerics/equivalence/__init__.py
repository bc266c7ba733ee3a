"""The reference, changed as the model's quantizer changed it, so that weights can still be compared one by one.

SmoothQuant, AWQ, SpinQuant and QuIP change weights and keep the function. Each transform here fits its own factors or
rotation to the model, and applies them to the reference in full. So one that the model has only in part is a fault.
"""

from workbench.checkpoint.catalog import EMBEDDING, HEAD
from workbench.checkpoint.model import Checkpoint
from workbench.intent.weights import Weights
from workbench.numerics.equivalence.inner import InnerTransform
from workbench.numerics.equivalence.online import OnlineRotations
from workbench.numerics.equivalence.rotation import ResidualRotation
from workbench.numerics.equivalence.smoothing import NormSmoothing
from workbench.numerics.equivalence.transform import Transform


def equivalent_reference(reference: Checkpoint, model: Weights) -> Transform:
    original = Weights(reference)
    tied = reference.config.get("tie_word_embeddings", reference.text_config.get("tie_word_embeddings"))
    if tied is not False and EMBEDDING in original.slots:  # a quantizer may untie the head, and then change it
        original.slots.setdefault(HEAD, original.slots[EMBEDDING])
    return InnerTransform(OnlineRotations(NormSmoothing(ResidualRotation(original, model), model), model), model)
