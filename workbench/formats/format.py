"""What every number format answers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from workbench.checkpoint.packing import Packing
from workbench.checkpoint.tensors import LazyTensor, Shape

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor


class Codes(Protocol):
    """A lazy tensor with one code for each weight."""

    @property
    def shape(self) -> Shape: ...

    def expert(self, index: int) -> Codes: ...

    def read(self, start: int = 0, stop: int | None = None) -> Tensor: ...

    def chunks(self) -> Iterator[Any]: ...


class Format:
    """A format is `plain`, `quantized`, or neither: then it is only named, and its values are never read.

    A quantized weight is codes times a grid of scales. Each format has one instance, so formats compare by identity.
    """

    plain = False
    quantized = False
    dtypes: tuple[str, ...] = ()  # the safetensors dtypes of its weights; we write the first
    packings: tuple[Packing, ...] = ()  # in place of dtypes, where codes share a byte. Unpacked, they are int8
    bits = 8
    description = ""  # its exact name, where `name` is loose
    aliases: tuple[str, ...] = ()  # what its schemes are called
    gain_causes: Mapping[float, str] = {}  # known mix-ups that multiply every value by one factor
    max_value: float  # of a code
    headroom = 1.0  # how far past `max_value` a scale that is a power of two may put a block's largest value
    signed_scales = False  # whether producers write negative ones on purpose
    rounding_error: float  # the relative error that rounding gives a matrix of smoothly distributed values
    nibbles: tuple[int, ...]  # the code that each of a packed format's 16 bit patterns stands for

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    @property
    def supported(self) -> bool:
        return self.plain or self.quantized

    def encode(self, values: Tensor) -> Tensor:
        """The nearest codes. Values out of range saturate."""
        raise NotImplementedError

    def decode(self, codes: Tensor) -> tuple[Tensor, float]:
        """New float32 values, and a factor to multiply them by. Callers fold that into a scale, which saves a pass."""
        return codes.float(), 1.0

    def has_non_finite(self, tensor: LazyTensor) -> bool:
        """Streams the tensor's bytes, without torch."""
        return False

    def nonzero(self, tensor: Codes) -> NDArray[np.bool_]:
        """For each code in turn, whether its value is not zero."""
        return tensor.read().numpy().ravel() != 0


UNSUPPORTED = Format("not checked")  # such as INT8, and 8-bit floats other than E4M3
UNKNOWN = Format("unknown")


def has_magnitude(tensor: LazyTensor, width: int, least: int) -> bool:
    """Whether any value of `width` bytes, read as an integer without its sign bit, is `least` or more."""
    import numpy as np

    sign = 1 << (8 * width - 1)
    return any(
        np.frombuffer(chunk, f"<i{width}").max(initial=0) >= least
        or np.frombuffer(chunk, f"<u{width}").max(initial=0) >= sign + least
        for chunk in tensor.chunks()
    )
