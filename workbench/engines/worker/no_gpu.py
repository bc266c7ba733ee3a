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
_GPU_CODE = re.compile(r"/torch/(cuda|accelerator|distributed)/|/triton/|/flashinfer/|/(fake|no)_gpu\.py")


def is_our_failure(error: BaseException) -> bool:
    """Whether an error may come from the lack of a GPU, and so says nothing about the checkpoint."""
    if not isinstance(error, (ValueError, LookupError, AssertionError, AttributeError, RuntimeError, TypeError)):
        return True
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    unquoted = re.sub(r"[\w.]*\.[\w.]+", "", str(error)[:1000])  # a tensor's name is no evidence
    return bool(_NEEDS_GPU.search(unquoted) or _GPU_CODE.search(raised_in))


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
