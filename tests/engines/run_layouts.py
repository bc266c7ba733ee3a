"""Runs in vLLM's Python: its own model, loader and step after loading, as on another card, and `verify` of the result.

`run_layouts.py CASES.json SAID.json`. What exists only as CUDA is replaced by vLLM's own Python for the same thing.
"""

import gc
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", VLLM_LOGGING_LEVEL="ERROR")

from workbench.engines.vllm.worker import fake_gpu, triton_interpreter

fake_gpu.install((8, 0))

import torch  # noqa: E402
import vllm  # noqa: E402
from vllm import _custom_ops  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm.model_executor.layers.quantization.utils import (  # noqa: E402
    fp8_utils,
    marlin_utils_test,
    mxfp8_utils,
    quant_utils,
)
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402

import workbench  # noqa: E402
from workbench.engines.vllm.worker import arguments, building, post_load  # noqa: E402

CPU = torch.device("cpu")
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # `undo_pack` in awq_marlin_repack.cu


def marlin_tiles(codes, size_k, size_n, num_bits):
    order = marlin_utils_test.get_weight_perm(num_bits)
    return marlin_utils_test.marlin_weights(codes, size_k, size_n, num_bits, order)


def gptq_repack(words, size_k, size_n, num_bits):
    codes = quant_utils.unpack_cols(words.T.contiguous(), num_bits, size_n, size_k).T
    return marlin_tiles(codes, size_k, size_n, num_bits)


def awq_repack(words, size_k, size_n, num_bits):
    codes = quant_utils.unpack_cols(words, num_bits, size_k, size_n).view(size_k, -1, 8)[..., AWQ_ORDER]
    return marlin_tiles(codes.flatten(1), size_k, size_n, num_bits)


def interleave(scales):
    rows, groups = scales.shape[-2:]
    return torch.cat([mxfp8_utils.swizzle_mxfp8_scale(one, rows, 32 * groups) for one in scales.view(-1, rows, groups)])


def pack_exponents(sf, **_):
    """DeepGEMM's own is compiled. This is its documented result: four exponents a word, column by column."""
    return (sf.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32).mT.contiguous().mT


def replace_cuda():
    from flashinfer.quantization import fp4_quantization

    type(current_platform).current_device = staticmethod(lambda: CPU)
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: CPU
    torch.accelerator.empty_cache, torch.accelerator.max_memory_allocated = lambda: None, lambda: 0
    torch.ops._C.gptq_marlin_repack, torch.ops._C.awq_marlin_repack = gptq_repack, awq_repack
    _custom_ops.scaled_fp8_quant = triton_interpreter._quantize
    _custom_ops.machete_prepack_B = lambda words, **_: words
    fp4_quantization.block_scale_interleave = interleave
    fp8_utils.transform_sf_into_required_layout = pack_exponents


def build(folder, case, rank):
    given = arguments.parse_arguments(folder, case["flags"].split())
    ranks = given.tensor_parallel_size
    for name in ("_WORLD", "_TP", "_EP"):
        setattr(parallel_state, name, None)
    fake_gpu.pose_as_last_rank(ranks)
    for group in (parallel_state._WORLD, parallel_state._TP, parallel_state._EP):
        group.rank = group.rank_in_group = rank
    capability = DeviceCapability(*divmod(case["card"], 10))
    type(current_platform).get_device_capability = staticmethod(lambda *args, **kwargs: capability)
    building._register(folder)
    fake_gpu.add_kernel_libraries()
    post_load._replace("vllm", {"mxfp8_e4m3_quantize": mxfp8_utils._mxfp8_e4m3_quantize_torch})
    config = arguments.engine_config(given, given.create_model_config())
    with set_current_vllm_config(config), torch.no_grad():
        return get_model(vllm_config=config), config


def engine_of(case):
    first, config = build(Path(case["served"]), case, 0)
    others = range(1, config.parallel_config.tensor_parallel_size)
    models = [first, *(build(Path(case["served"]), case, rank)[0] for rank in others)]
    inner = SimpleNamespace(vllm_config=config, is_sleeping=lambda: False)
    return SimpleNamespace(llm_engine=inner, apply_model=lambda function: list(map(function, models)))


def held_bytes(model):
    return [tensor.data.flatten().view(torch.uint8).numpy().tobytes() for tensor in model.parameters()]


def kernels(model):
    layer = model.model.layers[1]
    return [building.kernel_of(one) for one in (layer.self_attn.qkv_proj, layer.mlp.experts.routed_experts)]


def noted(result):
    findings = {found.code: found.modules for found in result.findings}
    return {"status": result.status, "findings": findings, "gaps": " ".join(map(str, result.coverage.open_gaps))}


def check(case):
    llm = engine_of(case)
    before = llm.apply_model(held_bytes)
    with mock.patch.object(vllm, "__version__", case.get("release", vllm.__version__)):
        said = {name: noted(workbench.verify(llm, folder)) for name, folder in case["given"].items()}
    return said | {"kernels": llm.apply_model(kernels)[0], "unchanged": before == llm.apply_model(held_bytes)}


if __name__ == "__main__":
    replace_cuda()
    gc.freeze()  # vLLM collects after each load, which takes longer than the load
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: check(case) for name, case in cases.items()}))
