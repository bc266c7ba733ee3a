"""transformers' own model on the meta device. Its forward pass is run as it is, with stand-ins for what has weights."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoint import transformers_private
from workbench.checkpoint.architecture import (
    architecture_settings,
    build_empty,
    decoder_of,
    family_of,
    require_transformers,
)
from workbench.checkpoint.catalog import EMBEDDING, HEAD, Key, key_of
from workbench.checkpoint.model import Checkpoint
from workbench.engines.worker.recorder import is_norm
from workbench.errors import LibraryChanged, NotRunnable, WorkbenchError
from workbench.formats.weight import row_tiles
from workbench.intent import read_intent
from workbench.intent.transforms import online_rotations
from workbench.intent.weights import Weights
from workbench.runners.emulation.calls import Arguments, Stop, replaced
from workbench.runners.emulation.parameters import Parameters, as_parameter
from workbench.runners.torch_private import pytree

RunLayer = Callable[[int, Arguments], Any]


def needs_remote_code(checkpoint: Checkpoint) -> bool:
    return family_of(checkpoint) is None and "auto_map" in checkpoint.config and not _library_change()


def _library_change() -> str | None:
    try:
        require_transformers()
    except LibraryChanged as error:
        return f"No model can be run: {error}"
    return None


def why_not_runnable(checkpoint: Checkpoint) -> str | None:
    if family_of(checkpoint) is None:
        name = checkpoint.architecture or checkpoint.model_type or "this architecture"
        if needs_remote_code(checkpoint):
            return f"{checkpoint.name}/config.json needs remote code for {name}, and a checkpoint's code is never run"
        return _library_change() or f"{checkpoint.name}: the installed transformers has no language model for {name}"
    intent = read_intent(checkpoint)
    if any(
        module.place.tower == "text" and not intent.stored_format(module).supported
        for module in checkpoint.modules.values()
    ):
        return f"{checkpoint.name} has modules in a format that is not supported, so its layers cannot be run"
    if not all(rotation.hadamard for rotation in online_rotations(checkpoint)):
        return f"{checkpoint.name} has random rotations in `transform_config`, which its tensors do not define"
    return None


class MetaModel:
    def __init__(self, weights: Weights, device: torch.device) -> None:
        checkpoint, self.device = weights.checkpoint, device
        # What a run needs later is tried now, while the command can still go on without its layers.
        transformers_private.require_release()
        if weights.catalog.conversion.failure:
            raise weights.catalog.conversion.failure
        pytree()
        transformers_private.require_chat_rendering()
        try:
            self.model = model = build_empty(family_of(checkpoint) or "", architecture_settings(checkpoint))
        except NotRunnable:
            raise
        except Exception as error:  # transformers reports a bad config in many ways
            raise WorkbenchError(
                f"{checkpoint.name}/config.json: transformers cannot build this model: {error}"
            ) from None
        self._decoder, self._embedding = decoder_of(model), model.get_input_embeddings()
        self._head, self.config = model.get_output_embeddings(), self._decoder.config
        self.tied = bool(checkpoint.config.get("tie_word_embeddings", getattr(self.config, "tie_word_embeddings", 0)))
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        paths = {module: path for path, module in model.named_modules()}
        stacks = (child for child in self._decoder.children() if isinstance(child, nn.ModuleList))
        self._stack = next((stack for stack in stacks if len(stack) == self.config.num_hidden_layers), nn.ModuleList())
        self.layers = list(map(copy.copy, self._stack))  # unlike the stack, these keep their own `forward`
        self._embedding_name = f"{paths[self._embedding]}.weight"
        head_name = f"{paths.get(self._head)}.weight"
        if not self.layers or key_of(self._embedding_name) != EMBEDDING or key_of(head_name) != HEAD:
            raise NotRunnable("it is not an embedding, a stack of layers and a head")
        if any(rotation.block is None for key in weights.slots for rotation in weights.rotations(key)):
            raise NotRunnable("it has no matrix for a rotation of its `transform_config`")
        self.prefixes = [f"{paths[layer]}." for layer in self._stack]
        self._empty = self._prepared(f"{paths[self._decoder]}.", f"{paths[self._head]}.")
        self.embedding_shape: tuple[int, ...] = tuple(self._empty.pop(self._embedding_name).shape)
        self.head_shape: tuple[int, ...] = tuple(self._empty.pop(head_name).shape)
        if self._head.bias is not None:
            raise NotRunnable("its head has a bias")
        try:
            self.parameters = Parameters(model, self._empty, weights.catalog)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise NotRunnable(f"transformers cannot convert its tensors ({str(error)[:200]})") from error
        self.vocabulary = self.logits(torch.zeros(1, self.head_shape[0], device=device)).shape[-1]

    def _prepared(self, *prefixes: str) -> dict[str, Tensor]:
        """The text model's empty tensors, in the dtypes that `from_pretrained` gives them."""
        self._embedding.padding_idx = None  # it is given only the rows that are needed
        wide = list(map(re.compile, transformers_private.float32_patterns(self.model, torch.bfloat16)))
        for path, module in self.model.named_modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if not tensor.is_meta:
                    setattr(module, name, tensor.to(self.device))
                elif tensor.is_floating_point() and any(pattern.search(f"{path}.{name}") for pattern in wide):
                    tensor.data = tensor.data.float()
        return {name: tensor for name, tensor in self.model.state_dict().items() if name.startswith(prefixes)}

    @property
    def rotary(self) -> nn.Module | None:
        """The module that makes RoPE's angles, where all layers share one."""
        return getattr(self._decoder, "rotary_emb", None)

    @property
    def final_norm(self) -> nn.Module | None:
        return next((child for child in reversed(list(self._decoder.children())) if is_norm(child)), None)

    def __len__(self) -> int:
        return len(self.layers)

    def empty_layer(self, index: int) -> nn.Module:
        return copy.deepcopy(self.layers[index], {id(self.config): self.config})

    def head_key(self, weights: Weights) -> Key:
        return EMBEDDING if self.tied and EMBEDDING in weights.slots else HEAD

    def outer_weights(self, weights: Weights) -> dict[str, Tensor]:
        """All that is outside the layers, the embedding and the head: mostly the final norm."""
        read = {key: weights.read(key).to(self.device) for key in self.parameters.keys(None)}
        return {name: as_parameter(w, self._empty[name]) for name, w in self.parameters.filled(None, read).items()}

    def embed(self, weights: Weights, ids: Tensor, outer: dict[str, Tensor]) -> Tensor:
        """Reads only the rows that these ids need."""
        wanted, position = ids.cpu().unique(return_inverse=True)
        rows = torch.cat([weights.read(EMBEDDING, (id, id + 1)).bf16() for id in wanted.tolist()])
        prefix = self._embedding_name.removesuffix("weight")
        own = {name.removeprefix(prefix): tensor for name, tensor in outer.items() if name.startswith(prefix)}
        given = own | {"weight": rows.to(self.device)}
        return torch.func.functional_call(self._embedding, given, position.to(self.device), tie_weights=False)

    def head_input(
        self,
        ids: Tensor,
        embedded: Tensor,
        outer: dict[str, Tensor],
        run_layer: RunLayer,
        cache: list[Any] | None = None,
    ) -> Tensor | None:
        """Runs the model up to its head. None if `run_layer` stops it. `cache` holds the KV cache between calls."""
        seen: list[Tensor] = []

        def head(given: Arguments) -> Tensor:
            seen.append(given.hidden)
            if cache is None:
                raise Stop
            return given.hidden

        handlers: dict[nn.Module, Callable[[Arguments], Any]] = {self._embedding: lambda _: embedded, self._head: head}
        handlers |= {layer: partial(run_layer, index) for index, layer in enumerate(self._stack)}
        inputs = {"input_ids": ids, "use_cache": cache is not None, self._cache_name: cache[0] if cache else None}
        # Some models ask the embedding for its device.
        tensors = outer | {self._embedding_name: embedded.new_empty(0)}
        with replaced(handlers):
            output = torch.func.functional_call(self.model, tensors, kwargs=inputs, tie_weights=False)
            if cache is not None:
                cache[:] = [output.get(self._cache_name)]
        return seen[0] if seen else None

    def logits(self, product: Tensor) -> Tensor:
        """From the head's output, [T, some of the vocabulary]. A model may scale it, cap it or cut its padding off."""
        decoded = transformers_private.decoder_output(product.new_zeros(1, 1, 1))
        with replaced({self._decoder: lambda _: decoded, self._head: lambda _: product[None]}):
            return self.model(inputs_embeds=decoded.last_hidden_state).logits[0]

    @property
    def vocabulary_tiles(self) -> list[tuple[int, int]]:
        return row_tiles((self.vocabulary, self.head_shape[1]))
