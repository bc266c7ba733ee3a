"""One decoder layer with its weights, all but the routed experts.

A layer runs in two steps: up to its routed experts, and on from their output. Between them the experts' weights
stream past once, for every run that is waiting. The second step starts from the top, and parts that ran answer at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.checkpoint.catalog import Key
from workbench.engines.worker.module_tensors import token_axis
from workbench.errors import NotRunnable
from workbench.formats.quantize import quantize_activations
from workbench.formats.weight import Weight
from workbench.intent.rotations import Rotation
from workbench.intent.weights import Weights
from workbench.runners.emulation.attention import CacheHook, hook_cache, hooked_attention, keeps_cache
from workbench.runners.emulation.calls import Arguments, Stop, main_output, replaced
from workbench.runners.emulation.experts import ExpertBatch, TokenExpertPairs
from workbench.runners.emulation.experts_module import ExpertsModule, route_sparsely
from workbench.runners.emulation.layer_parts import parts_of
from workbench.runners.emulation.linear import linear
from workbench.runners.emulation.meta_model import MetaModel
from workbench.runners.emulation.moe import ExpertFunction, moe_forward
from workbench.runners.emulation.parameters import as_parameter
from workbench.runners.emulation.streaming import BatchedModel, SequenceBatch, State, packed
from workbench.runners.runner import LAYER_OUTPUT, TOPK_IDS, TOPK_WEIGHTS, LazyTensors, Tensors
from workbench.runners.torch_private import pytree


class Call(NamedTuple):
    arguments: Arguments
    output: Any


@dataclass
class LayerPass:
    """One pass through a layer, with what each part took and gave for each batch."""

    batches: list[SequenceBatch]
    inputs: list[Arguments]
    state: State  # before the layer, and after it once the run is finished
    globs: Sequence[str]
    calls: dict[str, list[Call]] = field(default_factory=dict)
    routing: tuple[Tensor, ...] = ()  # the experts' input [T, H], topk_ids [T, K] and topk_weights [T, K]
    modules: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # inputs and outputs that are kept, by batch

    def tensors(self) -> Tensors:
        """Once it is finished."""
        by_batch = {name: list(kept.values()) for name, kept in self.modules.items() if self._has_rows(kept)}
        for role, calls in self.calls.items():
            by_batch.pop(f"{role}.output", None)  # so that parts are in the order of running
            by_batch[f"{role}.output"] = [main_output(call.output) for call in calls]
            if role != "experts":
                by_batch[f"{role}.input"] = [call.arguments.hidden for call in calls]
        whole = dict(zip(("experts.input", TOPK_IDS, TOPK_WEIGHTS), self.routing, strict=False))
        whole[LAYER_OUTPUT] = self.state.flat
        makers = {name: partial(packed, self.batches, tensors) for name, tensors in by_batch.items()}
        return LazyTensors(makers | {name: partial(whole.__getitem__, name) for name in whole})

    def _has_rows(self, kept: dict[int, Tensor]) -> bool:
        """A row for each token, of one width. Attention's scores are as wide as their batch is long."""
        widths = {tensor.numel() // self.batches[at].ids.numel() for at, tensor in kept.items()}
        return len(kept) == len(self.batches) and len(widths) == 1


class _QuantizedLinear(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.quantized = weight
        self.bias: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """For the few models that multiply by a linear's matrix themselves."""
        return self.quantized.bf16()

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.quantized, self.bias)


class _PlainLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, Weight(self.weight), self.bias)


