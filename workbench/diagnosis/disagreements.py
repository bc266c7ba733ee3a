"""Several engines' answers about one checkpoint, side by side."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding
from workbench.diagnosis.module_table import ModuleTable


@dataclass(frozen=True)
class Disagreement:
    """Modules that the engines do not all treat alike."""

    modules: str  # their names, abbreviated
    count: int
    stored: str
    held: list[str]  # by each engine in turn


def disagreements(tables: Sequence[ModuleTable]) -> list[Disagreement]:
    outcomes = list(map(held_forms, tables))
    found: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for row in tables[0].rows:
        for name in row.names:
            held = [outcome[name] for outcome in outcomes]
            if len(set(held) - {"unknown"}) > 1:
                found[row.place.role, row.dtype if row.format.plain else tables[0].stored_name(row), *held].append(name)
    return [
        Disagreement(abbreviate(names).replace("`", ""), len(names), stored, held)
        for (_, stored, *held), names in found.items()
    ]


def held_forms(table: ModuleTable) -> dict[str, str]:
    report = table.report
    troubles = {owner_of(name): ", scales unset" for gap in report.unloaded for name in gap.tensors}
    troubles |= {owner_of(name): ", scales dropped" for name in report.dropped}
    refused = table.refused_modules.union(*(found.modules for found in report.misalignments if found.refused))
    refuses_all, dropped = any(not refusal.tensors for refusal in report.refusals), set(report.dropped)
    outcomes = {}
    for row in table.rows:
        held = table.built_name(row)
        for module in row.modules:
            if module.name in refused or refuses_all:
                outcomes[module.name] = "refused"
            elif module.weight in dropped:
                outcomes[module.name] = "dropped"
            elif not row.built.served or not row.built.format.supported:  # such as a tied head
                outcomes[module.name] = "unknown"
            else:
                outcomes[module.name] = held + troubles.get(module.name, "")
    return outcomes


def merged(tables: Sequence[ModuleTable], findings: Sequence[list[Finding]]) -> list[Finding]:
    """Each table's findings, once. With several engines, each lists those that have it."""
    if len(tables) == 1:
        return list(findings[0])
    first: dict[tuple[object, ...], Finding] = {}
    engines: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for table, own in zip(tables, findings, strict=True):
        seen: dict[tuple[object, ...], int] = defaultdict(int)
        for found in own:
            seen[alike := (found.code, found.severity, *found.modules)] += 1
            first.setdefault(key := (*alike, seen[alike]), found)
            engines[key].append(table.release)
    return [replace(found, details=found.details | {"engines": engines[key]}) for key, found in first.items()]
