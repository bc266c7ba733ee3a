"""Number formats: what a byte means. Other packages ask a `Format`, and never test which one it is.

Only `weight` and `quantize` import torch when they load, so a header audit can use the rest.
"""

from workbench.checkpoint.modules import Module
from workbench.checkpoint.tensors import DTYPES
from workbench.formats import fp8
from workbench.formats.format import UNSUPPORTED, Format
from workbench.formats.unquantized import UNQUANTIZED

FORMATS = {dtype: format for format in (fp8.FP8, UNQUANTIZED) for dtype in format.dtypes}
SUPPORTED_NAMES = " or ".join(dict.fromkeys(format.name for format in FORMATS.values()))
COVERED = "FP8 (E4M3) and unquantized"  # the same, where the exact form matters
GAIN_CAUSES = fp8.GAIN_CAUSES  # mix-ups of formats that multiply every value by a known factor
SCHEMES = {"block": fp8.BLOCK, "channel": fp8.CHANNEL, "tensor": fp8.TENSOR}  # the choices of `quantize --scheme`
DEFAULT_SCHEME = fp8.BLOCK  # assumed for quantized weights where the config declares none


def format_of_dtype(dtype: str) -> Format:
    return FORMATS.get(dtype, UNSUPPORTED)


def format_of(module: Module) -> Format:
    """The format that a module is stored in."""
    return FORMATS.get(module.dtype, UNSUPPORTED)


def unsupported_name(dtype: str, declared: str = "") -> str:
    """What to call weights in a format that is not supported. An integer dtype only says how they are packed."""
    return dtype if dtype.startswith("F8") else declared or f"packed {dtype}"


def bits_of(label: str) -> int | None:
    """The width of a value, from the words that a result has for a format, such as `FP8 block 128x128`."""
    name = label.partition(" ")[0].rstrip(",")
    dtypes = {format.name: format.dtypes[0] for format in FORMATS.values()} | {fp8.MXFP8.name: fp8.FP8.dtypes[0]}
    dtype = dtypes.get(name, name)
    return DTYPES[dtype][0] if dtype in FORMATS else None
