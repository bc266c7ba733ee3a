"""One decoder layer with its weights, all but the routed experts.

A layer runs in two steps: up to its routed experts, and on from their output. Between them the experts' weights
stream past once, for every run that is waiting. Hidden states are packed, [1, T, H]; only attention sees sequences.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.checkpoint.catalog import Key, common_name
from workbench.formats.quantize import quantize_activations
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.numerics.attention import hook_cache
from workbench.numerics.experts import ExpertBatch, TokenExpertPairs
from workbench.numerics.linear import linear
from workbench.numerics.meta_model import Arguments, MetaModel

_ROLES = {
    **dict.fromkeys(("self_attn", "linear_attn"), "attention"),
    **dict.fromkeys(("mlp.gate", "mlp.router"), "router"),
    **dict.fromkeys(("mlp.shared_expert", "mlp.shared_experts"), "shared_expert"),
    "mlp.experts": "experts",
    "mlp": "mlp",
}


class SequenceBatch(NamedTuple):
    """Sequences of like length. Padding sits on the right, where causal attention never looks."""

    rows: Tensor  # [B, L] positions in the packed tokens
    real: Tensor  # positions in the flattened batch that are not padding
    arguments: list[Arguments]  # for each layer


class Side(NamedTuple):
    """One config's model, with the masks and positions that it gives the batches."""

    meta_model: MetaModel
    batches: list[SequenceBatch]


class Call(NamedTuple):
    arguments: Arguments
    output: Any

    @property
    def tensor(self) -> Tensor:
        """The main output, [T, width]. A router's is its logits."""
        output = self.output[0] if isinstance(self.output, tuple) else self.output
        return output.flatten(0, -2)


@dataclass
class Run:
    """One pass of hidden states through a layer, with what each part took and gave."""

    hidden: Tensor
    calls: dict[str, Call] = field(default_factory=dict)
    routing: tuple[Tensor, ...] = ()  # the experts' input [T, H], topk_ids [T, K] and topk_weights [T, K]
    output: Tensor | None = None


class _QuantizedLinear(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.quantized = weight
        self.bias: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.quantized, self.bias)


class _Stop(Exception):
    pass


Handler = Callable[[str, nn.Module, Arguments], Any]  # called in a part's place, with its role and the part itself


