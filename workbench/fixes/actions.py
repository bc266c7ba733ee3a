"""What each kind of fix does. Every one maps a checkpoint to another and reads no values until they are asked for."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from workbench.checkpoint.catalog import Key, key_of
from workbench.checkpoint.conversion import Conversion
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import PACKED_SUFFIXES, companion_name, owner_of
from workbench.checkpoint.names import REPEATED_PREFIX, TRAINING_WRAPPERS, locate
from workbench.checkpoint.tensors import Computed, LazyTensor
from workbench.engines import ENGINES
from workbench.engines.engine import Engine
from workbench.errors import WorkbenchError
from workbench.fixes import config_edits, file_edits, input_scales
from workbench.fixes.layout import relayout
from workbench.fixes.packing import Make, Target, pack
from workbench.fixes.plan import Fix
from workbench.fixes.rewriting import rewrite
from workbench.formats import format_of
from workbench.formats.unquantized import PLAIN
from workbench.formats.weight import Weight
from workbench.intent import with_settings
from workbench.intent.weights import Weights
from workbench.measure.weights import hypotheses
from workbench.measure.weights.equivalence import Reference, equivalent_reference


@dataclass(frozen=True)
class Edit:
    """One fix being applied."""

    checkpoint: Checkpoint
    fix: Fix
    engine: Engine
    given_reference: Checkpoint | None

    @cached_property
    def weights(self) -> Weights:
        return Weights.of(self.checkpoint)

    def original(self) -> Checkpoint:
        if self.given_reference is None:
            raise WorkbenchError(f'"{self.fix.title}" needs the BF16 original. Give it with --reference.')
        return self.given_reference

    def reference(self) -> Reference:
        """With any smoothing or rotation that the model has, or what is taken from it would not fit the rest."""
        return equivalent_reference(self.original(), self.weights)

    def matrices(self) -> list[Key]:
        """The fix's matrices: those that it lists one by one, or all those of its modules."""
        listed = self.fix.options.get("matrices") or [(label, None) for label in self.fix.modules]
        keys = []
        for label, part, *_ in listed:
            found = [key for key in self.weights.catalog.keys_of(label) if part in (None, key.part)]
            if not found:
                raise WorkbenchError(f'{self.checkpoint.name} has no `{label}`, so "{self.fix.title}" does not fit it.')
            keys += found
        return keys

    def from_reference(self) -> dict[Key, Make]:
        reference, keys = self.reference(), self.matrices()
        source, slots = reference.weights, self.weights.slots
        for key in keys:
            if key not in source.slots or source.slots[key].shape != slots[key].shape or not reference.is_defined(key):
                raise WorkbenchError(f"{source.checkpoint.name} has nothing that fits `{slots[key].label}`.")
        return {key: partial(source.stored, key) for key in keys}

    def from_itself(self) -> dict[Key, Make]:
        weights, keys = self.weights, self.matrices()
        for slot in (weights.slots[key] for key in keys):
            format = weights.intent.stored_format(slot.module)
            if not (format.plain or (format.quantized and weights.reader.scale_fits(slot))):
                raise WorkbenchError(f"`{slot.label}` cannot be read without a sound scale. Give --reference.")
        return {key: partial(weights.stored, key) for key in keys}

    def listed(self, checkpoint: Checkpoint) -> Checkpoint:
        options = self.fix.options
        named = options.get("engines") or [(self.engine.name, options["version"])]
        readers = [(ENGINES[name], version) for name, version in named]
        return config_edits.with_true_ignore_list(
            checkpoint, readers, options.get("every_key", False), options.get("only_needed", False)
        )


def _convert(edit: Edit, quantize: bool) -> Checkpoint:
    sources = edit.from_reference() if edit.fix.options.get("from_reference") else edit.from_itself()
    converted = rewrite(edit.weights, sources, quantize)
    if layout := edit.fix.options.get("layout"):
        converted = relayout(converted, layout, {edit.weights.slots[key].module.place.group for key in sources})
    return edit.listed(converted)


def _requantize(edit: Edit) -> Checkpoint:
    return rewrite(edit.weights, edit.from_reference())


def _unrotate(edit: Edit) -> Checkpoint:
    modules = (edit.checkpoint.modules[name] for name in edit.fix.modules)
    return _requantize(replace(edit, checkpoint=config_edits.with_rotations_ignoring(edit.checkpoint, modules)))


def _floor_scales(edit: Edit) -> Checkpoint:
    def plain(key: Key) -> Weight:
        return Weight(edit.weights.stored(key).values())

    return rewrite(edit.weights, {key: partial(plain, key) for key in edit.from_itself()})


