"""As much of a `vllm.LLM` in this process as `verify` asks, around any module."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest


@contextmanager
def llm_holding(module, served, ranks=1, backend="uni"):
    parallel = SimpleNamespace(
        worker_extension_cls="", distributed_executor_backend=backend, world_size=ranks, data_parallel_size=1
    )
    config = SimpleNamespace(model_config=SimpleNamespace(model=str(served), revision=None), parallel_config=parallel)
    engine = SimpleNamespace(vllm_config=config, model_executor=SimpleNamespace(sleeping_tags=set()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.35.0"))
        yield SimpleNamespace(apply_model=lambda work: [work(module)], llm_engine=engine)
