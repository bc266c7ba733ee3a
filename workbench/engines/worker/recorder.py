"""Hooks that copy what a model's modules take and give. Each engine's own adds what is peculiar to its modules.

A layer's tensors go to a file as soon as it has run, so one layer's are all that is held. `tracing/trace.py` lists
their names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from .exchange import summary

LAYER_INPUT, NORM_OUTPUT, LOGITS, LOGITS_ROWS = "layer.input", "norm.output", "logits", "logits.rows"
QUERY, KEY, POSITIONAL_KEY, TOPK_IDS, TOPK_WEIGHTS = "query", "key", "positional_key", "topk_ids", "topk_weights"
DECODED_TOKENS = 4  # for each prompt
_OTHER_TOWERS = re.compile(r"visual|vision|audio|mtp")


def file_name(step: int, layer: int | None, rank: int) -> str:
    return f"{step}-{layer}-{rank}.safetensors"


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def first_tensor(values: Any) -> Tensor | None:
    """Of the activations among a module's arguments or results."""
    every = values if isinstance(values, (tuple, list)) else [values]
    return next((one for one in every if isinstance(one, Tensor) and one.is_floating_point()), None)


class Recorder:
    def __init__(self, folder: Path, rank: int, layers: Collection[int]) -> None:
        self.folder, self.rank, self.layers = folder, rank, layers
        self.positions: list[list[int]] = []  # of each step
        self.failure = ""
        self.tensors: dict[str, Tensor | None] = {}  # None for a module that ran twice, so that neither call counts
        self.layer: int | None = None  # the one that is running
        self.undo = ExitStack()
        self._last = -1

    def attach(self, model: nn.Module, layer_count: int) -> None:
        """Raises LookupError if the model has no stack of that many layers."""
        stacks = [
            (model.get_submodule(path.rpartition(".")[0]), stack)
            for path, stack in model.named_modules()
            if isinstance(stack, nn.ModuleList) and len(stack) == layer_count and not _OTHER_TOWERS.search(path)
        ]
        if not stacks:
            raise LookupError(f"it has no stack of {layer_count} layers, as the checkpoint has")
        decoder, stack = stacks[0]
        for index, layer in enumerate(stack):
            self.before(layer, partial(self._begin_layer, index))
            if index in self.layers or index - 1 in self.layers:
                self.hook_layer(layer, whole=index in self.layers)
        self.after(stack[-1], self._end_layers)
        for norm in filter(is_norm, decoder.children()):
            self.after(norm, self._final_norm)
            self.before(norm, self._final_norm_input)

    def detach(self) -> None:
        self.undo.close()
        self.guarded(self._turn_to)(None)

    def hook_layer(self, layer: nn.Module, whole: bool) -> None:
        """Unless it is `whole`, only its input is wanted."""
        raise NotImplementedError

    def positions_of(self, arguments: list[Any]) -> list[int]:
        """From those that a layer is called with."""
        raise NotImplementedError

    def begin_layer(self, arguments: list[Any]) -> None:
        self.keep(LAYER_INPUT, first_tensor(arguments))

    def keep_final_norm(self, output: Any) -> None:
        self.keep(NORM_OUTPUT, first_tensor(output))

    def rows(self, name: str, tensor: Tensor) -> Tensor | None:
        """With a row for each of the step's tokens. None if it has no such rows."""
        raise NotImplementedError

    def keep(self, name: str, tensor: Tensor | None, again: bool = False) -> None:
        """It is copied at once, since later modules write into their inputs."""
        rows = None if tensor is None or tensor.element_size() < 2 else self.rows(name, tensor)
        if rows is not None:
            twice = name in self.tensors and not again
            self.tensors[name] = None if twice else rows.detach().to("cpu", copy=True).contiguous()

    def keep_logits(self, logits: Tensor, rows: list[int]) -> None:
        """Of these rows of the step."""
        self.tensors |= {
            LOGITS: logits.to("cpu", copy=True).contiguous(),
            LOGITS_ROWS: torch.tensor(rows, device="cpu"),
        }

    def after_method(self, owner: object, name: str, hook: Callable[[Any], None]) -> None:
        """For what is no module's `forward`. `hook` is given its result."""
        method, own = getattr(owner, name), vars(owner)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            self.guarded(hook)(result)
            return result

        self.undo.callback(partial(own.update, {name: method}) if name in own else partial(own.pop, name))
        own[name] = call

    def before(self, module: nn.Module, hook: Callable[[list[Any]], None]) -> None:
        """`hook` is given the arguments, with or without keywords, as one list."""
        call = self.guarded(lambda _, args, kwargs: hook([*args, *kwargs.values()]))
        self.undo.enter_context(module.register_forward_pre_hook(call, with_kwargs=True, prepend=True))

    def after(self, module: nn.Module, hook: Callable[[list[Any], Any], None]) -> None:
        call = self.guarded(lambda _, args, kwargs, output: hook([*args, *kwargs.values()], output))
        self.undo.enter_context(module.register_forward_hook(call, with_kwargs=True))

    def keep_input(self, name: str, module: nn.Module) -> None:
        self.before(module, lambda arguments: self.keep(f"{name}.input", first_tensor(arguments)))

    def keep_output(self, name: str, module: nn.Module) -> None:
        self.after(module, lambda _, output: self.keep(f"{name}.output", first_tensor(output)))

    def guarded(self, hook: Callable[..., None]) -> Callable[..., None]:
        """An error inside a forward pass would end the user's engine."""

        def call(*args: Any) -> None:
            try:
                if not self.failure:
                    hook(*args)
            except Exception as error:
                self.failure = summary(error)

        return call

    def _begin_layer(self, index: int, arguments: list[Any]) -> None:
        self._turn_to(index)
        if index <= self._last or not self.positions:
            self.positions.append(self.positions_of(arguments))
        self._last = index
        if index in self.layers or index - 1 in self.layers:
            self.begin_layer(arguments)

    def _end_layers(self, arguments: list[Any], output: Any) -> None:
        self._turn_to(None)
        if isinstance(output, Tensor):  # a tuple may hold the residual apart
            self.keep(LAYER_INPUT, output)

    def _final_norm_input(self, arguments: list[Any]) -> None:
        if self._after_layers and LAYER_INPUT not in self.tensors:
            self.keep(LAYER_INPUT, first_tensor(arguments))

    def _final_norm(self, arguments: list[Any], output: Any) -> None:
        if self._after_layers:
            self.keep_final_norm(output)

    @property
    def _after_layers(self) -> bool:
        """Some models also have a norm before their layers."""
        return self.layer is None and bool(self.positions) and NORM_OUTPUT not in self.tensors

    def _turn_to(self, layer: int | None) -> None:
        if kept := {name: tensor for name, tensor in self.tensors.items() if tensor is not None}:
            save_file(kept, self.folder / file_name(len(self.positions) - 1, self.layer, self.rank))
        self.tensors, self.layer = {}, layer


def named_once(layer: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each submodule by its shortest name, since wrappers hold some of them again."""
    names: dict[nn.Module, str] = {}
    for name, module in layer.named_modules(remove_duplicate=False):
        if name and (module not in names or name.count(".") < names[module].count(".")):
            names[module] = name
    return ((name, module) for module, name in names.items())
