"""The gate, the plan and a long prompt on the real Granite: `python -m benchmarks.release [gate] [plan] [long]`."""

import sys
import tempfile
from functools import partial
from itertools import permutations, product
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import torch
from torch import Tensor

import workbench
from benchmarks.process import measure
from benchmarks.speed import WORKBENCH, granite, granite_fp8
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import locate
from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.tensors import Computed, LazyTensor
from workbench.engines import choose_engine
from workbench.fixes.quantizing import quantized
from workbench.measure.regression import change_between


def noisy_fp8(bf16: Checkpoint, noise: float, seed: int, first_layer: int = 0) -> Checkpoint:
    """Quantized after the weights are moved by this share, so that all rounding from that layer on falls anew."""

    def moved(tensor: LazyTensor, seed: int, index: int = 0) -> Tensor:
        values = (tensor.expert(index) if tensor.shape[2:] else tensor).read().float()
        draw = torch.Generator().manual_seed(1000 * seed + index)
        return values * torch.randn(values.shape, generator=draw).mul_(noise).add_(1)

    matrices = [name for name in bf16.tensors if name.endswith(("_proj.weight", "_linear.weight"))]
    changes = {
        name: Computed("BF16", tensor.shape, partial(moved, tensor, 1000 * seed + at), len(tensor.shape) == 3)
        for at, (name, tensor) in enumerate((name, bf16.tensors[name]) for name in matrices)
        if (locate(name, 0)[0].layer or 0) >= first_layer
    }
    engine = choose_engine("rules")
    return quantized(bf16.with_tensors(changes), engine, engine.package.tested)


def gate(fp8: Path) -> None:
    recording, baseline = fp8.with_name("reference.kl"), fp8.with_name("baseline.json")
    workbench.record(bf16 := open_checkpoint(granite()), recording)
    baseline.write_text((first := workbench.compare(fp8, recording, engine="rules")).to_json())
    late = workbench.compare(noisy_fp8(bf16, 0.035, 0, 18), recording, baseline=baseline, engine="rules")
    print("The last six layers made worse:", late, *(found.message for found in late.errors), flush=True)
    equal, worse = (
        [workbench.compare(noisy_fp8(bf16, noise, seed), recording, engine="rules") for seed in seeds]
        for noise, seeds in ((0.002, (0, 1, 3, 5, 7)), (0.013, (2, 4, 6)))
    )
    for name, pairs in (("equal", permutations([first, *equal], 2)), ("worse", product([first, *equal], worse))):
        changes = [change_between(*(one.output.token_kl for one in pair if one.output)) for pair in pairs]
        failed = sum(change.deviations > 0 and not change.is_noise for change in changes)
        print(f"{name}: {failed} of {len(changes)} fail; {fmean(change.typical for change in changes):+.0%} typically")


def plan(fp8: Path) -> None:
    result = workbench.plan(fp8, granite(), extra="10%", out=fp8.with_name("planned"), engine="rules")
    for point in (*result.trade_offs, *result.alternatives):
        size = point.added_bytes / (result.stored_bytes - result.trade_offs[-1].added_bytes)
        print(f"{point.label}: {size:+.1%} bytes, KL {point.kl} ± {point.kl_standard_error}")
    print(*result.notes[:2], result.trade_offs[-1].modules, sep="\n")
    print(loaded := workbench.audit(fp8.with_name("planned"), engine="vllm"), loaded.engine, flush=True)


def long(fp8: Path) -> None:
    prompt, saved = fp8.with_name("prompt.txt"), fp8.with_name("long.json")
    prompt.write_text(" ".join(topics["specialnames"].split()))
    options = ("--prompts", prompt, "--tokens", 8192, "--engine", "rules", "--device", "cpu", "--json", saved)
    usage = measure(*WORKBENCH, "compare", fp8, "--reference", granite(), *options)
    result = workbench.load_result(saved)
    print(usage, result, result.output and result.output.kl_by_position, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = granite_fp8(Path(folder))
        for run in (gate, plan, long):
            if run.__name__ in sys.argv[1:] or not sys.argv[1:]:
                run(model)
