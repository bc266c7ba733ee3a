"""Runs in vLLM's Python: lets `shared/tools` run the real engine on a CPU with our stand-ins."""

import importlib
import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT.parent / "shared/tools"


class _Building(types.ModuleType):
    def _register(self, folder):  # imports vLLM, which must wait for the stand-ins
        importlib.import_module("ours.building")._register(folder)


def lend_stand_ins():
    """The tools borrow them under the names that release 1 gave them."""
    sys.path[:0] = [str(TOOLS), str(ROOT)]
    sys.modules["ours"] = types.ModuleType("ours")
    sys.modules["ours"].__path__ = [str(ROOT / "workbench/engines/vllm/worker")]
    for old, new in {"interpreting": "triton_interpreter", "stand_ins": "fake_gpu"}.items():
        sys.modules[f"worker.{old}"] = importlib.import_module(f"ours.{new}")
    sys.modules["worker.building"] = _Building("building")


def use_cpu_engine(folder):
    """From here on `vllm.LLM` is the real engine with the tools' worker."""
    lend_stand_ins()
    serve = importlib.import_module("vllm_serve")
    serve.install(ROOT, folder)
    import vllm

    real = vllm.LLM
    vllm.LLM = lambda model, **options: real(model, **(options | serve.OPTIONS))
