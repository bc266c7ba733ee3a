"""Routed experts under other names, one by one or fused."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import EXPERT_NAMES, FUSED_EXPERT_NAMES, PROJECTIONS
from workbench.checkpoint.tensors import Computed, LazyTensor
from workbench.errors import WorkbenchError
from workbench.fixes.packing import Target, pack
from workbench.formats import format_of
from workbench.formats.scales import read_scale
from workbench.intent.weights import Weights

LAYOUTS = (*EXPERT_NAMES, "fused", "fused-transposed")


def relayout(checkpoint: Checkpoint, layout: str, groups: Collection[str] | None = None) -> Checkpoint:
    """Converts the experts of these groups (such as `model.layers.0.mlp.experts`), or of all."""
    weights = Weights(checkpoint)
    by_group: dict[str, list[Key]] = defaultdict(list)
    for key, slot in weights.slots.items():
        if key.expert is not None and (groups is None or slot.module.place.group in groups):
            by_group[slot.module.place.group].append(key)
    removed: dict[str, LazyTensor | None] = {}
    added: dict[str, LazyTensor] = {}
    for group, keys in by_group.items():
        modules = {weights.slots[key].module for key in keys}
        if not all(format_of(m).plain or (format_of(m).quantized and m.scale) for m in modules):
            raise WorkbenchError(
                f"{group} cannot be converted: not all of it is BF16, or {weights.format_name} with scales."
            )
        removed |= {name: None for module in modules for name in module.tensor_names}
        if layout in EXPERT_NAMES:
            for key in keys:
                leaf = EXPERT_NAMES[layout][PROJECTIONS.index(key.part)]
                added |= _one_expert(weights, key, f"{group}.{key.expert}.{leaf}")
        else:
            added |= _fused(weights, keys, group, layout == "fused-transposed")
    return checkpoint.with_tensors(removed | added)


def _one_expert(weights: Weights, key: Key, name: str) -> dict[str, LazyTensor]:
    slot, tensors = weights.slots[key], weights.checkpoint.tensors
    module = slot.module
    names = f"{name}.weight", f"{name}.{weights.intent.scale_leaf}"
    if slot.index is None and slot.half is None:
        made = {new: tensors[old] for new, old in zip(names, (module.weight, module.scale), strict=True) if old}
    else:
        target = Target(*names, slot.shape, weights.scheme(key), dtype=tensors[module.weight].dtype)
        made = pack(target, [[partial(weights.stored, key)]])
    if module.input_scale:
        made[f"{name}.input_scale"] = Computed("F32", (), lambda: read_scale(tensors[module.input_scale or ""]).max())
    return made


def _fused(weights: Weights, keys: list[Key], group: str, transposed: bool) -> dict[str, LazyTensor]:
    count = len(keys) // 3
    wanted = {keys[0]._replace(part=part, expert=expert) for part in PROJECTIONS for expert in range(count)}
    modules = [weights.slots[key].module for key in keys]
    if wanted != set(keys) or len(set(map(format_of, modules))) > 1 or any(m.input_scale for m in modules):
        raise WorkbenchError(
            f"{group} cannot be fused: its experts are incomplete, unlike, or have static input scales."
        )
    made: dict[str, LazyTensor] = {}
    for leaf, parts in zip(FUSED_EXPERT_NAMES, (PROJECTIONS[:2], PROJECTIONS[2:]), strict=True):
        first = keys[0]._replace(part=parts[0], expert=0)
        rows, columns = weights.slots[first].shape
        shape = (rows * len(parts), columns)
        target = Target(
            f"{group}.{leaf}",
            f"{group}.{leaf}{weights.intent.scale_leaf.removeprefix('weight')}",
            (count, *(shape[::-1] if transposed else shape)),
            weights.scheme(first),
            fused=True,
            transposed=transposed,
        )
        experts = [[first._replace(part=part, expert=expert) for part in parts] for expert in range(count)]
        made |= pack(target, [[partial(weights.stored, key) for key in expert] for expert in experts])
    return made
