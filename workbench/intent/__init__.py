"""What the quantization config declares for each module, read as its producer meant it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.checkpoint.model import Checkpoint
from workbench.formats.unquantized import PLAIN
from workbench.intent import awq_gptq, compressed_tensors, modelopt, native, quark
from workbench.intent.record import Decision, Intent, Settings

_READERS: dict[str, Callable[[Settings, Settings], Intent]] = {
    "fp8": native.read_fp8,
    "mxfp8": native.read_mxfp8,
    "fbgemm_fp8": native.read_fbgemm,
    "compressed-tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "mxfp4": native.read_mxfp4,
    "awq": awq_gptq.read_awq,
    "gptq": awq_gptq.read_gptq,
    "quark": quark.read,
}
_NO_CONFIG = Decision(PLAIN, "there is no quantization config")


def read_intent(checkpoint: Checkpoint) -> Intent:
    config = Settings(checkpoint.config, f"{checkpoint.name}/config.json")
    candidates = (
        config.section("quantization_config"),
        config.section("text_config").section("quantization_config"),
        config.section("compression_config"),
        Settings(checkpoint.side_config or {}, f"{checkpoint.name}/hf_quant_config.json"),
    )
    settings = next((candidate for candidate in candidates if candidate.values), None)
    if settings is None:
        return Intent("none", {}, PLAIN, lambda module: _NO_CONFIG)
    side = candidates[-1]
    if (
        side.values
        and settings.values.get("quant_algo") == "MIXED_PRECISION"
        and not settings.values.get("quantized_layers")
    ):
        settings = side  # ModelOpt may list the modules in its own file only
    if "quantization" in settings.values:
        return modelopt.read(settings.section("quantization"), config)
    return _READERS.get(_method(settings), native.read_unchecked)(settings, config)


def _method(settings: Settings) -> str:
    method = settings.get("quant_method", str, "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in settings.values):
        return "modelopt"
    if not method and "config_groups" in settings.values:
        return "compressed-tensors"
    if not method and {"weight_block_size", "activation_scheme"} & settings.values.keys():
        return "fp8"
    return method


def with_settings(checkpoint: Checkpoint, changes: dict[str, Any]) -> Checkpoint:
    """A copy with these keys of the quantization config set (None removes one), wherever that config is kept."""

    def edited(settings: dict[str, Any]) -> dict[str, Any]:
        if "quantization" in settings:
            return {**settings, "quantization": edited(settings["quantization"] or {})}
        return {key: value for key, value in (settings | changes).items() if value is not None or key not in changes}

    def within(config: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key in ("quantization_config", "compression_config") if config.get(key)]
        nested = {"text_config": within(config["text_config"])} if config.get("text_config") else {}
        return config | nested | {key: edited(config[key]) for key in keys}

    if read_intent(checkpoint).dialect == "none":
        return replace(checkpoint, config=checkpoint.config | {"quantization_config": edited({})})
    side = checkpoint.side_config
    return replace(checkpoint, config=within(checkpoint.config), side_config=edited(side) if side else None)
