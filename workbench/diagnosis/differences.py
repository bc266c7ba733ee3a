"""What differs between two checkpoints of one model."""

import json
import math
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.folder import CONFIG, GENERATION_CONFIG, SIDE_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from workbench.checkpoint.inventory import model_files, same_file
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import DERIVED_SUFFIXES, Module
from workbench.checkpoint.names import abbreviate
from workbench.checkpoint.tensors import LazyTensor, read_bytes
from workbench.diagnosis.causes import percent
from workbench.diagnosis.coverage import FILES, WEIGHTS, Check, not_run
from workbench.diagnosis.finding import Finding, about, claim, counted, finding
from workbench.diagnosis.tokenizer import OTHER_VOCABULARIES, check_tokenizer
from workbench.inputs.tokenizer import OLD_TEMPLATE, TEMPLATE
from workbench.intent.weights import Weights
from workbench.measure.weights.expected_error import WeightErrors
from workbench.thresholds import MATRIX_MARGIN

_OF_THE_SAVE = ("transformers_version", "_name_or_path")
_QUANTIZATION = ("quantization_config", "compression_config", SIDE_CONFIG)
_MOST_SHOWN = 12
_MOST_CHARACTERS = 80  # of one value
_SERVING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens", "max_position_embeddings")
_READ_ELSEWHERE = (CONFIG, SIDE_CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, OLD_TEMPLATE)


class Differences:
    """Matrices are matched by what they are, so the two may differ in layout."""

    def __init__(self, old: Weights, new: Weights) -> None:
        self._old, self._new = old, new
        self._compared: set[Key] = set()
        self._equal: dict[str, bool] = {}
        self.errors: dict[Key, float] = {}  # of the weights that changed
        self.requantized: set[Key] = set()
        self._other_inputs: set[Key] = set()  # which are rounded in another way
        self.moved: set[Key] = set()  # the same values, stored in another way
        self._faulty: set[Key] = set()  # further apart than rounding leaves them

    @property
    def beyond_rounding(self) -> bool:
        """Whether the two may compute different things, once all has been compared."""
        old, new = self._old, self._new
        scales_differ = not all(map(self._is_equal, _unslotted(old) | _unslotted(new)))
        return bool(self._faulty) or scales_differ or old.slots.keys() != new.slots.keys()

    def unjudged(self) -> Iterator[Check]:
        """Differences that the emulation does not show."""
        old, new = self._old, self._new
        keys = {key for key in self._faulty | (old.slots.keys() - new.slots) if key.tower != "text"}
        if keys:
            what = f"{counted(len(keys), 'weight')} of the vision tower or the draft layers"
            yield not_run(WEIGHTS, "they were changed or dropped, and are never run", what)
        if fields := [name for name in _changed_fields(old.checkpoint, new.checkpoint) if name.endswith(_SERVING)]:
            yield not_run(FILES, "servers take it as a default or a limit", f"the change of `{fields[0]}`")
        if old.checkpoint.read_file(TOKENIZER) and not new.checkpoint.read_file(TOKENIZER):
            yield not_run(FILES, "the new one has lost it", "the tokenizer")
        if files := [name for name, alike in self._files.items() if not alike]:
            yield not_run(FILES, "what the change does is not known", f"`{'`, `'.join(files)}`")

    @cached_property
    def _files(self) -> dict[str, bool]:
        return dict(_changed_files(self._old.checkpoint, self._new.checkpoint))

    def compare(self, keys: list[Key]) -> None:
        old, new = self._old, self._new
        for key in (key for key in keys if key in old.slots and key not in self._compared):
            self._compared.add(key)
            names = {name for side in (old, new) for name in _weight_tensors(side.slots[key].module)}
            before, after = old.scheme(key), new.scheme(key)
            alike = before.block == after.block and before.format is after.format
            if (before.activations, before.inputs) != (after.activations, after.inputs):
                self._other_inputs.add(key)
            if alike and all(map(self._is_equal, names)):
                continue
            error, faulty = math.inf, True
            if old.slots[key].shape == new.slots[key].shape and old.readable(key) and new.readable(key):
                finer, coarser = sorted((old.stored(key), new.stored(key)), key=lambda one: one.scheme.rounding_error)
                (errors := WeightErrors()).add(key, coarser, finer)
                error, _, faulty, *_ = errors.checks().get(key, (0, 0, False))
            if faulty:
                self._faulty.add(key)
            if not alike and error <= MATRIX_MARGIN * math.hypot(before.rounding_error, after.rounding_error):
                self.requantized.add(key)
            elif error != 0:
                self.errors[key] = error
            elif not alike or _headers(old, key) != _headers(new, key):
                self.moved.add(key)

    def _is_equal(self, name: str) -> bool:
        if name not in self._equal:
            self._equal[name] = _same(*(side.checkpoint.tensors.get(name) for side in (self._old, self._new)))
        return self._equal[name]

    def findings(self) -> list[Finding]:
        old, new = self._old, self._new
        before, after = _unslotted(old), _unslotted(new)
        found = []

        def tell(code: str, names: list[str], one: str, many: str, predicate: str, size: str = "") -> None:
            if names:
                found.append(finding(code, "info", names, about(names, one, many, predicate), size))

        labels = new.catalog.labels
        changed = [*labels(set(self.errors)), *(name for name in before & after if not self._is_equal(name))]
        worst = max(self.errors.values(), default=math.nan)
        size = f"The weights that changed most moved by {percent(worst)}." if math.isfinite(worst) else ""
        tell("tensor-changed", changed, "has", "have", "other values", size)
        tell("tensor-added", [*labels(new.slots.keys() - old.slots), *after - before], "is", "are", "new")
        gone = [*old.catalog.labels(old.slots.keys() - new.slots), *before - after]
        tell("tensor-dropped", gone, "is", "are", "gone")
        tell("layout-changed", labels(self.moved), "has", "have", "the same values under another name, dtype or layout")
        keys = self.requantized | (self._other_inputs - self.errors.keys())
        changes = sorted({f"from {old.scheme(key)} to {new.scheme(key)}" for key in keys & self.requantized})
        changes += ["in how inputs are rounded"] if keys - self.requantized else []
        how = f"It changed {', and '.join(changes)}."
        tell("scheme-changed", labels(keys), "is", "are", "the same but for another scheme", how)
        if files := list(self._files):
            opening = claim(f"{counted(len(files), 'other file')} changed", f": `{'`, `'.join(files)}`.")
            found.append(finding("file-changed", "info", [], opening, files=files))
        return found


