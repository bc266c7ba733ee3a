"""The fast path of `moe.py`, for comparisons: several batches share one pass over the experts' weights.

Only a few experts' matrices are in memory at once, so all of gate is applied first, then up, then down.
Letters: T tokens, R token-expert pairs, G experts in a group, I intermediate width, N outputs, K inputs.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.formats.quantize import needs_whole_batch, quantize_activations
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.runners.emulation.linear import multiply
from workbench.runners.emulation.moe import ExpertFunction
from workbench.runners.runner import Tick
from workbench.runners.runtime import Runtime


class ExpertGroup(NamedTuple):
    """One projection of consecutive experts."""

    projection: str
    experts: range

    def keys(self, layer: int) -> list[Key]:
        return [Key(layer, self.projection, expert) for expert in self.experts]


class TokenExpertPairs:
    """Token-expert pairs, sorted by expert."""

    def __init__(self, token: Tensor, expert: Tensor, weight: Tensor, counted: Tensor, expert_count: int) -> None:
        self.expert, order = expert.sort(stable=True)
        self.token, self.weight, self.counted = token[order], weight[order], counted[order]
        self.counts: list[int] = torch.bincount(expert, minlength=expert_count).tolist()  # the one wait for the device
        self.starts = [0, *accumulate(self.counts)]
        self.rank = torch.arange(len(token), device=token.device) - self.expert.new_tensor(self.starts)[self.expert]

    @staticmethod
    def routed(topk_ids: Tensor, topk_weights: Tensor, expert_count: int, at_least: int = 0) -> TokenExpertPairs:
        """Experts with under `at_least` tokens also get others, which are left out of the layer's output."""
        (tokens, k), device = topk_ids.shape, topk_ids.device
        token, expert = torch.arange(tokens, device=device).repeat_interleave(k), topk_ids.flatten()
        short = (at_least - torch.bincount(expert, minlength=expert_count)).clamp(min=0)
        extra = torch.arange(expert_count, device=device).repeat_interleave(short)
        borrowed = (torch.arange(len(extra), device=device) * 7919 + 1) % tokens  # spread over the text
        weight = torch.cat([topk_weights.flatten(), topk_weights.new_ones(len(extra))])
        counted = torch.arange(len(weight), device=device) < len(token)
        return TokenExpertPairs(torch.cat([token, borrowed]), torch.cat([expert, extra]), weight, counted, expert_count)

    def subset(self, chosen: Tensor) -> TokenExpertPairs:
        return TokenExpertPairs(
            self.token[chosen], self.expert[chosen], self.weight[chosen], self.counted[chosen], len(self.counts)
        )

    def span(self, experts: range) -> slice:
        return slice(self.starts[experts.start], self.starts[experts.stop])

    def pad(self, values: Tensor, experts: range) -> Tensor:
        """[rows of these experts, K] as [G, most rows, K]."""
        if len(experts) == 1:
            return values[None]
        padded = values.new_zeros(len(experts), max(self.counts[experts.start : experts.stop]), values.shape[-1])
        return padded.index_put_(self._cells(experts), values)

    def unpad(self, padded: Tensor, experts: range) -> Tensor:
        return padded[0] if len(experts) == 1 else padded[self._cells(experts)]

    def _cells(self, experts: range) -> tuple[Tensor, Tensor]:
        span = self.span(experts)
        return self.expert[span] - experts.start, self.rank[span]


class ExpertBatch:
    """Tokens on their way through a layer's experts. Within one projection, threads may apply different experts."""

    def __init__(
        self, x: Tensor, pairs: TokenExpertPairs, function: ExpertFunction, round_inputs: bool = True, sums: bool = True
    ) -> None:
        """Without `sums` it has no `output`, and saves the memory for one."""
        self.x, self.pairs, self.function, self._round_inputs = x, pairs, function, round_inputs
        self._weighted = (x[pairs.token] * pairs.weight[:, None]).to(x.dtype) if function.weights_inputs else None
        self.intermediate: Tensor | None = None  # [R, I]: gate's output, then down's input. Preset it to run only down
        self.watch: Callable[[Tensor], object] = lambda values: None  # is shown each step's result
        self._rounded: dict[object, Tensor] = {}
        self._total = torch.zeros_like(x, dtype=torch.float64) if sums else None  # exact in any order of experts
        self._lock = threading.Lock()

    def inputs(self, group: ExpertGroup, weight: Weight) -> Tensor:
        span, down = self.pairs.span(group.experts), group.projection == "down"
        by_pair = self.intermediate if down else self._weighted
        source = self.x if by_pair is None else by_pair
        scheme = weight.scheme if self._round_inputs else replace(weight.scheme, activations="none")
        if weight.scale is not None:
            if down and not needs_whole_batch(scheme, weight.input_scale):
                return self.pairs.pad(quantize_activations(source[span], scheme, weight.input_scale), group.experts)
            with self._lock:
                if (tag := (down, scheme, weight.input_scale is None)) not in self._rounded:
                    self._rounded[tag] = quantize_activations(source, scheme, weight.input_scale)
            source = self._rounded[tag]
        chosen = source.index_select(0, self.pairs.token[span]) if by_pair is None else source[span]
        return self.pairs.pad(chosen, group.experts)

    def store(self, group: ExpertGroup, padded: Tensor) -> Tensor:
        """Gives back the group's rows, before any routing weight."""
        pairs, span = self.pairs, self.pairs.span(group.experts)
        product = pairs.unpad(padded, group.experts)
        if group.projection in self.function.biases:
            product = product + self.function.biases[group.projection][pairs.expert[span]]
        if group.projection == "down":
            if self._total is None:
                return product
            weighted = product if self.function.weights_inputs else product * pairs.weight[span, None]
            # A quantized kernel rounds each expert's share; transformers' BF16 experts do not.
            weighted = (weighted if product.dtype == self.x.dtype else weighted.to(self.x.dtype)).double()
            self.watch(weighted.masked_fill_(~pairs.counted[span, None], 0))
            with self._lock:
                self._total.index_add_(0, pairs.token[span], weighted)
            return product
        with self._lock:
            if self.intermediate is None:
                self.intermediate = self.x.new_empty(len(pairs.token), product.shape[-1])
        if group.projection == "gate":
            self.intermediate[span] = product
        else:
            gate = [self.intermediate[span]] if self.function.gated else []
            self.intermediate[span] = self.function.activation(*gate, product.to(self.x.dtype))
            self.watch(self.intermediate[span])
        self.watch(product)
        return product

    def output(self) -> Tensor:
        assert self._total is not None
        return self._total.float().to(self.x.dtype)


