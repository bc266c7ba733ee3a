"""Holds a live engine's digests against the weights that it should have."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, HEAD, Key
from workbench.engines.held import EVERY_LAYER, Digest, HeldWeights
from workbench.engines.worker.sketches import sketch
from workbench.formats import format_of
from workbench.formats.quantize import convert
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.thresholds import (
    ALIKE,
    EXACT,
    EXACT_SHARE,
    MOST_TIES,
    NEAR,
    OTHER_4_BIT_QUANTIZER,
    OTHER_QUANTIZER,
    ROUNDED_AGAIN,
    TIE_MARGIN,
    UNSCALED_GAIN,
    UNSCALED_REST,
)
from workbench.weight_sync.rounding import Sent, can_be_rounded, held_scheme, with_kernel_scales

UNFOLLOWED, TIED = "unfollowed", "tied"


class Pair(NamedTuple):
    key: Key
    digest: Digest
    expected: Tensor  # the sketch
    error: float
    rounded_here: bool  # it was given in BF16, so the sender's quantizer may differ from ours
    merged: bool  # its scale is another part's


class Expected(NamedTuple):
    sketches: Tensor  # one for each form that a sound engine may hold
    plain: bool  # it was given unquantized


class Verification:
    def __init__(
        self, served: Weights, held: HeldWeights, knows_loader: bool, ahead: bool = False, layers: range = EVERY_LAYER
    ) -> None:
        """`knows_loader` says whether all that loading does to this model's tensors is undone in the digests.

        `ahead` of an update, `held` gives only the layout, and `after` gives the check. Only
        `layers`, and what is outside all layers, are judged.
        """
        self.served, self.held, self.knows_loader, self.ahead = served, held, knows_loader, ahead
        self.layers = layers
        self.expected: dict[Key, dict[tuple[object, ...], Expected]] = {}  # by the digest's layout
        self.pairs: list[Pair] = []
        self.unmatched: set[Key] = set()  # given, with nothing in the engine to hold it against
        self.tied: set[Key] = set()  # off by no more than another quantizer's ties would be
        self.first_rows: dict[Key, Tensor] = {}  # of the embedding and the head, as they were given
        self.by_key: dict[Key, list[Digest]] = defaultdict(list)
        for digest in self.held.digests:
            key = next((key for key in digest.keys if key in self.served.slots), None)
            if key and held_scheme(self.served, key, digest):
                self.by_key[key].append(digest)
        self._holds_head = any(HEAD in digest.keys for digest in held.digests)
        self.scale_users = Counter((key.layer, key.expert, digests[0].scale) for key, digests in self.by_key.items())

    def add(self, given: Weights, only: Collection[Key] | None = None) -> None:
        found, sent, first = [], Sent(given, self.served), len(self.pairs)
        if self.held.recognise:
            self.by_key |= self.held.recognise(given, self.served)
        for key in filter(self._covers, given.slots if only is None else only):
            slot = given.slots[key]
            if key in (EMBEDDING, HEAD) and not self._holds_head and given.readable(key):
                self.first_rows[key] = given.stored(key, (0, min(slot.shape[0], 256))).bf16().cpu()
            if not (
                key in self.by_key and format_of(slot.module).supported and can_be_rounded(given, self.served, key)
            ):
                self.unmatched.add(key)
                continue
            weight, digests = given.stored(key), self.by_key[key]
            forms = list(self._forms(key, weight, digests[0], self._shared_scale(key, given), sent))
            self.expected[key] = {}
            for layout, digest in {digest.layout: digest for digest in digests}.items():
                if slices := [one for form in forms if (one := digest.slice_of(form)) is not None]:
                    self.expected[key][layout] = Expected(torch.stack(list(map(sketch, slices))), weight.scale is None)
            found.append(key)
        if not self.ahead:
            self._pair(found)  # after the loop, so that a GPU is not waited for in it
            self.tied.update(pair.key for pair in self.pairs[first:] if self._is_tied(pair, sent))

    def _covers(self, key: Key) -> bool:
        return key.layer is None or key.layer in self.layers

    def _is_tied(self, pair: Pair, sent: Sent | None) -> bool:
        """Under a global scale, and at load, another quantizer agrees with ours on all but a few matrices."""
        if not (pair.rounded_here and EXACT < pair.error < NEAR):
            return False
        scheme = self._scheme(pair.key, pair.digest)
        at_load = not self.served.scheme(pair.key).format.quantized and not scheme.power_of_two
        if not (scheme.has_global_scale or at_load):
            return False
        if sent is None:  # the weights have passed, so their own ties cannot be counted
            return scheme.has_global_scale or pair.error <= MOST_TIES
        return pair.error <= TIE_MARGIN * sent.tie_error(pair.key, scheme)

    def after(self, held: HeldWeights) -> "Verification":
        """What was added, against the engine as it is now."""
        check = Verification(self.served, held, self.knows_loader, layers=self.layers)
        check.expected, check.unmatched = self.expected, self.unmatched | (self.expected.keys() - check.by_key.keys())
        check.first_rows = self.first_rows
        check._pair(self.expected)
        check.tied = {pair.key for pair in check.pairs if check._is_tied(pair, None)}
        return check

    def _pair(self, keys: Iterable[Key]) -> None:
        for key, digest in [(one, held) for one in keys for held in self.by_key.get(one, ())]:
            if not (expected := self.expected[key].get(digest.layout)):
                self.unmatched.add(key)
                continue
            sketches = expected.sketches.cpu()
            errors = (sketches - digest.sketch).norm(dim=1) / sketches.norm(dim=1).clamp(min=1e-30)
            best = int(errors.nan_to_num(math.inf).argmin())
            rounded_here = expected.plain and bool(digest.granularity)
            merged = digest.scale is not None and len(sketches) > 1
            self.pairs.append(Pair(key, digest, sketches[best], errors[best].item(), rounded_here, merged))

    def _scheme(self, key: Key, digest: Digest) -> Scheme:
        scheme = held_scheme(self.served, key, digest)
        assert scheme is not None
        return scheme

    def _shared_scale(self, key: Key, given: Weights) -> float:
        """The one scale that the engine keeps for all parts of this weight's fused module, or 0."""
        digest = self.by_key[key][0]
        if digest.scale is None or self._scheme(key, digest).granularity != "tensor":
            return 0
        if not self.ahead and not digest.scale_dtype:
            return digest.scale if self.scale_users[key.layer, key.expert, digest.scale] > 1 else 0
        parts = [part for part in self.served.reader.fused_with(key) if part in given.slots]
        scales = (convert(given.stored(part), self._scheme(key, digest)).scale for part in parts)
        return max((scale.max().item() for scale in scales if scale is not None), default=0)

    def _forms(self, key: Key, weight: Weight, digest: Digest, shared_scale: float, sent: Sent) -> Iterator[Tensor]:
        """The values that a sound engine may hold for this weight."""
        if not digest.granularity or weight.data.ndim != 2:
            yield weight.values() if weight.scale is not None else weight.data
            if weight.scale is not None or weight.data.dtype != torch.bfloat16:
                yield weight.bf16()
            return
        quantized = sent.quantized(key, weight, self._scheme(key, digest))
        for form in self._rounded_again(weight, quantized, self._scheme(key, digest), digest, shared_scale):
            yield from (held.values() for held in with_kernel_scales(form, digest))

    @staticmethod
    def _rounded_again(
        weight: Weight, quantized: Weight, scheme: Scheme, digest: Digest, shared_scale: float
    ) -> Iterator[Weight]:
        """As it is, and as the step after loading may quantize it again."""
        yield quantized
        assert quantized.scale is not None
        if digest.granularity == "block" and digest.requantized:
            yield replace(quantized, scheme=replace(scheme, requantized=True)).served()
        elif shared_scale and shared_scale > 1.0001 * quantized.scale.max():
            shared = quantized.scale.new_full((1, 1), shared_scale)
            yield replace(quantized, shared_scale=shared).served()
            # Engines round by way of float16, which decides the ties. A GPU also rounds the scale to float16.
            halved = replace(quantized, scale=quantized.scale.half().float())
            for values in (weight.values(), quantized.values().half().float(), halved.values().half().float()):
                yield Weight(scheme.format.encode(values / shared), shared, quantized.block, scheme)

    def tolerance(self, bits: int = 8) -> float:
        """For matrices that were quantized here. It is exact if nearly all linears or nearly all experts are."""
        by_kind = defaultdict(list)
        for pair in self.pairs:
            if pair.rounded_here and pair.digest.bits == bits and not pair.merged and math.isfinite(pair.error):
                by_kind["linear" if pair.key.expert is None else "expert"].append(pair.error)
        groups = by_kind.values()
        if not groups or any(sum(error <= EXACT for error in errors) >= EXACT_SHARE * len(errors) for errors in groups):
            return EXACT
        most = OTHER_QUANTIZER if bits == 8 else OTHER_4_BIT_QUANTIZER
        return min(max(4 * min(map(median, groups)), ROUNDED_AGAIN / 2), most)

    def faults(self) -> dict[str, dict[Key, float]]:
        """By kind, each matrix's relative error. A difference that the loader may have made is of kind `UNFOLLOWED`."""
        tolerances, alike = {bits: self.tolerance(bits) for bits in (4, 8)}, defaultdict(list)
        for pair in self.pairs:
            alike[pair.key.layer, pair.digest.shape, pair.digest.rank].append(pair)
        faults: dict[Key, tuple[str, float]] = {}
        followed: set[tuple[str, str]] = set()  # parts that some layer shows to be held as they are stored
        for pair in self.pairs:
            kind, tolerance = "", tolerances[pair.digest.bits]
            if not pair.error <= max(tolerance if pair.rounded_here else EXACT, ROUNDED_AGAIN * pair.merged):
                kind = _kind(pair, alike[pair.key.layer, pair.digest.shape, pair.digest.rank])
                faults.setdefault(pair.key, (TIED if kind == "stale" and pair.key in self.tied else kind, pair.error))
            # A vector of nearly equal values is much the same in any order, and so shows nothing.
            if not kind or (kind == "stale" and pair.error < NEAR and len(pair.digest.shape) == 2):
                followed.add((pair.key.tower, pair.key.part))
        kinds: dict[str, dict[Key, float]] = defaultdict(dict)
        for key, (kind, error) in faults.items():
            certain = self.knows_loader or kind == "non-finite" or (key.tower, key.part) in followed
            kinds[kind if certain else UNFOLLOWED][key] = error
        return kinds

    @property
    def ties_another_head(self) -> bool:
        """Whether the engine takes the embedding for its head, and the head that was given is not that."""
        elsewhere = self.held.silent_ranks and HEAD in self.served.slots  # another stage may hold it
        return len(self.first_rows) == 2 and not elsewhere and not torch.equal(*self.first_rows.values())

    def not_given(self) -> set[Key]:
        return set(filter(self._covers, self.by_key)) - {pair.key for pair in self.pairs} - self.unmatched

    def not_read(self) -> set[Key]:
        """Given or served, with no digest that fits. A head that the engine does not hold is tied."""
        served = {key for key in self.served.slots if key.tower == "text"} - self.by_key.keys()
        unread = filter(self._covers, (self.unmatched | served) - self._on_silent_ranks())
        return {key for key in unread if key.tower != "draft" and (key != HEAD or self._holds_head)}

    def _on_silent_ranks(self) -> set[Key]:
        """Other experts of a layer whose experts were read, and the other stages of a pipeline."""
        if not self.held.silent_ranks:
            return set()
        with_experts = {key.layer for key in self.by_key if key.expert is not None}
        absent = {key.layer for key in filter(self._covers, self.served.slots) if key.tower == "text"}
        absent -= {key.layer for key in self.by_key}
        return {
            key
            for key in self.served.slots.keys() - self.by_key.keys()
            if (key.expert is not None and key.layer in with_experts) or (absent and key.layer in (None, *absent))
        }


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
