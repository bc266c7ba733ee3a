"""Fakes the missing GPU, and the other ranks.

vLLM chooses its kernels as on that card, with the libraries and the CUDA toolkit that its own image has.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import MagicMock

from workbench.engines.worker.no_gpu import answer_driver_queries, card_of

from .offline import go_offline

_EXTENSIONS = ("_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch")
_FLASH_ATTENTION = ("", ".layers", ".layers.rotary", ".flash_attn_interface")
_ACTIVATION_KERNELS = (
    *(f"{name}_and_mul" for name in ("silu", "situ", "gelu", "gelu_tanh", "fatrelu")),
    *(f"gelu_{name}" for name in ("tanh", "new", "fast", "quick")),
    *("silu_and_mul_with_clamp", "mul_and_silu", "relu_squared"),
)
_CUTLASS_SINCE = {
    "scaled_mm_supports_fp8": 89,
    "scaled_mm_supports_block_fp8": 90,
    "group_gemm_supported": 90,
    "scaled_mm_supports_fp4": 100,
    "blockwise_scaled_grouped_mm_supported": 100,
}


def install(capability: Sequence[int]) -> None:
    """Call before anything imports torch or vLLM."""
    card = card_of(capability)
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_DISABLE_SHARED_EXPERTS_STREAM="1")  # a real card stays untouched
    go_offline()
    import torch

    for name in _EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    for part in _FLASH_ATTENTION:
        sys.modules[f"vllm.vllm_flash_attn{part}"] = MagicMock()
    sys.modules["humming"] = None  # type: ignore[assignment]  # an optional kernel library that needs the driver
    _answer_kernel_queries(torch)
    _fake_platform(torch, card)
    importlib.import_module("vllm.model_executor.model_loader.utils")
    answer_driver_queries(torch, card)
    with contextlib.suppress(ImportError):
        importlib.import_module("vllm.v1.worker.workspace").init_workspace_manager(torch.device("meta"))


def _answer_kernel_queries(torch: Any) -> None:
    for query, least in _CUTLASS_SINCE.items():
        setattr(torch.ops._C, f"cutlass_{query}", lambda capability, least=least: capability >= least)
    torch.ops._C.mxfp4_experts_quant_supported = lambda capability: capability // 10 == 10
    for kernel in _ACTIVATION_KERNELS:
        setattr(torch.ops._C, kernel, None)  # looked up while building, never called


def has_kernel_libraries() -> bool:
    """Whether they can be faked. Older releases import them to see what they offer."""
    return hasattr(importlib.import_module("vllm.utils.deep_gemm"), "_deep_gemm_nvcc_path")


def add_kernel_libraries() -> None:
    """DeepGEMM and FlashInfer, as far as choosing a kernel goes. Call once the variables are set."""
    from vllm.platforms import current_platform
    from vllm.utils import deep_gemm, flashinfer

    if not has_kernel_libraries():
        return
    for name in ("triton_attn", "mla.triton_mla"):  # these stand in for whichever attention backend takes an FP8 cache
        backend = importlib.import_module(f"vllm.v1.attention.backends.{name}")
        vars(backend)["current_platform"] = type(current_platform)()
        backend.current_platform.has_device_capability = lambda *args: True
    deep_gemm.has_deep_gemm = lambda: True
    deep_gemm._deep_gemm_nvcc_path, deep_gemm._nvcc_version = lambda: "nvcc", lambda path: (13, 0)
    deep_gemm._lazy_init, deep_gemm._fp8_gemm_nt_impl = lambda: None, MagicMock()
    hopper = current_platform.is_device_capability(90)
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        for name, value in list(vars(module).items()):
            if name.startswith("has_flashinfer") and hasattr(flashinfer, name):
                setattr(module, name, lambda *args, has=hopper or "blockscale_gemm" not in name: has)
            elif module in (deep_gemm, flashinfer) and hasattr(type(value), "cache_clear"):
                value.cache_clear()


def _fake_platform(torch: Any, card: Any) -> None:
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    def attention_backend(*args: Any, **kwargs: Any) -> str:
        given = inspect.signature(NonNvmlCudaPlatform.get_attn_backend_cls).bind_partial(*args, **kwargs).arguments

        def asks_for(flag: str) -> bool:
            return bool(given.get(flag)) or any(getattr(value, flag, False) for value in given.values())

        if asks_for("use_sparse"):
            return "vllm.v1.attention.backends.mla.flashmla_sparse.FlashMLASparseBackend"
        if asks_for("use_mla"):
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    def always(value: object) -> Any:
        return staticmethod(lambda *args, **kwargs: value)

    members = {
        "device_type": "cpu",
        "dispatch_key": "CPU",
        "get_device_capability": always(DeviceCapability(card.major, card.minor)),
        "get_device_name": always("none"),
        "get_device_total_memory": always(card.total_memory),
        "num_compute_units": always(card.multi_processor_count),
        "is_pin_memory_available": always(False),
        "is_arch_support_pdl": always(False),
        "current_device": always(torch.device("meta")),
        "get_attn_backend_cls": staticmethod(attention_backend),
    }
    vllm.platforms._current_platform = type("FakePlatform", (NonNvmlCudaPlatform,), members)()


def pose_as_last_rank(tp: int, dp: int = 1) -> None:
    """Groups that know their size and have no way to communicate. A slice that overruns shows on the last rank."""
    import torch
    from vllm.config import PassConfig
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform

    type(current_platform).device_count = staticmethod(lambda: tp * dp)
    PassConfig.flashinfer_max_size = lambda *args: None  # with several ranks, some releases import kernels to answer
    for name, annotation in parallel_state.__annotations__.items():
        if "GroupCoordinator" in str(annotation) and getattr(parallel_state, name) is None:
            size = {"_WORLD": tp * dp, "_EP": tp * dp, "_TP": tp, "_DP": dp}.get(name, 1)
            group = object.__new__(parallel_state.GroupCoordinator)
            rank, peers = size - 1, MagicMock(**{"rank.return_value": size - 1, "size.return_value": size})
            vars(group).update(rank=rank, local_rank=0, rank_in_group=rank, world_size=size, ranks=list(range(size)))
            vars(group).update(
                device=torch.device("meta"), unique_name=name, device_communicator=MagicMock() if dp > 1 else None
            )
            vars(group).update(device_group=peers, cpu_group=peers)
            setattr(parallel_state, name, group)


@contextlib.contextmanager
def on_meta_device(vllm_config: Any) -> Iterator[None]:
    """Also for what vLLM makes on the platform's device by name, such as rotary caches."""
    import torch
    from vllm.platforms import current_platform

    type(current_platform).device_type = "meta"
    vllm_config.device_config.device = torch.device("meta")
    torch.set_default_dtype(vllm_config.model_config.dtype)
    try:
        with torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)