class Layer:
    def __init__(self, meta_model: MetaModel, index: int, weights: Mapping[Key, Weight], source: Weights) -> None:
        self.module, self.index, self.config = meta_model.empty_layer(index), index, meta_model.config
        prefix, names = meta_model.prefixes[index], meta_model.parameters
        self.parts = parts_of(self.module)
        owners = {key: self._owner(name.removeprefix(prefix))[0] for key in weights if (name := names.name(key))}
        self.linears = {key: m for key, m in owners.items() if isinstance(m, nn.Linear) and key.part.endswith("weight")}
        rotations = {names.name(key): source.rotations(key) for key in weights}
        for name, weight in names.filled(index, weights).items():
            self._place(name.removeprefix(prefix), weight, rotations.get(name, []))
        for module in self.module.modules():
            if type(module) is nn.Linear:
                module.__class__ = _PlainLinear  # in place, so that its hooks and names stay
        self.experts = ExpertsModule(self.parts["experts"]) if "experts" in self.parts else None

    def _owner(self, name: str) -> tuple[nn.Module, str, str]:
        path, _, leaf = name.rpartition(".")
        return self.module.get_submodule(path), path, leaf

    def _place(self, name: str, weight: Weight, rotations: list[Rotation]) -> None:
        owner, path, leaf = self._owner(name)
        is_linear = type(owner).forward is nn.Linear.forward
        is_quantized = weight.scale is not None and leaf == "weight"
        if is_linear and is_quantized:
            self.module.set_submodule(path, quantized := _QuantizedLinear(weight))
            self.parts = {role: quantized if part is owner else part for role, part in self.parts.items()}
            _hook_rotations(quantized, rotations)
            return
        if is_linear:
            _hook_rotations(owner, rotations)
        else:  # its own class multiplies, as a router's does, so all is done to both sides beforehand
            if is_quantized:
                owner.register_forward_pre_hook(partial(_round_input, weight))
            for rotation in reversed(rotations):
                weight = Weight(rotation.of_weight(weight.values(), undo=True))
        empty = getattr(owner, leaf)
        value = weight.bf16() if empty is None else as_parameter(weight, empty)
        setattr(owner, leaf, nn.Parameter(value, requires_grad=False) if isinstance(empty, nn.Parameter) else value)

    def hook_cache(self, hook: CacheHook) -> None:
        if keeps_cache(self.config, self.index):
            hook_cache(self.parts.get("attention"), hook, self.config)

    @cached_property
    def function(self) -> ExpertFunction:
        return self.experts.function() if self.experts else ExpertFunction()

    @property
    def expert_count(self) -> int:
        return self.experts.count if self.experts else 0

    def expert_batch(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> ExpertBatch:
        return ExpertBatch(x, TokenExpertPairs.routed(topk_ids, topk_weights, self.expert_count), self.function)

    def begin(self, model: BatchedModel, state: State, modules: Sequence[str] = ()) -> LayerPass:
        """Runs up to the routed experts, or right through a dense layer. `modules` are globs for those to keep."""
        run = LayerPass(model.batches, model.inputs(self.index, state), state, modules)
        if modules:
            run.modules["layer.input"] = {at: given.hidden.clone() for at, given in enumerate(run.inputs)}
        self._continue(run)
        if waiting := run.calls.pop("experts", None):
            given = ((*call.arguments.args, *call.arguments.kwargs.values()) for call in waiting)
            run.routing = tuple(packed(run.batches, list(column)) for column in zip(*given, strict=True))
        return run

    def finish(self, run: LayerPass, experts_output: Tensor) -> LayerPass:
        run.calls["experts"] = [Call(Arguments((), {}), experts_output[batch.rows.flatten()]) for batch in run.batches]
        return self._continue(run)

    def replay(self, role: str, theirs: LayerPass, own: LayerPass) -> Tensor:
        """One part alone, on another run's input. Attention keeps the masks and positions of its own config."""
        outputs = []
        with hooked_attention(), replaced({}):
            for at, (given, _) in enumerate(theirs.calls[role]):
                if role == "attention" and role in own.calls:
                    given = own.calls[role][at].arguments.with_hidden(given.hidden)
                outputs.append(main_output(given.to(self.parts[role])))
        return packed(theirs.batches, outputs)

    def run_whole(self, given: Arguments, expert_weight: Callable[[str, int], Weight]) -> Any:
        """In one step, as generation needs."""

        def experts(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
            return moe_forward(x, topk_ids, topk_weights, expert_weight, self.function)

        return self.call(given, {"experts": lambda routed: routed.to(experts)} if self.experts else {})

    def _continue(self, run: LayerPass) -> LayerPass:
        def answer(role: str, at: int, called: set[str], given: Arguments) -> Any:
            if role in called:
                raise NotRunnable(f"a layer calls its {role} more than once")
            called.add(role)
            calls, part = run.calls.setdefault(role, []), self.parts[role]
            if len(calls) == at:
                calls.append(Call(given, None if role == "experts" else given.to(partial(type(part).forward, part))))
            if calls[at].output is None:
                raise Stop
            return pytree().tree_map_only(Tensor, torch.clone, calls[at].output)  # some layers add to it in place

        outputs = []
        for at, given in enumerate(run.inputs):
            called: set[str] = set()
            with self._keeping(run, at):
                outputs.append(self.call(given, {role: partial(answer, role, at, called) for role in self.parts}))
        if outputs[0] is not None:
            run.state, run.inputs = run.state.after(run.batches, outputs), []
        return run

    @contextmanager
    def _keeping(self, run: LayerPass, at: int) -> Iterator[None]:
        def keep(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            for end, tensor in (("input", Arguments(args, kwargs).hidden), ("output", main_output(output))):
                if tensor.ndim == 4 and token_axis(tensor[:1], ids.shape[1]) == 2:
                    tensor = tensor.transpose(1, 2)
                kept = run.modules.setdefault(f"{name}.{end}", {})
                if name in called:
                    kept.pop(at, None)
                elif tensor.shape[:2] == ids.shape or (tensor.numel() and len(tensor) % ids.numel() == 0):
                    kept[at] = tensor.clone()  # some layers add to it in place
            called.add(name)

        ids, called = run.batches[at].ids, set[str]()
        with ExitStack() as hooks:
            for name, module in self.module.named_modules() if run.globs else ():
                if name and any(fnmatchcase(name, glob) for glob in run.globs):
                    hooks.enter_context(module.register_forward_hook(partial(keep, name), with_kwargs=True))
            yield

    def call(self, given: Arguments, by_role: Mapping[str, Callable[[Arguments], Any]], module: str = "") -> Any:
        """The layer, or one `module` of it, with those parts replaced. None if one of them stops it."""
        handlers = {self.parts[role]: handler for role, handler in by_role.items()}
        if self.experts and self.experts.routes_densely:
            block = next(module for module in self.module.modules() if self.parts["experts"] in module.children())
            handlers[block] = partial(route_sparsely, block)
        with hooked_attention(), replaced(handlers):
            return given.to(self.module.get_submodule(module))
        return None


def _hook_rotations(module: nn.Module, rotations: list[Rotation]) -> None:
    for rotation in rotations:
        turn = rotation.of_activations
        if rotation.side == "input":
            module.register_forward_pre_hook(partial(lambda turn, _, args: turn(*args), turn))
        else:
            module.register_forward_hook(partial(lambda turn, _, args, y: turn(y), turn), prepend=True)


def _round_input(weight: Weight, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *rest = args
    return quantize_activations(x.flatten(0, -2), weight.scheme, weight.input_scale).to(x.dtype).view_as(x), *rest


def load_layer(weights: Weights, meta_model: MetaModel, index: int) -> Layer:
    read = {key: weights.read(key).to(meta_model.device) for key in meta_model.parameters.keys(index)}
    layer = Layer(meta_model, index, read, weights)
    if cache := weights.kv_cache(index):
        layer.hook_cache(cache.rounded)
    return layer
