"""Builds SGLang's own model class on the meta device."""

from __future__ import annotations

import re
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization import unquant
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.model_executor.model_runner_components.moe_ep_setup import check_quantized_moe_compatibility
from sglang.srt.model_loader import loader
from sglang.srt.models.registry import ModelRegistry

from workbench.engines.worker.exchange import Unsupported, summary
from workbench.engines.worker.ignore_lists import lists_read
from workbench.engines.worker.layers import Layers
from workbench.engines.worker.matchers import Matcher
from workbench.engines.worker.no_gpu import is_our_failure

from . import fake_gpu

_BAD_CONFIG = re.compile(r"Unknown quantization method|does not match the quantization method|Minimum capability")
_UNEVEN = re.compile(r"divisible|% .*(?:tp|ep)_size|tp_size %|[Tt]ensor parallel size")
_MATCHERS = (
    Matcher("is_layer_skipped", "prefix", "ignored_layers"),
    Matcher("is_layer_skipped_awq", "prefix", "modules_to_not_convert"),
    Matcher("is_layer_skipped_quant", "prefix", "modules_to_not_convert"),
    Matcher("is_layer_excluded", "prefix", "self.exclude_modules"),
    Matcher("should_ignore_layer", "layer_name", "ignore"),
    Matcher("find_matched_target", "layer_name", "targets", ignores=False),
    Matcher(
        "get_dynamic_override",
        "layer_name",
        "config.dynamic",
        matched=lambda answer: answer is False,
        applies=lambda arguments: arguments.get("key") is None,
    ),
)

ModelRegistry.get_supported_archs()  # imports every model class, once for all questions


@dataclass
class Build(Layers):
    quantization: str | None = None

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"quantization": self.quantization}

    def _details(self, layer: Any, method: Any) -> dict[str, Any]:
        sides = ((FusedMoE, "experts"), (linear.RowParallelLinear, "input"), (linear.ColumnParallelLinear, "output"))
        configs = (getattr(method, name, None) for name in ("quant_config", "weight_quant"))
        blocks = (
            getattr(config, name, None) for config in configs for name in ("weight_block_size", "block_structure")
        )
        return {
            "prefix": getattr(layer, "asked_as", ""),
            "split": next((side for kind, side in sides if isinstance(layer, kind)), ""),
            "padded": isinstance(layer, VocabParallelEmbedding),
        } | ({"block": block} if (block := next(filter(None, blocks), None)) else {})

    def _unquantized(self, layer: Any, error: Exception) -> Any:
        refused = isinstance(error, ValueError) and not is_our_failure(error)
        if not refused or not isinstance(layer, (linear.LinearBase, FusedMoE)):
            raise error
        return unquant.UnquantizedFusedMoEMethod() if isinstance(layer, FusedMoE) else unquant.UnquantizedLinearMethod()


def build(folder: Path, question: dict[str, Any]) -> Build:
    result, arguments, loading = Build(), question["arguments"], LoadConfig()
    fake_gpu.pose_as_last_rank(str(folder), arguments)
    reading_quantization = False
    try:
        config = ModelConfig(
            str(folder), trust_remote_code=False, dtype="bfloat16", quantization=arguments["quantization"]
        )
        if not ModelRegistry.is_arch_supported(name := config.hf_config.architectures[0]):
            raise Unsupported(f"it has no model class of its own for {name!r}")
        result.quantization, reading_quantization = config.quantization, True
        sizes = {"tp_size": arguments["tp_size"], "moe_ep_size": arguments["ep_size"], "moe_dp_size": 1}
        check_quantized_moe_compatibility(model_config=config, **sizes)
        read_config = partial(loader._get_quantization_config, config, loading)
        quantization, reading_quantization = read_config(), False
        if quantization:
            result.go_on_past_refusals(type(quantization))
            result.recorder.watch(_MATCHERS, ("sglang",), type(quantization))
            result.ignore_lists = lists_read(type(quantization), "from_config", read_config, question["ignore_keys"])
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("meta"), fake_gpu.cuda_as_meta():
            result.model = loader._initialize_model(config, loading, quantization)
    except Exception as error:
        # Any other failure to build may be the probe's own.
        said = summary(error)
        refused = reading_quantization or (arguments["tp_size"] > 1 and _UNEVEN.search(said))
        if not _BAD_CONFIG.search(said) and (not refused or is_our_failure(error)):
            raise
        traceback.print_exc()
        result.refusal = said
    return result
