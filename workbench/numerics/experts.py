"""Routed experts, computed as vLLM's fused-MoE kernel computes them, a few experts' weights at a time.

Quantize the input; multiply in float32; round to BF16; SiLU(gate) × up; quantize; multiply; apply the routing
weight; round; sum. Letters: T tokens, R token-expert pairs, G experts in a group, H hidden and I inner width.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from workbench.checkpoint.catalog import PROJECTIONS, Key
from workbench.formats.weight import Weight, multiply, quantize_activations
from workbench.intent.weights import Weights
from workbench.numerics.runtime import Runtime

Done = TypeVar("Done")


class Step(NamedTuple):
    projection: str
    experts: range

    def keys(self, layer: int) -> list[Key]:
        return [Key(layer, self.projection, expert) for expert in self.experts]


class Rows:
    """Token-expert pairs, sorted by expert."""

    def __init__(self, token: Tensor, expert: Tensor, weight: Tensor, counted: Tensor, expert_count: int) -> None:
        self.expert, order = expert.sort(stable=True)
        self.token, self.weight, self.counted = token[order], weight[order], counted[order]
        self.counts: list[int] = torch.bincount(expert, minlength=expert_count).tolist()  # the one wait for the device
        self.starts = [0, *accumulate(self.counts)]
        self.rank = torch.arange(len(token), device=token.device) - self.expert.new_tensor(self.starts)[self.expert]

    @staticmethod
    def routed(choices: Tensor, weights: Tensor, expert_count: int, at_least: int = 0) -> Rows:
        """Experts with under `at_least` tokens also get others, which are left out of the layer's output."""
        (tokens, k), device = choices.shape, choices.device
        token, expert = torch.arange(tokens, device=device).repeat_interleave(k), choices.flatten()
        short = (at_least - torch.bincount(expert, minlength=expert_count)).clamp(min=0)
        extra = torch.arange(expert_count, device=device).repeat_interleave(short)
        borrowed = (torch.arange(len(extra), device=device) * 7919 + 1) % tokens  # spread over the text
        weight = torch.cat([weights.flatten(), weights.new_ones(len(extra))])
        counted = torch.arange(len(weight), device=device) < len(token)
        return Rows(torch.cat([token, borrowed]), torch.cat([expert, extra]), weight, counted, expert_count)

    def subset(self, chosen: Tensor) -> Rows:
        return Rows(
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
    """One set of tokens on its way through a layer's experts. It takes every gate, then every up, then every down.

    Within one projection, several threads may each advance it by other experts.
    """

    def __init__(
        self, x: Tensor, rows: Rows, activation: Callable[[Tensor], Tensor], round_inputs: bool = True
    ) -> None:
        self.x, self.rows, self._activation, self._round_inputs = x, rows, activation, round_inputs
        self.inner: Tensor | None = None  # [R, I]: gate's output, then down's input. Set it to run `down` alone
        self._rounded: dict[object, Tensor] = {}
        self._total = torch.zeros(x.shape, dtype=torch.float64, device=x.device)  # exact in any order of experts
        self._lock = threading.Lock()

    def inputs(self, step: Step, weight: Weight) -> Tensor:
        span, down = self.rows.span(step.experts), step.projection == "down"
        source = self.inner if down and self.inner is not None else self.x
        scheme = weight.scheme if self._round_inputs else replace(weight.scheme, activations="none")
        if weight.scale is None:
            chosen = source[span] if down else source.index_select(0, self.rows.token[span])
        elif down and scheme.activations != "tensor":  # only that scheme needs all the rows at once
            chosen = quantize_activations(source[span], scheme, weight.input_scale)
        else:
            with self._lock:
                if (tag := (down, scheme, weight.input_scale is None)) not in self._rounded:
                    self._rounded[tag] = quantize_activations(source, scheme, weight.input_scale)
            chosen = self._rounded[tag][span] if down else self._rounded[tag].index_select(0, self.rows.token[span])
        return self.rows.pad(chosen, step.experts)

    def accept(self, step: Step, padded: Tensor) -> Tensor:
        """Gives back the step's rows, before any routing weight."""
        rows, span = self.rows, self.rows.span(step.experts)
        product = rows.unpad(padded, step.experts)
        if step.projection == "down":
            weighted = product * rows.weight[span, None]
            # The FP8 kernel rounds each expert's share; transformers' BF16 experts keep float32 routing weights whole.
            weighted = (weighted if product.dtype == self.x.dtype else weighted.to(self.x.dtype)).double()
            weighted.masked_fill_(~rows.counted[span, None], 0)
            with self._lock:
                self._total.index_add_(0, rows.token[span], weighted)
            return product
        with self._lock:
            if self.inner is None:
                self.inner = self.x.new_empty(len(rows.token), product.shape[-1])
        gate = step.projection == "gate"
        self.inner[span] = product if gate else self._activation(self.inner[span]) * product.to(self.x.dtype)
        return product

    def output(self) -> Tensor:
        return self._total.float().to(self.x.dtype)


def advance(
    expert_batches: Sequence[ExpertBatch], step: Step, weight: Weight, values: Tensor | None = None
) -> list[Tensor]:
    """One product for all the batches, and each one's rows of it. `values` saves dequantizing [G, N, K] twice."""
    inputs = [expert_batch.inputs(step, weight) for expert_batch in expert_batches]
    if weight.scale is None:  # apart, since a BF16 product's rounding can depend on its number of rows
        matrix = weight.data.to(inputs[0].dtype)
        products = [_multiply(rows, matrix) for rows in inputs]
    else:
        if values is None or weight.shared_scale is not None:
            values = weight.served().values()
        product = _multiply(torch.cat(inputs, 1), values)
        products = list(product.split([rows.shape[1] for rows in inputs], 1))
    return [expert_batch.accept(step, product) for expert_batch, product in zip(expert_batches, products, strict=True)]


def _multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    return multiply(rows[0], matrix[0])[None] if len(matrix) == 1 else rows @ matrix.mT


def sweep(
    sides: Sequence[Weights],
    layer: int,
    expert_batches: Sequence[ExpertBatch],
    runtime: Runtime,
    read: Callable[[Step], list[Weight]],
    work: Callable[[Step, list[Weight]], Done],
) -> Iterator[tuple[Step, Done]]:
    """Reads each of a layer's expert matrices once and works on it, within the memory budget."""
    count, rows = len(expert_batches[0].rows.counts), sum(len(expert_batch.x) for expert_batch in expert_batches)
    for projection in PROJECTIONS:
        keys = Step(projection, range(count)).keys(layer)
        size = runtime.experts_at_once(sides[0].slots[keys[0]].shape, rows)
        if not runtime.batch_experts:
            steps = [Step(projection, range(expert, expert + 1)) for expert in range(count)]
            yield from zip(steps, runtime.side_by_side(steps, lambda step: work(step, read(step)), size), strict=True)
            continue
        if any(len({(side.scheme(key), side.input_scale(key) is None) for key in keys}) > 1 for side in sides):
            size = 1  # unlike experts cannot be stacked
        steps = [Step(projection, range(start, min(start + size, count))) for start in range(0, count, size)]
        for step, weights in runtime.read_ahead(steps, read):
            yield step, work(step, weights)


def read_group(weights: Weights, layer: int, step: Step) -> Weight:
    """These experts' matrices as one [G, N, K], FP8 still in FP8."""
    group = [weights.read(key) for key in step.keys(layer)]
    fields = {name: [getattr(weight, name) for weight in group] for name in group[0].tensors() if name != "input_scale"}
    stacked: dict[str, Any] = {name: torch.stack(each) if each[1:] else each[0][None] for name, each in fields.items()}
    return replace(group[0], **stacked)
