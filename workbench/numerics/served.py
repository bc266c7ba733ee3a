"""One model on its way through its layers, with nothing compared until the logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from workbench.formats.weight import row_tiles
from workbench.intent.weights import Weights
from workbench.numerics.calls import NotRunnable
from workbench.numerics.experts_module import require_same_experts
from workbench.numerics.layer_comparison import run_alone
from workbench.numerics.linear import linear
from workbench.numerics.meta_model import MetaModel, why_not_runnable
from workbench.numerics.requirements import first_misfit, needed_shapes
from workbench.numerics.runtime import Runtime
from workbench.numerics.scorer import LogitSource
from workbench.numerics.streaming import Side, State
from workbench.numerics.text import Tokens


def runnable(weights: Weights, runtime: Runtime) -> MetaModel:
    """Raises NotRunnable."""
    if obstacle := why_not_runnable(weights.checkpoint):
        raise NotRunnable(obstacle)
    meta_model = MetaModel(weights, runtime.device)
    if misfit := first_misfit(weights, meta_model, needed_shapes(meta_model)):
        raise NotRunnable(misfit)
    require_same_experts(meta_model, weights)
    return meta_model


class Served(NamedTuple):
    weights: Weights
    side: Side
    state: State
    runtime: Runtime

    @staticmethod
    def start(weights: Weights, meta_model: MetaModel, tokens: Tokens, runtime: Runtime) -> Served:
        side = Side.of(meta_model, tokens)
        return Served(weights, side, side.start(weights), runtime)

    def through(self, layer: int, tick: Callable[[], None]) -> Served:
        self.side.require_streaming(layer, self.state)
        return self._replace(state=run_alone(self.weights, self.side, layer, [self.state], self.runtime, tick)[0][0])

    @property
    def vocabulary(self) -> list[tuple[int, int]]:
        return row_tiles((self.side.meta_model.vocabulary, self.side.meta_model.head_shape[1]))

    def logits(self) -> LogitSource:
        """Once it has been through every layer."""
        meta_model, normed = self.side.meta_model, self.side.head_input(self.state)

        def source(rows: slice, ids: tuple[int, int]) -> Tensor:
            head = self.weights.read(meta_model.head_key(self.weights), ids).to(self.runtime.device)
            return meta_model.logits(linear(normed[rows], head)).float()

        return source
