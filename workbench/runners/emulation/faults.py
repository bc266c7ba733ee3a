"""Ways to make a loaded layer compute as a faulty engine does. `measure/known_faults.py` lists those that are tried.

Each takes the layer's module and its number, and is undone when its context ends. Attention's tensors are
[batch, heads, length, width].
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from workbench.engines.worker.recorder import is_norm
from workbench.runners.emulation.attention import AFTER_CACHE, AS_ROPE, attention_hook
from workbench.runners.emulation.calls import main_output
from workbench.runners.emulation.layer_parts import parts_of

Alteration = Callable[[nn.Module, int], AbstractContextManager[Any]]
Routing = Callable[[nn.Module, Tensor, Tensor], Tensor]  # from the MoE block, the logits and the ids, to the weights
_EMBEDDINGS = "position_embeddings"


def with_attributes(**values: Any) -> Alteration:
    """On every module that has one of these."""

    @contextmanager
    def alter(layer: nn.Module, index: int) -> Iterator[None]:
        with ExitStack() as undo:
            for module in list(layer.modules()):
                for name in values.keys() & {*vars(module), *dict(module.named_children())}:
                    undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, values[name])
            yield

    return alter


def with_norm(name: str, forward: Callable[[Any, Tensor], Tensor]) -> Alteration:
    """`forward` takes the norm of that name, and its input."""

    @contextmanager
    def alter(layer: nn.Module, index: int) -> Iterator[None]:
        with ExitStack() as undo:
            for path, module in layer.named_modules():
                if is_norm(module) and path.rpartition(".")[2] == name:
                    undo.callback(vars(module).pop, "forward")
                    vars(module)["forward"] = lambda x, *_, _module=module, **__: forward(_module, x).to(x.dtype)
            yield

    return alter


def with_routing_weights(routing: Routing) -> Alteration:
    @contextmanager
    def alter(layer: nn.Module, index: int) -> Iterator[None]:
        parts, logits = parts_of(layer), list[Tensor]()

        def reweigh(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            x, ids, weights = args
            block = next(module for module in layer.modules() if parts["experts"] in module.children())
            return x, ids, routing(block, logits[0].reshape(len(ids), -1).float(), ids).to(weights.dtype)

        def keep(*call: Any) -> None:
            logits[:] = [main_output(call[-1])]

        with ExitStack() as hooks:
            if "router" in parts:
                hooks.enter_context(parts["router"].register_forward_hook(keep))
                hooks.enter_context(parts["experts"].register_forward_pre_hook(reweigh))
            yield

    return alter


def with_attention(change: Callable[[int, Tensor, Tensor, Tensor], tuple[Tensor, ...]]) -> Alteration:
    """`change` takes the layer's number, the queries, and the keys and values as they come from the cache."""

    def alter(layer: nn.Module, index: int) -> AbstractContextManager[None]:
        return attention_hook(parts_of(layer).get("attention"), AFTER_CACHE, lambda *given: change(index, *given))

    return alter


def with_rope_settings(
    rotary: nn.Module, change: Callable[[dict[str, Any]], dict[str, Any]], shift: int = 0
) -> Alteration:
    """`rotary` is the model's own module, which is built again from the changed `rope_parameters`."""

    def alter(layer: nn.Module, index: int) -> AbstractContextManager[Any]:
        config: Any = copy.deepcopy(rotary.config)
        kind = (getattr(config, "layer_types", None) or {index: ""})[index]
        by_kind = [kind] if kind in config.rope_parameters else []
        if by_kind:
            config.rope_parameters[kind] = change(config.rope_parameters[kind])
        else:
            config.rope_parameters = change(config.rope_parameters)
        rebuilt = type(rotary)(config)

        def embeddings(old: Any) -> Any:
            like = main_output(old)
            positions = torch.arange(like.shape[-2], device=like.device)[None] + shift
            return rebuilt.to(like.device)(like.real.new_empty(0), positions, *by_kind)

        return _with_embeddings(layer, embeddings)

    return alter


def with_rope_pairs(rotate: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]) -> Alteration:
    """`rotate` takes the rotary channels, and the RoPE that pairs each with the one half of them away."""

    @contextmanager
    def alter(layer: nn.Module, index: int) -> Iterator[None]:
        attention, angles = parts_of(layer).get("attention"), list[Tensor]()

        def switch_off(old: Any) -> Any:
            angles[:] = [_once(torch.complex(old[0].float(), old[1].float())) if isinstance(old, tuple) else old]
            return (
                (torch.ones_like(old[0]), torch.zeros_like(old[1])) if isinstance(old, tuple) else torch.ones_like(old)
            )

        def by_halves(x: Tensor) -> Tensor:
            turned = torch.complex(*x.float().chunk(2, -1)) * angles[0][:, None]
            return torch.cat([turned.real, turned.imag], -1).to(x.dtype)

        def rotated(x: Tensor) -> Tensor:
            width = 2 * angles[0].shape[-1]
            start = x.shape[-1] - width if hasattr(attention, "qk_rope_head_dim") else 0
            return torch.cat(
                [x[..., :start], rotate(x[..., start : start + width], by_halves), x[..., start + width :]], -1
            )

        def hook(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
            return (rotated(query), rotated(key), value) if angles else (query, key, value)

        with _with_embeddings(layer, switch_off), attention_hook(attention, AS_ROPE, hook):
            yield

    return alter


def _once(angles: Tensor) -> Tensor:
    """Most models hold each frequency twice."""
    for first, second in (angles.chunk(2, -1), (angles[..., ::2], angles[..., 1::2])):
        if torch.equal(first, second):
            return first
    return angles


def _with_embeddings(layer: nn.Module, change: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return None if kwargs.get(_EMBEDDINGS) is None else (args, kwargs | {_EMBEDDINGS: change(kwargs[_EMBEDDINGS])})

    return layer.register_forward_pre_hook(hook, with_kwargs=True)
