"""Whole processes against their baselines, as a Markdown table: `python -m benchmarks.speed [ROW...]`."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import GRANITE
from benchmarks.process import Usage, measure
from workbench.engines.vllm import PACKAGE
from workbench.thresholds import ISOLATED_TOKENS

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
WORKBENCH = (sys.executable, "-m", "workbench")
BASELINES = ROOT / "benchmarks" / "baselines.py"
RUNS = 3
ONE_MODULE = "model.layers.0.self_attn.o_proj"  # left in BF16, it gives other figures in every layer for the same work
Command = Sequence[object]


class NotRun(Exception):
    """Something that a row needs is absent."""


def present(path: Path) -> Path:
    if not path.exists():
        raise NotRun(f"needs {path.name}")
    return path


def need_space(folder: Path, gigabytes: int) -> None:
    if shutil.disk_usage(folder).free < gigabytes * 1e9:
        raise NotRun(f"needs {gigabytes} GB free in {folder.parent}")


def granite() -> str:
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(GRANITE)
    except Exception as error:
        raise NotRun(f"needs {GRANITE}") from error


def granite_fp8(folder: Path) -> Path:
    measure(*WORKBENCH, "quantize", granite(), "--no-pow2-scales", "--out", folder / "fp8")
    return folder / "fp8"


def listing(name: str, folder: Path) -> Path:
    tool = present(SHARED / "tools" / "sparse_checkpoint.py")
    measure(sys.executable, tool, SHARED / "checkpoints" / name, folder / name)
    return folder / name


def synthetic(size: str, layers: int, folder: Path) -> Path:
    measure(sys.executable, "-m", "benchmarks.synthetic", size, layers, folder)
    return folder


def compare(pair: Path, tokens: int, device: str = "cpu", model: str = "fp8") -> Command:
    options = ("--tokens", tokens, "--device", device, "--engine", "rules", "--kernel", "torch")
    return (*WORKBENCH, "compare", pair / model, "--reference", pair / "bf16", *options)


def race(
    work: str, target: str, ours: Command, baseline: Command, output: Path | None = None, shared_cache: bool = False
) -> str:
    """The two take turns, and each counts its median time and its highest peak.

    Each starts with an empty cache, but that with `shared_cache` ours has what the baseline left.
    """
    runs: list[list[Usage]] = [[], []]
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            for usages, command in ((runs[1], baseline), (runs[0], ours)):
                usages.append(measure(*command, cache=Path(cache) if shared_cache else None))
                if output:
                    shutil.rmtree(output)
    mine, theirs = (Usage(sorted(each)[RUNS // 2].seconds, max(usage.peak for usage in each)) for each in runs)
    return f"| {work} | {mine} | {theirs} | {mine.seconds / theirs.seconds:.2f} | {target} |"


def audit_row(folder: Path) -> Iterator[str]:
    model = listing("Qwen--Qwen3-Next-80B-A3B-Instruct-FP8", folder)
    ours = (*WORKBENCH, "audit", model, "--engine", "rules", "--json", folder / "result.json")
    yield race("`audit` of Qwen3-Next", "2", ours, (sys.executable, BASELINES, "parse_headers", model))


def probe_row(folder: Path) -> Iterator[str]:
    if not (engines := PACKAGE.installed()):
        raise NotRun("needs vLLM")
    model, python = listing("Qwen--Qwen3-30B-A3B-FP8", folder), engines[0].python
    ours = (*WORKBENCH, "audit", model, "--engine", python)
    yield race("`audit` of Qwen3-30B by vLLM", "1.3", ours, (python, SHARED / "tools" / "vllm_trace.py", model))
    yield race("The same a second time, against the first", "0.15", ours, ours, shared_cache=True)


def values_row(folder: Path) -> Iterator[str]:
    model = granite_fp8(folder)
    ours = (*WORKBENCH, "audit", model, "--values", "--engine", "rules")
    yield race("`audit --values` of Granite", "3", ours, (sys.executable, BASELINES, "sum_bytes", model))


def compare_row(folder: Path) -> Iterator[str]:
    granite_fp8(folder)
    (folder / "bf16").symlink_to(granite())
    baseline = (sys.executable, BASELINES, "one_pass", granite(), 512)
    yield race("`compare` of Granite, 512 tokens", "1.5, 1 GiB", compare(folder, 512), baseline)


def again_row(folder: Path) -> Iterator[str]:
    granite_fp8(folder)
    measure(*WORKBENCH, "quantize", granite(), "--no-pow2-scales", "--ignore", ONE_MODULE, "--out", folder / "other")
    (folder / "bf16").symlink_to(granite())
    for tokens in (512, 2048):
        work = f"`compare` of another Granite, {tokens:,} tokens, against the first"
        yield race(work, "0.6", compare(folder, tokens, model="other"), compare(folder, tokens), shared_cache=True)


def quantize_row(folder: Path) -> Iterator[str]:
    python, out = present(ROOT / ".cache" / "llmcompressor") / "bin" / "python", folder / "out"
    baseline = (python, BASELINES, "llm_compressor", granite(), out, "FP8_BLOCK")
    yield race("`quantize` of Granite", "0.15, 1 GiB", (*WORKBENCH, "quantize", granite(), "--out", out), baseline, out)


def scaling_rows(folder: Path) -> Iterator[str]:
    few, many = (synthetic("small", layers, folder / str(layers)) for layers in (4, 40))
    yield race("`compare`, 40 layers against 4", "11, same memory", compare(many, 512), compare(few, 512))
    yield race("`compare`, 5,120 tokens against 512", "11", compare(few, 5120), compare(few, 512))


def nvfp4_row(folder: Path) -> Iterator[str]:
    pairs = [synthetic("small", layers, folder / str(layers)) for layers in (40, 4)]
    for pair in pairs:
        measure(*WORKBENCH, "quantize", pair / "bf16", "--scheme", "nvfp4", "--out", pair / "nvfp4")
    many, few = (compare(pair, 512, model="nvfp4") for pair in pairs)
    yield race("`compare` in NVFP4, 40 layers against 4", "11, same memory", many, few)


def deepseek_row(folder: Path) -> Iterator[str]:
    need_space(folder, 36)
    usage = measure(*compare(synthetic("deepseek-v3", 1, folder), 2048), "--memory", "4GB")
    for baseline, sample in (("three streams' products", ""), ("its own products", ISOLATED_TOKENS)):
        bare = measure(sys.executable, BASELINES, "layer_products", folder / "bf16", 2048, sample)
        work = f"`compare` of a DeepSeek-V3 layer, against {baseline}"
        yield f"| {work} | {usage} | {bare} | {usage.seconds / bare.seconds:.2f} | 1.5, 4 GB |"


def gpu_row(folder: Path) -> Iterator[str]:
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        raise NotRun("needs a CUDA device")
    need_space(folder, 24)
    pair = synthetic("qwen3-30b", 12, folder)
    baseline = (sys.executable, BASELINES, "copy_to_card", pair / "fp8", pair / "bf16")
    yield race("`compare` of 12 Qwen3-30B layers on a GPU", "1.5", compare(pair, 2048, "cuda"), baseline)


ROWS: dict[str, Callable[[Path], Iterator[str]]] = {
    "gpu": gpu_row,
    "audit": audit_row,
    "probe": probe_row,
    "values": values_row,
    "compare": compare_row,
    "again": again_row,
    "quantize": quantize_row,
    "scaling": scaling_rows,
    "nvfp4": nvfp4_row,
    "deepseek": deepseek_row,
}


def main(chosen: Sequence[str]) -> None:
    if unknown := set(chosen) - ROWS.keys():
        sys.exit(f"There is no row {min(unknown)}. Choose from {', '.join(ROWS)}.")
    print("| Work | Ours | Baseline | Time ratio | At most |\n|---|---|---|---|---|")
    for name in chosen or ROWS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                for line in ROWS[name](Path(folder)):
                    print(line, flush=True)
            except NotRun as reason:
                print(f"| {name} | not run: {reason} | | | |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
