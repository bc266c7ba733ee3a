"""Fakes the missing GPU, its kernel libraries, and the other ranks."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import os
import re
import sys
from collections.abc import Sequence
from typing import Any
from unittest.mock import MagicMock

from workbench.engines.worker.no_gpu import answer_driver_queries, card_of

_KERNELS = re.compile(r"(?:sgl_\w+|flashinfer|flash_attn\w*|deep_gemm|deep_ep|tilelang|cutlass|quack|humming)(?:\.|$)")


class _Kernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """They are imported while building, and never called."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if _KERNELS.match(name) else None

    def create_module(self, spec: Any) -> Any:
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module: Any) -> None:
        pass


def install(capability: Sequence[int]) -> None:
    """Call before anything imports SGLang."""
    os.environ.update(TORCHDYNAMO_DISABLE="1")
    import torch
    import torch._dynamo
    import transformers.modeling_utils  # noqa: F401 (these two would look for a real driver later)

    sys.meta_path.insert(0, _Kernels())
    answer_driver_queries(torch, card_of(capability))
    torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
    torch.cuda.device_count, torch.cuda.get_device_name = lambda: 1, lambda device=None: "none"
    importlib.import_module("triton.runtime").driver.active.get_current_target().backend = "cuda"
    torch.version.cuda = torch.version.cuda or "13.0"


def cuda_as_meta() -> Any:
    """A mode for what SGLang makes on the card by name, such as rotary caches."""
    import torch

    def moved(value: Any) -> Any:
        return "meta" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.Tensor.cuda:
                return args[0].to("meta")
            args = tuple(map(moved, args)) if func is torch.Tensor.to else args
            return func(*args, **{key: moved(value) for key, value in (kwargs or {}).items()})

    return Mode()


def pose_as_last_rank(folder: str, arguments: dict[str, Any]) -> None:
    """A slice that overruns shows on the last rank."""
    from sglang.srt import runtime_context as context

    tp, ep = arguments["tp_size"], arguments["ep_size"]
    context.get_context().override_server_args(model_path=folder, device="cuda", **arguments).install()
    sizes = dict.fromkeys(("world", "launch_world", "tp", "attn_tp", "shared_experts_tp", "lm_head_vp"), tp)
    sizes |= {"moe_ep": ep, "moe_tp": tp // ep}
    values: dict[str, Any] = {}
    for name in context._parallel_fields() - context._parallel_config_leaves():
        kind, _, what = name.rpartition("_")
        size = sizes.get(kind, 1)
        if what == "rank":
            values[name] = size - 1
        elif what == "group":
            values[name] = MagicMock(world_size=size, rank_in_group=size - 1, rank=size - 1)
            values[name].configure_mock(is_first_rank=size == 1, is_last_rank=True)
    context.get_parallel().override_permanently(**values)
