"""What a live engine holds, as digests."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.tensors import Shape


class Digest(NamedTuple):
    """Of one rank's slice of one matrix or vector, dequantized."""

    keys: tuple[Key, ...]  # what checkpoints may call it
    shape: Shape
    sketch: Tensor
    rank: int = 0
    ranks: int = 1
    start: int | None = None  # its first row, where the slices are uneven
    granularity: str = ""  # of its scales; empty if it is not quantized
    scale: float | None = None  # where there is only one
    requantized: bool = False  # its kernel may have quantized it again, to scales that are powers of two

    def slice_of(self, whole: Tensor) -> Tensor | None:
        """The same slice of the whole. None if it is no such slice."""
        if self.start is not None:
            whole = whole[self.start : self.start + self.shape[0]]
        elif whole.ndim == len(self.shape):
            for side, (size, own) in enumerate(zip(whole.shape, self.shape, strict=True)):
                if own and size != own and size % own == 0 and self.ranks % (size // own) == 0:
                    position = self.rank * (size // own) // self.ranks  # ranks may share one
                    whole = whole.narrow(side, own * position, own)
        return whole if tuple(whole.shape) == self.shape else None


class HeldWeights(NamedTuple):
    model: str  # the folder or hub id that it was started from
    version: str
    digests: list[Digest]
    unread: dict[str, str]  # by the engine's name for a module: the kernel or class whose layout is not known
    sketch: Callable[[Tensor], Tensor]  # what made the sketches
    knows_loader: Callable[[Checkpoint], bool]  # whether all that loading does to this model's tensors is undone
