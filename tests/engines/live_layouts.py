"""Runs in vLLM's Python: a live engine's layers as other kernels, or several ranks, would hold them."""

import copy
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch


def _experts(model):
    return [layer for layer in model.modules() if "w2_weight" in layer._parameters]


def _hold(stack, layer, **tensors):
    stack.enter_context(mock.patch.dict(layer._parameters, tensors))


@contextmanager
def kernel_layout(llm, backend):
    """Block FP8, rearranged by vLLM's own functions."""
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization.utils.flashinfer_utils import prepare_fp8_moe_layer_for_fi
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    names = "w13_weight", "w2_weight", "w13_weight_scale_inv", "w2_weight_scale_inv"
    with ExitStack() as stack:
        for layer in _experts(llm.apply_model(lambda model: model)[0]):
            w13, w2, scale13, scale2 = held = [getattr(layer, name).data.clone() for name in names]
            if backend == "DEEPGEMM":
                requant_weight_ue8m0_inplace(w13, scale13)
                requant_weight_ue8m0_inplace(w2, scale2)
            else:
                held = prepare_fp8_moe_layer_for_fi(layer, w13, w2, scale13, None, scale2, None, "TRTLLM" in backend)
            _hold(stack, layer, **dict(zip(names, held, strict=True)))
            stack.enter_context(mock.patch.object(layer.quant_method, "fp8_backend", Fp8MoeBackend[backend]))
        yield


@contextmanager
def rocm_layout(llm):
    """Linears as vLLM's own functions leave them on an MI300: FNUZ codes, in rows that are padded."""
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    rocm = SimpleNamespace(is_rocm=lambda: True, is_fp8_fnuz=lambda: True)
    with ExitStack() as stack:
        padded = 0
        for layer in llm.apply_model(lambda model: model)[0].modules():
            if layer._parameters.get("weight_scale_inv") is not None:
                with (
                    mock.patch.object(fp8_utils, "current_platform", rocm),
                    mock.patch("torch.accelerator.empty_cache"),
                ):
                    weight, scale = fp8_utils.process_fp8_weight_block_strategy(
                        layer.weight.data.clone(), layer.weight_scale_inv.data
                    )
                _hold(stack, layer, weight=weight, weight_scale_inv=scale)
                padded += not weight.is_contiguous()
        yield padded


@contextmanager
def balanced(llm, held, routed):
    """Place `p` holds expert `held[p]`, and the router believes that it holds `routed[p]`; None is no map yet."""
    from vllm.distributed.eplb.eplb_state import EplbLayerState, compute_logical_maps

    state = EplbLayerState()
    if routed:
        state.logical_to_physical_map = compute_logical_maps(torch.tensor([routed]), max(routed) + 1)[0][0]
    with ExitStack() as stack:
        for runner in llm.apply_model(lambda model: model)[0].modules():
            if layer := runner._modules.get("routed_experts"):
                moved = {n: t.data[held] for n, t in layer._parameters.items() if t is not None and "weight" in n}
                _hold(stack, layer, **moved)
                stack.enter_context(mock.patch.object(runner.router, "eplb_state", state))
                stack.enter_context(mock.patch.object(layer.moe_config.moe_parallel_config, "enable_eplb", True))
        yield


def two_ranks(llm, expert_parallel, order=(0, 1)):
    """Per-channel FP8 experts, cut in two. Rank `r` is given the share of rank `order[r]`."""

    def on_rank(function, rank):
        model, share = llm.apply_model(lambda model: model)[0], order[rank]
        with ExitStack() as stack:
            for layer in _experts(model):
                held, moe = dict(layer._parameters), copy.copy(layer.moe_config)
                held = {name: tensor for name, tensor in held.items() if tensor is not None}
                if expert_parallel:
                    half = len(layer.w2_weight) // 2
                    mapping = torch.cat([torch.arange(half), torch.full([half], -1)]).roll(rank * half)
                    stack.enter_context(mock.patch.dict(layer._buffers, _expert_map=mapping))
                    _hold(stack, layer, **{name: tensor.chunk(2)[share] for name, tensor in held.items()})
                    continue
                moe.intermediate_size_per_partition //= 2
                moe.intermediate_size_per_partition_unpadded = None
                moe.moe_parallel_config = SimpleNamespace(tp_rank=rank, tp_size=2)
                stack.enter_context(mock.patch.object(layer, "moe_config", moe))
                gate_up = {
                    n: t.unflatten(1, (2, 2, -1))[:, :, share].flatten(1, 2) for n, t in held.items() if "13" in n
                }
                _hold(stack, layer, w2_weight=layer.w2_weight.chunk(2, 2)[share], **gate_up)
            return function(model)

    return SimpleNamespace(
        llm_engine=llm.llm_engine, apply_model=lambda function: [on_rank(function, r) for r in (0, 1)]
    )
