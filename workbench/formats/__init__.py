"""Number formats: what a byte means. Other packages ask a `Format`, and never test which one it is.

Only `exact`, `weight`, `quantize` and `kv_cache` import torch when they load, so a header audit can use the rest.
"""

from functools import cache

from workbench.checkpoint.modules import Module
from workbench.checkpoint.tensors import DTYPES
from workbench.formats import fp4, fp8, int4, int8
from workbench.formats.format import UNSUPPORTED, Format
from workbench.formats.unquantized import UNQUANTIZED

FORMATS: list[Format] = [fp8.FP8, fp4.FP4, int4.INT4, int8.INT8, UNQUANTIZED]
# The choices of `quantize --scheme`.
SCHEMES = {
    **{"block": fp8.BLOCK, "channel": fp8.CHANNEL, "tensor": fp8.TENSOR},
    **{"nvfp4": fp4.NVFP4, "mxfp4": fp4.MXFP4, "int4": int4.GROUPED, "int8": int8.W8A8},
}
SCHEME_CHOICES = "; ".join(f"{name}: {scheme}" for name, scheme in SCHEMES.items()) + "."
MXFP8_INPUTS = fp8.MXFP8  # what some kernels round activations to, beside 4-bit weights
DEFAULT_SCHEME = fp8.BLOCK  # assumed for quantized weights where the config declares none


@cache
def format_of_dtype(dtype: str) -> Format:
    return next((format for format in FORMATS if dtype in format.dtypes), UNSUPPORTED)


def format_of(module: Module) -> Format:
    """The format that a module's tensors look like. `Intent.stored_format` also asks whether it can be read."""
    if module.packing:
        alike = [format for format in FORMATS if module.packing in format.packings]
        return next((format for format in alike if format.bits == module.bits), alike[0])
    return format_of_dtype(module.dtype)


def unsupported_name(dtype: str, declared: str = "") -> str:
    """What to call weights in a format that is not supported. An integer dtype only says how they are packed."""
    return dtype if dtype.startswith("F8") else declared or f"packed {dtype}"


def bits_of(label: str) -> int | None:
    """The width of a value, from the words that a result has for a format, such as `FP8 block 128x128`."""
    name = label.partition(" ")[0].rstrip(",")
    if format_of_dtype(name).plain:
        return DTYPES[name][0]
    return next((format.bits for format in FORMATS if name in (format.name, *format.aliases, *format.dtypes)), None)
