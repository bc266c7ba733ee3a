"""What a module takes, and which kernels round that. Letters: T tokens, K channels."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import EMBEDDING, FINAL_NORM, Key, key_of
from workbench.checkpoint.names import abbreviate
from workbench.formats.quantize import needs_whole_batch, quantize_activations
from workbench.formats.scheme import Scheme
from workbench.jobs.loaded.activations import EMBEDDING_MODULE, HEAD_MODULE, ExpertTensors, Place, Recorder
from workbench.jobs.loaded.names import name_of
from workbench.measure.channels import Channels, measure_channels, measure_rounding
from workbench.progress import Progress
from workbench.runners.emulation.runner import Emulation
from workbench.runners.runner import TOPK_IDS, TOPK_WEIGHTS, Tensors, run_layers


class Places:
    """From modules that are run to their weights, and back."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._weights = recorder, recorder.weights

    def find(self, name: str, keys: list[Key]) -> tuple[str, Place | str]:
        """The module whose input goes with this name, and its place or why it has no channels."""
        places = self._recorder.places
        if name not in places and keys[0].tower == "text":
            if keys[0].expert is not None and len({key.expert for key in keys}) > 1:
                group = self._weights.slots[keys[0]].module.place.group
                if keys[0].part == "down":
                    return name, places[group]._replace(projection="down")
                name = group
            elif keys[0].expert is not None:
                name = self._recorder.name_for(keys[0])
            else:
                name = self.owner(keys[0]) or name
        if name not in places:
            return "", "It is not part of the text model's layers, so it has no input here."
        if places[name].layer is None and places[name].module == EMBEDDING_MODULE:
            return name, "Its input is token ids, which are not rounded."
        return name, places[name]

    def owner(self, key: Key) -> str | None:
        """The innermost module that holds a weight which is no routed expert's."""
        around = self.modules(key.layer).items()
        if key.layer is None:
            return next((name for name, place in around if key in self.keys(place)), None)
        holding = [(len(place.module), name) for name, place in around if key.part.startswith(self.prefix(place))]
        return max(holding)[1] if holding else None

    def modules(self, layer: int | None) -> dict[str, Place]:
        """Without single experts."""
        return {name: one for name, one in self._recorder.places.items() if one.layer == layer and one.expert is None}

    def keys(self, place: Place) -> list[Key]:
        if place.layer is None:
            head = self._recorder.meta_model.head_key(self._weights)
            key = {EMBEDDING_MODULE: EMBEDDING, HEAD_MODULE: head}.get(place.module, FINAL_NORM)
            return [key] if key in self._weights.slots else []
        every, prefix = self._weights.catalog.layers[place.layer], self.prefix(place)
        routed = [key for key in every if key.expert is not None and place.expert in (None, key.expert)]
        routed = [key for key in routed if place.projection in ("", key.part)]
        if place.expert is not None or place.projection:
            return routed
        experts = self.experts(place.layer)
        own = [key for key in every if key.expert is None and key.part.startswith(prefix)]
        return own + (routed if experts and self.prefix(experts).startswith(prefix) else [])

    def experts(self, layer: int) -> Place | None:
        key = next((key for key in self._weights.catalog.layers[layer] if key.expert is not None), None)
        return key and self._recorder.places[self._weights.slots[key].module.place.group]

    def prefix(self, place: Place) -> str:
        """What the parts of its keys start with."""
        return place.module and key_of(f"{self._recorder.meta_model.prefixes[place.layer or 0]}{place.module}.").part


class _Input(NamedTuple):
    values: Tensor  # [T, K]
    positions: Tensor  # each row's token
    readers: dict[Key, Tensor | None]  # the matrices that multiply it, with their rows if they take only some
    batch_amax: Tensor | None = None  # where the kernel is given other rows with these


