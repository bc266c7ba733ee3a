"""What a live engine holds, as digests."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.names import common_name, locate
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import Shape
from workbench.intent.weights import Weights

EVERY_LAYER = range(1 << 30)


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
    bits: int = 8  # of a code
    group: int = 0  # the inputs that share a scale, in MXFP8 and FP4
    scale_dtype: str = ""  # torch's name, where its kernel rounds the scales to 16 bits
    flushed: bool = False  # its kernel may have made subnormal scales zero

    @property
    def layout(self) -> tuple[object, ...]:
        """All that an update leaves as it is. Ranks that hold the same slice have the same."""
        return tuple(value for name, value in self._asdict().items() if name not in ("sketch", "scale"))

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
    obstacle: str = ""  # a clause, if no weight can be read now
    asleep: bool = False  # that is the obstacle
    silent_ranks: int = 0  # those of the engine that could not be asked
    launched_apart: bool = False  # each rank is in one of the caller's processes, and is asked from there
    # Of an engine that gives only checksums. From given and served weights, it makes the digests of those that fit.
    recognise: Callable[[Weights, Weights], dict[Key, list[Digest]]] | None = None
    why_unread: str = ""  # a clause, where no kernel is to blame


def read_digests(model: str, version: str, answers: list[Json]) -> HeldWeights:
    """Each rank's answer has `entries`, their `sketches`, and what was left `unread`."""
    found = [
        _digest(entry, row)
        for answer in answers
        for entry, row in zip(answer["entries"], torch.tensor(answer["sketches"], device="cpu"), strict=True)
    ]
    unread = {path: kernel for answer in answers for path, kernel in answer["unread"].items()}
    return HeldWeights(model, version, found, unread)


def keys_of(name: str) -> list[Key]:
    """What checkpoints may call an engine's tensor that is no routed expert's."""
    place = locate(name, 0)[0]
    part = common_name(place.part)
    bias = "mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias"
    names = bias if part.endswith("correction_bias") else (part, part.replace("mlp.gate.", "mlp.router."))
    return [Key(place.layer, one, None, place.tower) for one in dict.fromkeys(names)]


def _digest(entry: Json, row: Tensor) -> Digest:
    if "expert" in entry:
        place = locate(entry["name"], 0)[0]
        keys = [Key(place.layer, entry["projection"], entry["expert"], place.tower)]
    else:
        keys = keys_of(entry["name"])
    more = {name: entry[name] for name in Digest._field_defaults if name in entry}
    return Digest(tuple(keys), tuple(entry["shape"]), row, **more)
