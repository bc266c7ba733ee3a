"""What to turn off in an SGLang server that is wrong. A step is taken only where it changes something that is in use.

The probe does not see its kernels, so those in use are told from the flags, as its source chooses them.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment, Step
from workbench.engines.load_report import LoadReport
from workbench.engines.serving import DECODING, KV_CACHE, LOAD, LONG, PREFILL, PREFIX, Serving
from workbench.formats import SCHEMES
from workbench.intent import read_intent

_EAGER = ("disable-decode-cuda-graph", "disable-prefill-cuda-graph")
_BLOCK = SCHEMES["block"]


def safer_deployments(
    given: Deployment, checkpoint: Checkpoint, report: LoadReport, serving: Serving, wrong: Collection[str]
) -> Iterator[Deployment]:
    def kernels(last: Deployment) -> Iterator[Deployment]:
        plain = last
        for flag in _not_on_triton(given, checkpoint, report, serving):
            plain = plain.with_flag(flag, "triton")
        if plain != last:
            yield plain

    def eager(last: Deployment) -> Iterator[Deployment]:
        if not all(serving.flags.get(flag, str(f"--{flag}" in last.other_words)) == "True" for flag in _EAGER):
            yield last.with_words(*(f"--{flag}" for flag in _EAGER))

    def plain_cache(last: Deployment) -> Iterator[Deployment]:
        if report.kv_cache if serving.quantized_cache is None else serving.quantized_cache:
            yield replace(last, kv_cache_dtype="bf16")

    def no_prefix_cache(last: Deployment) -> Iterator[Deployment]:
        if serving.prefix_cache is not False:  # the hierarchical cache is built on it
            yield last.with_words("--disable-radix-cache", without=["--enable-hierarchical-cache"])

    def no_chunks(last: Deployment) -> Iterator[Deployment]:
        if serving.chunk != 0:
            yield last.with_words("--chunked-prefill-size", "-1")

    def one_at_a_time(last: Deployment) -> Iterator[Deployment]:
        if serving.flags.get("max-running-requests", str(last.number_after("--max-running-requests"))) != "1":
            yield last.with_words("--max-running-requests", "1")

    steps: dict[str, list[Step]] = {
        PREFILL: [kernels, eager, plain_cache, Deployment.on_one_rank],
        DECODING: [eager, plain_cache, kernels, Deployment.on_one_rank],
        KV_CACHE: [plain_cache],
        PREFIX: [no_prefix_cache],
        LONG: [no_chunks],
        LOAD: [eager, kernels, one_at_a_time],
    }
    return given.step_by_step(dict.fromkeys(step for kind in steps if kind in wrong for step in steps[kind]))


def _not_on_triton(given: Deployment, checkpoint: Checkpoint, report: LoadReport, serving: Serving) -> Iterator[str]:
    """The flags of the backends that multiply FP8 modules here, and that Triton can stand in for."""
    if given.gpu.capability < (8, 9):
        return
    fp8 = (name for name, built in report.built.items() if built.served and built.format is _BLOCK.format)
    roles = {checkpoint.modules[name].place.role for name in fp8}
    experts, dispatch, linears = (
        serving.flags.get(flag, given.flag(flag))
        for flag in ("moe-runner-backend", "moe-a2a-backend", "fp8-gemm-backend")
    )
    # Left to itself it runs experts on Triton, and blocks on DeepGEMM or CUTLASS from Hopper on.
    if "expert" in roles and experts not in ("auto", "triton") and dispatch in ("auto", "none"):
        yield "moe-runner-backend"
    by_default = linears == "auto" and (given.gpu.capability < (9, 0) or given.gpu.amd)
    if roles - {"expert"} and read_intent(checkpoint).default.block == _BLOCK.block and linears != "triton":
        yield from () if by_default else ["fp8-gemm-backend"]
