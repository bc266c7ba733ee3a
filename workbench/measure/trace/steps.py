"""The emulation's tensors beside the engine's, one step at a time. Letters: T tokens, W width, K experts a token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.engines.tracing.trace import ByRank, Trace
from workbench.engines.worker.recorder import LAYER_INPUT, LOGITS, LOGITS_ROWS, NORM_OUTPUT, TOPK_IDS
from workbench.errors import NotRunnable, WorkbenchError
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.measure.known_faults import KnownFault
from workbench.measure.trace.rounding import Roundings
from workbench.runners.emulation.layer import Layer, load_layer
from workbench.runners.emulation.linear import linear
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.points import EXPERTS, HEAD, NORM, RESIDUAL, SAMPLING, Point
from workbench.runners.emulation.replay import Replay, Run, jittered
from workbench.runners.emulation.streaming import BatchedModel, SequenceBatch, State
from workbench.runners.runner import LAYER_OUTPUT, Tick
from workbench.runners.traced import TracedLayer


@dataclass(frozen=True, eq=False)
class Step:
    """Its tensors have a row for each of `tokens`."""

    layer: int | None  # None is after the last
    point: Point
    tokens: Tensor  # their numbers among the trace's
    copies: list[Tensor]  # the engine's: one, or one for each rank where they differ. Empty if it was not recorded
    expected: list[Tensor]  # without rounding, and with it if that is another
    jittered: Tensor
    # Ours under a fault, for some tokens of one sequence. None where that cannot be computed.
    trial: Callable[[KnownFault, Tensor], Tensor | None]
    partial_sums: list[Tensor] = field(default_factory=list)  # the ranks' own, where the engine's is their sum
    slices: int = 1  # by columns, among the ranks
    shares: Tensor | None = None  # of the experts: [T, K, W], each chosen one's part
    ids: Tensor | None = None  # [T, K]
    roundings: int = 0  # quantized products or caches, one after another
    peak: float = 0  # the largest value inside the experts
    covers: frozenset[str] = frozenset()  # the steps before it that the trace has no tensor of
    replay: Replay | None = None  # with `runs`, all that went into it
    runs: list[Run] = field(default_factory=list)

    def of_rows(self, rows: Tensor) -> Step:
        lists = ("copies", "expected", "partial_sums")
        cut = {name: [tensor[rows] for tensor in getattr(self, name)] for name in lists}
        cut |= {
            name: one[rows]
            for name in ("tokens", "jittered", "shares", "ids")
            if (one := getattr(self, name)) is not None
        }
        return replace(self, **cut)  # type: ignore[arg-type]


class Stepper:
    """It holds one layer, and what that gave the next beside the hidden state."""

    def __init__(self, trace: Trace, weights: Roundings, meta_model: MetaModel) -> None:
        self.trace, self.weights, self.meta_model = trace, weights, meta_model
        sequences, device = [sequence.ids for sequence in trace.sequences], meta_model.device
        self.spans = [slice(*ends) for ends in pairwise(accumulate(map(len, sequences), initial=0))]
        self.tokens = torch.arange(trace.count, device=device)
        batches = [
            SequenceBatch(torch.tensor([ids], device=device), self.tokens[None, span], self.tokens[: len(ids)])
            for ids, span in zip(sequences, self.spans, strict=True)
        ]
        self._model = BatchedModel(meta_model, Tokens(sequences, None), batches)
        self._start = self._model.start(weights.rounded)
        self._carried: dict[int, tuple[tuple[object, ...] | None, ...]] = {}

    def steps(self, index: int, tick: Tick) -> list[Step]:
        """In the order of running. Raises NotRunnable."""
        recorded = self.trace.read(index)
        following = self.trace.read(index + 1 if index + 1 < len(self.meta_model) else None).get(LAYER_INPUT)
        traced = TracedLayer(
            recorded | ({LAYER_OUTPUT: following} if following else {}), self.meta_model.config, self.meta_model.device
        )
        state = self._state(index, recorded)
        self._model.require_streaming(index, state)
        inputs = self._model.inputs(index, state)

        def runs(jittered: bool = False) -> list[Run]:
            return [Run(given, span, jittered) for given, span in zip(inputs, self.spans, strict=True)]

        def replayed(weights: Weights, own: list[Run]) -> Replay:
            replay = Replay(load_layer(weights, self.meta_model, index), weights, traced, tick)
            replay.run(own)
            return replay

        sides, moved, differ = [runs()], runs(jittered=True), self.weights.differ(index)
        replay = replayed(self.weights.exact, sides[0] if differ else [*sides[0], *moved])
        if differ:
            sides.append(runs())
            replayed(self.weights.rounded, [*sides[1], *moved])
        self._carried = {index + 1: state.after(self._model.batches, [run.output for run in sides[0]]).carried}
        steps, covers = [], frozenset[str]()
        for point in replay.points.values():
            steps.append(step := replace(self._step(replay, point, sides, moved), covers=covers))
            covers = frozenset() if step.copies else covers | {point.step}
        return steps

    def last_steps(self) -> Iterator[Step]:
        """The final norm, and the head."""
        recorded, meta_model = self.trace.read(None), self.meta_model
        state = self._state(len(meta_model), recorded)
        traced = TracedLayer(recorded, meta_model.config, meta_model.device)

        def trial(fault: KnownFault, tokens: Tensor) -> Tensor:
            with fault.alter(meta_model.model, 0):
                return self._model.final_norm(state)[1][tokens]

        assert state.hidden is not None
        traced.whole(LAYER_INPUT, state.flat, slice(None))
        given = traced.copies[LAYER_INPUT]
        yield Step(None, Point(LAYER_INPUT, "", RESIDUAL), self.tokens, given, [state.flat], state.flat, trial)
        moved = state._replace(hidden=jittered(state.flat, LAYER_INPUT).to(state.hidden).view_as(state.hidden))
        ours, noisy = (self._model.final_norm(one)[1] for one in (state, moved))
        normed = traced.whole(NORM_OUTPUT, ours, slice(None))
        point = Point(NORM_OUTPUT, "norm", NORM, required=True)
        yield Step(None, point, self.tokens, traced.copies.get(NORM_OUTPUT, []), [ours], noisy, trial)
        yield (head := self._head_step(recorded, self._model.final_norm(state, normed)[2]))
        if head.copies:
            yield from self._sampling_step(head)

    def _sampling_step(self, head: Step) -> Iterator[Step]:
        """The chosen token's probability over the likeliest one's, by the engine's own logits."""
        chosen = {
            span.start + at - 1: sequence.ids[at]
            for sequence, span in zip(self.trace.sequences, self.spans, strict=True)
            for at in range(sequence.greedy_from or len(sequence.ids), len(sequence.ids))
        }
        if rows := [row for row, token in enumerate(head.tokens.tolist()) if token in chosen]:
            logits, tokens = head.copies[0][rows].float(), head.tokens[rows]
            ids = tokens.new_tensor([chosen[token] for token in tokens.tolist()])
            ratio = (logits.gather(1, ids[:, None]) - logits.amax(1, keepdim=True)).exp()
            ones = torch.ones_like(ratio)
            yield Step(None, Point(SAMPLING, "sampler", SAMPLING), tokens, [ratio], [ones], ones, lambda *_: None)

    def _head_step(self, recorded: ByRank, normed: Tensor) -> Step:
        point = Point(LOGITS, "lm_head", HEAD, required=True)
        if LOGITS not in recorded or recorded[LOGITS][0].shape[1] < self.meta_model.vocabulary:
            return self._unrecorded(None, point)
        tokens = recorded[LOGITS_ROWS][0].to(normed.device)
        x, theirs = normed[tokens], recorded[LOGITS][0].to(normed.device)[:, : self.meta_model.vocabulary]
        ours, noisy = self._logits(self.weights.rounded, torch.cat([x, jittered(x, LOGITS).to(x)])).chunk(2)
        is_quantized = self.weights.rounded.scheme(self.meta_model.head_key(self.weights.rounded)).format.quantized
        exact = [self._logits(self.weights.exact, x)] if is_quantized else []
        return Step(None, point, tokens, [theirs], [*exact, ours], noisy, lambda *_: None, roundings=int(is_quantized))

    def _unrecorded(self, layer: int | None, point: Point) -> Step:
        return Step(layer, point, self.tokens[:0], [], [], self.tokens[:0], lambda *_: None)

    def _logits(self, weights: Weights, x: Tensor) -> Tensor:
        meta_model = self.meta_model
        tiles = (weights.read(meta_model.head_key(weights), ids).to(x.device) for ids in meta_model.vocabulary_tiles)
        return torch.cat([meta_model.logits(linear(x, tile)).float() for tile in tiles], 1)

    def _state(self, index: int, recorded: ByRank) -> State:
        """As the layer before left it in the engine."""
        if LAYER_INPUT not in recorded:
            raise NotRunnable("its input is not in the trace")
        hidden, (_, width) = recorded[LAYER_INPUT][0], self.meta_model.embedding_shape
        streams = self._model.inputs(0, self._start)[0].hidden.numel() // self.spans[0].stop
        if hidden.shape[1] not in (width, streams):
            model = self.weights.rounded.checkpoint.name
            sizes = f"its hidden size is {hidden.shape[1]:,}, and that of {model} is {width:,}"
            raise WorkbenchError(f"{self.trace.name} has the tensors of another model: {sizes}.")
        if index == 0:
            return self._start
        hidden = hidden.to(self._start.embedded).unflatten(1, (-1, width)).squeeze(1)
        return self._start._replace(hidden=hidden, carried=self._carried.get(index, (None,) * len(self.spans)))

    def _step(self, replay: Replay, point: Point, sides: list[list[Run]], moved: list[Run]) -> Step:
        name, runs, traced = point.tensor, sides[0], replay.traced

        def joined(own: list[Run]) -> Tensor:
            return torch.cat([run.ours[name] for run in own])

        if any(run.ours.get(name, self.tokens).shape[1:] != runs[0].ours[name].shape[1:] for run in runs):
            return self._unrecorded(replay.layer.index, point)
        copies = traced.copies.get(name, [])
        if name == TOPK_IDS:
            copies = [torch.cat([run.chosen for run in runs])] if runs[0].chosen is not None else []  # type: ignore[misc]
        step = Step(
            replay.layer.index,
            point,
            self.tokens,
            copies,
            list(map(joined, sides)),
            joined(moved),
            partial(self._trial, replay, runs, point),
            traced.partial_sums.get(name, []),
            traced.slices.get(name, 1),
            replay=replay,
            runs=runs,
        )
        if point.step != EXPERTS or not copies:
            return replace(step, roundings=int(not torch.equal(step.expected[0], step.expected[-1])))
        rounded = self.weights.rounded
        keys = (Key(step.layer, part, 0) for part in replay.layer.function.projections)
        step = replace(step, roundings=sum(rounded.scheme(key).format.quantized for key in keys))
        shares, ids = (
            torch.cat(column) for column in zip(*((run.shares, run.routing[1]) for run in runs), strict=True)
        )
        if shares.shape[2] == copies[0].shape[1]:
            step = replace(step, shares=shares, ids=ids, peak=replay.peak)
        return step if runs[0].tied is None else step.of_rows(~torch.cat([run.tied for run in runs]))  # type: ignore[misc]

    def _trial(self, replay: Replay, runs: list[Run], point: Point, fault: KnownFault, tokens: Tensor) -> Tensor | None:
        given, span = next((run.given, run.rows) for run in runs if run.rows.start <= tokens[0] < run.rows.stop)
        run, rows, weights = Run(given, span), tokens - span.start, fault.weights(replay.weights)
        layer: Layer = replay.layer
        try:
            if fault.read and point.step != EXPERTS:
                layer = load_layer(weights, self.meta_model, layer.index)
            with fault.applied(layer):
                Replay(layer, weights, replay.traced, replay.tick).run([run], point.tensor, rows)
        except NotRunnable:  # this model cannot have that fault
            return None
        return run.ours[point.tensor][rows] if point.tensor in run.ours else None
