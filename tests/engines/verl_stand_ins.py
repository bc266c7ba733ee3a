"""Runs in verl's Python: what stands in for the GPU and for Ray. Import it before anything else."""

import asyncio
import os
import socket
from multiprocessing.shared_memory import SharedMemory
from types import SimpleNamespace

from workbench.engines.vllm.worker import fake_gpu

os.environ.update(
    OMP_NUM_THREADS="1",  # the engine's processes are forked, which OpenMP's threads do not survive
    VLLM_WORKER_MULTIPROC_METHOD="fork",  # a spawned process would lose the stand-ins
    VLLM_USE_DEEP_GEMM="0",
    VERL_DISABLE_TRITON_FP8="1",
    VERL_PLATFORM="nvidia",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="disabled",
    GLOO_SOCKET_IFNAME="lo",
    RANK="0",
    RAY_LOCAL_WORLD_SIZE="2",
)
_connect = socket.socket.connect
fake_gpu.install((9, 0))
_refuse = socket.socket.connect
socket.socket.connect = lambda self, to: (_connect if to[0] == "127.0.0.1" else _refuse)(self, to)

import ray  # noqa: E402
import torch  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase  # noqa: E402

CPU, _JOB = torch.device("cpu"), str(os.getpid())
ray.get_runtime_context = lambda: SimpleNamespace(get_job_id=lambda: _JOB)
ray.util.get_node_ip_address = lambda: "127.0.0.1"
parallel_state.GroupCoordinator.destroy = lambda self: None
torch.cuda.synchronize = torch.cuda.set_device = torch.cuda.empty_cache = lambda *args: None
torch.cuda.current_device = torch.accelerator.current_device_index = lambda: CPU
type(current_platform).current_device = staticmethod(lambda: CPU)
type(current_platform).device_count = staticmethod(lambda: 2)
type(current_platform).update_block_size_for_backend = classmethod(lambda *args: None)
type(current_platform).is_cumem_allocator_available = lambda self: True

from verl.plugin.platform import get_platform  # noqa: E402

type(get_platform()).is_ipc_supported = lambda self: False  # so verl sends through shared memory
SharedMemory.close = lambda self: None  # a GPU's worker copies out of it, and ours keeps views


class Worker(WorkerBase):
    """Holds vLLM's real model on the CPU, and never runs it."""

    initialize_from_config = reset_encoder_cache = wake_up = lambda *args, **kwargs: None

    def init_device(self):
        self.device = CPU
        fake_gpu.pose_as_last_rank(self.parallel_config.world_size)
        for group in vars(parallel_state).values():
            if isinstance(group, parallel_state.GroupCoordinator) and group.world_size > 1:
                group.rank = group.rank_in_group = self.rank
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    def load_model(self, **options):
        with set_current_vllm_config(self.vllm_config):
            model = get_model(vllm_config=self.vllm_config)
        self.model_runner = SimpleNamespace(model=model, vllm_config=self.vllm_config)

    def get_model(self):
        return self.model_runner.model

    def sleep(self, level):
        """At level 2 a GPU's worker drops the weights."""
        for parameter in self.get_model().parameters() if level == 2 else ():
            parameter.data.zero_()

    def get_kv_cache_spec(self):
        return {}

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)


class Actor:
    """As Ray's handle: `actor.method.remote()` starts the call at once, in the actor's own event loop."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            made = getattr(self._target, name)(*args, **kwargs)
            return await made if asyncio.iscoroutine(made) else made

        def remote(*args, **kwargs):
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(*args, **kwargs), self._loop))

        return SimpleNamespace(remote=remote)
