"""A quantization config for a scheme: the readers' inverse."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.packing import Packing
from workbench.checkpoint.parsing import Json
from workbench.checkpoint.tensors import DTYPES
from workbench.errors import WorkbenchError
from workbench.formats.fp4 import FP4, MXFP4
from workbench.formats.scheme import Scheme
from workbench.intent.native import MXFP4_BLOCKS


def settings_for(scheme: Scheme) -> Json:
    """Only compressed-tensors can say "per channel"."""
    if scheme.storage:
        return {"quant_method": "mxfp4"} if scheme.storage.packing is Packing.BLOCKS else _packed(scheme)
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
    return _compressed_tensors("float-quantized", group)


def _packed(scheme: Scheme) -> Json:
    """Weights only: input scales would take calibration."""
    floats = scheme.format is FP4
    weights = {"num_bits": 4, "type": "float" if floats else "int", "symmetric": True, "dynamic": False}
    weights |= {"strategy": "tensor_group" if scheme.has_global_scale else "group", "group_size": scheme.block[1]}
    weights |= {"scale_dtype": f"torch.{DTYPES[scheme.scale_dtype][1]}"} if floats else {}
    packing = f"{scheme.name.lower()}-pack-quantized" if floats else "pack-quantized"
    return _compressed_tensors(packing, {"targets": ["Linear"], "weights": weights})


def _compressed_tensors(format: str, group: Json) -> Json:
    return {
        "quant_method": "compressed-tensors",
        "format": format,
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
