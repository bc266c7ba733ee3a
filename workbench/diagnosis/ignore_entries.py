"""Ignore entries that match nothing, and the modules that they were meant for."""

from difflib import get_close_matches

from workbench.checkpoint.names import locate
from workbench.diagnosis.module_table import ModuleTable, Row
from workbench.intent.matching import NameList
from workbench.thresholds import MISSPELLING_LIKENESS


def dead_entries(table: ModuleTable, listed: NameList) -> list[str]:
    checkpoint = table.checkpoint
    # Patterns are matched against one expert a row. Exact names are looked up directly.
    names = {name for row in table.rows for name in (row.first.name, row.place.group)}
    names.update(checkpoint.outside_experts, (name.rpartition(".")[0] for name in checkpoint.outside_experts))
    used = {row.decision.ignore_entry for row in table.rows}
    dead = [
        entry
        for entry in listed.unused(names)
        if entry not in checkpoint.modules and (listed.key, entry) not in used
        if entry != "lm_head"  # a tied head has no tensor
    ]
    if not dead:
        return []
    # An entry may go by the engine's name for a module.
    plain = (row.first for row in table.rows if row.format.plain and row.built.format.plain and row.place.is_linear)
    engines_own = set(table.engine.ignore_entries(checkpoint, plain, table.report.version))
    return [entry for entry in dead if entry not in engines_own]


def as_written(table: ModuleTable, held: str) -> str | None:
    """The config's entry for one that the engine holds, perhaps with a prefix added or removed."""
    lists = [names.entries for names in table.intent.ignore_lists if names.key not in table.report.unread_lists]
    if any(held in entries for entries in lists):
        return held
    alike = (one for entries in lists for one in entries if one.endswith(f".{held}") or held.endswith(f".{one}"))
    return next(alike, None)


def misspelt_entry(dead: list[str], row: Row) -> str | None:
    """The dead entry that is most like the row's name, or like the end of it."""
    by_letters = {entry.removeprefix("re:").strip("^$.*").replace("\\", ""): entry for entry in dead}
    names = (row.first.name, row.place.group, row.place.part)
    close = (match for name in names for match in get_close_matches(name, by_letters, 1, MISSPELLING_LIKENESS))
    return by_letters.get(next(close, ""))


def near_miss(entries: tuple[str, ...], row: Row) -> str | None:
    """An entry with the wrong prefix, a `.weight` too many, or only the end of the name."""
    name, layer = row.first.name, row.place.layer
    tail = name if layer is None else f".{layer}.{row.place.part}"
    stems = ((entry, entry.removesuffix(".weight")) for entry in entries)
    towers = (pair for pair in stems if locate(pair[1], 0)[0].tower in ("text", row.place.tower))
    return next((entry for entry, stem in towers if stem.endswith(tail) or f".{name}".endswith(f".{stem}")), None)
