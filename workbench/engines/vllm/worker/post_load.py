"""Runs `process_weights_after_loading` over meta tensors, once for each kind of layer."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
import traceback
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import set_current_vllm_config

from workbench.engines.worker.exchange import summary
from workbench.engines.worker.layers import storage_of
from workbench.engines.worker.no_gpu import is_our_failure

from . import fake_gpu
from .building import Build
from .kernel_choice import kernel_of

_ABOUT_WEIGHTS = re.compile(r"/vllm/model_executor/(?:kernels|layers/quantization)/")
_FLASHINFER_4_BIT = re.compile(r"flashinfer|cutlass", re.IGNORECASE)


class _AnyValues(TorchDispatchMode):
    """Values are not known here: a number is 1, and a test of values passes."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self._outputs = outputs
        self._searches: dict[int, Any] = {}  # results of `any`, which looks for a bad value, by storage

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            truth = storage_of(args[0]) not in self._searches
            return truth if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        if op in (torch.ops.aten.equal.default, torch.ops.aten.allclose.default):
            return True
        if op is torch.ops.aten.repeat_interleave.Tensor:  # by the widths of a fused module's parts
            return args[0].new_empty(self._outputs)
        if op is torch.ops.aten._unique2.default:
            return (args[0].flatten()[:1],) * 3
        if op is torch.ops.aten._to_copy.default and args[0].is_meta:
            kwargs = {**(kwargs or {}), "device": args[0].device}
        made = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.any.default:
            self._searches[storage_of(made)] = made
        return made


def process(build: Build) -> dict[str, Any]:
    """By layer: vLLM's refusals, and our own failures to run the step."""
    kinds: dict[Any, list[tuple[str, Any]]] = {}
    for path, layer in build.model.named_modules():
        method = getattr(layer, "quant_method", None)
        if method and layer not in build.refused_layers and hasattr(layer, "params_dtype"):
            shapes = tuple((name, p.dtype, p.shape) for name, p in layer.named_parameters(recurse=False))
            if "Unquantized" not in type(method).__name__:
                kinds.setdefault((type(layer), kernel_of(layer), shapes), []).append((path, layer))
    _replace_repacking()
    if any(_FLASHINFER_4_BIT.search(kernel) and any(p[1] == torch.uint8 for p in held) for _, kernel, held in kinds):
        with contextlib.suppress(ImportError):  # the step then fails on the same import, and that is reported
            _replace_flashinfer_repacking()
    known = fake_gpu.has_kernel_libraries()  # the stand-ins were made for these releases
    outcome: dict[str, dict[str, str]] = {"refused": {}, "failed": {}}
    for layers in kinds.values():
        layer = layers[0][1]
        try:
            with (
                set_current_vllm_config(build.config),
                fake_gpu.on_meta_device(build.config),
                torch.no_grad(),
                _AnyValues(getattr(layer, "output_size_per_partition", 0)),
            ):
                layer.quant_method.process_weights_after_loading(layer)
        except Exception as error:
            traceback.print_exc()
            verdict = "refused" if known and _is_refusal(error) else "failed"
            outcome[verdict].update((path, summary(error)) for path, _ in layers)
    return outcome


def _is_refusal(error: Exception) -> bool:
    """Only what vLLM raises on purpose, or a layer's attribute that it never set. The rest may come from a stand-in."""
    if isinstance(error, AttributeError):
        return "Linear' object has no attribute" in str(error)
    in_vllm = bool(_ABOUT_WEIGHTS.search(traceback.extract_tb(error.__traceback__)[-1].filename))
    return in_vllm and isinstance(error, (ValueError, AssertionError)) and not is_our_failure(error)


def _replace_repacking() -> None:
    """Steps that only move values about, and exist only as CUDA, numpy or compiled code."""
    from vllm import _custom_ops

    def marlin_repack(*args: Any, size_k: int, size_n: int, num_bits: int, **kwargs: Any) -> Any:
        return torch.empty(size_k // 16, size_n * num_bits // 2, dtype=torch.int32)

    def quantize(x: Any, scale: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        return x.to(torch.float8_e4m3fn), torch.ones(1) if scale is None else scale

    def cast_blocks(x: Any, block_size: Any = (128, 128), **kwargs: Any) -> tuple[Any, Any]:
        grid = [-(-size // side) for size, side in zip(x.shape, block_size)]  # noqa: B905
        return x.to(torch.float8_e4m3fn), torch.ones(grid, dtype=torch.float32)

    def pack_columns(codes: Any, num_bits: int, size_k: int, size_n: int) -> Any:
        return codes.new_empty(size_k, size_n * num_bits // 32, dtype=torch.int32)

    def unpack_columns(words: Any, num_bits: int, size_k: int, size_n: int) -> Any:
        return words.new_empty(size_k, size_n)

    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign]
    _custom_ops.gptq_marlin_repack = marlin_repack
    _custom_ops.gptq_marlin_moe_repack = _custom_ops.awq_marlin_moe_repack = lambda words, *args, **kwargs: words
    _custom_ops.machete_prepack_B = lambda words, *args, **kwargs: words
    _custom_ops.scaled_fp8_quant = quantize
    replaced = {
        "per_block_cast_to_fp8": cast_blocks,
        "pack_cols": pack_columns,
        "unpack_cols": unpack_columns,
        "transform_sf_into_required_layout": lambda sf, *args, **kwargs: sf,
        "get_mk_alignment_for_contiguous_layout": lambda *args: [128, 128],
        "_nvfp4_compute_scale_factor": lambda *args, **kwargs: 1.0,
        "_shuffle_mxfp8_moe_weights": lambda *tensors, **kwargs: tensors[:4],
    }
    _replace("vllm", replaced)


def _replace_flashinfer_repacking() -> None:
    """Only where it is needed, since the import takes seconds."""

    def interleave(scales: Any, out: Any = None) -> Any:
        *experts, rows, columns = scales.shape
        return scales.new_empty(*experts, rows + -rows % 128, columns + -columns % 4).flatten()

    importlib.import_module("flashinfer.fused_moe")
    replaced: dict[str, Any] = {"get_compute_capability": torch.cuda.get_device_capability}
    replaced |= dict.fromkeys(("block_scale_interleave", "nvfp4_block_scale_interleave"), interleave)
    for_hopper = (f"interleave_moe_{what}_for_sm90_mixed_gemm" for what in ("weights", "scales"))
    _replace("flashinfer", replaced | dict.fromkeys(for_hopper, lambda tensor, *args, **kwargs: tensor))


def _replace(package: str, replaced: dict[str, Any]) -> None:
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == package]:
        vars(module).update({name: replaced[name] for name in replaced.keys() & vars(module).keys()})
