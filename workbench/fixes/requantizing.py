"""Some of a checkpoint's matrices in another scheme, under a config that says so."""

from collections.abc import Mapping
from dataclasses import replace

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import Module, companion_name
from workbench.errors import WorkbenchError
from workbench.fixes.packing import Make
from workbench.fixes.rewriting import rewrite
from workbench.formats import format_of
from workbench.formats.scheme import Scheme
from workbench.intent.weights import Weights
from workbench.intent.writing import with_scheme, with_schemes


def requantized(weights: Weights, sources: Mapping[Key, Make], scheme: Scheme) -> Checkpoint:
    """Makes the modules of `sources` in `scheme`. The others keep their bytes. Rewrite the ignore list next."""
    chosen = {weights.slots[key].module for key in sources}
    for key in sources:
        if scheme.storage and weights.slots[key].shape[1] % scheme.block[1]:
            width = f"{weights.slots[key].shape[1]:,} inputs, which are no whole groups of {scheme.block[1]}"
            raise WorkbenchError(f"`{weights.slots[key].label}` cannot be in {scheme}: it has {width}.")
    if weights.intent.dialect != "none" and all(_alike(weights.reader.quantized_scheme(one), scheme) for one in chosen):
        return rewrite(weights, sources, quantize=True)
    plain = rewrite(weights, sources, quantize=False)
    kept = {one: weights.reader.quantized_scheme(one) for one in plain.modules.values() if format_of(one).quantized}
    schemes = kept | {plain.modules[one.name]: scheme for one in chosen}
    keeps_more = weights.intent.settings.keys() & {"kv_cache_scheme", "kv_cache_quant_algo", "transform_config"}
    keeps_more = {key for key in keeps_more if weights.intent.settings[key]}
    if keeps_more and weights.intent.dialect != "compressed-tensors":
        raise WorkbenchError(f"The config of {plain.name} has `{min(keeps_more)}`, which another scheme's cannot hold.")
    declared = Weights.of(
        _with_scale_names(with_schemes(plain, schemes) if kept or keeps_more else with_scheme(plain, scheme), kept)
    )
    for module, old in kept.items():
        new = declared.checkpoint.modules[module.name]
        slot = declared.slots[declared.catalog.keys_of(new.name)[0]]
        if not _alike(declared.reader.quantized_scheme(new), old) or not declared.reader.scale_fits(slot):
            raise WorkbenchError(
                f"No config can hold {scheme} beside `{module.name}`, which is {old} as {weights.intent.dialect} "
                "stores it. Requantize all the quantized modules at once."
            )
    return rewrite(declared, sources, quantize=True)


def _alike(first: Scheme, second: Scheme) -> bool:
    """Whether scales are powers of two is up to the quantizer."""
    return replace(first, power_of_two=second.power_of_two) == second


def _with_scale_names(checkpoint: Checkpoint, kept: Mapping[Module, Scheme]) -> Checkpoint:
    leaf = Weights.of(checkpoint).intent.scale_leaf
    renames = {one.scale: companion_name(one, leaf) for one in kept if one.scale and not one.packing}
    return checkpoint.with_tensors(
        dict.fromkeys(renames) | {new: checkpoint.tensors[old] for old, new in renames.items()}
    )
