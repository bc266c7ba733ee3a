"""The matrices of the rotations that an engine undoes as it runs."""

import math
from typing import NamedTuple

from torch import Tensor

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module
from workbench.checkpoint.tensors import LazyTensor, Shape
from workbench.intent.transforms import OnlineRotation, online_rotations


class Rotation(NamedTuple):
    """A weight W is stored as W·Mᵀ on its input side, or as Mᵀ·W on its output side, M being block diagonal."""

    side: str
    block: LazyTensor | None  # None where the checkpoint does not define it
    inverse: bool

    def of_activations(self, x: Tensor) -> Tensor:
        """x·Mᵀ: rotates inputs as the weight was, and undoes the rotation of outputs."""
        return self._times(x, transposed=True)

    def of_weight(self, values: Tensor, undo: bool = False) -> Tensor:
        """[N, K], or a bias [N]."""
        if self.side == "input":
            return self._times(values, transposed=not undo)
        return self._times(values.movedim(0, -1), transposed=undo).movedim(-1, 0).contiguous()

    def _times(self, x: Tensor, transposed: bool) -> Tensor:
        if self.block is None:
            return x
        matrix = self.block.read().float().to(x.device) / math.sqrt(self.block.shape[0])
        blocks = x.float().unflatten(-1, (-1, len(matrix)))
        return (blocks @ (matrix if transposed == self.inverse else matrix.T)).flatten(-2).to(x.dtype)


class Rotations:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors, self.declared = checkpoint.tensors, online_rotations(checkpoint)
        endings = {f"{rotation.suffix}.weight" for rotation in self.declared}
        self._names = {ending: [name for name in self._tensors if name.endswith(ending)] for ending in endings}

    def of(self, module: Module, shape: Shape) -> list[Rotation]:
        applied = (rotation for rotation in self.declared if len(shape) == 2 and rotation.applies_to(module))
        return [Rotation(rotation.side, self._block(module, shape, rotation), rotation.inverse) for rotation in applied]

    def _block(self, module: Module, shape: Shape, rotation: OnlineRotation) -> LazyTensor | None:
        """The module's own, or the largest that fits: equal matrices are stored only once."""
        ending, side = f"{rotation.suffix}.weight", shape[rotation.side == "input"]
        names = [own] if (own := module.name + ending) in self._tensors else self._names[ending]
        stored = (self._tensors[name] for name in names if rotation.hadamard)
        fitting = (t for t in stored if len(t.shape) == 2 and t.shape[0] == t.shape[1] > 0 and side % t.shape[0] == 0)
        return max(fitting, key=lambda tensor: tensor.shape, default=None)
