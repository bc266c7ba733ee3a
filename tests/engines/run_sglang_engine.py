"""Runs in SGLang's Python: a real `sglang.Engine` on the CPU is updated and verified.

`run_sglang_engine.py ENGINES.json`. Each engine writes what `verify` said of it, and its own last answers.
"""

import gc
import importlib
import json
import multiprocessing
import sys
from pathlib import Path

import run_sglang
from safetensors.torch import load_file

import workbench
import workbench.jobs.verify  # once, for all forks
from workbench.engines.sglang.worker.checksums import check_weights

ON_CPU = {"device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 512, "skip_tokenizer_init": True}
FP8_METHODS = (
    "fp8",
    "compressed_tensors.schemes.compressed_tensors_w8a8_fp8",
    "compressed_tensors.compressed_tensors",
)


def noted(result):
    findings = {found.code: found.modules for found in result.findings}
    return {"status": result.status, "findings": findings, "gaps": " ".join(map(str, result.coverage.open_gaps))}


def run(name, options, steps):
    engine, said = Engine(**ON_CPU, **options, host="127.0.0.1"), {}
    request = {"action": "raw_checksum", "selector": "target"}
    try:
        for step, (sent, given) in steps.items():
            if sent:
                success, message, *_ = engine.update_weights_from_disk(sent)
                assert success, message
            before = check_weights(engine, request)
            weights = iter(sorted(load_file(given).items())) if given.endswith(".safetensors") else given
            said[step] = noted(workbench.verify(engine, weights))
            assert check_weights(engine, request) == before
        said |= {"/server_info": engine.get_server_info(), "/weights_checker": before}
        Path(f"{name}.json").write_text(json.dumps(said, default=str))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    run_sglang.prepare()
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
    from sglang.srt.model_executor import model_runner

    # Its own FP8 for a CPU needs AMX. No token is asked for, so the weights can be held as on a GPU.
    for module in FP8_METHODS:
        importlib.import_module(f"sglang.srt.layers.quantization.{module}")._is_cpu = False
    CompressedTensorsConfig._check_scheme_supported = lambda *args, **kwargs: True
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config  # it would pad heads and experts
    multiprocessing.set_start_method = lambda *args, **kwargs: None  # a fork shares this import
    gc.freeze()  # or each fork walks the whole import
    for name, (options, steps) in json.loads(Path(sys.argv[1]).read_text()).items():
        run_sglang.finish([run_sglang.forked(run, name, options, steps)])