def _undo(edit: Edit, undo: Callable[[Weights, Key], Weight | None]) -> Checkpoint:
    def undone(key: Key) -> Weight:
        weight = undo(edit.weights, key)
        if weight is None:
            raise WorkbenchError(f'"{edit.fix.title}" does not fit `{edit.weights.slots[key].label}`.')
        return weight

    return rewrite(edit.weights, {key: partial(undone, key) for key in edit.matrices()})


def _move(edit: Edit, destination: Callable[[Weights, Key, list[int]], Key | None]) -> Checkpoint:
    """Moves matrices among themselves; their input scales are the same or merged, so those stay."""
    pairs = zip(edit.matrices(), edit.fix.options["matrices"], strict=True)
    moves = {destination(edit.weights, key, rest): key for key, (_, _, *rest) in pairs}
    if moves.keys() != set(moves.values()) or len(moves) != len(edit.fix.options["matrices"]):
        raise WorkbenchError(f'"{edit.fix.title}" is not possible: some of the right weights are nowhere in the model.')
    return rewrite(edit.weights, {to: partial(edit.weights.stored, key) for to, key in moves.items() if to})


def _transpose_grids(edit: Edit) -> Checkpoint:
    changes: dict[str, LazyTensor | None] = {}
    for name in filter(None, (edit.checkpoint.modules[module].scale for module in edit.fix.modules)):
        scale = edit.checkpoint.tensors[name]
        if len(scale.shape) >= 2:
            shape = (*scale.shape[:-2], *scale.shape[:-3:-1])
            changes[name] = Computed(scale.dtype, shape, partial(lambda tensor: tensor.read().mT, scale))
    return edit.checkpoint.with_tensors(changes)


def _renamed(checkpoint: Checkpoint, names: dict[str, str]) -> Checkpoint:
    names = {old: new for old, new in names.items() if old != new}
    if taken := set(names.values()) & (checkpoint.tensors.keys() - names.keys()):
        raise WorkbenchError(f"Renaming would overwrite `{min(taken)}` in {checkpoint.name}.")
    return checkpoint.with_tensors(dict.fromkeys(names) | {new: checkpoint.tensors[old] for old, new in names.items()})


def _rename_scales(edit: Edit) -> Checkpoint:
    modules = (edit.checkpoint.modules[name] for name in edit.fix.modules)
    return _renamed(edit.checkpoint, {m.scale: companion_name(m, edit.fix.options["leaf"]) for m in modules if m.scale})


def _substitute_in_names(edit: Edit, pattern: re.Pattern[str], by: str) -> Checkpoint:
    return _renamed(edit.checkpoint, {name: pattern.sub(by, name) for name in edit.checkpoint.tensors})


def _rename_prefix(edit: Edit) -> Checkpoint:
    old, new = edit.fix.options["old"], edit.fix.options["new"]
    names = (name for name in edit.checkpoint.tensors if name.startswith(old))
    return _renamed(edit.checkpoint, {name: new + name.removeprefix(old) for name in names})


def _restore_config(edit: Edit) -> Checkpoint:
    return file_edits.with_reference_fields(edit.checkpoint, edit.original(), edit.fix.options["keys"])


def _restore(edit: Edit) -> Checkpoint:
    """Brings absent tensors back from the reference, quantized where the config says so."""
    checkpoint, reference = edit.checkpoint, edit.reference()
    added: dict[str, LazyTensor] = {}
    for name in edit.fix.options["tensors"]:
        if name == owner_of(name) or name.endswith(".weight"):
            added |= _from_reference(name, checkpoint, reference)
        elif name.endswith(PACKED_SUFFIXES[:2]):
            added |= _from_reference(f"{owner_of(name)}.weight", checkpoint, reference)
    weights = Weights.of(replace(checkpoint.with_tensors(added), absent={}))
    quantized_parts = {module.place.part for module in checkpoint.modules.values() if format_of(module).quantized}
    keys, uncalibrated = [], []
    for module in filter(None, map(weights.checkpoint.modules.get, edit.fix.modules)):
        scheme = weights.intent.quantized_scheme(module)
        like_others = module.place.part in quantized_parts and scheme.format.quantized
        if module.scale or (like_others and not weights.intent.decide(module).ignore_entry):
            keys += weights.catalog.keys_of(module.name)
            if scheme.has_global_scale and scheme.activations != "none" and not module.input_scale:
                uncalibrated.append(module.name)
    restored = rewrite(weights, {key: partial(reference.weights.stored, key) for key in keys}, quantize=True)
    return input_scales.with_borrowed(restored, uncalibrated)


