"""Number formats: what a byte means. Other packages ask a `Format`, and never test which one it is.

Only `weight` and `quantize` import torch when they load, so a header audit can use the rest.
"""

from functools import cache

from workbench.checkpoint.modules import Module
from workbench.checkpoint.tensors import DTYPES
from workbench.formats import fp8
from workbench.formats.format import UNSUPPORTED, Format
from workbench.formats.unquantized import UNQUANTIZED

FORMATS: list[Format] = [fp8.FP8, UNQUANTIZED]
SCHEMES = {"block": fp8.BLOCK, "channel": fp8.CHANNEL, "tensor": fp8.TENSOR}  # the choices of `quantize --scheme`
DEFAULT_SCHEME = fp8.BLOCK  # assumed for quantized weights where the config declares none


@cache
def format_of_dtype(dtype: str) -> Format:
    return next((format for format in FORMATS if dtype in format.dtypes), UNSUPPORTED)


def format_of(module: Module) -> Format:
    """The format that a module is stored in."""
    return format_of_dtype(module.dtype)


def unsupported_name(dtype: str, declared: str = "") -> str:
    """What to call weights in a format that is not supported. An integer dtype only says how they are packed."""
    return dtype if dtype.startswith("F8") else declared or f"packed {dtype}"


def bits_of(label: str) -> int | None:
    """The width of a value, from the words that a result has for a format, such as `FP8 block 128x128`."""
    name = label.partition(" ")[0].rstrip(",")
    dtype = next((format.dtypes[0] for format in FORMATS if name in (format.name, *format.aliases)), name)
    return DTYPES[dtype][0] if format_of_dtype(dtype).supported else None
