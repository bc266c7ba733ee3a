"""Runs in SGLang's Python: its own model runner on the CPU, with its own dumper. There is no scheduler or server.

`run_sglang.py ENGINES.json`. Each engine's ranks are forked from one import, and meet over the loopback interface.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from workbench.engines.sglang.worker.fake_gpu import _Kernels
from workbench.engines.worker.offline import go_offline

os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")
os.environ.update(SGLANG_CPU_OMP_THREADS_BIND="0|0")  # or it asks for a NUMA node for each rank
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", SGLANG_NCCL_SO_PATH=os.devnull)
go_offline()

import torch  # noqa: E402
import transformers.modeling_utils  # noqa: E402, F401 (it would take the stand-ins for real kernels)

sys.meta_path.insert(0, _Kernels())

import sglang.srt  # noqa: E402
from sglang.benchmark import model_batch  # noqa: E402
from sglang.srt.debug_utils.dumper import dumper  # noqa: E402
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend  # noqa: E402
from sglang.srt.layers.moe import fused_moe_native  # noqa: E402
from sglang.srt.server_args import PortArgs, ServerArgs  # noqa: E402

MODELS = "qwen3_moe", "deepseek_v2", "qwen2_moe"


def prepare():
    """Imports only the model classes that are run, and fills the gaps in the torch-native paths."""
    others = {path.stem for path in Path(sglang.srt.__path__[0], "models").glob("*.py")} - set(MODELS)
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)
    importlib.import_module("sglang.srt.models.registry").ModelRegistry.get_supported_archs()

    # This attention reads keys from the cache, so it can do MLA only in the absorbed form.
    mla = importlib.import_module("sglang.srt.models.deepseek_common.attention_backend_handler")
    mla.AttentionBackendRegistry.register("torch_native", mla._dispatch_mla_subtype)

    native = fused_moe_native.moe_forward_native

    def own_experts_only(layer, x, routing, config):
        """Another rank's expert is -1, which only the kernels skip."""
        weights, ids, logits = routing
        if (ids >= 0).all():
            return native(layer, x, routing, config)
        choices = zip((weights * (ids >= 0)).split(1, 1), ids.clamp(min=0).split(1, 1), strict=True)
        return sum(native(layer, x, (*choice, logits), config).float() for choice in choices).to(x.dtype)

    def add_gated(x, gate, shared, routed):
        routed += (x.float() @ gate.float()).sigmoid()[:, None] * shared

    fused_moe_native.moe_forward_native = own_experts_only
    importlib.import_module("sglang.srt.models.qwen2_moe").fused_gate_sigmoid_mul_add = add_gated  # a Triton kernel


def doubled(module):
    return patch.object(module, "forward", lambda *args, own=module.forward, **kwargs: 2 * own(*args, **kwargs))


def fp8_cache(layer, rank):
    """Its own needs AMX."""

    def forward(self, q, k, v, *args, own=TorchNativeAttnBackend.forward, **kwargs):
        return own(self, q, *(one.to(torch.float8_e4m3fn).to(one.dtype) for one in (k, v)), *args, **kwargs)

    return patch.object(TorchNativeAttnBackend, "forward", forward)


@contextmanager
def factor_in_topk(layer, rank):
    """As for the kernels that do not apply it."""
    early = patch.object(layer.mlp.topk.topk_config, "apply_routed_scaling_factor_on_output", True)
    with early, patch.object(layer.mlp, "routed_scaling_factor", 1.0):
        yield


CHANGES = {  # of layer 1
    "fp8-cache": fp8_cache,
    "factor-in-topk": factor_in_topk,
    "softmax-scale": lambda layer, rank: patch.object(layer.self_attn.attn, "scaling", 0.25),
    "not-renormalised": lambda layer, rank: patch.object(layer.mlp.topk.topk_config, "renormalize", False),
    "epsilon": lambda layer, rank: patch.object(layer.post_attention_layernorm, "variance_epsilon", 0.1),
    "no-scaling-factor": lambda layer, rank: patch.object(layer.mlp, "routed_scaling_factor", 1.0),
    "shared-activation": lambda layer, rank: doubled(layer.mlp.shared_experts.act_fn),
    "experts-of-a-rank": lambda layer, rank: doubled(layer.mlp.experts) if rank else ExitStack(),
}


def run_rank(engine, arguments, ports, rank):
    runner = model_batch._load_rank_model(arguments, ports, 0, rank, False)[0]
    layer = runner.torch_runner.model.model.layers[1]
    for name, kept in engine["dumps"].items():
        dumper.configure(exp_name=name, filter=kept)
        with CHANGES[name](layer, rank) if name in CHANGES else ExitStack():
            for prompts in engine["batches"]:
                runner.clear()
                ids, _, batch = runner.extend(model_batch.prepare_synthetic_inputs_for_latency_test(0, 0, prompts))
                for _ in range(engine["decoded"]):
                    ids, _ = runner.decode(ids, batch)


def run_engine(engine):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    arguments = ServerArgs.from_cli_args(parser.parse_args(engine["arguments"]))
    arguments.resolve_once()
    ports = PortArgs.init_new(arguments)
    finish([forked(run_rank, engine, arguments, ports, rank) for rank in range(arguments.tp_size)])


def forked(function, *arguments):
    (process := multiprocessing.get_context("fork").Process(target=function, args=arguments)).start()
    return process


def finish(processes):
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)


if __name__ == "__main__":
    prepare()
    for engine in json.loads(Path(sys.argv[1]).read_text()):
        finish([forked(run_engine, engine)])
