"""Routed experts, computed as vLLM's fused-MoE kernel computes them, a few experts' weights at a time.

Quantize the input; multiply in float32; round to BF16; SiLU(gate) × up; quantize; multiply; apply the routing
weight; round; sum. Letters: T tokens, R token-expert pairs, G experts in a group, H hidden and I inner width.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.checkpoint.catalog import PROJECTIONS, Key
from workbench.numerics.fp8 import Weight, quantize_activations
from workbench.numerics.runtime import Runtime
from workbench.numerics.weights import Weights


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


class Passage:
    """One set of tokens on its way through a layer's experts. It takes every gate, then every up, then every down."""

    def __init__(
        self, x: Tensor, rows: Rows, activation: Callable[[Tensor], Tensor], round_inputs: bool = True
    ) -> None:
        self.x, self.rows, self._activation, self._round_inputs = x, rows, activation, round_inputs
        self.projected: dict[str, Tensor] = {}  # [R, I] for gate and up
        self.inner: Tensor | None = None  # [R, I]; set it beforehand to run `down` alone
        self.latest = x[:0]  # the last step's rows, before any routing weight
        self._rounded: tuple[object, Tensor] | None = None
        self._total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)

    def inputs(self, step: Step, weight: Weight) -> Tensor:
        down = step.projection == "down"
        if down and self.inner is None:
            self.inner = self._activation(self.projected.pop("gate")) * self.projected.pop("up")
        source = self.inner if down and self.inner is not None else self.x
        if weight.scale is not None:
            tag = down, weight.scheme, weight.input_scale is None
            if self._rounded is None or self._rounded[0] != tag:
                scheme = weight.scheme if self._round_inputs else replace(weight.scheme, activations="none")
                self._rounded = tag, quantize_activations(source, scheme, weight.input_scale)
            source = self._rounded[1]
        span = self.rows.span(step.experts)
        return self.rows.pad(source[span] if down else source.index_select(0, self.rows.token[span]), step.experts)

    def accept(self, step: Step, padded: Tensor) -> None:
        rows, span = self.rows, self.rows.span(step.experts)
        self.latest = rows.unpad(padded, step.experts)
        if step.projection == "down":
            weighted = (self.latest * rows.weight[span, None]).to(self.x.dtype).float()
            self._total.index_add_(0, rows.token[span], weighted.masked_fill_(~rows.counted[span, None], 0))
            return
        if step.projection not in self.projected:
            self.projected[step.projection] = self.x.new_empty(len(rows.token), padded.shape[-1])
        self.projected[step.projection][span] = self.latest

    def output(self) -> Tensor:
        return self._total.to(self.x.dtype)


def advance(passages: Sequence[Passage], step: Step, weight: Weight, values: Tensor | None = None) -> None:
    """One product for all the passages. `values` saves dequantizing [G, N, K] twice."""
    inputs = [passage.inputs(step, weight) for passage in passages]
    if weight.scale is None:  # apart, since a BF16 product's rounding can depend on its number of rows
        matrix = weight.data.to(inputs[0].dtype)
        products = [_multiply(rows, matrix) for rows in inputs]
    else:
        if values is None or weight.shared_scale is not None:
            values = weight.served().values()
        product = _multiply(torch.cat(inputs, 1), values)
        products = list(product.split([rows.shape[1] for rows in inputs], 1))
    for passage, product in zip(passages, products, strict=True):
        passage.accept(step, product)


def _multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    return F.linear(rows[0], matrix[0])[None] if len(matrix) == 1 else rows @ matrix.mT


def plan_steps(sides: Sequence[Weights], layer: int, expert_count: int, rows: int, runtime: Runtime) -> Iterator[Step]:
    for projection in PROJECTIONS:
        keys = Step(projection, range(expert_count)).keys(layer)
        size = runtime.experts_at_once(sides[0].slots[keys[0]].shape, rows)
        if size > 1 and any(
            len({(side.scheme(key), side.input_scale(key) is None) for key in keys}) > 1 for side in sides
        ):
            size = 1  # unlike experts cannot be stacked
        for start in range(0, expert_count, size):
            yield Step(projection, range(start, min(start + size, expert_count)))


def read_group(weights: Weights, layer: int, step: Step) -> Weight:
    """These experts' matrices as one [G, N, K], FP8 still in FP8."""
    group = [weights.read(key) for key in step.keys(layer)]
    fields = {name: [getattr(weight, name) for weight in group] for name in group[0].tensors() if name != "input_scale"}
    stacked: dict[str, Any] = {name: torch.stack(each) if each[1:] else each[0][None] for name, each in fields.items()}
    return replace(group[0], **stacked)
