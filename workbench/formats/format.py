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
    packings: tuple[Packing, ...] = ()  # where codes share a byte or a word. Unpacked, they are int8
    bits = 8
    floats = True  # otherwise its codes are integers
    least_capability = 8, 9  # of an NVIDIA card that multiplies in it
    description = ""  # its exact name, where `name` is loose
    aliases: tuple[str, ...] = ()  # what its schemes are called
    gain_causes: Mapping[float, str] = {}  # known mix-ups that multiply every value by one factor
    max_value: float  # of a code
    headroom = 1.0  # how far past `max_value` a scale that is a power of two may put a block's largest value
    signed_scales = False  # whether producers write negative ones on purpose
    rounding_error: float  # the relative error that rounding gives a matrix of smoothly distributed values
    follows_outliers = False  # its error grows with a block's largest value, so `rounding_error` is only the usual one
    nibbles: tuple[int, ...]  # the code that each of a 4-bit format's 16 bit patterns stands for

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

    def encode_(self, values: Tensor) -> Tensor:
        """The same, and it may overwrite `values`."""
        return self.encode(values)

    def round_(self, values: Tensor) -> Tensor:
        """The values of the nearest codes. It may overwrite `values`, which are float32."""
        decoded, factor = self.decode(self.encode_(values))
        return decoded.mul_(factor)

    def decode(self, codes: Tensor) -> tuple[Tensor, float]:
        """New float32 values, and a factor to multiply them by. Callers fold that into a scale, which saves a pass."""
        return codes.float(), 1.0

    def unpack(self, raw: Tensor) -> Tensor:
        """The int8 codes of a packed weight's flat bytes."""
        return split_nibbles(raw, self.nibbles)

    def pack(self, codes: Tensor) -> Tensor:
        """The bits of each code, as uint8."""
        import torch

        table = [self.nibbles.index(code) if code in self.nibbles else 0 for code in range(-16, 16)]
        by_code = torch.tensor(table, dtype=torch.uint8, device=codes.device)
        return by_code.index_select(0, codes.flatten().int() + 16).view(codes.shape)

    def has_non_finite(self, tensor: LazyTensor) -> bool:
        """Streams the tensor's bytes, without torch."""
        return False

    def nonzero(self, tensor: Codes) -> NDArray[np.bool_]:
        """For each code in turn, whether its value is not zero."""
        return tensor.read().numpy().ravel() != 0


class Integer(Format):
    quantized = True
    floats = False

    def encode(self, values: Tensor) -> Tensor:
        import torch

        half = 1 << (self.bits - 1)
        return values.round().clamp_(-half, half - 1).to(torch.int8)


UNSUPPORTED = Format("not checked")  # such as 8-bit floats other than E4M3
UNKNOWN = Format("unknown")


def split_nibbles(raw: Tensor, table: tuple[int, ...]) -> Tensor:
    """One lookup gives both codes of a byte."""
    import torch

    pairs = torch.tensor([[low, high] for high in table for low in table], dtype=torch.int8).view(torch.int16)
    return pairs.flatten().index_select(0, raw.int()).view(torch.int8)


def has_magnitude(tensor: LazyTensor, width: int, least: int) -> bool:
    """Whether any value of `width` bytes, read as an integer without its sign bit, is `least` or more."""
    import numpy as np

    sign = 1 << (8 * width - 1)
    return any(
        np.frombuffer(chunk, f"<i{width}").max(initial=0) >= least
        or np.frombuffer(chunk, f"<u{width}").max(initial=0) >= sign + least
        for chunk in tensor.chunks()
    )
