"""A checkpoint's modules as a tree, from its headers, with like layers and experts folded into one branch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.checkpoint.catalog import Key, weight_shape
from workbench.checkpoint.modules import Module
from workbench.checkpoint.names import number_ranges
from workbench.checkpoint.tensors import Shape
from workbench.formats import unsupported_name
from workbench.intent.weights import Weights

_DEEPEST = 16  # the rest of a longer name is one label


class Leaf(NamedTuple):
    shape: Shape  # as it would be stored in BF16
    format: str  # as it is stored
    changed: bool  # in a variant, from the model that was loaded


class Branch(NamedTuple):
    label: str
    leaf: Leaf | None
    children: tuple[Branch, ...]


@dataclass(slots=True)
class _Node:
    leaf: Leaf | None = None
    children: defaultdict[str, _Node] = field(default_factory=lambda: defaultdict(_Node))


def module_tree(weights: Weights, original: Weights | None) -> Branch:
    root, checkpoint = _Node(), weights.checkpoint
    for module, key in {slot.module: key for key, slot in weights.slots.items()}.items():
        node = root
        for part in module.name.split(".", _DEEPEST):
            node = node.children[part]
        changed = original is not None and _changed(weights, original, key)
        node.leaf = Leaf(tuple(weight_shape(checkpoint, module)), _format(weights, module, key), changed)
    return Branch("", None, _folded(root))


def _format(weights: Weights, module: Module, key: Key) -> str:
    stored = weights.intent.stored_format(module)
    if stored.quantized:
        return str(weights.scheme(key))
    return module.dtype if stored.plain else f"{unsupported_name(module.dtype)}, not supported"


def _changed(weights: Weights, original: Weights, key: Key) -> bool:
    """Scales are left out, since another dialect renames them all. Experts that were taken apart count."""
    if key not in original.slots:
        return True
    now, before = (side.checkpoint.tensors[side.slots[key].module.weight] for side in (weights, original))
    return now != before


def _folded(node: _Node) -> tuple[Branch, ...]:
    """A branch that has only numbers under it gives way to them, as in `layers.{0-47}`."""
    named: list[Branch] = []
    numbered: dict[tuple[Leaf | None, tuple[Branch, ...]], list[int]] = defaultdict(list)
    for label, child in node.children.items():
        below = _folded(child) if child.children else ()
        if _is_number(label):
            numbered[child.leaf, below].append(int(label))
        elif child.leaf is None and all(map(_is_number, child.children)):
            named += [one._replace(label=f"{label}.{one.label}") for one in below]
        else:
            named.append(Branch(label, child.leaf, below))
    # By name, since like layers may list their tensors in different orders.
    named.sort(key=lambda one: one.label.partition(".")[0])
    alike = sorted(numbered.items(), key=lambda one: min(one[1]))
    return *named, *(Branch(number_ranges(numbers), *same) for same, numbers in alike)


def _is_number(label: str) -> bool:
    return label.isdecimal() and len(label) < 10 and str(int(label)) == label
