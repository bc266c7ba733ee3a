"""What vLLM 0.35.0 makes of `--quantization` and `--kv-cache-dtype`, given the checkpoint's config."""

from workbench.checkpoint.model import Checkpoint
from workbench.engines.deployment import Deployment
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


def scheme_at_load(intent: Intent, deployment: Deployment) -> Scheme | None:
    return _AT_LOAD.get(deployment.quantization) if intent.dialect == "none" else None


def is_followed(intent: Intent, deployment: Deployment) -> bool:
    """Whether we know what `--quantization` does here. It may also lay a second scheme over the checkpoint's."""
    asked = deployment.quantization
    if intent.dialect == "none":
        return not asked or asked in _AT_LOAD
    return not asked or asked.startswith((intent.dialect, *_METHODS)) and not asked.startswith("fp8_per")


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
