"""What chosen modules take and give on some prompts. Letters: T tokens, K experts a token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, Key
from workbench.checkpoint.names import EXPERT_NAMES, PROJECTIONS, abbreviate
from workbench.engines.worker.recorder import is_norm
from workbench.errors import WorkbenchError
from workbench.formats.weight import row_tiles
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.jobs.loaded.names import matching
from workbench.measure.trace.naming import Names
from workbench.progress import Progress
from workbench.runners.emulation.layer import load_layer
from workbench.runners.emulation.layer_parts import parts_of
from workbench.runners.emulation.linear import linear
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.moe import ExpertFunction
from workbench.runners.emulation.points import is_linear
from workbench.runners.emulation.runner import Emulation
from workbench.runners.runner import LAYER_OUTPUT, TOPK_IDS, TOPK_WEIGHTS, Tensors, run_layers
from workbench.runners.runtime import Runtime

EMBEDDING_MODULE, NORM_MODULE, HEAD_MODULE = "embedding", "norm", "head"  # outside the layers


@dataclass(frozen=True, repr=False)
class Activation:
    """One module's. Tensors are float32 on the CPU, with a row for each of `tokens`."""

    input: Tensor  # of the embedding, the token ids
    output: Tensor  # of a router, its logits; of one expert, before its routing weight
    tokens: Tensor  # their numbers among all the tokens. One expert has only those that were routed to it
    topk_ids: Tensor | None = None  # [T, K], the routing of the layer that the module is in
    topk_weights: Tensor | None = None

    def __repr__(self) -> str:
        return f"<input {list(self.input.shape)}, output {list(self.output.shape)}>"


@dataclass(frozen=True, repr=False)
class Activations(Mapping[str, Activation]):
    """By module, in the order of running. The tokens are those of the prompts, one prompt after another."""

    modules: dict[str, Activation]
    ids: list[int]
    tokens: list[str]
    prompts: list[int]  # for each token, its prompt's place among those given, from 0
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Activation:
        return self.modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.modules)

    def __len__(self) -> int:
        return len(self.modules)

    def __repr__(self) -> str:
        lines = [f"{name}: {one}" for name, one in list(self.modules.items())[:20]]
        more = [f"and {len(self) - 20:,} more"] if len(self) > 20 else []
        return "\n".join([f"Activations on {len(self.ids):,} tokens", *lines, *more, *self.notes])

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.modules)


class Place(NamedTuple):
    layer: int | None
    module: str  # transformers' name within the layer; empty for the layer itself
    widths: float  # of its input and output together, for an average token
    expert: int | None = None
    projection: str = ""  # of that expert; empty for all of it


