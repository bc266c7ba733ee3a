"""Runs in the Python of vLLM's CPU back end: TRL trains on two ranks under the documented recipe.

The ranks are forked after the imports, which are most of the cost. Each writes what was said.
"""

import json
import multiprocessing.connection
import os
import socket
import sys
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", MASTER_ADDR="127.0.0.1")

import pyarrow  # noqa: E402
import torch  # noqa: E402
import vllm  # noqa: E402
import vllm.model_executor.models.qwen3  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402
from datasets import Dataset  # noqa: E402
from recipes import block, told  # noqa: E402
from trl import GRPOConfig, GRPOTrainer  # noqa: E402
from trl.generation import vllm_generation  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402

import workbench  # noqa: E402

folder, bf16 = map(Path, sys.argv[1:])
SMALL = {"enforce_eager": True, "kv_cache_memory_bytes": 32 << 20, "kernel_config": {"enable_jit_warmup": False}}
vllm_generation.LLM = partial(vllm.LLM, **SMALL)
type(current_platform).is_sleep_mode_available = lambda self: True  # the engine sleeps, and its CPU worker ignores that


def train(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    config = GRPOConfig(
        str(folder / "out"),
        use_cpu=True,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_tensor_parallel_size=2,
        vllm_enable_sleep_mode=True,
        vllm_max_model_length=128,
        vllm_gpu_memory_utilization=0.05,
        max_steps=2,
        learning_rate=1e-3,
        per_device_train_batch_size=1,
        num_generations=2,
        max_completion_length=2,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
    )
    prompts = Dataset(pyarrow.table({"prompt": ["The harbour was", "The capital of"]}), fingerprint="prompts")
    trainer = GRPOTrainer(str(bf16), lambda completions, **_: [float(rank)], config, prompts)
    exec(block("TRL"), {"trainer": trainer})
    said, verify, generation = {"steps": []}, workbench.verify, trainer.vllm_generation

    def noting(*args):
        said["steps"].append(told(result := verify(*args)))
        return result

    with mock.patch("workbench.verify", noting):
        trainer.train()
    said["asleep"] = told(verify(generation.llm, generation._iter_named_params()))
    generation.sync_weights()
    with torch.no_grad():  # in rank 1's half
        trainer.model.model.layers[1].self_attn.o_proj.weight[:, 128:] += 0.01
    said["stale"] = told(verify(generation.llm, generation._iter_named_params()))
    (folder / f"{rank}.json").write_text(json.dumps(said))


with socket.create_server(("127.0.0.1", 0)) as free:
    os.environ["MASTER_PORT"] = str(free.getsockname()[1])
ranks = [multiprocessing.get_context("fork").Process(target=train, args=[rank], daemon=True) for rank in (0, 1)]
for process in ranks:
    process.start()
multiprocessing.connection.wait([process.sentinel for process in ranks])
for process in ranks:  # where one has failed, the other waits for it
    process.join(30)
sys.exit(any(process.exitcode != 0 for process in ranks))
