"""One layer's routed experts in the model and in the reference, on the reference's input and routing."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats.kv_cache import KvCache
from workbench.formats.scheme import Scheme
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.runners.emulation.experts import ExpertBatch, ExpertGroup, TokenExpertPairs, project, stream_experts
from workbench.runners.emulation.layer import Layer
from workbench.runners.emulation.peaks import PeakMeter
from workbench.runners.runner import Tick
from workbench.runners.runtime import Runtime

SAMPLE = 4  # tokens that every expert is tried on, chosen by the router or not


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
    ) -> None:
        self._weights, self._layer, self._meters = weights, layer, meters
        x, topk_ids, topk_weights = routing
        self._pairs = TokenExpertPairs.routed(topk_ids, topk_weights, model.expert_count, at_least=SAMPLE)
        self.reference = ExpertBatch(x, self._pairs, reference.function)
        self.replayed = ExpertBatch(x, self._pairs, model.function)
        # On a few rows of each expert: quantized weights with exact activations, and `down` on the reference's input.
        self._sampled = (self._pairs.rank < SAMPLE).nonzero()[:, 0]
        sample = self._pairs.subset(self._sampled)
        self._weights_only = ExpertBatch(x, sample, model.function, round_inputs=False)
        self._down_alone = ExpertBatch(x, sample, model.function)

    def run(self, others: list[ExpertBatch], runtime: Runtime, tick: Tick) -> None:
        """Reads each expert's weights once, for these and for the model's other batches."""
        weights, layer = self._weights, self._layer

        def work(group: ExpertGroup, read: list[Weight]) -> None:
            self._project(group, read[0], Weight(read[-1].bf16()), others)

        batches = [self.reference, self.replayed, *others]
        stream_experts([weights.model, weights.reference], layer, batches, runtime, work, tick, weights.same)
        experts, inner = range(len(self._pairs.counts)), self.reference.intermediate
        first = self.replayed.function.projections[:-1]
        self._meters.inputs([Key(layer, name, expert) for name in first for expert in experts], self.reference.x)
        if inner is not None:
            self._meters.inputs([Key(layer, "down", expert) for expert in experts], inner[self._pairs.counted])

    def _project(self, group: ExpertGroup, weight: Weight, reference: Weight, others: list[ExpertBatch]) -> None:
        pairs, first, tiles, show = self._pairs, group.experts.start, reference.tiles(), self._meters.expert_rows

        def watch(values: Tensor) -> None:
            self._meters.expert_weights(group.keys(self._layer), values, next(tiles).data, weight.scheme)

        (wanted,) = project([self.reference], group, reference)
        batches = [self.replayed, self._weights_only, *others]
        if group.projection != "down":
            return show(group.projection, pairs, first, project(batches, group, weight, watch)[0], wanted)
        if self._down_alone.intermediate is None and self.reference.intermediate is not None:
            self._down_alone.intermediate = self.reference.intermediate[self._sampled]
        alone, got, weights_only, *_ = project([self._down_alone, *batches], group, weight, watch)
        sample = self._down_alone.pairs
        sampled = wanted[self._sampled[sample.span(group.experts)] - pairs.starts[first]]
        show("output", pairs, first, got, wanted)
        show("down", sample, first, alone, sampled)
        return show("weights_only", sample, first, weights_only, sampled)