class Recorder:
    """The modules of one model whose activations can be asked for."""

    def __init__(self, weights: Weights, meta_model: MetaModel, runtime: Runtime) -> None:
        self.weights, self.meta_model, self.runtime = weights, meta_model, runtime
        self._names = Names(weights, meta_model)

    @cached_property
    def places(self) -> dict[str, Place]:
        """By the checkpoint's names, in the order of running."""
        hidden, names = self.meta_model.embedding_shape[1], self._names
        places = {self.weights.slots[EMBEDDING].module.name: Place(None, EMBEDDING_MODULE, hidden)}
        for index in range(len(self.meta_model)):
            places |= self._in_layer(index, hidden)
        places[names.module(None, "norm")] = Place(None, NORM_MODULE, 2 * hidden)
        return places | {names.module(None, "lm_head"): Place(None, HEAD_MODULE, hidden + self.meta_model.vocabulary)}

    def name_for(self, key: Key) -> str:
        """Of the module whose input this weight is applied to."""
        slot = self.weights.slots[key]
        return slot.module.name if key.expert is None else self._expert_name(key)

    def record(self, tokens: Tokens, patterns: Sequence[str], budget: int, progress: Progress) -> Activations:
        """Runs the layers up to the last that is asked for. `budget` is in bytes."""
        model = self.weights.checkpoint.name
        wanted = {name for pattern in patterns for name in matching(self.places, pattern, model)}
        places = {name: place for name, place in self.places.items() if name in wanted}
        if (size := 4 * tokens.count * sum(place.widths for place in places.values())) > budget:
            raise WorkbenchError(
                f"The activations of {len(places):,} modules on {tokens.count:,} tokens would take "
                f"{size / 1e9:,.3g} GB, and the memory budget is {budget / 1e9:,.3g} GB. "
                "Ask for fewer modules or tokens, or raise `memory`."
            )
        by_prompt = sorted(range(len(tokens.sequences)), key=tokens.prompts.__getitem__)
        starts = [0, *torch.tensor(list(map(len, tokens.sequences))).cumsum(0).tolist()]
        order = torch.cat([torch.arange(starts[at], starts[at + 1]) for at in by_prompt])
        ids = [id for at in by_prompt for id in tokens.sequences[at]]
        made = dict(self._run(tokens, places, order, progress))
        left = [name for name in places if name not in made]
        why = f"is not called once with a row for each token, and has no activations: {abbreviate(left)}."
        if left and (not made or not set(left).isdisjoint(patterns)):
            raise WorkbenchError(f"This {why}")
        return Activations(
            {name: made[name] for name in places if name in made},
            ids,
            [tokens.decode([id]) for id in ids],
            [tokens.prompts[at] - 1 for at in by_prompt for _ in tokens.sequences[at]],
            [*tokens.notes, *([f"Left out, since each {why}"] if left else [])],
        )

    def _in_layer(self, index: int, hidden: int) -> dict[str, Place]:
        layer, places = self.meta_model.layers[index], {}
        parts = parts_of(layer)
        inside = {one for role in ("router", "experts") if role in parts for one in parts[role].modules()}
        for name, module in layer.named_modules():
            is_leaf = is_norm(module) or is_linear(module)
            if module in parts.values() or (module not in inside and (is_leaf or any(module.children()))):
                widths = module.in_features + module.out_features if hasattr(module, "in_features") else 2 * hidden
                places[self._names.module(index, name)] = Place(index, name, widths)
            if module is parts.get("experts"):
                places |= self._experts(index, name, hidden)
        return places

    def _experts(self, index: int, module: str, hidden: int) -> dict[str, Place]:
        keys = [key for key in self.weights.catalog.layers[index] if key.expert is not None]
        count = 1 + max(key.expert or 0 for key in keys)
        share, places = (getattr(self.meta_model.config, "num_experts_per_tok", None) or 1) / count, {}
        for key in keys:
            name, shape = self._expert_name(key), self.weights.slots[key].shape
            places[name.rpartition(".")[0]] = Place(index, module, 2 * hidden * share, key.expert)
            places[name] = Place(index, module, sum(shape) * share, key.expert, key.part)
        return places

    def _expert_name(self, key: Key) -> str:
        slot = self.weights.slots[key]
        if slot.index is None and slot.half is None:
            return slot.module.name
        return f"{slot.module.place.group}.{key.expert}.{EXPERT_NAMES['gate_proj'][PROJECTIONS.index(key.part)]}"

    def _run(
        self, tokens: Tokens, places: dict[str, Place], order: Tensor, progress: Progress
    ) -> Iterator[tuple[str, Activation]]:
        def rows(tensor: Tensor) -> Tensor:
            return (tensor.float() if tensor.is_floating_point() else tensor).cpu()[order]

        every = torch.arange(len(order))
        outside = {place.module: name for name, place in places.items() if place.layer is None}
        layers = [place.layer for place in places.values() if place.layer is not None]
        count = len(self.meta_model) if outside.keys() - {EMBEDDING_MODULE} else max(layers, default=-1) + 1
        modules = sorted({place.module for place in places.values() if place.layer is not None})
        runner = Emulation.start(self.weights, self.meta_model, tokens, self.runtime, modules)
        if EMBEDDING_MODULE in outside:
            ids = torch.tensor([id for sequence in tokens.sequences for id in sequence])
            yield outside[EMBEDDING_MODULE], Activation(rows(ids), rows(runner.state.embedded), every)
        for index, (tensors,) in run_layers([runner], range(count), progress, "Running", [self.weights.checkpoint]):
            routing = [rows(tensors[name]) for name in (TOPK_IDS, TOPK_WEIGHTS) if name in tensors and index in layers]
            experts = ExpertTensors(self, index, tensors, order)
            for name, place in places.items():
                if place.layer != index:
                    continue
                if place.expert is not None:
                    yield name, experts.activation(place, *routing)
                    continue
                ends = (f"{place.module or 'layer'}.input", f"{place.module}.output" if place.module else LAYER_OUTPUT)
                if all(end in tensors for end in ends):
                    yield name, Activation(rows(tensors[ends[0]]), rows(tensors[ends[1]]), every, *routing)
        if NORM_MODULE in outside:
            given, made, _ = runner.model.final_norm(runner.state)
            yield outside[NORM_MODULE], Activation(rows(given), rows(made), every)
        if HEAD_MODULE in outside:
            given, key = runner.model.head_input(runner.state), self.meta_model.head_key(self.weights)
            tiles = (self.weights.read(key, ids).to(given.device) for ids in row_tiles(self.meta_model.head_shape))
            made = torch.cat([linear(given, tile).cpu() for tile in tiles], 1)
            yield outside[HEAD_MODULE], Activation(rows(given), rows(made), every)


@dataclass
class ExpertTensors:
    """The fast path keeps no single expert's tensors, so those that are asked for are computed again."""

    recorder: Recorder
    layer: int
    tensors: Tensors
    order: Tensor

    @cached_property
    def function(self) -> ExpertFunction:
        return load_layer(self.recorder.weights, self.recorder.meta_model, self.layer).function

    def activation(self, place: Place, topk_ids: Tensor, topk_weights: Tensor) -> Activation:
        function, device = self.function, self.recorder.runtime.device
        tokens, slots = topk_ids.eq(place.expert or 0).nonzero().T
        x = self.tensors["experts.input"][self.order[tokens].to(device)]
        if function.weights_inputs:
            x = (x * topk_weights[tokens, slots, None].to(device)).to(x.dtype)

        def project(projection: str, inputs: Tensor) -> Tensor:
            weight = self.recorder.weights.read(Key(self.layer, projection, place.expert)).to(device)
            if not len(inputs):
                return inputs.new_empty(0, weight.data.shape[0])
            return linear(
                inputs, weight, function.biases[projection][place.expert] if projection in function.biases else None
            )

        if place.projection in ("gate", "up"):
            ends = x, project(place.projection, x)
        else:
            inner = function.activation(*(project(name, x) for name in function.projections[:-1]))
            ends = inner if place.projection else x, project("down", inner)
        return Activation(ends[0].float().cpu(), ends[1].float().cpu(), tokens, topk_ids, topk_weights)
