"""QuIP's rotations, and SpinQuant's last: the config declares them, and the engine undoes them on the activations."""

import math
from collections.abc import Iterator
from functools import cached_property

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.tensors import LazyTensor
from workbench.intent.transforms import OnlineRotation, online_rotations
from workbench.intent.weights import Rows
from workbench.numerics.equivalence.transform import Transform, sliced


class OnlineRotations(Transform):
    description = "rotations that the engine undoes as it runs (`transform_config`, as by QuIP)"

    def changes(self, key: Key) -> bool:
        return any(self._applied(key))

    def is_defined(self, key: Key) -> bool:
        return all(self._matrix(key, rotation) is not None for rotation in self._applied(key))

    def _changed(self, key: Key, rows: Rows) -> Tensor:
        values = self._values(key)
        for rotation in self._applied(key):
            if (stored := self._matrix(key, rotation)) is None:
                continue
            size = stored.shape[0]
            matrix = stored.read().float() / math.sqrt(size)
            matrix = matrix.T if rotation.inverse else matrix
            if rotation.side == "input":
                values = (values.unflatten(1, (-1, size)) @ matrix.T).flatten(1)
            else:
                values = (matrix.T @ values.reshape(len(values) // size, size, -1)).reshape(values.shape)
        return sliced(values, rows)

    @cached_property
    def _rotations(self) -> list[OnlineRotation]:
        return [] if online_rotations(self.checkpoint) else online_rotations(self._model.checkpoint)

    def _applied(self, key: Key) -> Iterator[OnlineRotation]:
        if not self._rotations:
            return
        bias = key.part.endswith(".bias")
        slot = self._model.slots.get(key._replace(part=key.part.replace(".bias", ".weight")))
        for rotation in self._rotations if slot and len(slot.shape) == 2 else ():
            if slot and rotation.applies_to(slot.module) and (rotation.side == "output" or not bias):
                yield rotation

    def _matrix(self, key: Key, rotation: OnlineRotation) -> LazyTensor | None:
        """The module's own, or the largest that fits: equal matrices are stored only once."""
        tensors, side = self._model.checkpoint.tensors, self.slots[key].shape[-1 if rotation.side == "input" else 0]
        ending = f"{rotation.suffix}.weight"
        names = self._once(ending, lambda: [name for name in tensors if name.endswith(ending)])
        own = self._model.slots[key].module.name.removesuffix(".bias") + ending
        stored = (tensors[name] for name in ([own] if own in tensors else names) if rotation.hadamard)
        fitting = (t for t in stored if len(t.shape) == 2 and t.shape[0] == t.shape[1] > 0 and side % t.shape[0] == 0)
        return max(fitting, key=lambda tensor: tensor.shape, default=None)
