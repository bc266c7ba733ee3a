"""Run by vLLM's Python: what verl's real `quant_weights` does with each tensor, given vLLM's real model.

Arguments: the folder of our package, then verl's source folders. Cases come on standard input.
"""

import importlib
import json
import os
import sys
import types
from pathlib import Path


def empty_packages(source, *names):
    """Their own imports need libraries that this Python lacks."""
    for name in names:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(source, *name.split(".")))]


def import_verl(source):
    for name in [name for name in sys.modules if name.split(".")[0] == "verl"]:
        del sys.modules[name]
    empty_packages(source, "verl", "verl.utils", "verl.utils.vllm")
    return importlib.import_module("verl.utils.vllm.vllm_quant_utils")


def sent(verl, build, name, shape):
    import torch

    quantizes = getattr(verl, "is_quantized_model", None) or verl.is_fp8_model
    stream = [(name, torch.ones(shape, dtype=torch.bfloat16))]
    try:
        if quantizes(build.config):  # as its rollout worker decides
            stream = verl.quant_weights(stream, build.model, build.config.quant_config)
        return {name: str(tensor.dtype) for name, tensor in stream}
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def answer(case, releases):
    from workbench.engines.vllm.worker import building

    build = building.build(Path(case["folder"]), {"has_code": False, "arguments": [], "layers": 0})
    return [{name: sent(verl, build, name, shape) for name, shape in case["tensors"].items()} for verl in releases]


def main():
    os.environ["VERL_DISABLE_TRITON_FP8"] = "1"
    empty_packages(Path(sys.argv[1]).parent, "workbench", "workbench.engines", "workbench.engines.vllm")
    importlib.import_module("workbench.engines.vllm.worker.fake_gpu").install((9, 0))
    importlib.import_module("workbench.engines.vllm.worker.building")
    importlib.import_module("vllm.model_executor.layers.quantization.fp8")
    importlib.import_module("torch.distributed").get_rank = lambda: 0
    releases = [import_verl(source) for source in sys.argv[2:]]
    for case in json.load(sys.stdin):
        if os.fork() == 0:  # vLLM keeps one model's settings in its classes
            Path(case["folder"], "sent.json").write_text(json.dumps(answer(case, releases)))
            os._exit(0)
        if os.wait()[1]:
            sys.exit(f"{case['folder']} failed")


if __name__ == "__main__":
    main()
