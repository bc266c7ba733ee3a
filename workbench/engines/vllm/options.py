"""What vLLM 0.35.0 makes of `--quantization`, `--kv-cache-dtype` and the backends, given the checkpoint's config."""

from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
from workbench.engines.load_report import OBSERVED, LoadReport
from workbench.formats import SCHEMES
from workbench.formats.scheme import Scheme
from workbench.intent.kv_cache import cache_dtype, declared_cache
from workbench.intent.modelopt import algorithm_scheme
from workbench.intent.record import Intent

_AT_LOAD = {
    "fp8": SCHEMES["tensor"],
    "mxfp8": algorithm_scheme("MXFP8"),
    **{f"fp8_per_{name}": SCHEMES[name] for name in ("tensor", "block", "channel")},
}
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_PREDICTED = {  # the values that the rules know
    "moe-backend": ("auto", "cutlass", "deep_gemm", "flashinfer_cutlass", "flashinfer_trtllm", "marlin", "triton"),
    "linear-backend": ("auto", "aiter", "cutlass", "deep_gemm", "flashinfer_cutlass", "marlin", "triton"),
    "all2all-backend": ("allgather_reducescatter",),
    "dtype": ("auto", "bfloat16", "float16", "half"),
    "kv-cache-dtype": ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"),
}


def scheme_at_load(intent: Intent, deployment: Deployment) -> Scheme | None:
    return _AT_LOAD.get(deployment.quantization) if intent.dialect == "none" else None


def is_followed(intent: Intent, deployment: Deployment) -> bool:
    """Whether we know what `--quantization` does here. It may also lay a second scheme over the checkpoint's."""
    asked = deployment.quantization
    if intent.dialect == "none":
        return not asked or asked in _AT_LOAD
    return not asked or asked.startswith((intent.dialect, *_METHODS)) and not asked.startswith("fp8_per")


def unfollowed_choices(report: LoadReport, deployment: Deployment) -> list[str]:
    """The flags and variables for which the rules chose the kernels, and could not tell which they would be."""
    if report.basis == OBSERVED and not deployment.gpu.amd:
        return []
    if not (deployment.flags or deployment.variables) and deployment.kv_cache_dtype in _PREDICTED["kv-cache-dtype"]:
        return []  # without going through every module
    quantized = (one for one in report.built.values() if one.served and one.format.quantized)
    blind = not report.refusals and not all(one.kernel for one in quantized)
    flags = [
        f"--{flag} {value}"
        for flag, value in (*deployment.flags, ("kv-cache-dtype", deployment.kv_cache_dtype))
        if value not in _PREDICTED[flag] or (blind and flag.endswith("backend") and value != "auto")
    ]
    return flags + [f"{name}={value}" for name, value in deployment.variables if blind]


def predicted_cache(intent: Intent, deployment: Deployment) -> str:
    if deployment.kv_cache_dtype == "auto" and intent.dialect in ("compressed-tensors", "modelopt"):
        return declared_cache(intent)
    return cache_dtype(deployment.kv_cache_dtype)


def predicted_refusal(checkpoint: Checkpoint, intent: Intent, deployment: Deployment) -> str:
    asked, dialect = deployment.quantization, intent.dialect
    if asked in _METHODS and dialect in _METHODS and asked != dialect and dialect != "modelopt":
        return f"Quantization method specified in the model config ({dialect}) does not match `--quantization {asked}`."
    has_cache_scales = dialect in ("fp8", "modelopt") or declared_cache(intent)
    if deployment.kv_cache_dtype == "fp8_e5m2" and has_cache_scales and not checkpoint.size("kv_lora_rank"):
        return "fp8_e5m2 kv-cache is not supported with fp8 checkpoints."
    if deployment.expert_parallel and not checkpoint.expert_count:
        return "Number of experts in the model must be greater than 0 when expert parallelism is enabled."
    return ""
