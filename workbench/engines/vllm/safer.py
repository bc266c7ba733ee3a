"""What to turn off in a vLLM server that is wrong. A step is taken only where it changes something that is in use."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment, Step
from workbench.engines.load_report import LoadReport
from workbench.engines.serving import DECODING, KV_CACHE, LOAD, LONG, PREFILL, PREFIX, Serving
from workbench.engines.vllm.kernels import KernelRules
from workbench.engines.vllm.options import scheme_at_load
from workbench.engines.vllm.server import CHUNK_FLAGS
from workbench.intent import read_intent

_LINEARS, _EXPERTS = "linear-backend", "moe-backend"
_LIBRARIES = {"deepgemm": "VLLM_USE_DEEP_GEMM", "aiter": "VLLM_ROCM_USE_AITER"}
_ALIGNED = 128  # a width that every kernel takes


def safer_deployments(
    given: Deployment, checkpoint: Checkpoint, report: LoadReport, serving: Serving, wrong: Collection[str]
) -> Iterator[Deployment]:
    def plain_cache(last: Deployment) -> Iterator[Deployment]:
        if report.kv_cache if serving.quantized_cache is None else serving.quantized_cache:
            yield replace(last, kv_cache_dtype="float16" if last.flag("dtype") in ("half", "float16") else "bfloat16")

    def no_prefix_cache(last: Deployment) -> Iterator[Deployment]:
        if serving.prefix_cache is not False:
            yield last.with_words("--no-enable-prefix-caching", without=["--enable-prefix-caching"])

    def no_chunks(last: Deployment) -> Iterator[Deployment]:
        if serving.chunk != 0:  # it does not start if a step then holds less than the longest prompt
            yield last.with_words("--no-enable-chunked-prefill", without=["--enable-chunked-prefill", *CHUNK_FLAGS])

    kernels, ranks = _Kernels(checkpoint, report).plainer, Deployment.on_one_rank
    steps: dict[str, list[Step]] = {
        PREFILL: [kernels, _eager, plain_cache, ranks],
        DECODING: [_eager, plain_cache, kernels, ranks],
        KV_CACHE: [plain_cache],
        PREFIX: [no_prefix_cache],
        LONG: [no_chunks],
        LOAD: [_eager, kernels, _one_at_a_time],
    }
    return given.step_by_step(dict.fromkeys(step for kind in steps if kind in wrong for step in steps[kind]))


def _eager(last: Deployment) -> Iterator[Deployment]:
    if "--enforce-eager" not in last.other_words and last.number_after("--optimization-level") != 0:
        yield last.with_words("--enforce-eager", without=["--no-enforce-eager"])


def _one_at_a_time(last: Deployment) -> Iterator[Deployment]:
    if last.number_after("--max-num-seqs") != 1:
        yield last.with_words("--max-num-seqs", "1")


class _Kernels:
    """Those in use are the report's. Those that a change would bring are predicted by the rules."""

    def __init__(self, checkpoint: Checkpoint, report: LoadReport) -> None:
        self._checkpoint, self._intent = checkpoint, read_intent(checkpoint)
        self._in_use: dict[str, set[str]] = {_LINEARS: set(), _EXPERTS: set()}
        for name, built in report.built.items():
            if built.served and built.kernel and (built.format.quantized or built.at_load):
                flag = _EXPERTS if checkpoint.modules[name].place.role == "expert" else _LINEARS
                self._in_use[flag].add(built.kernel.lower())

    def plainer(self, last: Deployment) -> Iterator[Deployment]:
        in_use = dict(self._in_use)
        for library, variable in _LIBRARIES.items():
            users = [flag for flag, kernels in in_use.items() if any(library in kernel for kernel in kernels)]
            # A backend that is asked for by name overrules the variable.
            off = replace(last, flags=tuple(pair for pair in last.flags if pair[0] not in users))
            after = {flag: self._chosen(off.with_variable(variable, "0"), flag) for flag in users}
            if users and None not in after.values():
                in_use |= {flag: {kernel} if kernel else set() for flag, kernel in after.items()}
                yield (last := off.with_variable(variable, "0"))
        plain = last
        for flag, kernels in in_use.items():
            offered = (
                one for one in ("triton", "marlin") if one in (self._chosen(last.with_flag(flag, one), flag) or "")
            )
            if (backend := next(offered, None)) and any(backend not in kernel for kernel in kernels):
                plain = plain.with_flag(flag, backend)
        if plain != last:
            yield plain

    def _chosen(self, deployment: Deployment, flag: str) -> str | None:
        """None where vLLM would refuse it, and empty where the rules cannot tell."""
        rules = KernelRules(self._checkpoint, self._intent.dialect, deployment)
        scheme = scheme_at_load(self._intent, deployment) or self._intent.default
        kernel = rules.experts(scheme) if flag == _EXPERTS else rules.linear(scheme, _ALIGNED, _ALIGNED)
        return None if kernel.refusal else kernel.name.lower()
