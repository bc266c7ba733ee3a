"""What every probe does about the GPU that it lacks."""

from __future__ import annotations

import contextlib
import importlib
import re
import traceback
import types
from collections.abc import Sequence
from typing import Any
from unittest.mock import MagicMock

_NEEDS_GPU = re.compile(
    r"\b(CUDA|NVIDIA|NVML|driver|GPUs?|[Mm]eta (tensors?|device)|Meta|kernels?|backends?|capability)\b"
    r"|_OpNamespace|MagicMock|device meta"
)
_GPU_CODE = re.compile(r"/torch/(cuda|accelerator|distributed)/|/triton/|/flashinfer/")
OUR_CODE = re.compile(r"/workbench/engines/(\w+/)?worker/")
# A stand-in was called with other arguments than it takes, or asked for what it lacks.
_STAND_IN = re.compile(
    r"<(locals|lambda)>[\w.<>]*\(\)|'(types\.SimpleNamespace|GroupCoordinator|FakePlatform)' object"
    r"|module '_(moe_)?C\w*' has no|'NoneType' object is not callable"
)


def is_our_failure(error: BaseException) -> bool:
    """Whether an error may come from our own code or the lack of a GPU, and so says nothing about the checkpoint."""
    if not isinstance(error, (ValueError, LookupError, AssertionError, AttributeError, RuntimeError, TypeError)):
        return True
    frame = traceback.extract_tb(error.__traceback__)[-1]
    # Our modes pass the engine's calls on to torch, whose complaints about shapes then end in our frame.
    passed_on = frame.name.startswith("__torch_") and isinstance(error, (RuntimeError, IndexError))
    if (OUR_CODE.search(frame.filename) and not passed_on) or _STAND_IN.search(str(error)[:1000]):
        return True
    unquoted = re.sub(r"[\w.]*\.[\w.]+", "", str(error)[:1000])  # a tensor's name is no evidence
    return bool(_NEEDS_GPU.search(unquoted) or _GPU_CODE.search(frame.filename))


def card_of(capability: Sequence[int]) -> Any:
    major, minor = capability
    return types.SimpleNamespace(
        name="none", major=major, minor=minor, total_memory=80 << 30, multi_processor_count=132
    )


def answer_driver_queries(torch: Any, card: Any) -> None:
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    torch.cuda.current_stream = lambda device=None: MagicMock()
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_capability = lambda device=None: (card.major, card.minor)
    torch.cuda.current_device = lambda: torch.device("meta")
    if hasattr(torch, "accelerator"):
        torch.accelerator.current_device_index = torch.cuda.current_device
    with contextlib.suppress(ImportError):  # older Tritons ask for the driver as soon as a tuned kernel is defined
        importlib.import_module("triton.runtime").driver.set_active(MagicMock())
