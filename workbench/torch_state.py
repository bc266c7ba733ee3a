"""Our work runs in someone else's process. It takes no setting of torch's from there, and leaves none changed.

Only the precision of float32 products is changed for the whole process, since torch has no other way to set it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FLOAT_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.eye, torch.rand, torch.randn, torch.linspace}
_CASTS = {Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double, Tensor.type}
_AUTOCAST_DEVICES = ("cpu", "cuda")
_lock = threading.Lock()
_ieee_users = 0
_ieee_undo = ExitStack()


class DefaultDtype(TorchFunctionMode):
    """As `torch.set_default_dtype`, for this thread alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        if func in _CASTS or any(map(_decides_dtype, given)):
            return func(*args, **kwargs)
        if func in _FLOAT_FACTORIES or func is torch.full and any(isinstance(one, float) for one in given):
            return func(*args, **kwargs | {"dtype": self.dtype})
        made = func(*args, **kwargs)
        if not isinstance(made, Tensor) or not made.is_floating_point() or made.dtype == self.dtype:
            return made
        # Floats came of Python's numbers or of integer tensors, so torch took its default. They are made again.
        if not any(isinstance(one, Tensor) for one in given):
            return func(*args, **kwargs | {"dtype": self.dtype})
        if func in (torch.where, Tensor.where):
            wide = (made.new_tensor(one, dtype=self.dtype) if isinstance(one, float) else one for one in args)
        else:
            wide = (one.to(self.dtype) if isinstance(one, Tensor) else one for one in args)
        return func(*wide, **kwargs)


def _decides_dtype(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_decides_dtype, argument))
    if isinstance(argument, Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype) or hasattr(argument, "dtype")  # NumPy's have one


class Settings(NamedTuple):
    """A thread's settings. The defaults are those that all our code is written for."""

    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    grad: bool = False
    inference: bool = False
    autocast: tuple[torch.dtype | None, ...] = (None,) * len(_AUTOCAST_DEVICES)

    @classmethod
    def current(cls) -> Self:
        made, modes = torch.empty(0), (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        casts = (torch.get_autocast_dtype(on) if torch.is_autocast_enabled(on) else None for on in _AUTOCAST_DEVICES)
        return cls(made.dtype, made.device, *modes, tuple(casts))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Only what differs, since a dtype or a device adds a Python call to every operation."""
        with _lock:
            torch.get_num_threads()  # a thread's first call takes the count that `use_cores` changes for a moment
        now = self.current()
        with ExitStack() as stack:
            if now.device != self.device:
                stack.enter_context(self.device)
            if now.dtype != self.dtype:
                stack.enter_context(DefaultDtype(self.dtype))
            if now.inference != self.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            for device, old, new in zip(_AUTOCAST_DEVICES, now.autocast, self.autocast, strict=True):
                if old != new:
                    stack.enter_context(torch.autocast(device, new, enabled=new is not None))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            yield


def use_cores(count: int) -> None:
    """For this thread alone. torch also keeps the count for threads yet to start, so another thread sets that back."""
    with _lock:
        if (usual := torch.get_num_threads()) != count:
            torch.set_num_threads(count)
            restoring = threading.Thread(target=torch.set_num_threads, args=[usual])
            restoring.start()
            restoring.join()


@contextmanager
def ieee_float32() -> Iterator[None]:
    """TF32 would add error of its own to every sum. The last thread to leave restores what the first one found."""
    global _ieee_users
    with _lock:
        if not _ieee_users:
            _ieee_undo.enter_context(_highest_precision())
        _ieee_users += 1
    try:
        yield
    finally:
        with _lock:
            _ieee_users -= 1
            if not _ieee_users:
                _ieee_undo.close()


@contextmanager
def _highest_precision() -> Iterator[None]:
    """Restores both of torch's settings for it, old and new."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    new_settings = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"  # first, since reading the old setting raises while a new one contradicts it
    old_setting = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_setting)
        for backend, setting in zip(backends, new_settings, strict=True):
            backend.fp32_precision = "none"  # follows the global setting again, if that is where the value came from
            if backend.fp32_precision != setting:
                backend.fp32_precision = setting
