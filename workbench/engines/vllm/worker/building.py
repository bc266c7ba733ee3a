"""Builds vLLM's own model class on the meta device, and goes on past a layer that it refuses."""

from __future__ import annotations

import json
import re
import traceback
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import transformers
import vllm
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.model_executor.layers import fused_moe, linear, quantization
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.model_executor.models.registry import ModelRegistry
from vllm.transformers_utils.config import get_config

from workbench.engines.worker.exchange import Unsupported, summary
from workbench.engines.worker.ignore_lists import lists_read
from workbench.engines.worker.layers import Layers
from workbench.engines.worker.matchers import Matcher
from workbench.engines.worker.no_gpu import is_our_failure

from . import fake_gpu
from .arguments import engine_config, parse_arguments
from .kernel_choice import is_kernel_refusal, kernel_of, may_lack_library

_BAD_CONFIG = re.compile(
    r"Unknown quantization method|Unknown ModelOpt quant algo|implement the 'embedding' method"
    r"|does not match the quantization method|kv-cache is not supported|Invalid kv_cache_dtype"
    r"|when expert parallelism is enabled|(?:moe|linear)_backend"
)
_UNKNOWN_TYPE = "does not recognize this architecture"
_UNEVEN = re.compile(r"divisible|% .*tp_size|tp_size %|[Tt]ensor parallel size")
_EXPERTS = getattr(fused_moe, "RoutedExperts", None) or fused_moe.FusedMoE
_MATCHERS = (
    Matcher("is_layer_skipped", "prefix", "ignored_layers"),
    Matcher("is_layer_skipped_awq", "prefix", "modules_to_not_convert"),
    Matcher("is_layer_skipped_quant", "prefix", "modules_to_not_convert"),
    Matcher("is_layer_excluded", "prefix", "self.exclude_modules"),
    Matcher("is_layer_excluded", "prefix", "exclude_modules"),
    Matcher("should_ignore_layer", "layer_name", "ignore"),
    Matcher("find_matched_target", "layer_name", "targets", ignores=False),
    Matcher("is_layer_gptq_quantized", "prefix", "quantized_layers", ignores=False),
    Matcher(
        "get_dynamic_override",
        "layer_name",
        "config.dynamic",
        matched=lambda answer: answer is False,
        applies=lambda arguments: arguments.get("key") is None,
    ),
)


@dataclass
class Build(Layers):
    config: Any = None
    unknown_model_type: bool = False  # whether that is why it was refused
    lacks_text_class: bool = False  # or it is that the config names no class for its text model
    without_kernel: set[Any] = field(default_factory=set)  # layers refused since no kernel runs their scheme
    backends: tuple[str, ...] = ()  # as the launch line asks for them

    def describe(self) -> dict[str, Any]:
        method = self.config.model_config.quantization if self.config else None
        return super().describe() | {
            "version": vllm.__version__,
            "unknown_model_type": self.unknown_model_type,
            "lacks_text_class": self.lacks_text_class,
            "kv_cache_dtype": self.config.cache_config.cache_dtype if self.config else "auto",
            "quantization": method,
            "deprecated": method in getattr(quantization, "DEPRECATED_QUANTIZATION_METHODS", ()),
        }

    def _details(self, layer: Any, method: Any) -> dict[str, Any]:
        moe = getattr(layer, "moe_config", None)
        return {
            "prefix": getattr(layer, "layer_name" if moe else "prefix", ""),
            "kernel": "" if layer in self.refused_layers else kernel_of(layer),
            "without_kernel": layer in self.without_kernel,
            "split": _split(layer),
            "refined": getattr(method, "weight_scale_refine", None) and method.moe_block_shape,
            "padded": isinstance(layer, VocabParallelEmbedding) or _is_padded(moe),
            "transposed": getattr(layer, "is_fused_checkpoint_transposed", False),
        }

    def raise_if_ours(self, error: Exception) -> None:
        if may_lack_library(error, self.backends, fake_gpu.has_kernel_libraries()):
            raise Unsupported(f"it has no stand-in for this kernel's library ({summary(error)})") from error

    def _unquantized(self, layer: Any, error: Exception) -> Any:
        self.raise_if_ours(error)
        refused = is_kernel_refusal(error) or (isinstance(error, ValueError) and not is_our_failure(error))
        if not refused or not isinstance(layer, (linear.LinearBase, _EXPERTS)):
            raise error
        if is_kernel_refusal(error):
            self.without_kernel.add(layer)
        if isinstance(layer, linear.LinearBase):
            return linear.UnquantizedLinearMethod()
        owner = fused_moe if hasattr(fused_moe, "UnquantizedFusedMoEMethod") else fused_moe.layer
        if hasattr(layer.moe_config, "moe_backend"):  # the one asked for may be what was refused
            layer.moe_config.moe_backend = "triton"
        return owner.UnquantizedFusedMoEMethod(layer.moe_config)


