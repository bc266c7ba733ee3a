"""Checksums that tell one set of weights from another. They guard against mix-ups, not against forgery."""

import hashlib
from collections.abc import Iterable

import numpy as np

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Stored

_WORDS = 64  # summed before hashing, which is several times faster than hashing them all
_ODD = np.arange(1, 2 * _WORDS, 2, dtype="<u8")  # weights, so that the order of words counts


def layer_digest(checkpoint: Checkpoint, layer: int | None) -> str:
    """Empty if any of its tensors is only made on demand."""
    names = checkpoint.layer_tensors.get(layer, ())
    return digest_of(checkpoint, names) if all(isinstance(checkpoint.tensors[name], Stored) for name in names) else ""


def digest_of(checkpoint: Checkpoint, names: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for name in sorted(names):
        tensor = checkpoint.tensors[name]
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode(errors="replace"))
        for chunk in tensor.chunks():
            whole = len(chunk) - len(chunk) % (8 * _WORDS)
            digest.update((np.frombuffer(chunk[:whole], "<u8").reshape(-1, _WORDS) @ _ODD).tobytes())
            digest.update(chunk[whole:])
    return digest.hexdigest()


def joined(digests: Iterable[str]) -> str:
    parts = list(digests)
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32] if all(parts) else ""
