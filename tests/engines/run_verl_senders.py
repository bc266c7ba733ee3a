"""Run by vLLM's Python: what verl's real senders do with each tensor. That for vLLM is given vLLM's real model.

Arguments: the folder of our package, then verl's source folders. Cases come on standard input.
"""

import ast
import asyncio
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
    empty_packages(source, "verl", "verl.utils", "verl.utils.vllm", "verl.utils.sglang", "verl.workers.rollout")
    # The SGLang sender takes one function from a module that imports Ray.
    name, text = "verl.workers.rollout.utils", Path(source, "verl/workers/rollout/utils.py").read_text()
    wanted = [node for node in ast.parse(text).body if getattr(node, "name", "") == "ensure_async_iterator"]
    sys.modules[name] = types.ModuleType(name)
    exec(compile(ast.Module(wanted, []), name, "exec"), vars(sys.modules[name]))
    return [
        importlib.import_module(f"verl.utils.{one}") for one in ("vllm.vllm_quant_utils", "sglang.sglang_fp8_utils")
    ]


def sent_to_sglang(verl, folder, tensors):
    import torch

    async def stream():
        config = verl.build_sglang_fp8_quant_config(json.loads((folder / "config.json").read_text()))
        helper, sent = verl.SGLangFP8QuantizerHelper(config), {}  # as its server adapter makes it
        for name, shape in tensors.items():
            pairs = helper.quant_weights_by_name([(name, torch.ones(shape, dtype=torch.bfloat16))])
            sent[name] = {name: str(tensor.dtype) async for name, tensor in pairs}
        return sent

    return asyncio.run(stream())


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

    folder, tensors = Path(case["folder"]), case["tensors"]
    answers = {"sglang": [sent_to_sglang(verl, folder, tensors) for _, verl in releases]}
    if case["vllm"]:
        build = building.build(folder, {"has_code": False, "arguments": [], "layers": 0, "ignore_keys": []})
        answers["vllm"] = [{name: sent(verl, build, name, tensors[name]) for name in tensors} for verl, _ in releases]
    return answers


def main():
    os.environ["VERL_DISABLE_TRITON_FP8"] = "1"
    os.environ["VERL_LOGGING_LEVEL"] = "CRITICAL"
    os.environ.pop("SGLANG_FP8_IGNORED_LAYERS", None)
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
