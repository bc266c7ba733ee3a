"""A layer run on an engine's own tensors.

Wherever the trace has a tensor, ours is kept for the judge and the engine's goes on in its place. So each of ours is
one step from the engine's, errors do not build up, and the code between modules is checked as the modules are.
Letters: T tokens, L one sequence's, W a tensor's width, E experts, K experts a token, H hidden width.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint.catalog import Key
from workbench.engines.worker.module_tensors import ResultsOf, hooked_logits, token_axis
from workbench.engines.worker.recorder import KEY, LAYER_INPUT, POSITIONAL_KEY, QUERY, TOPK_IDS
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.runners.emulation.attention import AFTER_ROPE, attention_hook
from workbench.runners.emulation.calls import Arguments, Stop, main_output, replaced
from workbench.runners.emulation.layer import Layer
from workbench.runners.emulation.moe import moe_forward
from workbench.runners.emulation.points import (
    EMBEDDING,
    EXPERTS,
    NORM,
    RESIDUAL,
    ROPE,
    ROUTER,
    ROUTING,
    Point,
    is_linear,
    module_points,
    name_of,
)
from workbench.runners.runner import LAYER_OUTPUT, Tick
from workbench.runners.traced import TracedLayer, tensor_name
from workbench.thresholds import BF16_STEP

_SCORING = (torch.sigmoid, Tensor.sigmoid, torch.softmax, Tensor.softmax, torch.nn.functional.softmax)


@dataclass
class Run:
    """One sequence on its way through the layer."""

    given: Arguments
    rows: slice  # among all the trace's tokens
    jittered: bool = False  # the engine's tensors are moved a little, as another order of sums would move them
    ours: dict[str, Tensor] = field(default_factory=dict)  # each [L, W]
    output: Any = None
    block_arguments: Arguments = Arguments((), {})  # of the MoE block
    routing: tuple[Tensor, ...] = ()  # the experts' input [L, H], and the ids and weights [L, K] that they are given
    shares: Tensor | None = None  # [L, K, H], each chosen expert's part of their output
    chosen: Tensor | None = None  # [L, E], the engine's routing weights
    tied: Tensor | None = None  # [L]: with no routing in the trace, the tokens that rounding may route either way

    def __len__(self) -> int:
        return self.rows.stop - self.rows.start


def jittered(tensor: Tensor, seed: str) -> Tensor:
    """Also by one factor for each row, which is what rounding does to attention's scores."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(zlib.crc32(seed.encode())))
    return tensor.float() * (1 + BF16_STEP / 2 * (draw(tensor.shape) + draw(len(tensor), 1) / 2).to(tensor.device))