class InputReader:
    def __init__(self, recorder: Recorder, runner: Emulation) -> None:
        """`runner` is about to enter the module's layer."""
        self._recorder, self._runner, self._weights = recorder, runner, recorder.weights
        self._places, self._every = Places(recorder), torch.arange(runner.tokens.count)
        self._notes: list[str] = []

    def measure(self, place: Place, progress: Progress) -> tuple[Channels | None, list[str]]:
        """Also says what is not rounded, or why there are no channels."""
        runner, channels = self._runner, None
        if place.layer is None:
            is_head = place.module == HEAD_MODULE
            x = runner.model.head_input(runner.state) if is_head else runner.model.final_norm(runner.state)[0]
            readers = dict.fromkeys(self._places.keys(place) if is_head else ())
            return self._measured(_Input(x.cpu(), self._every, readers)), self._notes
        runner.modules = [place.module, f"{place.module}.*", place.module.rpartition(".")[0]]
        for index, (tensors,) in run_layers([runner], [place.layer], progress, "Running", [self._weights.checkpoint]):
            of_experts = place.expert is not None or place.projection
            given = self._of_experts(index, place, tensors) if of_experts else self._of_module(index, place, tensors)
            channels = given and self._measured(given)
        return channels, self._notes

    def _of_module(self, layer: int, place: Place, tensors: Tensors) -> _Input | None:
        """Its readers are found by what they were given, since families arrange their modules in many ways."""

        def input_of(module: str) -> Tensor | None:
            return tensors[name].cpu() if (name := f"{module or 'layer'}.input") in tensors else None

        experts, modules = self._places.experts(layer), self._places.modules(layer)
        if (x := tensors["experts.input"].cpu() if place == experts else input_of(place.module)) is None:
            self._notes.append("It is not called once with a row for each token, so its input is not shown.")
            return None
        keys, readers = self._places.keys(place), dict[Key, Tensor | None]()
        for key in (key for key in keys if key.expert is None and self._is_matrix(key)):
            owner = modules[self._places.owner(key) or ""].module
            if not owner or any(other.module.startswith(f"{owner}.") for other in modules.values()):
                continue  # a container's own code uses it
            own, outer = input_of(owner), input_of(owner.rpartition(".")[0])
            # The input of a quantized router is rounded before it can be kept.
            if own is not None and outer is not None and own.shape == outer.shape and not _same(own, outer):
                scheme, input_scale = self._kernel(key)
                if _same(own, quantize_activations(outer, scheme, input_scale).to(own.dtype)):
                    own, x = outer, outer if owner == place.module else x
            if own is not None and _same(own, x):
                readers[key] = None
        routed = [key for key in keys if key.expert is not None and key.part != "down"]
        if routed and _same(tensors["experts.input"].cpu(), x):
            if ExpertTensors(self._recorder, layer, tensors, self._every).function.weights_inputs:
                self._notes.append("Each expert takes it times its routing weight. Inspect one to see that rounded.")
            else:
                topk_ids = tensors[TOPK_IDS].cpu()
                readers |= {key: topk_ids.eq(key.expert or 0).any(1).nonzero()[:, 0] for key in routed}
        return _Input(x, self._every, readers)

    def _of_experts(self, layer: int, place: Place, tensors: Tensors) -> _Input | None:
        """One expert's rows, or those of all, one expert after another."""
        source = ExpertTensors(self._recorder, layer, tensors, self._every)
        topk_ids, topk_weights = tensors[TOPK_IDS].cpu(), tensors[TOPK_WEIGHTS].float().cpu()
        used = topk_ids.unique().tolist()
        if place.expert is not None and place.expert not in used:
            self._notes.append(f"No token was routed to this expert, of the {len(topk_ids):,} that were run.")
            return None
        keys = [key for key in self._places.keys(place) if place.projection or key.part != "down"]
        whole_batch = any(needs_whole_batch(*self._kernel(key)) for key in keys[:2])
        inputs, positions, rows, start, peaks = [], [], {}, 0, []
        for expert in used if whole_batch or place.expert is None else [place.expert]:
            one = source.activation(place._replace(expert=expert), topk_ids, topk_weights)
            peaks.append(one.input.abs().amax())
            if place.expert in (None, expert):
                inputs.append(one.input)
                positions.append(one.tokens)
                rows[expert], start = torch.arange(start, start + len(one.input)), start + len(one.input)
        readers: dict[Key, Tensor | None] = {key: rows.get(key.expert, self._every[:0]) for key in keys}
        return _Input(torch.cat(inputs), torch.cat(positions), readers, torch.stack(peaks).amax())

    def _is_matrix(self, key: Key) -> bool:
        """The experts' biases have two dimensions too."""
        slot = self._weights.slots[key]
        return len(slot.shape) == 2 and slot.module.name in self._weights.checkpoint.modules

    def _kernel(self, key: Key) -> tuple[Scheme, Tensor | None]:
        weight = self._weights.read(key, (0, 1))
        return weight.scheme, weight.input_scale

    def _measured(self, given: _Input) -> Channels:
        x, catalog = given.values, self._weights.catalog
        alike, unrounded, kernels = (
            defaultdict(list),
            defaultdict(list),
            {key: self._kernel(key) for key in given.readers},
        )
        for key, (scheme, input_scale) in kernels.items():
            if scheme.activations != "none":
                alike[scheme, None if input_scale is None else repr(input_scale.tolist())].append(key)
            else:
                unrounded["quantized, but only the weights" if scheme.format.quantized else "not quantized"].append(key)
        roundings, amax = [], x.abs().amax() if given.batch_amax is None else given.batch_amax
        for keys in alike.values():
            some = [rows for key in keys if (rows := given.readers[key]) is not None]
            if len(own := x[torch.cat(some).unique()] if len(some) == len(keys) else x):
                names = [name_of(catalog, key) for key in keys]
                roundings.append(measure_rounding(names, own, *kernels[keys[0]], amax))
        for why, keys in unrounded.items():
            names = [name_of(catalog, key) for key in keys]
            self._notes.append(f"{abbreviate(names)}: {why}, so the input is not rounded there.")
        if not given.readers and not self._notes:
            self._notes.append("No quantized module reads this input as it is, so it is not rounded here.")
        roundings.sort(key=lambda one: -(one.clipped + one.flushed))
        return measure_channels(x, given.positions, self._runner.tokens, roundings)


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one.float(), other.float(), rtol=0, atol=0, equal_nan=True)
