"""Checks of the config itself, and of what could not be judged."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding, counted, finding, subject
from workbench.diagnosis.module_table import ModuleTable


def shadowed_ignore_lists(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    lists = {names.key: set(names.entries) for names in table.intent.ignore_lists}
    read = table.report.ignore_key or next(iter(lists), "")
    if table.intent.default.kind != "fp8":
        return
    for key, entries in lists.items():
        if read in lists and (hidden := entries - lists[read]):
            yield finding(
                "shadowed-ignore-list",
                "warning",
                [],
                f"The config has two ignore lists that disagree. vLLM reads `{read}` alone, and so misses",
                f"{counted(len(hidden), 'entry', 'entries')} of `{key}`: {abbreviate(hidden)}.",
                "Fix: merge the two lists (config only).",
            )


def dead_ignore_entries(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    checkpoint = table.checkpoint
    if not table.intent.ignore_lists:
        return
    # One expert stands for its row: entries that name others in full are looked up directly.
    names = {name for row in table.rows for name in (row.first.name, row.place.group)}
    names.update(checkpoint.outside_experts, (name.rpartition(".")[0] for name in checkpoint.outside_experts))
    used = {row.decision.reason for row in table.rows}
    for listed in table.intent.ignore_lists:
        dead = [
            entry
            for entry in listed.unused(names)
            if entry not in checkpoint.modules and f"`{entry}` in `{listed.key}`" not in used
            if entry != "lm_head"  # a tied head has no tensor
        ]
        if dead:
            verb = "matches" if len(dead) == 1 else "match"
            yield finding(
                "dead-ignore-entry",
                "info",
                [],
                f"{counted(len(dead), 'entry', 'entries')} of `{listed.key}` {verb}",
                f"nothing in the checkpoint: {abbreviate(dead)}. That is harmless in itself.",
                entries=dead,
            )


def unchecked_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    by_format: dict[str, list[str]] = defaultdict(list)
    for row in table.rows:
        if name := table.unchecked_format(row):
            by_format[name] += row.names
    for name, modules in by_format.items():
        message = f"{subject(modules, 'is', 'are')} stored as {name}: not checked."
        yield finding("not-checked", "info", modules, message, "The checks cover FP8 (E4M3) and unquantized modules.")


def unknown_architecture(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    report, rows = table.report, table.rows
    if report.knows_architecture or "fp8" not in {table.intent.default.kind, *(row.kind for row in rows)}:
        return
    differing = [name for c in rows if {c.kind, c.decision.scheme.kind} == {"fp8", "plain"} for name in c.names]
    architecture = f"`{table.checkpoint.architecture}`" if table.checkpoint.architecture else "this architecture"
    yield finding(
        "unknown-architecture",
        "warning",
        [],
        f"{report.title} does not know {architecture}, so what it builds was not checked."
        if report.basis == "observed"
        else f"The built-in rules do not know {architecture}, so what vLLM builds from it was not checked.",
        f"{subject(differing, 'is', 'are')} not stored as the config declares, which is harmless only if the engine"
        " makes the same exception."
        if differing
        else "",
        "Ask the real engine: `fp8-workbench engine install VERSION`, then `--engine vllm`.",
    )