def _split(layer: Any) -> str:
    if isinstance(layer, _EXPERTS):
        return "experts"
    if getattr(layer, "disable_tp", False):
        return ""
    sides = ((linear.RowParallelLinear, "input"), (linear.ColumnParallelLinear, "output"))
    return next((side for kind, side in sides if isinstance(layer, kind)), "")


def _is_padded(moe: Any) -> bool:
    sides = ("hidden_dim", "intermediate_size_per_partition")
    return any(getattr(moe, f"{side}_unpadded", None) not in (None, getattr(moe, side, None)) for side in sides)


def build(folder: Path, question: dict[str, Any]) -> Build:
    """With `has_code` the checkpoint ships code, which a server might be told to trust and the probe never runs."""
    result, has_code = Build(), question["has_code"]
    try:
        arguments = parse_arguments(folder, question["arguments"])
    except ValueError as error:
        return Build(refusal=str(error))
    tp, dp = arguments.tensor_parallel_size, arguments.data_parallel_size
    result.backends = tuple(getattr(arguments, f"{kind}_backend", None) or "auto" for kind in ("moe", "linear"))
    fake_gpu.pose_as_last_rank(tp, dp)
    if question["layers"]:
        _build_only_first(question["layers"])
    reading_quantization = False
    try:
        _register(folder)
        fake_gpu.add_kernel_libraries()
        model_config = arguments.create_model_config()
        if model_config.quantization:
            reading_quantization = True
            read_config = partial(get_quant_config, model_config, LoadConfig())
            config_class = type(read_config())
            reading_quantization = False
            result.go_on_past_refusals(config_class)
            result.recorder.watch(_MATCHERS, ("vllm",), config_class)
            result.ignore_lists = lists_read(config_class, "from_config", read_config, question["ignore_keys"])
        result.config = engine_config(arguments, model_config)
        with set_current_vllm_config(result.config), fake_gpu.on_meta_device(result.config):
            result.model = initialize_model(result.config)
    except Exception as error:
        if _UNKNOWN_TYPE in str(error) and not has_code:
            result.refusal = summary(error).partition(_UNKNOWN_TYPE)[0] + f"{_UNKNOWN_TYPE}."
            result.unknown_model_type = True
            return result
        if result.config is not None and "No model architectures are specified" in str(error):
            return Build(refusal=summary(error), lacks_text_class=True)
        if "trust_remote_code" in str(error) or _UNKNOWN_TYPE in str(error):
            raise Unsupported(f"vLLM {vllm.__version__} cannot read this config without the model's code") from error
        result.raise_if_ours(error)
        # Any other failure to build may be the probe's own, so only these count as refusals.
        said = summary(error)
        refused = reading_quantization or _BAD_CONFIG.search(said) or (tp * dp > 1 and _UNEVEN.search(said))
        if not is_kernel_refusal(error) and (not refused or is_our_failure(error)):
            raise
        traceback.print_exc()
        result.refusal = said
    return result


def _build_only_first(count: int) -> None:
    """As the first stage of a pipeline does, but with the head."""
    from vllm.distributed import utils

    utils.get_pp_indices = lambda layers, *args: (0, min(count, layers))


def _register(folder: Path) -> None:
    """Loads the model class here; vLLM would otherwise inspect it in a process that has no fake GPU."""
    names = json.loads((folder / "config.json").read_bytes()).get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    lazy = type(ModelRegistry.models["MixtralForCausalLM"])
    loaded = type(ModelRegistry).register_model.__globals__["_RegisteredModel"]
    lazy.inspect_model_cls = lambda entry: loaded.from_model_cls(entry.load_model_cls()).inspect_model_cls()
    if isinstance(name, str) and name in ModelRegistry.models:
        ModelRegistry.models[name].load_model_cls()
        return
    get_config(str(folder), trust_remote_code=False)
    # vLLM may serve transformers' own class instead.
    if not (isinstance(name, str) and hasattr(transformers, name) and fake_gpu.has_kernel_libraries()):
        raise Unsupported(f"vLLM {vllm.__version__} has no model class for the architecture {name!r}")
