"""A quantization config for a scheme: the readers' inverse."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.packing import Packing
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import DTYPES
from workbench.errors import WorkbenchError
from workbench.formats.fp4 import MXFP4
from workbench.formats.fp8 import FP8
from workbench.formats.scheme import Scheme
from workbench.intent.native import MXFP4_BLOCKS


def settings_for(scheme: Scheme) -> Json:
    """The `fp8` dialect cannot say "per channel". Input scales are never static, which would take calibration."""
    format, storage = scheme.format, scheme.storage
    if storage and storage.packing is Packing.BLOCKS:
        return {"quant_method": "mxfp4"}
    if format is FP8 and scheme.granularity != "channel":
        block = {"weight_block_size": list(scheme.block)} if scheme.granularity == "block" else {}
        exponents = {"scale_fmt": "ue8m0"} if scheme.power_of_two else {}
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", **block, **exponents}
    numbers = {"num_bits": format.bits, "type": "float" if format.floats else "int", "symmetric": True}
    weights = numbers | {"strategy": "channel", "dynamic": False}
    if scheme.block[1]:
        weights |= {"strategy": "tensor_group" if scheme.has_global_scale else "group", "group_size": scheme.block[1]}
    layout = "pack" if storage else numbers["type"]
    if storage and format.floats:
        weights["scale_dtype"], layout = f"torch.{DTYPES[scheme.scale_dtype][1]}", f"{scheme.name.lower()}-pack"
    inputs = {"input_activations": numbers | {"strategy": "token", "dynamic": True}}
    group = {"targets": ["Linear"], "weights": weights, **(inputs if scheme.activations == "token" else {})}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{layout}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


def for_family(scheme: Scheme, source: Checkpoint) -> Scheme:
    """GPT-OSS has a dialect of its own, which is all that engines load its 4-bit experts from."""
    if not (scheme.storage and source.interleaves_gate_and_up):
        return scheme
    if scheme is not MXFP4:
        raise WorkbenchError(f"{source.name}: this family's 4-bit experts are written only with --scheme mxfp4.")
    return MXFP4_BLOCKS


def with_scheme(checkpoint: Checkpoint, scheme: Scheme, more: Json | None = None) -> Checkpoint:
    """With a new quantization config in place of any old one."""
    config = checkpoint.config | {"quantization_config": settings_for(scheme) | (more or {})}
    return replace(checkpoint, config=config, side_config=None)