class _Intercept(nn.Module):
    def __init__(self, role: str, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self._role = inner, role
        self.handler: Handler | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self.handler is not None
        if not args:
            args = (kwargs.pop("hidden_states"),)
        return self.handler(self._role, self.inner, Arguments(args, kwargs))

    def __getattr__(self, name: str) -> Any:
        inner = self._modules["inner"]
        return inner if name == "inner" else getattr(inner, name)


def needed_weights(module: nn.Module, index: int) -> dict[Key, tuple[str, torch.Size]]:
    """What an empty layer needs besides its routed experts: the name there and the shape."""
    state = module.state_dict()
    return {Key(index, common_name(name)): (name, state[name].shape) for name in state if ".experts." not in name}


class Layer:
    def __init__(self, module: nn.Module, index: int, weights: dict[Key, Weight]) -> None:
        self.module, self.index = module, index
        self.linears: dict[Key, nn.Module] = {}
        for key, (name, _) in needed_weights(module, index).items():
            self._place(key, name, weights[key])
        paths = {_ROLES[common_name(f"{path}.")[:-1]]: path for path, _ in module.named_modules() if _is_part(path)}
        if "experts" in paths:
            del paths["mlp"]
        self.parts = {role: module.get_submodule(path) for role, path in paths.items()}
        self._intercepts = {role: _Intercept(role, part) for role, part in self.parts.items()}
        for role, path in paths.items():
            module.set_submodule(path, self._intercepts[role])

    def _place(self, key: Key, name: str, weight: Weight) -> None:
        path, _, leaf = name.rpartition(".")
        owner = self.module.get_submodule(path)
        if leaf == "weight" and isinstance(owner, nn.Linear):
            self.linears[key] = owner
            if weight.scale is not None:
                self.module.set_submodule(path, _QuantizedLinear(weight))
                return
        elif weight.scale is not None:  # a router: its class multiplies, so both sides are rounded beforehand
            scheme, scale = weight.scheme, weight.input_scale
            owner.register_forward_pre_hook(
                lambda _, args: (
                    quantize_activations(args[0].flatten(0, -2), scheme, scale).to(args[0].dtype),
                    *args[1:],
                )
            )
        empty = getattr(owner, leaf)
        wide = empty is not None and empty.dtype == torch.float32
        value = weight.values() if wide else weight.bf16()
        setattr(owner, leaf, nn.Parameter(value, requires_grad=False) if isinstance(empty, nn.Parameter) else value)

    @property
    def expert_count(self) -> int:
        return len(self.parts["experts"].get_parameter("down_proj"))

    @property
    def activation(self) -> nn.Module:
        return self.parts["experts"].get_submodule("act_fn")

    def expert_batch(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> ExpertBatch:
        return ExpertBatch(x, TokenExpertPairs.routed(topk_ids, topk_weights, self.expert_count), self.activation)

    def begin(self, hidden: Tensor, batches: list[SequenceBatch]) -> Run:
        """Runs up to the routed experts, or right through a dense layer."""
        return self._continue(Run(hidden), batches)

    def finish(self, run: Run, experts_output: Tensor, batches: list[SequenceBatch]) -> Run:
        run.calls["experts"] = Call(Arguments(run.routing, {}), experts_output)
        return self._continue(run, batches)

    def replay(self, role: str, call: Call, batches: list[SequenceBatch]) -> Call:
        """One part alone, on another run's input."""
        args, kwargs = call.arguments
        output = self._attend(args[0], batches) if role == "attention" else self.parts[role](*args, **kwargs)
        return Call(call.arguments, output)

    def run_whole(self, hidden: Tensor, arguments: Arguments, experts: Callable[..., Tensor]) -> Tensor:
        """In one step and unpacked, as generation needs."""

        def handler(role: str, part: nn.Module, given: Arguments) -> Any:
            return (experts if role == "experts" else part)(*given.args, **given.kwargs)

        return self._call(handler, hidden, arguments)

    def _continue(self, run: Run, batches: list[SequenceBatch]) -> Run:
        def handler(role: str, part: nn.Module, given: Arguments) -> Any:
            if role == "experts":
                if role in run.calls:
                    return run.calls[role].output.clone()
                run.routing = given.args
                raise _Stop
            if role not in run.calls:
                run.calls[role] = self.replay(role, Call(given, None), batches)
            return run.calls[role].output

        with suppress(_Stop):
            run.output = self._call(handler, run.hidden[None], batches[0].arguments[self.index])[0]
        return run

    def _attend(self, hidden: Tensor, batches: list[SequenceBatch]) -> Any:
        outputs = []
        for batch in batches:
            args, kwargs = self._attention_arguments(hidden[:, :1], batch)
            output = self.parts["attention"](hidden[0, batch.rows], *args[1:], **kwargs)
            outputs.append((output[0] if isinstance(output, tuple) else output).flatten(0, 1)[batch.real])
        packed = torch.cat(outputs)[None]
        return (packed, None) if isinstance(output, tuple) else packed

    def _attention_arguments(self, hidden: Tensor, batch: SequenceBatch) -> Arguments:
        """What this layer's class would hand its attention for this batch."""
        seen = []

        def handler(role: str, part: nn.Module, given: Arguments) -> None:
            seen.append(given)
            raise _Stop

        with suppress(_Stop):
            self._call(handler, hidden, batch.arguments[self.index])
        return seen[0]

    def _call(self, handler: Handler, hidden: Tensor, arguments: Arguments) -> Tensor:
        """Restores the previous handler afterwards, since one left set would hold the weights in a reference cycle."""
        outer = {intercept: intercept.handler for intercept in self._intercepts.values()}
        for intercept in outer:
            intercept.handler = handler
        try:
            return self.module(hidden, *arguments.args, **arguments.kwargs)
        finally:
            for intercept, previous in outer.items():
                intercept.handler = previous


def load_layer(weights: Weights, meta_model: MetaModel, index: int) -> Layer:
    empty = meta_model.empty_layer(index)
    layer = Layer(empty, index, {key: weights.read(key).to(meta_model.device) for key in needed_weights(empty, index)})
    if cache := weights.kv_cache(index):
        hook_cache(layer.parts["attention"], cache.rounded)
    return layer


def _is_part(path: str) -> bool:
    return common_name(f"{path}.")[:-1] in _ROLES
