"""How a matrix is rounded on its way into an engine: by the sender, and then to suit a kernel."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from workbench.checkpoint.catalog import Key
from workbench.engines.held import Digest
from workbench.fixes.rewriting import GlobalScales
from workbench.formats import MXFP8_INPUTS, SCHEMES
from workbench.formats.quantize import convert
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight, as_blocks, from_blocks
from workbench.intent.weights import Weights

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}
_NUDGES = (1 - 2**-20, 1 + 2**-20)  # past what another order of float32 operations gives


def held_scheme(served: Weights, key: Key, digest: Digest) -> Scheme | None:
    """The scheme that a digest was taken of. None where the engine has quantized it in a way that is not followed."""
    stored = served.scheme(key)
    if not digest.granularity:
        return None if served.slots[key].module.packing else stored
    if stored.format.quantized:
        alike = stored.format.bits == digest.bits and digest.group in (0, stored.block[1])
        return stored if alike and served.readable(key) else None
    at_load = MXFP8_INPUTS if digest.group else SCHEMES[digest.granularity]
    return at_load if at_load.format.bits == digest.bits else None


def can_be_rounded(given: Weights, served: Weights, key: Key) -> bool:
    """Unquantized weights do not say how they would be rotated, and a global scale needs all of a fused module."""
    if given.slots[key].module.packing:
        return given.readable(key) and given.reader.scale_fits(given.slots[key])
    if served.rotations(key) and not given.scheme(key).format.quantized:
        return False
    return not served.scheme(key).has_global_scale or all(part in given.slots for part in served.reader.fused_with(key))


class Sent:
    """The given weights as they are quantized for the served checkpoint."""

    def __init__(self, given: Weights, served: Weights) -> None:
        self._given, self._served = given, served
        self._global_scales = GlobalScales(served, {key: partial(given.stored, key) for key in given.slots})

    def quantized(self, key: Key, weight: Weight, scheme: Scheme) -> Weight:
        if weight.scale is not None or not scheme.storage:
            return convert(weight, scheme)
        quantized = convert(weight, scheme, *(make() for make in self._global_scales.makers([key], scheme)))
        stored = self._served.checkpoint.tensors.get(self._served.slots[key].module.scale or "")
        return _with_scales_in(quantized, _NARROW.get(stored.dtype) if stored else None)

    def tie_error(self, key: Key, scheme: Scheme) -> float:
        """How far apart two quantizers may put a matrix that differ only in how ties fall."""
        values = (weight := self._given.stored(key)).values()
        quantized = self.quantized(key, weight, scheme)
        assert quantized.scale is not None
        if quantized.global_scale is not None:
            low, high = (convert(weight, scheme, quantized.global_scale * nudge).values() for nudge in _NUDGES)
        else:
            ratios = from_blocks(as_blocks(values, quantized.block) / quantized.scale[:, None, :, None], values.shape)
            low, high = (replace(quantized, data=scheme.format.encode(ratios * nudge)).values() for nudge in _NUDGES)
        return ((high - low).norm() / values.norm()).item()


def with_kernel_scales(weight: Weight, digest: Digest) -> Iterator[Weight]:
    """Some kernels hold scales in 16 bits, or make the smallest zero."""
    yield _with_scales_in(weight, getattr(torch, digest.scale_dtype) if digest.scale_dtype else None)
    if digest.flushed and weight.scale is not None and weight.global_scale is not None:
        # A rank first doubles its scales as often as they allow, which saves some of the subnormal ones.
        for least in (2**-6, 2**-7, 2**-8):
            if not (small := weight.scale < 0.99 * least * weight.global_scale).any():
                return
            yield replace(weight, scale=weight.scale.masked_fill(small, 0))


def _with_scales_in(weight: Weight, dtype: torch.dtype | None) -> Weight:
    return weight if weight.scale is None or dtype is None else replace(weight, scale=weight.scale.to(dtype).float())
