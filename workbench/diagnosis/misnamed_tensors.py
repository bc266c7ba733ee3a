"""Tensors that seem missing, and are there under other names.

Names are matched as patterns, with the numbers of layers and experts taken out. Shapes must fit, and where several
fit, the words must say which: a wrong pairing would load, and compute something else.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice

from workbench.checkpoint.catalog import weight_shape
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import (
    EXPERT_NAMES,
    EXPERT_PROJECTIONS,
    PROJECTIONS,
    REPEATED_PREFIX,
    TRAINING_WRAPPERS,
    abbreviate,
    locate,
)
from workbench.checkpoint.tensors import Shape
from workbench.diagnosis import expected_tensors
from workbench.diagnosis.finding import Finding, claim, counted, finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.load_report import OBSERVED

Patterns = dict[str, dict[tuple[int, ...], str]]  # by pattern, then by its numbers: the name

# What counts as a layer's or expert's number: `experts.3`, then also `expert_3.w1`, then also `up_proj_3`.
_NUMBERS = tuple(map(re.compile, (r"(?<![^.])\d{1,9}(?![^.])", r"(?<!\d)\d{1,9}(?=\.)", r"(?<![\dw])\d{1,9}")))
_SYNONYMS = {"query": "q", "key": "k", "value": "v", "out": "o"} | {f"w{letter}": letter for letter in "qkvo"}
_SYNONYMS |= dict(zip(EXPERT_NAMES["w1"], PROJECTIONS, strict=True))
_USUAL_LEAF = re.compile(
    r"(?:[qkvo]|gate|up|down|gate_up)_proj|(?:input|post_attention|q_a|kv_a)_layernorm|(?:[qk]_)?norm"
    r"|gate|embed_tokens|lm_head|A_log|\w+_bias"
)


@dataclass
class Misnamed:
    renames: dict[str, str] = field(default_factory=dict)  # by module
    unsure: dict[str, list[str]] = field(default_factory=dict)  # the modules that each could be
    differences: list[str] = field(default_factory=list)  # in words, one for each pattern

    def renamed(self, checkpoint: Checkpoint) -> Checkpoint:
        renames = self._tensor_renames(checkpoint)
        moved = {new: checkpoint.tensors[old] for old, new in renames.items()}
        return checkpoint.with_tensors(dict.fromkeys(renames) | moved) if renames else checkpoint

    def _tensor_renames(self, checkpoint: Checkpoint) -> dict[str, str]:
        renames = {}
        for name in checkpoint.tensors if self.renames else ():
            if new := self.renames.get(old := _module_of(name)):
                bare = name == old and len(checkpoint.tensors[name].shape) < 3 and not new.endswith(("bias", "A_log"))
                renames[name] = new + (".weight" if bare else name.removeprefix(old))
        return renames

    def findings(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        if renames := self._tensor_renames(checkpoint):
            more = f", and {len(self.differences) - 4} more such" if self.differences[4:] else ""
            opening = f"The model looks for {counted(len(renames), 'tensor')} under other names"
            yield finding(
                "misnamed-tensor",
                "error",
                map(owner_of, renames),
                claim(opening, f": {'; '.join(self.differences[:4])}{more}."),
                "The engine refuses such a checkpoint, or leaves that memory unset.",
                fix="rename them.",
                renames=renames,
                misnamed=sorted(self.renames.values()),
            )
        if self.unsure:
            wanted = sorted({name for names in self.unsure.values() for name in names})
            yield finding(
                "misnamed-tensor",
                "error",
                (owner_of(name) for name in checkpoint.tensors if _module_of(name) in self.unsure),
                claim(f"The checkpoint has {abbreviate(self.unsure)} where the model needs {abbreviate(wanted)}"),
                "The shapes fit, but neither they nor the names say which is which.",
                fix="rename them, by what the code that saved them means by each name.",
                renames={},
                misnamed=wanted,
            )


def find_misnamed(table: ModuleTable, missing: Iterable[str]) -> Misnamed:
    """`missing` has tensors that the model is known to need."""
    checkpoint, found = table.checkpoint, Misnamed()
    unloaded = (name for gap in table.report.unloaded for name in gap.tensors)
    experts = expected_tensors.experts_beside_routers(checkpoint, table.expert_layout)
    needed = {*map(_module_of, (*missing, *unloaded)), *islice(experts, expected_tensors.MOST_NAMED)}
    possible = expected_tensors.possible_modules(checkpoint) if table.engine.knows_family(checkpoint) else ()
    wanted = {name for name in needed.union(possible) if not _is_held(checkpoint, name)}
    if table.engine.knows_family(checkpoint) or table.report.unloaded:
        _renumber_experts(checkpoint, found)
    if not wanted:
        return found
    left, shapes = _left_over(table), cache(partial(expected_tensors.shapes_of, checkpoint))
    # The surest evidence first, so that what it settles is out of the way.
    for by in ("leaf", "word", "shape"):
        for numbers in _NUMBERS:
            open_ = (wanted & needed if by == "shape" else wanted).difference(found.renames.values())
            unmatched = left.difference(found.renames, found.unsure)
            _match(checkpoint, _patterns(unmatched, numbers), _patterns(open_, _NUMBERS[0]), shapes, by, found)
    return found


def _match(
    checkpoint: Checkpoint,
    left: Patterns,
    wanted: Patterns,
    shapes: Callable[[str], set[Shape]],
    by: str,
    found: Misnamed,
) -> None:
    fits = {}
    for old, names in left.items():
        numbers, name = next(iter(names.items()))
        fits[old] = [
            new
            for new, targets in wanted.items()
            if names.keys() <= targets.keys()
            and _fits(checkpoint, name, targets[numbers], shapes(targets[numbers]), by)
        ]
        if by != "shape":
            shared = {new: len(_words(old) & _words(new)) for new in fits[old]}
            fits[old] = [new for new in shared if shared[new] == max(shared.values())]
    claims = Counter(wanted[new][numbers] for old in fits for new in fits[old] for numbers in left[old])
    for old, news in fits.items():
        options = {name: [wanted[new][numbers] for new in news] for numbers, name in left[old].items()}
        if len(news) == 1 and all(claims[new] == 1 for (new,) in options.values()):
            found.renames |= {name: new for name, (new,) in options.items()}
            example = min(options)
            found.differences.append(f"`{example}` should be `{options[example][0]}`")
        elif news and by == "shape":
            found.unsure |= options


def _fits(checkpoint: Checkpoint, old: str, new: str, shapes: set[Shape], by: str) -> bool:
    (here, _), (there, _) = locate(old, 0), locate(new, 0)
    leaf, own_leaf = new.rpartition(".")[2], old.rpartition(".")[2]
    other_layout = here.projection and there.projection and here.group == there.group and leaf != own_leaf
    if here.tower != there.tower or other_layout:  # `convert-experts` mends a layout
        return False
    module = checkpoint.modules.get(old)
    shape = weight_shape(checkpoint, module) if module else checkpoint.tensors[_vector_of(checkpoint, old)].shape
    if by == "leaf":
        return leaf in old.split(".") and (not shapes or shape in shapes)
    if shape not in shapes or (here.projection if here.role == "expert" else _USUAL_LEAF.fullmatch(own_leaf)):
        return False
    if by == "word":
        return EXPERT_PROJECTIONS.get(leaf, leaf.partition("_")[0]) in _words(old)
    return _words(old).isdisjoint(_SYNONYMS.values())


def _renumber_experts(checkpoint: Checkpoint, found: Misnamed) -> None:
    """Experts that are counted from 1."""
    count, example = checkpoint.expert_count, ""
    for place, modules in checkpoint.places.items():
        if len(modules) == count and all(0 < (module.expert or 0) <= count for module in modules):
            names = [place.pattern.replace("*", str(expert)) for expert in range(count + 1)]
            found.renames |= dict(zip(names[1:], names, strict=False))
            example = example or f"`{names[1]}` should be `{names[0]}`"
    found.differences += [f"experts are counted from 1, so {example}"] if example else []


def _left_over(table: ModuleTable) -> set[str]:
    """What the engine rejects. The rules do not follow every name, so with them also whatever they do not know."""
    checkpoint, report = table.checkpoint, table.report
    names = {_module_of(name) for name in table.rejected}
    if report.basis != OBSERVED and table.engine.knows_family(checkpoint):
        routed = expected_tensors.routed_groups(checkpoint)
        for row in table.rows:
            if not row.built.format.supported or (row.place.role == "expert" and row.place.group not in routed):
                names.update(row.names)
        names.update(set(map(_module_of, checkpoint.outside_experts)).difference(checkpoint.modules))
    return {
        name
        for name in names
        # These have a finding and a fix of their own.
        if not (TRAINING_WRAPPERS.search(name) or REPEATED_PREFIX.search(name))
        and locate(name, checkpoint.layer_count)[0].tower == "text"
        and _is_held(checkpoint, name)
    }


def _patterns(names: Iterable[str], numbers: re.Pattern[str]) -> Patterns:
    patterns: Patterns = defaultdict(dict)
    for name in sorted(names):
        patterns[numbers.sub("#", name)][tuple(map(int, numbers.findall(name)))] = name
    return patterns


def _words(name: str) -> set[str]:
    return {_SYNONYMS.get(word, word) for word in re.split(r"[._]", name)}


def _module_of(tensor: str) -> str:
    return owner_of(tensor).removesuffix(".bias")


def _vector_of(checkpoint: Checkpoint, name: str) -> str:
    return name if name in checkpoint.tensors else f"{name}.weight"


def _is_held(checkpoint: Checkpoint, name: str) -> bool:
    return name in checkpoint.modules or _vector_of(checkpoint, name) in checkpoint.tensors
