"""Runs in verl's own environment: its rollout server is updated under the documented recipe. Writes what was said."""

import verl_stand_ins  # isort: skip

import asyncio
import json
import os
import shlex
import sys
import threading
from pathlib import Path
from unittest import mock

import psutil
import torch
from hydra import compose, initialize_config_module
from recipes import block, told
from safetensors.torch import load_file, save
from transformers import AutoModelForCausalLM
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.kernel.fp8_kernel import scaled_fp8_blockwise
from verl.workers.engine.fsdp.utils import unfuse_moe_params
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

import workbench
from workbench.engines.vllm.worker.building import _register

folder, bf16, fp8 = map(Path, sys.argv[1:])
STALE = "model.layers.1.self_attn.o_proj.weight"
said = {}


def read_config():
    (folder / "verified.py").write_text(block("verl"))
    sys.path.append(str(folder))
    rollout = {
        "name": "vllm",
        "quantization": "fp8",
        "tensor_model_parallel_size": 2,
        "expert_parallel_size": 2,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "max_model_len": 64,
        "checkpoint_engine.update_weights_bucket_megabytes": 1,
    }
    engine = {"worker_cls": "verl_stand_ins.Worker", "moe_backend": "triton", "linear_backend": "triton"}
    overrides = [f"actor_rollout_ref.model.path={bf16}", *shlex.split(block("verl", "sh"))]
    overrides += [f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()]
    overrides += [f"+actor_rollout_ref.rollout.engine_kwargs.vllm.{name}={value}" for name, value in engine.items()]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    os.environ.update(config.ray_kwargs.ray_init.runtime_env.env_vars)
    return config.actor_rollout_ref.rollout, omega_conf_to_dataclass(config.actor_rollout_ref.model)


def stepped(policy):
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter *= 1 + 0.1 * torch.randn_like(parameter)
    return {name: tensor.clone() for name, tensor in unfuse_moe_params(policy.state_dict().items())}


def as_verl_quantizes(weights):
    for name, tensor in weights.items():
        if name.endswith("proj.weight"):
            tensor, scale = scaled_fp8_blockwise(tensor, [128, 128])
            yield f"{name}_scale_inv", scale.squeeze(-1)
        yield name, tensor


async def update(adapters, weights):
    """As verl's trainer does on each rank, with the KV cache asleep meanwhile."""
    await adapters[0].resume(["weights"])
    sending = (asyncio.to_thread(asyncio.run, one.update_weights(iter(weights.items()))) for one in adapters)
    await asyncio.gather(*sending)
    await adapters[0].resume(["kv_cache"])


async def in_servers_loop(engine, weights):
    sent = await workbench.digest(engine, iter(weights.items()))
    assert dict(sent).keys() == weights.keys()
    return [told(await workbench.verify(engine, given)) for given in (weights, sent)]


async def train(server, loop, adapters):
    policy, url = AutoModelForCausalLM.from_pretrained(bf16), "http://{}:{}".format(*server.get_server_address())
    for step in (1, 2):
        weights = stepped(policy)
        await adapters[0].release()
        said["asleep"] = told(workbench.verify(url, weights))
        await update(adapters, weights)
        said[f"step {step}"] = told(workbench.verify(url, weights))
        said[f"step {step}, in FP8"] = told(workbench.verify(url, as_verl_quantizes(weights)))

    newer = weights | {STALE: stepped(policy)[STALE]}
    asked = asyncio.run_coroutine_threadsafe(in_servers_loop(server.engine, newer), loop)
    said["in its loop"], said["digested in its loop"] = asked.result()
    said["from another loop"] = told(await workbench.verify(server.engine, newer))
    said["from a thread"] = told(await asyncio.to_thread(workbench.verify, server.engine, newer))
    said["by URL"] = told(workbench.verify(url, newer))

    async def lossy(self, pairs):
        return await send(self, ((name, tensor) for name, tensor in pairs if name != STALE))

    sender = sys.modules["verl.workers.rollout.vllm_rollout.vllm_rollout"].BucketedWeightSender
    send = sender.async_send_weights
    await adapters[0].release()
    with mock.patch.object(sender, "async_send_weights", lossy):
        try:
            await update(adapters, weights)
        except AssertionError as error:
            said["lost on the way"] = str(error)


def try_commands():
    """With verl's transformers."""
    served = workbench.quantize(bf16, folder / "fp8", pow2_scales=False)
    said["same bytes"] = (folder / "fp8/model.safetensors").read_bytes() == (fp8 / "model.safetensors").read_bytes()
    stored = load_file(fp8 / "model.safetensors")
    sent = dict(workbench.SyncQuantizer(fp8)(AutoModelForCausalLM.from_pretrained(bf16).state_dict().items()))
    said["same update"] = save(sent) == save(stored)
    said["headers"] = [
        served.status,
        workbench.audit(fp8, engine="rules").status,
        workbench.sync(fp8, bf16, sender="workbench", measure=False, engine="rules").status,
    ]
    commands = {
        "compare": lambda: workbench.compare(fp8, bf16, engine="rules"),
        "sync": lambda: workbench.sync(fp8, bf16, sender="workbench", engine="rules"),
        "plan": lambda: workbench.plan(fp8, bf16, engine="rules"),
        "record": lambda: workbench.record(bf16, folder / "recording"),
        "generate": lambda: workbench.generate(fp8, "The harbour", engine="rules"),
        "load_model": lambda: workbench.load_model(fp8, engine="rules").activations(["The harbour"], "*.mlp"),
    }
    for name, command in commands.items():
        try:
            result = command()
            said[name] = [result.status, " ".join(map(str, result.coverage.open_gaps))]
        except workbench.WorkbenchError as error:
            said[name] = ["refused", str(error)]


def main():
    torch.manual_seed(0)
    rollout, model = read_config()
    _register(bf16)
    server = vLLMHttpServer(rollout, model, RolloutMode.HYBRID, [], 0, 0, 2, 1, "")
    loop = asyncio.new_event_loop()
    loop.run_until_complete(server.launch_server())
    said["processes"] = len(psutil.Process().children(recursive=True))
    said["loop at rest"] = told(workbench.verify(server.engine, bf16))  # verl starts it with random weights
    threading.Thread(target=loop.run_forever, daemon=True).start()
    adapters = []
    for rank in (0, 1):
        os.environ["RANK"] = str(rank)
        adapters.append(get_rollout_class("vllm", "async")(rollout, model, None))
    adapters[0].server_handle = verl_stand_ins.Actor(server, loop)
    try:
        asyncio.run(train(server, loop, adapters))
    finally:
        server.engine.shutdown()
    try_commands()
    (folder / "said.json").write_text(json.dumps(said))


main()
