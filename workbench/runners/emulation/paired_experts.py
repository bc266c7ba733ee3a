"""One layer's routed experts in the model and in the reference, on the reference's input and routing."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Protocol

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats.kv_cache import KvCache
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.runners.emulation.experts import ExpertBatch, ExpertGroup, TokenExpertPairs, project, stream_experts
from workbench.runners.emulation.layer import Layer
from workbench.runners.emulation.peaks import PeakMeter
from workbench.runners.runner import Tensors, Tick
from workbench.runners.runtime import Runtime

FEWEST_ROWS = 4  # tokens that every expert is tried on, chosen by the router or not


class WeightPair(Protocol):
    @property
    def model(self) -> Weights: ...

    @property
    def reference(self) -> Weights: ...

    @property
    def original(self) -> Weights: ...

    def same(self, key: Key) -> bool: ...

    def read(self, key: Key) -> list[Weight]: ...


class Meters(Protocol):
    """Is shown what is too large to yield, while that is in memory. Several threads show the experts'."""

    peaks: PeakMeter

    def weight(self, key: Key, weight: Weight, reference: Weight) -> None: ...

    def inputs(self, keys: list[Key], x: Tensor) -> None: ...

    def cached(self, cache: KvCache, x: Tensor, kind: str) -> Tensor: ...

    def expert_weights(self, keys: Sequence[Key], values: Tensor, reference: Tensor, scheme: Scheme) -> None: ...

    def expert_rows(self, name: str, pairs: TokenExpertPairs, first: int, got: Tensor, wanted: Tensor) -> None: ...


class PairedExperts:
    def __init__(
        self,
        weights: WeightPair,
        layer: int,
        routing: tuple[Tensor, ...],
        model: Layer,
        reference: Layer,
        meters: Meters,
        tokens: Tensor | None = None,
        recalled: Tensors | None = None,
    ) -> None:
        """With `tokens`, the model's experts are replayed on those alone, and on a few rows of each expert.

        `recalled` is what `reference_tensors` gave in an earlier run, and stands in for the reference's products.
        """
        self._weights, self._layer, self._meters, self._recalled = weights, layer, meters, recalled
        x, topk_ids, topk_weights = routing
        pairs = TokenExpertPairs.routed(topk_ids, topk_weights, model.expert_count, at_least=FEWEST_ROWS)
        tried = torch.isin(pairs.token, tokens) if tokens is not None else torch.ones_like(pairs.counted)
        self._tried = (tried | (pairs.rank < FEWEST_ROWS)).nonzero()[:, 0]  # among the reference's rows
        self._reference = ExpertBatch(x, pairs, reference.function, sums=not recalled)
        self._wanted: dict[tuple[str, int], Tensor] | None = None if tokens is None or recalled else {}
        self.replayed = ExpertBatch(x, pairs.subset(self._tried), model.function)
        # On a few rows of each expert: quantized weights with exact activations, and `down` on the reference's input.
        self._few = (self.replayed.pairs.rank < FEWEST_ROWS).nonzero()[:, 0]  # among the replayed rows
        few = self.replayed.pairs.subset(self._few)
        self._weights_only = ExpertBatch(x, few, model.function, round_inputs=False, sums=False)
        self._down_alone = ExpertBatch(x, few, model.function, sums=False)
        if recalled:
            self._reference.intermediate = recalled["intermediate"]

    def run(self, others: list[ExpertBatch], runtime: Runtime, tick: Tick) -> None:
        """Reads each expert's weights once, for these and for the model's other batches."""
        weights, layer, reference = self._weights, self._layer, self._reference

        def work(group: ExpertGroup, read: list[Weight]) -> None:
            self._project(group, read[0], Weight(read[-1].bf16()), others)

        batches = [reference, self.replayed, *others]
        stream_experts([weights.model, weights.reference], layer, batches, runtime, work, tick, weights.same)
        experts, inner = range(len(reference.pairs.counts)), reference.intermediate
        first = self.replayed.function.projections[:-1]
        self._meters.inputs([Key(layer, name, expert) for name in first for expert in experts], reference.x)
        if inner is not None:
            self._meters.inputs([Key(layer, "down", expert) for expert in experts], inner[reference.pairs.counted])

    def reference_output(self) -> Tensor:
        return self._recalled["output"] if self._recalled else self._reference.output()

    def reference_tensors(self) -> dict[str, Tensor]:
        """All that the reference's products gave. Empty if they were recalled, or every token was replayed."""
        if self._wanted is None or self._reference.intermediate is None:
            return {}
        pieces = sorted(self._wanted.items(), key=itemgetter(0))
        rows = {name: torch.cat([rows for _, rows in own]) for name, own in groupby(pieces, lambda one: one[0][0])}
        return rows | {"intermediate": self._reference.intermediate, "output": self._reference.output()}

    def _reference_rows(self, group: ExpertGroup, reference: Weight) -> Tensor:
        """Those that are replayed."""
        span, first = self.replayed.pairs.span(group.experts), group.experts.start
        if self._recalled:
            return self._recalled[group.projection][span]
        rows = project([self._reference], group, reference)[0][self._tried[span] - self._reference.pairs.starts[first]]
        if self._wanted is not None:
            self._wanted[group.projection, first] = rows
        return rows

    def _project(self, group: ExpertGroup, weight: Weight, reference: Weight, others: list[ExpertBatch]) -> None:
        pairs, first, tiles, show = (
            self.replayed.pairs,
            group.experts.start,
            reference.tiles(),
            self._meters.expert_rows,
        )

        def watch(values: Tensor) -> None:
            self._meters.expert_weights(group.keys(self._layer), values, next(tiles).data, weight.scheme)

        wanted = self._reference_rows(group, reference)
        batches = [self.replayed, self._weights_only, *others]
        if group.projection != "down":
            return show(group.projection, pairs, first, project(batches, group, weight, watch)[0], wanted)
        if self._down_alone.intermediate is None and self._reference.intermediate is not None:
            self._down_alone.intermediate = self._reference.intermediate[self._tried[self._few]]
        alone, got, weights_only, *_ = project([self._down_alone, *batches], group, weight, watch)
        few = self._down_alone.pairs
        wanted_of_few = wanted[self._few[few.span(group.experts)] - pairs.starts[first]]
        show("output", pairs, first, got, wanted)
        show("down", few, first, alone, wanted_of_few)
        return show("weights_only", few, first, weights_only, wanted_of_few)
