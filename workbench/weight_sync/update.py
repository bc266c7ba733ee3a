"""One weight update: how each of the trainer's tensors is sent, and what the engine holds afterwards."""

from collections.abc import Callable, ItemsView, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.tensors import Computed, LazyTensor, dtype_name
from workbench.diagnosis.module_table import ModuleTable
from workbench.errors import WorkbenchError
from workbench.fixes.packing import Make
from workbench.fixes.rewriting import rewrite
from workbench.formats import format_of
from workbench.formats.grids import misfit
from workbench.formats.quantize import convert
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.weight_sync.obstacles import require_known_format, require_no_declared_transform
from workbench.weight_sync.senders import (
    MISNAMED,
    MISSHAPEN,
    NOTHING,
    PASSES,
    QUANTIZES,
    UNSCALED,
    Sender,
    Sent,
    TrainerTensor,
)

NamedTensors = Iterable[tuple[str, Tensor]]

OwnSender = Callable[[str], bool] | Callable[[NamedTensors], NamedTensors] | NamedTensors


class Update:
    """`sent` is keyed by the trainer's module names."""

    def __init__(self, table: ModuleTable, trainer: Checkpoint, sender: Sender | OwnSender):
        served = table.checkpoint
        self.served, self.trained = Weights.of(served), Weights.of(trainer)
        require_known_format(self.served, [module for module in served.modules.values() if module.packing])
        self._shared = shared_keys(self.served, self.trained)
        keys = {slot.module.name: key for key, slot in self.trained.slots.items()}
        self.unplaced = [name for name, key in keys.items() if key not in self._shared and key.tower == "text"]
        keys = {name: key for name, key in keys.items() if key in self._shared and key.tower != "draft"}
        modules = {name: self.served.slots[key].module for name, key in keys.items()}
        held = {name: table.report.held_format(module).quantized for name, module in modules.items()}
        schemes = {name: self.served.reader.quantized_scheme(module) for name, module in modules.items()}

        weights = {name: self.trained.slots[key].module.weight for name, key in keys.items()}
        self.stream: Weights | None = None  # the tensors that were really sent, where they are given
        if isinstance(sender, Sender):
            send, ways = sender.rule(served, table.engine), {}
            for name, weight in weights.items():
                ways[name] = send(TrainerTensor(weight, trainer.tensors[weight].shape, held[name], schemes[name]))
        elif _is_predicate(sender, next(iter(weights.values()))):
            ways = {n: QUANTIZES if n in trainer.modules and sender(w) else PASSES for n, w in weights.items()}
        else:
            own: Any = sender
            stream = own((name, tensor.read()) for name, tensor in trainer.tensors.items()) if callable(own) else own
            # Each is copied, since a sender may reuse its buffers.
            copies = {name: as_lazy(require_whole(name, tensor).to("cpu", copy=True)) for name, tensor in stream}
            self.stream = Weights.of(replace(served, tensors=copies))
            ways = {name: self._how_sent(self.stream, name, held[name]) for name in keys}
        if self.stream is None:  # a sender's own code may rotate or smooth
            require_no_declared_transform(served)
        self._source = self.stream or self.trained
        self.sent = {name: Sent(how, held[name], schemes[name]) for name, how in ways.items()}

    def _keys(self, name: str) -> list[Key]:
        return [key for key in self.trained.catalog.keys_of(name) if key in self._shared]

    def _how_sent(self, stream: Weights, name: str, held: bool) -> str:
        """The worst of the ways in which a module's matrices arrive."""
        ways = {_way(stream, key, self.served.slots[key].module, held) for key in self._keys(name)}
        return min(ways, key=lambda how: (how == (QUANTIZES if held else PASSES), how == NOTHING, how))

    def damaged_modules(self) -> list[str]:
        """By the served model's names."""
        wrong = (name for name, sent in self.sent.items() if not sent.sound)
        return self.served.catalog.labels({key for name in wrong for key in self._keys(name)})

    def received(self) -> Checkpoint:
        """Only for an update of which all `loads`."""
        updates: dict[Key, Make] = {}
        as_sent: dict[str, LazyTensor] = {}
        for name, sent in self.sent.items():
            for key in filter(self._source.slots.__contains__, self._keys(name)):
                module, source = self.served.slots[key].module, self._source.slots[key].module
                if source.packing and source.name == module.name:  # packing it anew would mend its global scales
                    as_sent |= {one: self._source.checkpoint.tensors[one] for one in source.tensor_names}
                elif format_of(module).supported:
                    read = self._source.stored if sent.sound else partial(self._cast, how=sent.how)
                    updates[key] = partial(read, key)
        return rewrite(self.served, updates).with_tensors(as_sent)

    def _cast(self, key: Key, how: str) -> Weight:
        """The sent values, cast to the parameter's dtype under the scales that the engine already had."""
        sent, old = self._source.stored(key), self.served.stored(key)
        if old.scale is not None:
            return replace(old, data=old.scheme.format.encode(sent.data.float()))
        if how == QUANTIZES:
            sent = convert(sent, self.served.reader.quantized_scheme(self.served.slots[key].module))
        return Weight(sent.data.to(old.data.dtype))


def shared_keys(served: Weights, other: Weights) -> set[Key]:
    """Refuses another model."""
    shared = served.slots.keys() & other.slots.keys()
    odd = next((key for key in shared if served.slots[key].shape != other.slots[key].shape), None)
    if odd or not shared:
        what = f"`{other.slots[odd].label}` has another shape" if odd else "they share no weight"
        raise WorkbenchError(f"{other.checkpoint.name} is not the model that {served.checkpoint.name} serves: {what}.")
    return shared


def require_whole(name: str, tensor: Tensor) -> Tensor:
    """A distributed tensor states the whole's shape, and holds one rank's share."""
    if any(kind.__name__ in ("DTensor", "ShardedTensor") for kind in type(tensor).__mro__):
        raise WorkbenchError(
            f"`{name}` is a {type(tensor).__name__}. Gather it whole on every rank first, as `full_tensor()` does."
        )
    if tensor.is_meta:
        raise WorkbenchError(f"`{name}` is on the meta device, so it has no values.")
    return tensor


def _is_predicate(sender: Any, name: str) -> TypeGuard[Callable[[str], bool]]:
    """Both kinds of function take one argument, so it is tried on a name."""
    try:
        return callable(sender) and not isinstance(sender(name), Iterator | list | ItemsView)
    except (TypeError, ValueError, AttributeError):  # it wanted pairs
        return False


def as_lazy(tensor: Tensor) -> LazyTensor:
    return Computed(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.detach)


def _way(stream: Weights, key: Key, served: Module, held: bool) -> str:
    if key not in stream.slots:
        return NOTHING
    slot = stream.slots[key]
    module, format = slot.module, format_of(slot.module)
    if format.plain:
        return PASSES
    scheme = stream.reader.quantized_scheme(served)
    if held and format is not scheme.format:
        return format.name if format.supported else module.dtype
    if wrong := misfit(stream.checkpoint, module, scheme, slot.transposed):
        return UNSCALED if wrong.name is None else MISSHAPEN if held else QUANTIZES
    if served.packing and module.fused_experts == served.fused_experts and _leaves(module) != _leaves(served):
        return MISNAMED
    return QUANTIZES


def _leaves(module: Module) -> list[str]:
    return [name.removeprefix(module.name) for name in (module.weight, module.scale, module.global_scale) if name]
