"""QuIP's rotations, and SpinQuant's last: the config declares them, and the engine undoes them on the activations."""

from dataclasses import replace

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.intent.reader import Rows
from workbench.intent.rotations import Rotation
from workbench.intent.weights import Weights
from workbench.measure.weights.equivalence.transform import Transform, sliced


class OnlineRotations(Transform):
    description = "rotations that the engine undoes as it runs (`transform_config`, as by QuIP)"

    def changes(self, key: Key) -> bool:
        return bool(self._applied(key))

    def is_defined(self, key: Key) -> bool:
        return all(rotation.block is not None for rotation in self._applied(key))

    def applied(self) -> Weights:
        source, model = self.source, self._model
        return replace(super().applied(), rotations=lambda key: source.rotations(key) or model.rotations(key))

    def _changed(self, key: Key, rows: Rows) -> Tensor:
        values = self._values(key)
        for rotation in self._applied(key):
            values = rotation.of_weight(values)
        return sliced(values, rows)

    def _applied(self, key: Key) -> list[Rotation]:
        matrix = key._replace(part=key.part.replace(".bias", ".weight"))
        rotations = [] if self.source.rotations(matrix) else self._model.rotations(matrix)
        return [rotation for rotation in rotations if key == matrix or rotation.side == "output"]