def _from_reference(name: str, checkpoint: Checkpoint, reference: Reference) -> dict[str, LazyTensor]:
    place, expert = locate(owner_of(name), checkpoint.layer_count)
    fused = bool(place.projection) and expert is None
    if place.projection:
        experts = range(checkpoint.expert_count) if fused else [expert]
        keys = [[Key(place.layer, part, e, place.tower) for part in place.projection.split("_")] for e in experts]
    else:
        keys = [[key_of(Conversion(checkpoint).renamed(name), place.tower)]]
    source = reference.weights
    if not keys or any(key not in source.slots for row in keys for key in row):
        raise WorkbenchError(f"{source.checkpoint.name} has nothing that fits `{name}`.")
    slot = source.slots[keys[0][0]]
    if not place.projection and format_of(slot.module).plain:
        stored = source.checkpoint.tensors[slot.module.weight]
        if reference.recognised(keys[0]):
            return {name: Computed(stored.dtype, stored.shape, lambda: source.stored(keys[0][0]).values())}
        return {name: stored}
    shape = (slot.shape[0] * len(keys[0]), *slot.shape[1:])
    target = Target({"weight": name}, (len(keys), *shape) if fused else shape, PLAIN, fused)
    return pack(target, [[partial(source.stored, key) for key in row] for row in keys])


ACTIONS: dict[str, Callable[[Edit], Checkpoint]] = {
    "rewrite-ignore-list": lambda edit: edit.listed(edit.checkpoint),
    "set-config": lambda edit: edit.listed(with_settings(edit.checkpoint, edit.fix.options["settings"])),
    "dynamic-activations": lambda edit: edit.listed(input_scales.with_dynamic_activations(edit.checkpoint)),
    "unquantize-cache": lambda edit: config_edits.with_unquantized_cache(edit.checkpoint),
    "rename-scales": _rename_scales,
    "rename-tensors": lambda edit: _renamed(edit.checkpoint, edit.fix.options["renames"]),
    "strip-wrappers": partial(_substitute_in_names, pattern=TRAINING_WRAPPERS, by=""),
    "rename-prefix": _rename_prefix,
    "drop-repeated-prefix": partial(_substitute_in_names, pattern=REPEATED_PREFIX, by=r"\1"),
    "share-global-scales": lambda edit: rewrite(edit.weights, edit.from_itself()),
    "fill-input-scales": lambda edit: input_scales.with_borrowed(edit.checkpoint, edit.fix.modules),
    "weights-only": lambda edit: input_scales.with_weights_only(edit.checkpoint),
    "invert-global-scales": partial(_undo, undo=hypotheses.global_scale_inverted),
    "swap-nibbles": partial(_undo, undo=hypotheses.nibbles_swapped),
    "rewrite-files": lambda edit: file_edits.with_sound_files(edit.checkpoint),
    "set-model-config": lambda edit: file_edits.with_fields(edit.checkpoint, edit.fix.options["fields"]),
    "set-dtype": lambda edit: file_edits.with_dtype(edit.checkpoint, edit.fix.options["dtype"]),
    "restore-config": _restore_config,
    "restore-tokenizer": lambda edit: file_edits.with_reference_tokenizer(edit.checkpoint, edit.original()),
    "restore-stop-tokens": lambda edit: file_edits.with_reference_stops(edit.checkpoint, edit.original()),
    "remove-tensors": lambda edit: edit.checkpoint.with_tensors(dict.fromkeys(edit.fix.options["tensors"])),
    "convert-experts": lambda edit: relayout(edit.checkpoint, edit.fix.options["layout"], edit.fix.options["groups"]),
    "quantize": partial(_convert, quantize=True),
    "unquantize": partial(_convert, quantize=False),
    "requantize": _requantize,
    "unrotate": _unrotate,
    "restore": _restore,
    "floor-scales": _floor_scales,
    "turn-grids": _transpose_grids,
    "invert-scales": partial(_undo, undo=hypotheses.inverted),
    "transpose-scales": partial(_undo, undo=hypotheses.transposed),
    "swap-gate-up": partial(_move, destination=lambda weights, key, _: hypotheses.partner(weights, key)),
    "reorder-experts": partial(_move, destination=lambda _, key, rest: key._replace(expert=rest[0])),
}


def apply_fix(checkpoint: Checkpoint, fix: Fix, engine: Engine, reference: Checkpoint | None = None) -> Checkpoint:
    if fix.action not in ACTIONS:
        raise WorkbenchError(f"The plan has a fix of unknown kind {fix.action!r}. A newer fp8-workbench may know it.")
    try:
        return ACTIONS[fix.action](Edit(checkpoint, fix, engine, reference))
    except (KeyError, TypeError, ValueError) as error:  # a replayed plan may be for another model, or edited by hand
        raise WorkbenchError(
            f'"{fix.title}" does not fit {checkpoint.name}: {type(error).__name__}: {error}.'
        ) from None