def project(
    batches: Sequence[ExpertBatch], group: ExpertGroup, weight: Weight, watch: Callable[[Tensor], None] | None = None
) -> list[Tensor]:
    """One product for all the batches, and each one's rows of it.

    [G, N, K] is dequantized a tile at a time, which stays in the CPU's cache. `watch` is shown each tile's values.
    """
    inputs = [batch.inputs(group, weight) for batch in batches]
    if weight.scale is None:  # batch by batch, since a BF16 product's rounding can depend on its number of rows
        matrix = weight.data.to(inputs[0].dtype)
        products = [_multiply(rows, matrix) for rows in inputs]
        if watch:
            for tile in weight.tiles():
                watch(tile.values())
    else:
        rows, columns = torch.cat(inputs, 1), []
        for tile in weight.tiles():
            values = tile.values()
            if watch:
                watch(values)
            columns.append(_multiply(rows, tile.served(values).values() if tile.is_rounded_again else values))
        product = torch.cat(columns, -1) if columns[1:] else columns[0]
        products = list(product.split([rows.shape[1] for rows in inputs], 1))
    return [batch.store(group, product) for batch, product in zip(batches, products, strict=True)]


def _multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    return multiply(rows[0], matrix[0])[None] if len(matrix) == 1 else rows @ matrix.mT


def stream_experts(
    sides: Sequence[Weights],
    layer: int,
    batches: Sequence[ExpertBatch],
    runtime: Runtime,
    work: Callable[[ExpertGroup, list[Weight]], None],
    tick: Tick,
    same: Callable[[Key], bool] = lambda key: False,
) -> None:
    """Reads each of a layer's expert matrices once and works on it, within the memory budget.

    Only the first side is read where the sides are the `same`.
    """

    def read(group: ExpertGroup) -> list[Weight]:
        return [read_group(side, layer, group) for side in (sides[:1] if all(map(same, group.keys(layer))) else sides)]

    count, rows = len(batches[0].pairs.counts), sum(len(batch.x) for batch in batches)
    size = runtime.experts_at_once(sides[0].slots[Key(layer, "up", 0)].shape, rows)
    projections = batches[0].function.projections
    if not runtime.batch_experts:
        for projection in projections:
            for _ in runtime.map(lambda group: work(group, read(group)), _groups(projection, count, 1), size):
                tick()
        return
    size = min(size, math.ceil(count / runtime.readers))  # so that every reader has a group to fetch
    groups = []
    for projection in projections:
        keys = ExpertGroup(projection, range(count)).keys(layer)
        alike = all(len({(side.scheme(key), side.input_scale(key) is None) for key in keys}) == 1 for side in sides)
        groups += _groups(projection, count, size if alike else 1)  # only like experts can be stacked
    for group, weights in runtime.read_ahead(groups, read):
        work(group, weights)
        tick()


def _groups(projection: str, count: int, size: int) -> list[ExpertGroup]:
    return [ExpertGroup(projection, range(start, min(start + size, count))) for start in range(0, count, size)]


def read_group(weights: Weights, layer: int, group: ExpertGroup) -> Weight:
    """These experts' matrices as one [G, N, K], not dequantized."""
    parts = [weights.read(key) for key in group.keys(layer)]
    names = parts[0].tensors().keys() - {"input_scale", "global_scale"}
    fields = {name: [getattr(weight, name) for weight in parts] for name in names}
    stacked: dict[str, Any] = {name: torch.stack(each) if each[1:] else each[0][None] for name, each in fields.items()}
    return replace(parts[0], **stacked)
