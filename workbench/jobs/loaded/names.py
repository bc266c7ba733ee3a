"""From the names and patterns that users type to a model's weights."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from workbench.checkpoint.catalog import EMBEDDING, HEAD, Catalog, Key
from workbench.checkpoint.names import EXPERT_NAMES, PROJECTIONS, natural_key
from workbench.errors import WorkbenchError

MAX_PATTERN = 1000
_NUMBERS = re.compile(r"\{(\d+(?:[-,] ?\d+)*)\}")  # as the tree and the findings fold them
_NEAREST, _CANDIDATES = 3, 300


def weight_names(catalog: Catalog) -> dict[str, list[Key]]:
    """The checkpoint's own: a tensor's name less `.weight`, and `NAME[e]` for one expert of a fused tensor."""
    names: dict[str, list[Key]] = {}
    for key, slot in catalog.slots.items():
        for name in dict.fromkeys((slot.module.name, slot.label)):
            names.setdefault(name, []).append(key)
    return names


def other_names(catalog: Catalog) -> dict[str, list[Key]]:
    """Each expert's matrix as most checkpoints name it, however this one stores it; and a tied head."""
    leaves = dict(zip(PROJECTIONS, EXPERT_NAMES["gate_proj"], strict=True))
    slots = catalog.slots.items()
    names = {
        f"{slot.module.place.group}.{key.expert}.{leaves[key.part]}": [key]
        for key, slot in slots
        if key.expert is not None
    }
    return names | ({"lm_head": [EMBEDDING]} if HEAD not in catalog.slots and EMBEDDING in catalog.slots else {})


def name_of(catalog: Catalog, key: Key) -> str:
    """One that stands for this weight alone."""
    slot = catalog.slots[key]
    if slot.half is None:
        return slot.label
    return f"{slot.module.place.group}.{key.expert}.{EXPERT_NAMES['gate_proj'][PROJECTIONS.index(key.part)]}"


def require_text(name: object) -> str:
    if not isinstance(name, str) or len(name) > MAX_PATTERN:
        raise WorkbenchError(f"A name or pattern is text of at most {MAX_PATTERN:,} characters, not {name!r:.60}.")
    return name.strip().removesuffix(".weight")


def matching(names: Collection[str], pattern: str, model: str, inside: bool = False) -> list[str]:
    """`*` is any text, and `{0-3,7}` those numbers. With `inside`, a name also stands for all that it holds."""
    text = require_text(pattern)
    glob = _NUMBERS.sub("[0-9]*", text.replace("[", "[[]"))  # as in `NAME[3]`, a bracket is part of a name
    globs = (glob, f"{glob}.*") if inside else (glob,)
    found = [name for name in names if any(fnmatchcase(name, one) for one in globs)]
    for numbers in _NUMBERS.finditer(text):
        before = re.escape(text[: numbers.start()].rpartition("*")[2].rpartition("}")[2])
        spans = [list(map(int, span.split("-"))) for span in numbers[1].split(",")]
        own = ((name, map(int, re.findall(rf"{before}(\d+)", name))) for name in found)
        found = [name for name, ids in own if any(span[0] <= id <= span[-1] for id in ids for span in spans)]
    if found:
        return sorted(found, key=natural_key)
    raise unknown(text, names, model)


def unknown(name: str, names: Iterable[str], model: str) -> WorkbenchError:
    nearest = ", ".join(f"`{one}`" for one in _nearest(name.replace("*", "0"), list(names)))
    return WorkbenchError(f"{model} has nothing named `{name}`. The nearest are {nearest}.")


def _nearest(name: str, names: Sequence[str]) -> list[str]:
    """Shared parts narrow a hundred thousand names down, and spelling chooses among those."""
    parts = set(name.split("."))
    likely = sorted(names, key=lambda one: (-len(parts.intersection(one.split("."))), len(one)))[:_CANDIDATES]
    return difflib.get_close_matches(name, likely, _NEAREST, cutoff=0)
