"""Digests from checksums. Known weights are laid out as SGLang holds them, and a checksum that fits proves the values.

A checksum that fits nothing proves nothing, since a kernel may have rearranged the tensor.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, HEAD, Key
from workbench.checkpoint.names import FUSED_PARTS, locate
from workbench.engines.held import Digest, keys_of
from workbench.engines.worker.sketches import sketch
from workbench.errors import WorkbenchError
from workbench.formats.quantize import convert
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights

_FUSED = FUSED_PARTS | {"fused_qkv_a_proj_with_mqa": FUSED_PARTS["fused_qkv_a_proj"]}
_EXPERTS = {"w13_weight": ("gate", "up"), "w2_weight": ("down",)}
_VOCABULARY_STEP = 64  # it is padded with zeros to a multiple of this


class Rank(NamedTuple):
    number: int
    size: int
    attention_replicas: int
    expert_ranks: int
    checksums: Mapping[str, str]


class _Cut(NamedTuple):
    """How a parameter is shared out among ranks."""

    side: int
    ways: int


class _Slice(NamedTuple):
    key: Key
    side: int
    ways: int
    position: int

    def of(self, tensor: Tensor) -> Tensor:
        """A side with one scale is not cut."""
        if self.key in (EMBEDDING, HEAD) and (padding := -len(tensor) % _VOCABULARY_STEP):
            tensor = torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])])
        if self.side >= tensor.ndim or tensor.shape[self.side] % self.ways:
            return tensor
        return tensor.chunk(self.ways, self.side)[self.position]

    def digest(self, weight: Weight) -> Digest:
        values = weight.values()
        own, start = self.of(values), None
        if self.key in (EMBEDDING, HEAD) and self.side == 0:
            start = len(own) * self.position
            own = values[start : start + len(own)]
        granularity = "" if weight.scale is None else weight.scheme.granularity
        return Digest((self.key,), tuple(own.shape), sketch(own).cpu(), self.position, self.ways, start, granularity)


class _Known:
    """What an engine may hold for some weights: those given, those that it was started from, or a bare cast."""

    def __init__(self, given: Weights, served: Weights, quantized: bool) -> None:
        self._given, self._served, self._quantized = given, served, quantized
        self._made: dict[tuple[str, Key], Weight | None] = {}

    def find(self, checksum: str, slices: list[_Slice], scales: bool = False) -> list[Weight] | None:
        """The weights whose codes, or scales, have this checksum."""
        for source in ("given", "served", "cast") if self._quantized and not scales else ("given", "served"):
            weights = [weight for one in slices if (weight := self._weight(source, one.key))]
            if len(weights) == len(slices) and checksum in self._checksums(weights, slices, scales):
                return weights
        return None

    def _checksums(self, weights: list[Weight], slices: list[_Slice], scales: bool) -> Iterator[str]:
        wholes = (weight.scale if scales and weight.scale is not None else weight.data for weight in weights)
        tensors = [one.of(whole) for one, whole in zip(slices, wholes, strict=True)]
        if not self._quantized:
            for dtype in dict.fromkeys((torch.bfloat16, tensors[0].dtype, torch.float32)):
                yield _sha256(tensor.to(dtype) for tensor in tensors)
        elif scales or slices[0].key.expert is not None or weights[0].scheme.granularity == "block":
            yield _sha256(tensors)
        elif len({tensor.shape[1] for tensor in tensors}) == 1:  # such linears are held transposed
            yield _sha256([torch.cat([tensor.view(torch.uint8) for tensor in tensors]).T])

    def _weight(self, source: str, key: Key) -> Weight | None:
        if (source, key) not in self._made:
            self._made[source, key] = self._make(source, key)
        return self._made[source, key]

    def _make(self, source: str, key: Key) -> Weight | None:
        weights, scheme = self._served if source == "served" else self._given, self._served.scheme(key)
        if not weights.readable(key) or scheme.storage or (self._quantized and not scheme.format.quantized):
            return None
        try:
            weight = weights.stored(key)
        except WorkbenchError:
            if source != "served":
                raise
            return None  # of a hub's model only the headers were fetched
        if not self._quantized:
            return weight.dequantized()
        quantized = convert(weight, scheme)
        if source != "cast":
            return quantized
        return replace(quantized, data=weight.data.to(quantized.data.dtype)) if weight.scale is None else None


class Checksums:
    def __init__(self, ranks: list[Rank], with_experts: bool) -> None:
        self._ranks, self._with_experts = ranks, with_experts
        self._names = list(dict.fromkeys(name for rank in ranks for name in rank.checksums))
        self._cuts: dict[str, _Cut] = {}  # by a parameter's name within its layer, once one has fitted
        self._parts = {name: list(map(keys_of, _part_names(name))) for name in self._names if not _is_experts(name)}
        self.placeholders = [_unknown(*keys) for parts in self._parts.values() for keys in parts]

    def recognise(self, given: Weights, served: Weights) -> dict[Key, list[Digest]]:
        """For each of the given weights, a digest from every rank that holds some of it."""
        found: dict[Key, list[Digest]] = defaultdict(list)
        layers = {key.layer for key in given.slots}
        for name in (name for name in self._names if locate(name, 0)[0].layer in layers):
            scale = next((one for one in (f"{name}_scale_inv", f"{name}_scale") if one in self._ranks[0].checksums), "")
            known = _Known(given, served, quantized=bool(scale))
            for rank in self._ranks:
                keys = self._keys(name, rank, served)
                whole = keys and all(key in given.slots and key in served.slots for key in keys)
                digests = self._digests(name, scale, rank, keys, known, served) if whole else None
                for key, digest in zip(keys, digests or map(_unknown, keys), strict=True):
                    if key in given.slots and key in served.slots:
                        found[key].append(digest)
        return dict(found)

    def _keys(self, name: str, rank: Rank, served: Weights) -> list[Key]:
        """Those within a parameter, in their order."""
        if not _is_experts(name):
            return [next((key for key in keys if key in served.slots), keys[0]) for keys in self._parts[name]]
        place, parts = locate(name, 0)[0], _EXPERTS[name.rpartition(".")[2]]
        each = (served.checkpoint.expert_count or 0) // rank.expert_ranks
        first = rank.number // (rank.size // rank.expert_ranks) * each
        keys = [Key(place.layer, part, number, place.tower) for number in range(first, first + each) for part in parts]
        shared = [f"{name.rpartition('.experts.')[0]}.shared_experts.{part}_proj.weight" for part in ("down", *parts)]
        if shared[0] not in self._parts:  # it may be held as one more expert
            keys += [key for part in shared[1:] for key in keys_of(part) if key in served.slots]
        return keys if self._with_experts else []

    def _digests(
        self, name: str, scale: str, rank: Rank, keys: list[Key], known: _Known, served: Weights
    ) -> list[Digest] | None:
        part = locate(name, 0)[0].part
        for cut in dict.fromkeys([*filter(None, [self._cuts.get(part)]), *_cuts(name, rank)]):
            slices = [_slice(key, cut, rank, served) for key in keys]
            if not (weights := known.find(rank.checksums.get(name, ""), slices)):
                continue
            self._cuts[part] = cut
            if scale:
                if not (scaled := known.find(rank.checksums.get(scale, ""), slices, scales=True)):
                    return None
                weights = [_with_scale(weight, other) for weight, other in zip(weights, scaled, strict=True)]
            return [one.digest(weight) for one, weight in zip(slices, weights, strict=True)]
        return None


def _is_experts(name: str) -> bool:
    return name.rpartition(".")[2] in _EXPERTS


def _part_names(name: str) -> list[str]:
    parent, _, module = name.rpartition(".")[0].rpartition(".")
    return [f"{parent}.{part}.{name.rpartition('.')[2]}" for part in _FUSED.get(module, ())] or [name]


def _cuts(name: str, rank: Rank) -> list[_Cut]:
    if _is_experts(name):
        return [_Cut(int(name.endswith("w2_weight")), rank.size // rank.expert_ranks)]
    several = [ways for ways in (rank.size, rank.size // rank.attention_replicas) if ways > 1]
    return [*(_Cut(side, ways) for ways in several for side in (0, 1)), _Cut(0, 1)]


def _slice(key: Key, cut: _Cut, rank: Rank, served: Weights) -> _Slice:
    ways = cut.ways
    if ".k_proj." in key.part or ".v_proj." in key.part:  # ranks share a head where there are too few
        ways = min(ways, served.checkpoint.size("num_key_value_heads") or ways)
    return _Slice(key, cut.side, ways, rank.number % cut.ways * ways // cut.ways)


def _with_scale(weight: Weight, other: Weight) -> Weight:
    assert other.scale is not None
    return replace(weight, scale=other.scale.to(weight.data.device), block=other.block)


def _unknown(*keys: Key) -> Digest:
    """It fits no matrix or vector."""
    return Digest(keys, (-1,), torch.empty(0))


def _sha256(tensors: Iterable[Tensor]) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.contiguous().flatten().view(torch.uint8).cpu().numpy().data)
    return total.hexdigest()
