"""Routed experts under other names, one by one or fused."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import EXPERT_NAMES, FUSED_EXPERT_NAMES, PROJECTIONS
from workbench.checkpoint.packing import Packing
from workbench.checkpoint.tensors import Computed, LazyTensor
from workbench.errors import WorkbenchError
from workbench.fixes.packing import Target, pack, tensor_names
from workbench.fixes.rewriting import GlobalScales, owned_tensors
from workbench.formats import format_of
from workbench.formats.scales import as_multiplier, read_scale
from workbench.intent.weights import Weights

LAYOUTS = (*EXPERT_NAMES, "fused", "fused-transposed")


def relayout(checkpoint: Checkpoint, layout: str, groups: Collection[str] | None = None) -> Checkpoint:
    """Converts the experts of these groups (such as `model.layers.0.mlp.experts`), or of all."""
    weights = Weights.of(checkpoint)
    by_group: dict[str, list[Key]] = defaultdict(list)
    for key, slot in weights.slots.items():
        if key.expert is not None and (groups is None or slot.module.place.group in groups):
            by_group[slot.module.place.group].append(key)
    biases = [name for name in checkpoint.tensors if name.endswith("_proj_bias")]
    removed: dict[str, LazyTensor | None] = {}
    added: dict[str, LazyTensor] = {}
    scales = GlobalScales(weights, {})
    for group, keys in by_group.items():
        modules = {weights.slots[key].module for key in keys}
        if not all(format_of(m).plain or (weights.intent.stored_format(m).quantized and m.scale) for m in modules):
            raise WorkbenchError(
                f"{group} cannot be converted: not all of it is BF16, or {weights.format_name} with scales."
            )
        removed |= {name: None for module in modules for name in owned_tensors(checkpoint, module)}
        if any(name.startswith(f"{group}.") for name in biases):
            raise WorkbenchError(f"{group} cannot be converted: its experts have biases.")
        if layout in EXPERT_NAMES:
            for key in keys:
                leaf = EXPERT_NAMES[layout][PROJECTIONS.index(key.part)]
                added |= _one_expert(weights, key, f"{group}.{key.expert}.{leaf}", scales)
        else:
            added |= _fused(weights, keys, group, layout == "fused-transposed", scales)
    return checkpoint.with_tensors(removed | added)


def _one_expert(weights: Weights, key: Key, name: str, scales: GlobalScales) -> dict[str, LazyTensor]:
    slot, scheme, tensors = weights.slots[key], weights.scheme(key), weights.checkpoint.tensors
    module, names = slot.module, tensor_names(name, scheme, weights.intent.scale_leaf)
    if slot.index is not None or slot.half is not None:
        target = Target(names, slot.shape, scheme, dtype=module.dtype)
        made = pack(target, [[partial(weights.stored, key)]], scales.makers([key], scheme))
    elif module.packing or scheme.storage:
        return {name + old.removeprefix(module.name): tensors[old] for old in owned_tensors(weights.checkpoint, module)}
    else:
        made = {new: tensors[old] for field, new in names.items() if (old := getattr(module, field))}
    if old := module.input_scale:
        new = f"{name}.{scheme.storage.input_scale if scheme.storage else 'input_scale'}"
        made[new] = Computed("F32", (), lambda: as_multiplier(new, as_multiplier(old, read_scale(tensors[old])).max()))
    return made


def _fused(
    weights: Weights, keys: list[Key], group: str, transposed: bool, scales: GlobalScales
) -> dict[str, LazyTensor]:
    count = len(keys) // 3
    wanted = {keys[0]._replace(part=part, expert=expert) for part in PROJECTIONS for expert in range(count)}
    modules = [weights.slots[key].module for key in keys]
    unfit = any(module.input_scale or module.packing not in (None, Packing.BYTES) for module in modules)
    if wanted != set(keys) or len(set(map(format_of, modules))) > 1 or unfit:
        raise WorkbenchError(
            f"{group} cannot be fused: its experts are incomplete, unlike, in int32, or have static input scales."
        )
    made: dict[str, LazyTensor] = {}
    for leaf, parts in zip(FUSED_EXPERT_NAMES, (PROJECTIONS[:2], PROJECTIONS[2:]), strict=True):
        first = keys[0]._replace(part=parts[0], expert=0)
        rows, columns = weights.slots[first].shape
        shape = (rows * len(parts), columns)
        target = Target(
            tensor_names(f"{group}.{leaf}", weights.scheme(first), weights.intent.scale_leaf, bare=True),
            (count, *(shape[::-1] if transposed else shape)),
            weights.scheme(first),
            fused=True,
            transposed=transposed,
            global_shape=(count,),
        )
        experts = [[first._replace(part=part, expert=expert) for part in parts] for expert in range(count)]
        makers = [[partial(weights.stored, key) for key in expert] for expert in experts]
        made |= pack(target, makers, scales.makers([expert[0] for expert in experts], target.scheme))
    return made
