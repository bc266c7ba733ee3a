"""Served models that rounding a trainer's weights cannot give."""

import re
from itertools import islice

from workbench.checkpoint.catalog import EMBEDDING, Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.errors import WorkbenchError
from workbench.formats import unsupported_name
from workbench.intent.transforms import transform_groups
from workbench.intent.weights import Weights
from workbench.measure.weights.equivalence.rotation import ResidualRotation
from workbench.measure.weights.equivalence.wiring import norm_before
from workbench.thresholds import CLEAR_IMPROVEMENT

_RECIPE = "recipe.yaml"  # llm-compressor's. A config does not tell of smoothing
_SMOOTHING = re.compile(rb"^\s*((?:SmoothQuant|AWQ|LogarithmicEqualization)Modifier):", re.MULTILINE)
_ROTATED = "A trainer's weights are not rotated, so an update cannot keep that."
_SMOOTHED = (
    "The factors were fitted to calibration data, and a trainer's weights lack them. An update would undo them, and "
    "leave any static input scales wrong."
)
_MATRICES, _ROWS = 4, 256  # that are read for signs of smoothing


def _refusal(served: Checkpoint, what: str, why: str) -> WorkbenchError:
    return WorkbenchError(
        f"{served.name} cannot be made from a trainer's weights: {what}. {why} Serve a checkpoint that is only "
        "rounded, such as `quantize` writes."
    )


def require_known_format(served: Weights, modules: list[Module]) -> None:
    if module := next((one for one in modules if not served.intent.stored_format(one).supported), None):
        name = unsupported_name(module.dtype, served.intent.quantized_scheme(module).format_name)
        raise _refusal(served.checkpoint, f"`{module.name}` is stored as {name}", "That format is not supported.")


def require_no_declared_transform(served: Checkpoint) -> None:
    if transform_groups(served):
        raise _refusal(served, "its config has a `transform_config`, so its weights are rotated", _ROTATED)
    if download := served.hub_files.get(_RECIPE):
        download()
    if found := _SMOOTHING.search(served.read_file(_RECIPE) or b""):
        raise _refusal(served, f"its {_RECIPE} has `{found[1].decode()}`, so it is smoothed", _SMOOTHED)


def require_no_transform(served: Weights, trained: Weights) -> None:
    """By the values of a few tensors, for the producers that declare nothing."""
    if EMBEDDING in trained.slots and ResidualRotation(trained, served).changes(EMBEDDING):
        raise _refusal(served.checkpoint, "its embedding is the trainer's, rotated", _ROTATED)
    keys = (key for key in trained.slots if key in served.slots and served.scheme(key).format.quantized)
    readers = {norm: key for key in keys if (norm := norm_before(trained, key)) and norm in served.slots}
    for norm, key in islice(readers.items(), _MATRICES):
        if served.readable(key) and _is_smoothed(served, trained, key, norm):
            names = f"`{served.slots[norm].label}` to `{served.slots[key].label}`"
            raise _refusal(served.checkpoint, f"factors were moved from {names}, as by SmoothQuant or AWQ", _SMOOTHED)


def _is_smoothed(served: Weights, trained: Weights, key: Key, norm: Key) -> bool:
    """Whether the matrix makes up for what the norm has lost. Training moves the two with no such tie."""
    offset, rows = int(trained.checkpoint.has_zero_centred_norms), (0, min(_ROWS, served.slots[key].shape[0]))
    factors = (trained.stored(norm).values() + offset) / (served.stored(norm).values() + offset)
    held, own = served.stored(key, rows).values(), trained.stored(key, rows).values()
    return bool((held - own * factors.nan_to_num(1, 1, 1)).norm() < CLEAR_IMPROVEMENT * (held - own).norm())
