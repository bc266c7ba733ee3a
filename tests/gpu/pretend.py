"""A pretend CUDA device, for machines with none. It computes on the CPU, and refuses what torch refuses on a card:
mixing devices, and handing a card's memory to NumPy. Like a card, it divides by a number on the host by multiplying
with its reciprocal. It says nothing else of a real card's kernels, streams or speed."""

import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.engines.process import process_for
from workbench.engines.vllm import fused_moe
from workbench.runners import devices, runtime

CARD = torch.device("cuda", 0)
WAITS = {"item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__", "equal", "bincount"}
DIVISIONS = {"div": torch.mul, "__truediv__": torch.mul, "true_divide": torch.mul, "divide": torch.mul}
DIVISIONS |= dict.fromkeys(("div_", "__idiv__", "__itruediv__", "true_divide_", "divide_"), torch.Tensor.mul_)
MEMORY = 8 << 30
calls = Counter()
kernels = {}  # by a torch function's name: what the card runs instead, given that function and its arguments
_counting = threading.Lock()  # several readers copy at once
_to = torch.Tensor.to


class OnCard(torch.Tensor):
    device = property(lambda self: CARD)
    is_cpu = property(lambda self: False)
    is_cuda = property(lambda self: True)

    def record_stream(self, stream):
        calls["record_stream"] += 1

    def numpy(self):
        raise TypeError("can't convert a cuda tensor to numpy")

    def cpu(self):
        return self.to("cpu")

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = func.__name__
        calls["wait"] += name in WAITS
        # Scalars, and indices into a tensor on the card, may stay on the host.
        checked = (args[0], *args[2:]) if name in ("__getitem__", "__setitem__") else (args, kwargs)
        on_host = [t for t in tree_leaves(checked) if isinstance(t, torch.Tensor) and t.is_cpu and t.ndim]
        if on_host and name not in ("copy_", "_has_compatible_shallow_copy_type"):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda and cpu")
        if name in DIVISIONS and not isinstance(args[1], OnCard) and not (kwargs or {}).get("rounding_mode"):
            exact = torch.promote_types(args[0].dtype, torch.float32)
            func, args = DIVISIONS[name], (args[0], torch.as_tensor(args[1], dtype=exact).reciprocal().item())
        if name in kernels:
            func = partial(kernels[name], func)
        return super().__torch_function__(func, types, args, kwargs)


def _placed(tensor, on_card):
    with torch._C.DisableTorchFunction():
        return tensor.as_subclass(OnCard if on_card else torch.Tensor)


def _move(tensor, *args, **kwargs):
    copy = kwargs.pop("copy", False)
    with torch._C.DisableTorchFunction():
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], OnCard):
            device = CARD
        if device is None or device.type == "meta" or tensor.is_meta:
            moved = _to(tensor, *args, **kwargs, copy=copy)
            return _placed(moved, True) if isinstance(tensor, OnCard) and not moved.is_meta else moved
        crosses = (device.type == "cuda") != isinstance(tensor, OnCard)
        calls["wait"] += crosses and device.type == "cpu"
        if crosses and device.type == "cuda":
            with _counting:
                calls[tensor.dtype] += tensor.nbytes
        moved = _to(tensor, dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format)
        return _placed(moved, device.type == "cuda")


class _Factories(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is _to or not str(kwargs.get("device")).startswith("cuda"):
            return func(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda t: _placed(t, True), func(*args, **kwargs | {"device": "cpu"}))


@contextmanager
def pretend_card(cached=0, own_kernels=None):
    """`cached`: the bytes that torch's allocator has kept from earlier work.

    Only a card with `own_kernels`, even none, is yet to be checked against the CPU.
    """
    check = (lambda device: None) if own_kernels is None else cache(devices._difference_from_cpu.__wrapped__)
    kept = [cached]
    cuda = {
        "device_count": lambda: 1,
        "mem_get_info": lambda device: (MEMORY - sum(kept), MEMORY),
        "empty_cache": kept.clear,
        "get_device_name": lambda device: "Pretend 100",
        "is_available": lambda: True,
        "Stream": mock.MagicMock(),  # modules that are imported meanwhile evaluate `Stream | None`
        "stream": lambda stream: nullcontext(),
        "current_stream": mock.Mock(),
        "is_current_stream_capturing": lambda: False,
    }
    calls.clear()
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.Tensor, to=_move, pin_memory=lambda tensor: tensor),
        mock.patch.dict(kernels, own_kernels or {}),
        mock.patch.object(devices, "_difference_from_cpu", check),
        mock.patch.object(runtime, "_copy_stream", cache(runtime._copy_stream.__wrapped__)),
        # The worker has no GPU, so it runs under Triton's interpreter.
        mock.patch.object(fused_moe, "process_for", lambda *given: process_for(*given[:-1], "cpu")),
        _Factories(),
    ):
        yield
