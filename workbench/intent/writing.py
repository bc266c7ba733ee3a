"""A quantization config for a scheme: the readers' inverse."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import Json
from workbench.formats.scheme import Scheme


def settings_for(scheme: Scheme) -> Json:
    """Only compressed-tensors can say "per channel"."""
    if scheme.granularity != "channel":
        block = {"weight_block_size": list(scheme.block)} if scheme.granularity == "block" else {}
        exponents = {"scale_fmt": "ue8m0"} if scheme.power_of_two else {}
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", **block, **exponents}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


def with_scheme(checkpoint: Checkpoint, scheme: Scheme, more: Json | None = None) -> Checkpoint:
    """With a new quantization config in place of any old one."""
    config = checkpoint.config | {"quantization_config": settings_for(scheme) | (more or {})}
    return replace(checkpoint, config=config, side_config=None)
