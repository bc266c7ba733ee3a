"""One weight update: how each of the trainer's tensors is sent, and what the engine holds afterwards."""

from collections.abc import Callable, ItemsView, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

from torch import Tensor

from workbench.checkpoint.catalog import Catalog, Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Computed, LazyTensor, dtype_name
from workbench.diagnosis.module_table import ModuleTable
from workbench.errors import WorkbenchError
from workbench.fixes.packing import Make
from workbench.fixes.rewriting import rewrite
from workbench.formats import format_of
from workbench.formats.quantize import convert
from workbench.formats.weight import Weight
from workbench.intent.weights import Weights
from workbench.weight_sync.senders import NOTHING, PASSES, QUANTIZES, UNSCALED, Sender, TrainerTensor, is_sound

NamedTensors = Iterable[tuple[str, Tensor]]

OwnSender = Callable[[str], bool] | Callable[[NamedTensors], NamedTensors] | NamedTensors


class Update:
    """`sent` and `held` are keyed by the trainer's module names: how each is sent, and if it is held quantized."""

    def __init__(self, table: ModuleTable, trainer: Checkpoint, sender: Sender | OwnSender):
        require_unpacked(table.checkpoint)
        self.served, self.trained = Weights.of(table.checkpoint), Weights.of(trainer)
        self._shared = self.served.slots.keys() & self.trained.slots.keys()
        self._check_same_model()
        keys = {slot.module.name: key for key, slot in self.trained.slots.items()}
        self.unplaced = [name for name, key in keys.items() if key not in self._shared and key.tower == "text"]
        keys = {name: key for name, key in keys.items() if key in self._shared and key.tower != "draft"}
        self.held = {n: table.report.held_format(self.served.slots[key].module).quantized for n, key in keys.items()}

        weights = {name: self.trained.slots[key].module.weight for name, key in keys.items()}
        self._source = self.trained
        self.sent: dict[str, str] = {}
        if isinstance(sender, Sender):
            for name, weight in weights.items():
                shape = trainer.tensors[weight].shape
                found = table.engine.finds_module(weight, shape)
                self.sent[name] = sender.send(TrainerTensor(weight, shape, self.held[name], found))
        elif _is_predicate(sender, next(iter(weights.values()))):
            self.sent = {n: QUANTIZES if n in trainer.modules and sender(w) else PASSES for n, w in weights.items()}
        else:
            own: Any = sender
            stream = own((name, tensor.read()) for name, tensor in trainer.tensors.items()) if callable(own) else own
            # Each is copied, since a sender may reuse its buffers.
            copies = {name: as_lazy(require_whole(name, tensor).to("cpu", copy=True)) for name, tensor in stream}
            self._source = Weights.of(replace(table.checkpoint, tensors=copies))
            self.sent = {
                n: _how_sent(self._source.catalog, self.trained.catalog.keys_of(n), self.held[n]) for n in keys
            }

    def _check_same_model(self) -> None:
        served, trained = self.served, self.trained
        misfit = next((key for key in self._shared if served.slots[key].shape != trained.slots[key].shape), None)
        if misfit or not self._shared:
            what = f"`{trained.slots[misfit].label}` has another shape" if misfit else "they share no weight"
            raise WorkbenchError(
                f"{trained.checkpoint.name} is not the model that {served.checkpoint.name} serves: {what}."
            )

    def damaged_modules(self) -> list[str]:
        """By the served model's names."""
        wrong = (name for name, how in self.sent.items() if not is_sound(how, self.held[name]))
        return self.served.catalog.labels(
            {key for name in wrong for key in self.trained.catalog.keys_of(name)} & self._shared
        )

    def received(self) -> Checkpoint:
        updates: dict[Key, Make] = {}
        for name, how in self.sent.items():
            sound = is_sound(how, self.held[name])
            for key in filter(self._shared.__contains__, self.trained.catalog.keys_of(name)):
                if key in self._source.slots and format_of(self.served.slots[key].module).supported:
                    updates[key] = partial(self._source.stored, key) if sound else partial(self._cast, key, how)
        return rewrite(self.served, updates)

    def _cast(self, key: Key, how: str) -> Weight:
        """The sent values, cast to the parameter's dtype under the scales that the engine already had."""
        sent, old = self._source.stored(key), self.served.stored(key)
        if old.scale is not None:
            return replace(old, data=old.scheme.format.encode(sent.data.float()))
        if how == QUANTIZES:
            sent = convert(sent, self.served.reader.quantized_scheme(self.served.slots[key].module))
        return Weight(sent.data.to(old.data.dtype))


def require_unpacked(served: Checkpoint) -> None:
    """Senders, and engines' ways of taking an update, are followed for 8-bit weights only."""
    if packed := next((module for module in served.modules.values() if module.packing), None):
        raise WorkbenchError(
            f"{served.name} has packed weights, such as `{packed.weight}`. Updates of those are not supported."
        )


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


def _how_sent(stream: Catalog, keys: list[Key], held_quantized: bool) -> str:
    """The worst of the ways in which a module's matrices arrive."""
    modules = [stream.slots[key].module if key in stream.slots else None for key in keys]
    ways = {
        NOTHING if module is None else PASSES if format_of(module).plain else QUANTIZES if module.scale else UNSCALED
        for module in modules
    }
    return min(ways, key=lambda how: (is_sound(how, held_quantized), (PASSES, UNSCALED, QUANTIZES, NOTHING).index(how)))