class Replay:
    def __init__(self, layer: Layer, weights: Weights, traced: TracedLayer, tick: Tick) -> None:
        self.layer, self.weights, self.traced, self.tick = layer, weights, traced, tick
        self.points: dict[str, Point] = {}  # in the order of running
        self.peak = 0.0  # the largest value inside the experts
        self._run: Run
        self._called: set[str] = set()
        self._target = ""
        self._nudge: Tensor | None = None  # [L, E], while near ties in routing are tried
        if experts := layer.parts.get("experts"):
            self._experts_name = name_of(layer, experts)
            self._block_name = self._experts_name.rpartition(".")[0]

    def run(self, runs: Sequence[Run], target: str = "", only: Tensor | None = None) -> None:
        """With a `target` tensor, only what that takes is computed, and the experts `only` for those rows."""
        self._target = target
        with self._hooked():
            for run in runs:
                self._forward(run)
            waiting = [run for run in runs if run.routing and target not in run.ours]
            for run in waiting:
                self._route(run)
            if waiting := [run for run in waiting if target not in run.ours]:
                self._run_experts(waiting, only)
            for run in waiting:
                self._forward(run)

    def _forward(self, run: Run) -> None:
        self._run, self._called = run, set()
        with replaced({}):
            first = Point(LAYER_INPUT, "", EMBEDDING if self.layer.index == 0 else RESIDUAL, required=True)
            given = run.given.with_hidden(self._meet(first, run.given.hidden))
            if (output := self.layer.call(given, self._handlers)) is not None:
                run.output = output
                self._meet(Point(LAYER_OUTPUT, "", RESIDUAL, required=True), main_output(output))

    def _meet(self, point: Point, tensor: Tensor, axis: int | None = None) -> Tensor:
        """Keeps ours, and gives the engine's in the same shape."""
        run, name = self._run, point.tensor
        axis = token_axis(tensor, len(run)) if axis is None else axis
        if name in self._called or not tensor.ndim or tensor.shape[axis] % len(run):
            return tensor
        self._called.add(name)
        self.points.setdefault(name, point)
        by_token = tensor.movedim(axis, 0)
        if name not in run.ours:
            run.ours[name] = by_token.reshape(len(run), -1).clone()  # some layers add to it in place
        if name == self._target:
            raise Stop
        if (theirs := self.traced.whole(name, run.ours[name], run.rows)) is None:
            return tensor
        theirs = jittered(theirs, name) if run.jittered else theirs
        return theirs.to(tensor.dtype, copy=True).reshape(by_token.shape).movedim(0, axis)

    @property
    def _handlers(self) -> dict[str, Any]:
        return {"experts": self._experts} if self.layer.experts else {}

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        layer, products = self.layer, {}
        with ExitStack() as hooks:
            for module, given, made in module_points(layer):
                if given:
                    before = partial(self._before, given)
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                if made.step == ROUTER and not is_linear(module):
                    hooks.enter_context(hooked_logits(module, partial(self._logits, made)))
                    continue
                # A norm's other hook rounds it for the cache, and a linear's is part of its product.
                hooks.enter_context(module.register_forward_hook(partial(self._after, made), prepend=made.step == NORM))
                if is_linear(module):
                    products[module] = partial(self._product, made.tensor, module)
            if attention := layer.parts.get("attention"):
                hook = partial(self._attention, name_of(layer, attention), attention)
                hooks.enter_context(attention_hook(attention, AFTER_ROPE, hook))
            if layer.experts:
                block = layer.module.get_submodule(self._block_name)
                hooks.enter_context(block.register_forward_pre_hook(self._before_block, with_kwargs=True))
            with replaced(products):
                yield

    def _before(self, point: Point, _: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        given = Arguments(args, kwargs)
        return given.with_hidden(self._meet(point, given.hidden)) if args or "hidden_states" in kwargs else None

    def _before_block(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._run.block_arguments = Arguments(args, kwargs)

    def _after(self, point: Point, _: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(main := main_output(output), Tensor):
            return None
        if self.layer.experts and point.module == self._block_name and not self._has(self._experts_name):
            point = Point(point.tensor, self._experts_name, EXPERTS, required=True)
        met = self._logits(point, main) if point.step == ROUTER else self._meet(point, main)
        return (met, *output[1:]) if isinstance(output, tuple) else met

    def _has(self, module: str) -> bool:
        return tensor_name(f"{module}.output") in self.traced.copies

    def _product(self, name: str, module: nn.Module, given: Arguments) -> Tensor:
        """It is not computed where the engine's will take its place, and ours is not wanted."""
        if name in self.traced.copies and (name in self._run.ours or self._target not in ("", name)):
            width = self.traced.copies[name][0].shape[1] * len(self._run) // given.hidden.shape[:-1].numel()
            return given.hidden.new_zeros(*given.hidden.shape[:-1], width)
        return given.to(partial(type(module).forward, module))

    def _attention(self, name: str, module: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        query, key = (self._meet(Point(kind, name, ROPE), x, axis=2) for kind, x in ((QUERY, query), (KEY, key)))
        if (width := getattr(module, "qk_rope_head_dim", 0)) and KEY not in self.traced.copies:  # one for all heads
            positional = self._meet(Point(POSITIONAL_KEY, name, ROPE), key[:, :1, :, -width:], axis=2)
            key = torch.cat([key[..., :-width], positional.expand(*key.shape[:-1], -1)], -1)
        return query, key, value

    def _logits(self, point: Point, logits: Tensor) -> Tensor:
        logits = self._meet(point, logits)
        if self._nudge is None or self._nudge.numel() != logits.numel():
            return logits
        return (logits + BF16_STEP * logits.abs() * self._nudge.view_as(logits)).to(logits.dtype)

    def _experts(self, given: Arguments) -> Tensor:
        run = self._run
        if run.shares is None:
            run.routing = (*given.args, *given.kwargs.values())
            raise Stop
        return run.shares.double().sum(1).float().to(run.shares.dtype)

    def _route(self, run: Run) -> None:
        """The experts get the engine's own choice, and the choice is judged apart."""
        x, ids, weights = run.routing
        ours, theirs = self._by_expert(ids, weights), self.traced.routing(run.rows)
        router = self.layer.parts.get("router")
        module = self._block_name if router is None else name_of(self.layer, router)
        self.points.setdefault(TOPK_IDS, Point(TOPK_IDS, module, ROUTING, required=True))
        if theirs is None or theirs[0].shape != ids.shape:
            own = self._marked(ids)
            run.tied = torch.stack([(other != own).any(1) for other in self._near_ties(run, ~own, own)]).any(0)
        else:
            wanted = self._marked(theirs[0])
            run.chosen, differs = self._by_expert(*theirs), (wanted != self._marked(ids)).any(1)
            for other in self._near_ties(run, wanted, wanted) if differs.any() else ():
                ours = torch.where((differs & (other == wanted).all(1))[:, None], run.chosen, ours)
            known = (theirs[0] >= 0) & (theirs[0] < self.layer.expert_count)
            ids, weights = theirs[0] * known, theirs[1] * known
        run.ours[TOPK_IDS], run.routing = ours, (x, ids, weights)

    def _near_ties(self, run: Run, favoured: Tensor, chosen: Tensor) -> Iterator[Tensor]:
        """The experts that are chosen if rounding goes the way of the `favoured`, or of their groups. All [L, E]."""
        groups = getattr(self.layer.config, "n_group", None) or 1
        ways = [2.0 * favoured - 1]
        if groups > 1 and favoured.shape[1] % groups == 0:
            inside = chosen.unflatten(1, (groups, -1)).any(2).repeat_interleave(favoured.shape[1] // groups, 1)
            by_group = (2.0 * inside - 1) * (1 if favoured is chosen else -1)
            ways += [by_group, (by_group + ways[0]) / 2]
        for way in ways:
            self._run, self._called, self._nudge = run, set(), way

            def nudged(scores: Tensor, way: Tensor = way) -> Tensor:
                fits = scores.numel() == way.numel()
                return (scores * (1 + BF16_STEP * way.view_as(scores))).to(scores.dtype) if fits else scores

            with ResultsOf(_SCORING, nudged):
                self.layer.call(run.block_arguments, self._handlers, self._block_name)
            self._nudge = None
            yield self._marked(run.routing[1])

    def _by_expert(self, ids: Tensor, weights: Tensor) -> Tensor:
        """[L, E]. An id out of range counts for no expert."""
        count = self.layer.expert_count
        ids = ids.long().where((ids >= 0) & (ids < count), count)
        return torch.zeros(len(ids), count + 1, device=ids.device).scatter_add_(1, ids, weights.float())[:, :count]

    def _marked(self, ids: Tensor) -> Tensor:
        return self._by_expert(ids, torch.ones_like(ids)) > 0

    def _run_experts(self, runs: Sequence[Run], only: Tensor | None) -> None:
        """All the runs at once, so that each expert is read once. Those that no token chose are not read."""

        def read(projection: str, expert: int) -> Weight:
            self.tick()
            return self.weights.read(Key(self.layer.index, projection, expert)).to(x.device)

        def activation(*products: Tensor) -> Tensor:
            inner = self.layer.function.activation(*products)
            self.peak = max(self.peak, *(one.abs().max().item() for one in (*products, inner)))
            return inner

        function = replace(self.layer.function, activation=activation)
        x, ids, weights = (torch.cat(column) for column in zip(*(run.routing for run in runs), strict=True))
        shares = x.new_zeros(*ids.shape, x.shape[1])
        rows = torch.arange(len(x), device=x.device) if only is None else only
        rows = rows[x[rows].isfinite().all(1)]  # or one token's NaN would spoil a scale that all share
        if len(rows):
            pairs = x[rows].repeat_interleave(ids.shape[1], 0), ids[rows].view(-1, 1), weights[rows].view(-1, 1)
            shares[rows] = moe_forward(*pairs, read, function).unflatten(0, (len(rows), -1)).to(x.dtype)
        for run, own in zip(runs, shares.split(list(map(len, runs))), strict=True):
            run.shares = own
