"""The emulation as a runner. With dequantized weights it is the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from workbench.errors import NotRunnable
from workbench.formats.weight import Weight
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.runners.emulation.experts import ExpertGroup, project, stream_experts
from workbench.runners.emulation.experts_module import require_same_experts
from workbench.runners.emulation.layer import Layer, LayerPass, load_layer
from workbench.runners.emulation.linear import linear
from workbench.runners.emulation.meta_model import MetaModel, why_not_runnable
from workbench.runners.emulation.peaks import PeakMeter
from workbench.runners.emulation.requirements import first_misfit, needed_shapes
from workbench.runners.emulation.streaming import BatchedModel, State
from workbench.runners.logits import Logits
from workbench.runners.runner import LAYER_OUTPUT, LAYERS, LOGITS, Runner, Tensors, Tick
from workbench.runners.runtime import Runtime


class Alteration(NamedTuple):
    """Makes a loaded layer compute otherwise."""

    applied: Callable[[Layer], AbstractContextManager[Any]]
    in_experts: bool = False  # it changes what the routed experts do between their matrices


def _altered(layer: Layer, alteration: Alteration | None) -> AbstractContextManager[Any]:
    return alteration.applied(layer) if alteration else nullcontext()


def runnable(weights: Weights, runtime: Runtime) -> MetaModel:
    """Raises NotRunnable."""
    if obstacle := why_not_runnable(weights.checkpoint):
        raise NotRunnable(obstacle)
    meta_model = MetaModel(weights, runtime.device)
    if misfit := first_misfit(weights, meta_model, needed_shapes(meta_model)):
        raise NotRunnable(misfit)
    require_same_experts(meta_model, weights)
    return meta_model


@dataclass(eq=False)
class Emulation(Runner[Tensors]):
    weights: Weights
    model: BatchedModel
    state: State
    runtime: Runtime
    modules: Sequence[str] | None = None  # globs for those to give beside the parts; None gives the hidden state alone
    gives = LAYERS, LOGITS

    def __post_init__(self) -> None:
        self.tokens = self.model.tokens

    @staticmethod
    def start(
        weights: Weights, meta_model: MetaModel, tokens: Tokens, runtime: Runtime, modules: Sequence[str] | None = None
    ) -> Emulation:
        model = BatchedModel.of(meta_model, tokens)
        return Emulation(weights, model, model.start(weights), runtime, modules)

    def step(self, index: int, tick: Tick) -> Tensors:
        self.model.require_streaming(index, self.state)
        (done,), _ = self.run(index, [self.state], tick)
        self.state = done.state
        return {LAYER_OUTPUT: self.state.flat} if self.modules is None else done.tensors()

    def run(
        self,
        index: int,
        states: Sequence[State],
        tick: Tick,
        routings: Sequence[tuple[Tensor, ...]] = (),
        alterations: Sequence[Alteration | None] = (),
    ) -> tuple[list[LayerPass], list[Tensor]]:
        """One layer on any states, and its experts on other `routings` too. The weights are read once.

        Each state may have its own alteration. The experts run once for all, so one that reaches them must be shared.
        """
        layer, passes = load_layer(self.weights, self.model.meta_model, index), []
        alterations = alterations or [None] * len(states)
        for state, alteration in zip(states, alterations, strict=True):
            with _altered(layer, alteration):
                passes.append(layer.begin(self.model, state, self.modules or ()))

        def work(group: ExpertGroup, read: list[Weight]) -> None:
            project(batches, group, read[0])

        with _altered(layer, next((one for one in alterations if one and one.in_experts), None)):
            batches = [layer.expert_batch(*one) for one in (*(done.routing for done in passes), *routings) if one]
            if batches:
                stream_experts([self.weights], index, batches, self.runtime, work, tick)
        for waiting, batch, alteration in zip(passes, batches, alterations, strict=False):
            with _altered(layer, alteration):
                layer.finish(waiting, batch.output())
        return passes, [batch.output() for batch in batches[len(passes) :]]

    def after(
        self, index: int, states: Sequence[State], tick: Tick, alterations: Sequence[Alteration | None] = ()
    ) -> list[State]:
        return [done.state for done in self.run(index, states, tick, alterations=alterations)[0]]

    def logits(self, tokens: Tensor | None = None) -> Logits:
        """Of all tokens, or of those at these positions."""
        key, device = self.model.meta_model.head_key(self.weights), self.runtime.device
        return head_logits(self.model, self.state, lambda ids: self.weights.read(key, ids).to(device), tokens=tokens)


def head_logits(
    model: BatchedModel,
    state: State,
    head: Callable[[tuple[int, int]], Weight],
    peaks: PeakMeter | None = None,
    tokens: Tensor | None = None,
) -> Logits:
    meta_model, watch = model.meta_model, (peaks or PeakMeter("")).add
    normed = watch("norm", model.head_input(state))
    normed = normed if tokens is None else normed[tokens.to(normed.device)]

    def read(rows: slice, ids: tuple[int, int]) -> Tensor:
        return meta_model.logits(watch("lm_head", linear(normed[rows], head(ids)))).float()

    return Logits(read, meta_model.vocabulary_tiles, meta_model.device)
