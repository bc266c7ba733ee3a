"""Checks of the config itself, and of what could not be judged."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.names import abbreviate
from workbench.diagnosis.finding import Finding, about, claim, counted, finding, subject
from workbench.diagnosis.ignore_entries import dead_entries, misspelt_entry, near_miss
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.load_report import is_cast
from workbench.formats import FORMATS


def shadowed_ignore_lists(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    lists = {names.key: set(names.entries) for names in table.intent.ignore_lists}
    read, engine = table.report.ignore_key, table.engine.title
    if not table.intent.default.format.quantized:
        return
    for key, entries in lists.items():
        if read and key not in table.report.unread_lists:
            continue
        others = [lists[other] for other in lists if other != key and read in (other, "")]
        if hidden := {entry for other in others for entry in entries - other}:
            yield finding(
                "shadowed-ignore-list",
                "warning",
                [],
                claim("The config has two ignore lists that disagree"),
                f"{engine} reads `{read}` alone, and so misses" if read else "An engine that reads the other misses",
                f"{counted(len(hidden), 'entry', 'entries')} of `{key}`: {abbreviate(hidden)}.",
                fix="merge the two lists (config only).",
                read_key=read,
                unread_key=key,
            )


def dead_ignore_entries(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    unlisted = [row for row in table.rows if row.format.plain and row.built.format.quantized]
    for listed in table.intent.ignore_lists:
        dead = dead_entries(table, listed)
        # These are part of the error that names their module.
        meant = {entry for row in unlisted for entry in (near_miss(listed.entries, row), misspelt_entry(dead, row))}
        dead = [entry for entry in dead if entry not in meant]
        if dead:
            verb = "matches" if len(dead) == 1 else "match"
            yield finding(
                "dead-ignore-entry",
                "info",
                [],
                claim(
                    f"{counted(len(dead), 'entry', 'entries')} of `{listed.key}` {verb} nothing in the checkpoint",
                    f": {abbreviate(dead)}.",
                ),
                "One may have been meant for a module that is not covered."
                if unlisted
                else "That is harmless in itself.",
                entries=dead,
            )


def unchecked_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    by_format: dict[str, list[str]] = defaultdict(list)
    for row in table.rows:
        if name := table.unchecked_format(row):
            by_format[name] += row.names
    covered = ", ".join(format.description for format in FORMATS)
    for name, modules in by_format.items():
        stored = about(modules, "is", "are", f"stored as {name}", ": not checked.")
        yield finding("not-checked", "info", modules, stored, f"The checks cover: {covered}.", stored=name)


def unknown_architecture(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    report, rows = table.report, table.rows
    formats = {table.intent.default.format, *(row.format for row in rows)}
    refused = any(not refusal.tensors for refusal in report.refusals)
    if report.knows_architecture or (refused and report.why_unknown) or not any(format.quantized for format in formats):
        return
    if report.why_unknown:
        opening = claim(f"What {table.release} builds was not checked", f": {report.why_unknown}.")
        yield finding("unknown-architecture", "warning", [], opening, architecture=table.checkpoint.architecture)
        return
    differing = [name for row in rows if is_cast(row.format, row.decision.scheme.format) for name in row.names]
    architecture = f"`{table.checkpoint.architecture}`" if table.checkpoint.architecture else "this architecture"
    yield finding(
        "unknown-architecture",
        "warning",
        [],
        claim(
            f"The built-in rules do not know {architecture}",
            f", so what {table.engine.title} builds from it was not checked.",
        ),
        f"{subject(differing, 'is', 'are')} not stored as the config declares, which is harmless only if the engine"
        " makes the same exception."
        if differing
        else "",
        f"Ask the real engine: `fp8-workbench engine install VERSION`, then `--engine {table.engine.name}`.",
        architecture=table.checkpoint.architecture,
    )
