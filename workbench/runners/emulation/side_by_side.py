"""A model and its reference as one runner, so that each weight is read once for all that needs it.

Three streams of hidden states pass through the layers: the reference; the model, quantized from the first layer on;
and the control, which is the model with the reference's config and a correct quantization of every suspect weight.
The control starts at the first of those, so a healthy model pays nothing for it. Where the reference was smoothed or
rotated to match the model, a fourth stream goes through the original.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, HEAD, Key
from workbench.formats.quantize import convert
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.runners.emulation.engine_kernel import run_kernel
from workbench.runners.emulation.layer import Layer
from workbench.runners.emulation.paired_experts import Meters, PairedExperts, WeightPair
from workbench.runners.emulation.peaks import PeakMeter
from workbench.runners.emulation.runner import Emulation, head_logits
from workbench.runners.emulation.streaming import BatchedModel, State
from workbench.runners.logits import Logits
from workbench.runners.runner import LAYERS, TOPK_IDS, TOPK_WEIGHTS, Runner, Tensors, Tick, rows_of
from workbench.runners.runtime import Runtime

Routing = tuple[Tensor, ...]  # the experts' input, topk_ids and topk_weights


class Streams(NamedTuple):
    reference: State
    model: State
    control: State | None = None  # None while it equals the model
    original: State | None = None  # None while it equals the reference


class PairedTensors(NamedTuple):
    model: Tensors
    reference: Tensors
    replayed: Tensors  # the model's parts on the reference's inputs
    emulated_experts: Tensor | None  # where `replayed` has the engine's own kernel in their place
    sample: Tensor | None = None  # the tokens that `replayed` holds, if not all
    reference_experts: dict[str, Tensor] = {}  # for `recall` to give in another run


@dataclass(eq=False)
class SideBySide(Runner[PairedTensors]):
    weights: WeightPair
    model: BatchedModel
    reference: BatchedModel  # the same object, unless the configs differ
    streams: Streams
    runtime: Runtime
    meters: Meters
    sample: Tensor | None = None  # the tokens on which routed experts are replayed, if not all
    recall: Callable[[int, Sequence[Tensor]], Tensors | None] = lambda layer, inputs: None  # the reference's experts
    gives = (LAYERS,)

    def __post_init__(self) -> None:
        self.tokens, self._entered = self.model.tokens, self.streams

    def step(self, index: int, tick: Tick) -> PairedTensors:
        streams, meters, weights = self.streams, self.meters, self.weights.model
        model, reference = self._load(index)
        hooks = [
            part.register_forward_pre_hook(partial(lambda key, _, args: meters.inputs([key], args[0]), key))
            for key, part in reference.linears.items()
        ]
        if cache := weights.kv_cache(index):
            model.hook_cache(cache.rounded)
            reference.hook_cache(partial(meters.cached, cache))
        self.reference.require_streaming(index, streams.reference)
        wanted = reference.begin(self.reference, streams.reference)
        watching = partial(meters.peaks.watching, model.module, self.model.meta_model.prefixes[index])
        if index == 0:
            meters.peaks.add(weights.slots[EMBEDDING].label, streams.model.embedded)
        with watching():
            got = model.begin(self.model, streams.model)
        control = model.begin(self.model, streams.control) if self.model is self.reference and streams.control else None
        # Before the experts' rows are in memory, since attention needs much of its own.
        replayed, emulated = {role: model.replay(role, wanted, got) for role in wanted.calls}, None
        sample, computed = self.sample if wanted.routing else None, dict[str, Tensor]()
        if wanted.routing:
            routings = [one.routing for one in (got, control) if one]
            outputs, emulated, computed = self._experts(model, reference, wanted.routing, routings, tick)
            reference.finish(wanted, outputs[0])
            replayed["experts"] = outputs[1]
            with watching():
                model.finish(got, outputs[2])
            if control:
                model.finish(control, outputs[3])
        for hook in hooks:
            hook.remove()
        replayed |= {role: model.replay(role, wanted, got) for role in wanted.calls if role not in replayed}
        self._entered, self.streams = streams, Streams(wanted.state, got.state, control.state if control else None)
        outputs_by_name = rows_of({f"{role}.output": output for role, output in replayed.items()}, sample)
        return PairedTensors(got.tensors(), wanted.tensors(), outputs_by_name, emulated, sample, computed)

    def step_back(self) -> None:
        """So that the last layer can run again."""
        self.streams = self._entered

    def step_control(self, index: int, corrected: Weights, reference: Tensors, tick: Tick) -> Tensors:
        """Runs the control's last step again with other weights, and their experts on the reference's input."""
        names = "experts.input", TOPK_IDS, TOPK_WEIGHTS
        routing = tuple(reference[name] for name in names if name in reference)
        state = self._entered.control or self._entered.model
        control = Emulation(corrected, self.reference, state, self.runtime)
        (done,), experts = control.run(index, [state], tick, [routing])
        self.streams = self.streams._replace(control=done.state)
        return {"experts.output": experts[0]} if experts else {}

    def step_original(self, index: int, transformed: bool, tick: Tick) -> None:
        """Follows each step. The stream starts at the first layer whose reference is `transformed`."""
        if state := self._entered.original or (self._entered.reference if transformed else None):
            original = Emulation(self.weights.original.dequantized(), self.reference, state, self.runtime)
            self.streams = self.streams._replace(original=original.after(index, [state], tick)[0])

    def replay_experts(self, index: int, tick: Tick) -> None:
        """Shows the meters this layer's experts, and runs nothing after them."""
        model, reference = self._load(index)
        routing = reference.begin(self.reference, self.streams.reference).routing
        PairedExperts(self.weights, index, routing, model, reference, self.meters).run([], self.runtime, tick)

    def logits_by_stream(self, transformed: bool) -> dict[str, Logits]:
        """`original` is always there, and `control` and `reference` where they differ. Each head is read once."""
        weights, streams, own, theirs = self.weights, self.streams, self.model.meta_model, self.reference.meta_model
        self.reference.require_streaming(len(theirs), streams.reference)
        for outer_key in own.parameters.keys(None):
            self.meters.weight(outer_key, *(weight.to(self.runtime.device) for weight in weights.read(outer_key)))
        key = own.head_key(weights.model)
        reads = [(weights.model, key), (weights.original, theirs.head_key(weights.original))]
        reads += [(weights.reference, HEAD)] if transformed else []
        tiles = self.runtime.read_ahead(own.vocabulary_tiles, lambda ids: [one.read(at, ids) for one, at in reads])

        @lru_cache(maxsize=1)
        def heads(ids: tuple[int, int]) -> dict[str, Weight]:
            head, *others = next(tiles)[1]  # they are asked for in order
            if key in (HEAD, reads[-1][1]):  # a head that is wrongly tied is a fault of the config
                self.meters.weight(key, head, others[-1])
            plain = [Weight(other.bf16()) for other in others]
            control = convert(plain[-1], head.scheme)
            return {"model": head, "original": plain[0], "reference": plain[-1], "control": control}

        def logits(name: str, model: BatchedModel, state: State, peaks: PeakMeter | None = None) -> Logits:
            source = head_logits(model, state, lambda ids: heads(ids)[name], peaks)
            return source._replace(vocabulary=own.vocabulary_tiles)

        outer = streams.reference.outer
        made = {"model": logits("model", self.model, streams.model, self.meters.peaks)}
        if streams.control or not all(map(torch.equal, outer.values(), streams.model.outer.values())):
            control = streams.control or streams.model
            made["control"] = logits("control", self.reference, control._replace(outer=outer))
        if streams.original:
            made["reference"] = logits("reference", self.reference, streams.reference)
        last = (streams.original or streams.reference)._replace(outer=theirs.outer_weights(weights.original))
        return made | {"original": logits("original", self.reference, last)}

    def _experts(
        self, model: Layer, reference: Layer, routing: Routing, others: list[Routing], tick: Tick
    ) -> tuple[list[Tensor], Tensor | None, dict[str, Tensor]]:
        """The outputs of the reference, the replay and the others; then `emulated_experts` and `reference_experts`."""
        index, weights, sample = model.index, self.weights.model, self.sample
        recalled = None if sample is None else self.recall(index, [*routing, sample])
        experts = PairedExperts(self.weights, index, routing, model, reference, self.meters, sample, recalled)
        batches = [model.expert_batch(*one) for one in others]
        batches[0].watch = partial(self.meters.peaks.add, weights.slots[Key(index, "down", 0)].module.place.group)
        experts.run(batches, self.runtime, tick)
        outputs, emulated = [batch.output() for batch in (experts.replayed, *batches)], None
        if real := run_kernel(weights, index, [experts.replayed, *batches], self.runtime):
            emulated, outputs = outputs[0], real
        computed = experts.reference_tensors()
        return [computed["output"] if computed else experts.reference_output(), *outputs], emulated, computed

    def _load(self, index: int) -> tuple[Layer, Layer]:
        own, theirs, weights = self.model.meta_model, self.reference.meta_model, self.weights
        model, reference = {}, {}
        for key, (weight, wanted) in self.runtime.read_ahead(own.parameters.keys(index), weights.read):
            self.meters.weight(key, weight, wanted)
            model[key], reference[key] = weight, wanted.dequantized()
        return Layer(own, index, model, weights.model), Layer(theirs, index, reference, weights.reference)
