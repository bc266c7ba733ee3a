"""The kernel that vLLM has chosen for a layer, and its refusal where it finds none."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable
from typing import Any

_CHOOSES = re.compile(
    r"/fused_moe/oracle/|/kernels/linear/__init__|/compressed_tensors_moe|/quantization/online/|/transform/module"
)
_ASKS_LIBRARIES = re.compile(r"/fused_moe/oracle/|/kernels/linear/__init__")
# Those that need only vLLM's own extensions, a library that is faked, or another maker's card.
_KNOWN_BACKENDS = re.compile(
    r"auto|torch|marlin|machete|cutlass|aiter.*|xpu.*|.*triton|deep_gemm|flashinfer_(?!b12x).*"
)
# Patterns for attributes. An MoE's backend is named for its format, as `fp8_backend` is.
_HOLDERS = (r"[a-z]+\d+(?:_moe)?_backend", "fp8_linear", "linear_kernel", "ocp_mx_linear", "kernel")


def kernel_of(layer: Any) -> str:
    """Its quant method's name, where that has no choice of kernels."""
    method = getattr(layer, "quant_method", None)
    if getattr(method, "use_cutlass_mxfp4", False):  # its backend's name stays Marlin's
        return "VLLM_CUTLASS"
    for owner in (getattr(layer, "scheme", None), method):
        attributes = getattr(owner, "__dict__", ())
        for name in (name for holder in _HOLDERS for name in attributes if re.fullmatch(holder, name)):
            if (kernel := getattr(owner, name)) is not None:
                return getattr(kernel, "name", None) or type(kernel).__name__
    return type(method).__name__ if method else ""


def may_lack_library(error: BaseException, backends: Iterable[str], libraries_faked: bool) -> bool:
    """Whether a kernel may have been turned down only because the probe has no stand-in for its library."""
    if not _ASKS_LIBRARIES.search(traceback.extract_tb(error.__traceback__)[-1].filename):
        return False
    never_offered = "Expected one of" in str(error)
    return not never_offered and not (libraries_faked and all(map(_KNOWN_BACKENDS.fullmatch, backends)))


def is_kernel_refusal(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, AttributeError) and "input_quant" in (frames[-1].line or ""):  # it expects quantized inputs
        return any("/compressed_tensors_moe" in frame.filename for frame in frames)
    if isinstance(error, RuntimeError) and re.search(
        "not supported for the current GPU|Unsupported FusedMoe", str(error)
    ):
        return True
    deliberate = isinstance(error, (ValueError, NotImplementedError, AssertionError))
    return deliberate and bool(_CHOOSES.search(frames[-1].filename))