def _weight_tensors(module: Module) -> list[str]:
    return [name for name in module.tensor_names if name != module.input_scale]


def _headers(weights: Weights, key: Key) -> list[object]:
    tensors = weights.checkpoint.tensors
    return [(name, tensors[name].dtype, tensors[name].shape) for name in _weight_tensors(weights.slots[key].module)]


def _same(old: LazyTensor | None, new: LazyTensor | None) -> bool:
    if old is None or new is None or (old.dtype, old.shape) != (new.dtype, new.shape):
        return False
    return read_bytes(old) == read_bytes(new)


def _unslotted(weights: Weights) -> set[str]:
    """Input scales, the KV cache's scales, and the like."""
    modules = {slot.module for slot in weights.slots.values()}
    held = {name for module in modules for name in _weight_tensors(module)}
    return {name for name in weights.checkpoint.tensors if name not in held and not name.endswith(DERIVED_SUFFIXES)}


def changed_settings(old: Checkpoint, new: Checkpoint) -> Iterator[Finding]:
    fields = _changed_fields(old, new)
    of_scheme = [name for name in fields if any(key in name for key in _QUANTIZATION)]
    for code, names in (("config-changed", [n for n in fields if n not in of_scheme]), ("scheme-changed", of_scheme)):
        if names:
            shown = (f"`{name}` {fields[name]}" for name in names[:_MOST_SHOWN])
            opening = claim(f"The config changed in {counted(len(names), 'field')}", f": {'; '.join(shown)}.")
            yield finding(code, "info", [], opening, fields=names)
    files = [name for name in (TOKENIZER, TOKENIZER_CONFIG) if old.read_settings(name) != new.read_settings(name)]
    files += [name for name in (TEMPLATE, OLD_TEMPLATE) if old.read_file(name) != new.read_file(name)]
    if files:
        faults = (found for check in check_tokenizer(new, old) for found in check.findings)
        acts = [found.summary.replace("the reference's", "the old one") for found in faults]
        opening = claim("The tokenizer or chat template changed", f": `{'`, `'.join(files)}`.")
        yield finding("tokenizer-changed", "info", [], opening, *acts, files=files)


def _changed_files(old: Checkpoint, new: Checkpoint) -> Iterator[tuple[str, bool]]:
    """Those that no other check reads, each with whether the change is known to be harmless."""
    before, after = ({name for name in model_files(side) if name not in _READ_ELSEWHERE} for side in (old, new))
    for name in sorted(before | after):
        if name not in before or name not in after:
            # transformers 5 saves `tokenizer.json` alone.
            yield name, name not in before or (name in OTHER_VOCABULARIES and new.read_file(TOKENIZER) is not None)
        elif not same_file(old, new, name):
            yield name, False


def _changed_fields(old: Checkpoint, new: Checkpoint) -> dict[str, str]:
    """Of all the configs, each with its change in words."""
    before, after = _fields(old), _fields(new)
    changed = sorted(name for name in before | after if before.get(name) != after.get(name))
    return {name: _change(before.get(name), after.get(name)) for name in changed}


def _fields(checkpoint: Checkpoint) -> dict[str, Any]:
    others = {SIDE_CONFIG: checkpoint.side_config, GENERATION_CONFIG: checkpoint.read_settings(GENERATION_CONFIG)}
    return dict(_flat(checkpoint.config | others))


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif key not in _OF_THE_SAVE:
            yield prefix + key, value


def _change(before: Any, after: Any) -> str:
    """Long values are cut where they are alike, so that old and new never read the same."""
    if _is_set_of_names(before) and _is_set_of_names(after) and (before or after):
        old, new = set(before or ()), set(after or ())
        moves = (("gained", new - old), ("lost", old - new))
        said = [f"{verb} {abbreviate(names, _MOST_SHOWN)}" for verb, names in moves if names]
        return ", and ".join(said) or "has the same entries, repeated or in another order"
    texts = ["unset" if value is None else json.dumps(value) for value in (before, after)]
    alike = len(os.path.commonprefix(texts)) if max(map(len, texts)) > _MOST_CHARACTERS else 0
    start = max(alike - _MOST_CHARACTERS // 4, 0)
    stop = start + _MOST_CHARACTERS
    cut = (("…" if start else "") + text[start:stop] + ("…" if text[stop:] else "") for text in texts)
    return "from {} to {}".format(*cut)


def _is_set_of_names(value: object) -> bool:
    """Or unset. A list that repeats most entries, as `layer_types` does, means something by their places."""
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        return value is None
    return 2 * len(set(value)) > len(value) or not value
