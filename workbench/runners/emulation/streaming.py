"""Takes tokens through a model one layer at a time, by the model's own forward pass.

To learn what a layer is called with, the forward pass is run again from the top, and every earlier layer answers at
once with the last one's output. So masks, positions and state between layers are all the model's own.
Letters: T tokens, B sequences, L length, H hidden width.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.errors import NotRunnable
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.runners.emulation.calls import Arguments, Stop, main_output
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.torch_private import pytree

BATCH_TOKENS = 2048


class SequenceBatch(NamedTuple):
    """Sequences of like length. Padding repeats the last token on the right, where a causal model never looks."""

    ids: Tensor  # [B, L]
    rows: Tensor  # [B, L] positions among all the tokens
    real: Tensor  # positions in the flattened batch that are not padding


def packed(batches: list[SequenceBatch], tensors: list[Tensor]) -> Tensor:
    """Each batch's [B, L, ...] or [B × L, ...] as one [T, width], less the padding."""
    pairs = zip(batches, tensors, strict=True)
    return torch.cat([tensor.reshape(batch.ids.numel(), -1)[batch.real] for batch, tensor in pairs])


class State(NamedTuple):
    """One model's tokens between two layers."""

    embedded: Tensor  # [T, H]
    outer: dict[str, Tensor]  # the model's weights outside its layers
    hidden: Tensor | None = None  # [T, H], or [T, streams, H]: the last layer's output
    carried: tuple[tuple[Any, ...] | None, ...] = ()  # for each batch, whatever else that layer gave

    def after(self, batches: list[SequenceBatch], outputs: list[Any]) -> State:
        mains = list(map(main_output, outputs))
        carried = tuple(output[1:] if isinstance(output, tuple) else None for output in outputs)
        return self._replace(hidden=packed(batches, mains).unflatten(1, mains[0].shape[2:]), carried=carried)

    @property
    def flat(self) -> Tensor:
        return (self.embedded if self.hidden is None else self.hidden).flatten(1)


class BatchedModel(NamedTuple):
    """One config's model, with the tokens that it is run on."""

    meta_model: MetaModel
    tokens: Tokens
    batches: list[SequenceBatch]

    @staticmethod
    def of(meta_model: MetaModel, tokens: Tokens) -> BatchedModel:
        return BatchedModel(meta_model, tokens, _batches(tokens, meta_model.device))

    def start(self, weights: Weights) -> State:
        outer = self.meta_model.outer_weights(weights)
        ids = packed(self.batches, [batch.ids for batch in self.batches]).T
        return State(self.meta_model.embed(weights, ids, outer)[0], outer)

    def inputs(self, index: int, state: State) -> list[Arguments]:
        """What this layer is called with, for each batch. The head comes after the last layer."""
        return [self._inputs(index, state, at) for at in range(len(self.batches))]

    def head_input(self, state: State) -> Tensor:
        return packed(self.batches, [given.hidden for given in self.inputs(len(self.meta_model), state)])

    def final_norm(self, state: State, instead: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Its input and output; and the head's input, which some models scale, with `instead` for that output."""
        if (norm := self.meta_model.final_norm) is None:
            raise NotRunnable("the model has no final norm")
        calls: list[tuple[Tensor, Tensor]] = []

        def keep(module: object, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            rows = self.batches[len(calls)].rows
            calls.append((args[0], output))
            return output if instead is None else instead[rows].to(output).view_as(output)

        with norm.register_forward_hook(keep):
            head_input = self.head_input(state)
        inputs, outputs = (packed(self.batches, list(column)) for column in zip(*calls, strict=True))
        return inputs, outputs, head_input

    def require_streaming(self, index: int, state: State) -> None:
        """Raises unless this layer's inputs stay the same when all outputs before the last are NaN."""
        plain, poisoned = (pytree().tree_leaves(self._inputs(index, state, 0, poison)) for poison in (False, True))
        for ours, theirs in zip(plain, poisoned, strict=True):
            floats = isinstance(ours, Tensor) and ours.is_floating_point()
            if floats and (theirs.isnan() & ~ours.isnan()).any():
                raise NotRunnable("it uses the outputs of layers before the last, which are not kept")

    def _inputs(self, index: int, state: State, at: int, poison: bool = False) -> Arguments:
        batch, seen = self.batches[at], []
        last = None if state.hidden is None else state.hidden[batch.rows]

        def run_layer(layer: int, given: Arguments) -> Any:
            if layer == index or last is None:
                seen.append(given)
                raise Stop
            output = last.new_full((), math.nan).expand_as(last) if poison and layer < index - 1 else last
            return output if (rest := state.carried[at]) is None else (output, *rest)

        normed = self.meta_model.head_input(batch.ids, state.embedded[batch.rows], state.outer, run_layer)
        return seen[0] if seen else Arguments((normed,), {})


def _batches(tokens: Tokens, device: torch.device) -> list[SequenceBatch]:
    groups: list[list[range]] = []
    start = 0
    for length in map(len, tokens.sequences):
        longest = len(groups[-1][0]) if groups else 0
        if not groups or length < 0.7 * longest or (len(groups[-1]) + 1) * longest > BATCH_TOKENS:
            groups.append([])
        groups[-1].append(range(start, start + length))
        start += length
    ids, batches = torch.tensor([id for sequence in tokens.sequences for id in sequence]), []
    for group in groups:
        rows = torch.tensor([span.start for span in group])[:, None] + torch.arange(len(group[0]))
        last = torch.tensor([span[-1] for span in group])[:, None]
        fields = ids[rows.minimum(last)], rows.minimum(last), (rows <= last).flatten().nonzero()[:, 0]
        batches.append(SequenceBatch(*(field.to(device) for field in fields)))
    return batches
