"""Holds a live engine's digests against the weights that it should have."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import HEAD, Key
from workbench.engines.held import Digest, HeldWeights
from workbench.engines.worker.sketches import sketch
from workbench.formats import SCHEMES, format_of
from workbench.formats.quantize import convert
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.thresholds import (
    ALIKE,
    EXACT,
    EXACT_SHARE,
    NEAR,
    OTHER_QUANTIZER,
    ROUNDED_AGAIN,
    UNSCALED_GAIN,
    UNSCALED_REST,
)

UNFOLLOWED = "unfollowed"


class Pair(NamedTuple):
    key: Key
    digest: Digest
    expected: Tensor  # the sketch
    error: float
    rounded_here: bool  # it was given in BF16, so the sender's quantizer may differ from ours
    merged: bool  # its scale is another part's


class Verification:
    def __init__(self, served: Weights, held: HeldWeights, knows_loader: bool) -> None:
        """`knows_loader` says whether all that loading does to this model's tensors is undone in the digests."""
        self.served, self.held, self.knows_loader = served, held, knows_loader
        self.pairs: list[Pair] = []
        self.unmatched: set[Key] = set()  # given, with nothing in the engine to hold it against
        self.by_key: dict[Key, list[Digest]] = defaultdict(list)
        for digest in self.held.digests:
            key = next((key for key in digest.keys if key in self.served.slots), None)
            if key and not self.served.slots[key].module.packing:  # kernels keep those in layouts of their own
                self.by_key[key].append(digest)
        self.scale_users = Counter((key.layer, key.expert, digests[0].scale) for key, digests in self.by_key.items())

    def add(self, given: Weights, only: Collection[Key] | None = None) -> None:
        found: list[tuple[Key, Digest, bool, Tensor]] = []
        for key in given.slots if only is None else only:
            slot = given.slots[key]
            if key not in self.by_key or slot.module.packing or not format_of(slot.module).supported:
                self.unmatched.add(key)
                continue
            weight, digests = given.stored(key), self.by_key[key]
            forms = list(self._forms(key, weight, digests[0]))
            for digest in digests:
                slices = [one for form in forms if (one := digest.slice_of(form)) is not None]
                if slices:
                    found.append((key, digest, weight.scale is None, torch.stack(list(map(sketch, slices)))))
                else:
                    self.unmatched.add(key)
        for key, digest, plain, sketches in found:  # after the loop, so that a GPU is not waited for in it
            sketches = sketches.cpu()
            errors = (sketches - digest.sketch).norm(dim=1) / sketches.norm(dim=1).clamp(min=1e-30)
            best = int(errors.nan_to_num(math.inf).argmin())
            merged = digest.scale is not None and len(sketches) > 1
            self.pairs.append(
                Pair(key, digest, sketches[best], errors[best].item(), plain and bool(digest.granularity), merged)
            )

    def _forms(self, key: Key, weight: Weight, digest: Digest) -> Iterator[Tensor]:
        """The values that a sound engine may hold for this weight."""
        if not digest.granularity or weight.data.ndim != 2:
            yield weight.values() if weight.scale is not None else weight.data
            if weight.scale is not None or weight.data.dtype != torch.bfloat16:
                yield weight.bf16()
            return
        stored = self.served.scheme(key)
        scheme = stored if stored.format.quantized else SCHEMES[digest.granularity]  # quantized at load
        quantized = convert(weight, scheme)
        yield quantized.values()
        assert quantized.scale is not None
        if digest.granularity == "block" and digest.requantized:
            yield replace(quantized, scheme=replace(scheme, requantized=True)).served().values()
        elif (
            digest.scale is not None
            and self.scale_users[key.layer, key.expert, digest.scale] > 1  # the parts of a fused module
            and digest.scale > 1.0001 * quantized.scale.max()
        ):
            shared = quantized.scale.new_full((1, 1), digest.scale)
            yield replace(quantized, shared_scale=shared).served().values()
            # Engines round by way of float16, which decides the ties. A GPU also rounds the scale to float16.
            halved = replace(quantized, scale=quantized.scale.half().float())
            for values in (weight.values(), quantized.values().half().float(), halved.values().half().float()):
                yield Weight(scheme.format.encode(values / shared), shared, quantized.block, scheme).values()

    def tolerance(self) -> float:
        """For matrices that were quantized here. It is exact if nearly all linears or nearly all experts are."""
        by_kind = defaultdict(list)
        for pair in self.pairs:
            if pair.rounded_here and not pair.merged and math.isfinite(pair.error):
                by_kind["linear" if pair.key.expert is None else "expert"].append(pair.error)
        groups = by_kind.values()
        if not groups or any(sum(error <= EXACT for error in errors) >= EXACT_SHARE * len(errors) for errors in groups):
            return EXACT
        return min(max(4 * min(map(median, groups)), ROUNDED_AGAIN / 2), OTHER_QUANTIZER)

    def faults(self) -> dict[str, dict[Key, float]]:
        """By kind, each matrix's relative error. A difference that the loader may have made is of kind `UNFOLLOWED`."""
        tolerance, alike = self.tolerance(), defaultdict(list)
        for pair in self.pairs:
            alike[pair.key.layer, pair.digest.shape, pair.digest.rank].append(pair)
        faults: dict[Key, tuple[str, float]] = {}
        followed: set[tuple[str, str]] = set()  # parts that some layer shows to be held as they are stored
        for pair in self.pairs:
            kind = ""
            if not pair.error <= max(tolerance if pair.rounded_here else EXACT, ROUNDED_AGAIN * pair.merged):
                kind = _kind(pair, alike[pair.key.layer, pair.digest.shape, pair.digest.rank])
                faults.setdefault(pair.key, (kind, pair.error))
            # A vector of nearly equal values is much the same in any order, and so shows nothing.
            if not kind or (kind == "stale" and pair.error < NEAR and len(pair.digest.shape) == 2):
                followed.add((pair.key.tower, pair.key.part))
        kinds: dict[str, dict[Key, float]] = defaultdict(dict)
        for key, (kind, error) in faults.items():
            certain = self.knows_loader or kind == "non-finite" or (key.tower, key.part) in followed
            kinds[kind if certain else UNFOLLOWED][key] = error
        return kinds

    def not_given(self) -> set[Key]:
        return self.by_key.keys() - {pair.key for pair in self.pairs} - self.unmatched

    def not_read(self) -> set[Key]:
        """Given or served, with no digest that fits. A head that the engine does not hold is tied."""
        served = {key for key in self.served.slots if key.tower == "text"} - self.by_key.keys()
        return {key for key in self.unmatched | served if key.tower != "draft" and (key != HEAD or key in self.by_key)}


def _kind(pair: Pair, siblings: list[Pair]) -> str:
    held, expected = pair.digest.sketch.double(), pair.expected.double()
    if not held.isfinite().all():
        return "non-finite"
    if not held.any():
        return "absent"
    candidates = torch.stack([expected, *(other.expected.double() for other in siblings)])
    cosines = torch.cosine_similarity(candidates, held, eps=0)
    if cosines[0] > ALIKE:
        gain = held @ expected / (expected @ expected)
        rest = (held / gain - expected).norm() / expected.norm()
        return "unscaled" if abs(gain - 1) > UNSCALED_GAIN and rest < UNSCALED_REST * pair.error else "stale"
    return "swapped" if cosines.nan_to_num().max() > ALIKE else "stale"
