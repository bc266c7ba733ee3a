"""Modules that the engine builds in another precision than they are stored in."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from workbench.diagnosis.finding import Finding, about, finding, it_or_them
from workbench.diagnosis.ignore_entries import as_written, dead_entries, misspelt_entry, near_miss
from workbench.diagnosis.module_table import ModuleTable, Row
from workbench.engines.load_report import OBSERVED
from workbench.engines.reasons import IGNORED, NOT_KNOWN, UNCONSULTED
from workbench.formats import format_of
from workbench.formats.format import Format

_NO_SCALES = "The weights are cast with no scaling and their scales never load, so expect garbage such as `!!!!`."
_NO_ROOM = "It expects packed weights and their scales there, so it refuses these or leaves that memory unset."
_OLD_SCALES = (
    "Scales are stored too. The weights are cast with no scaling and then multiplied by those scales, which is wrong "
    "unless they are {built} values saved in a wider dtype."
)
# For each cause: why, and the fix.
_WORDS = {
    "unlisted": ("No entry of the ignore list covers {them}.", "list {them} (config only)."),
    "unmatched-entry": (
        "`{key}` has a short name, pattern or spelling for {them} that {release} does not match: `{entry}`.",
        "list {them} by the exact names that it reads (config only).",
    ),
    "misspelt-entry": (
        "No entry of `{key}` covers {them}, and `{entry}`, which matches nothing, looks like a misspelling.",
        "list {them} by the exact names (config only).",
    ),
    "shadowed-list": (
        "`{key}` lists {them}, but {engine} skips that because `{read}` is set.",
        "merge the two lists (config only).",
    ),
    "unread-list": (
        "`{key}` lists {them}, but {release} does not read that here.",
        "list {them} where it looks (config only).",
    ),
    "unconsulted-list": ("The ignore list is not consulted for {them}: {reason}.", "quantize {them}."),
    "not-known": ("Why is not known: the probe saw none of this release's matchers decide it.", ""),
    "no-config": ("The checkpoint has no quantization config.", "declare one (config only)."),
    "no-quant-method": ("This is because {reason}.", "add that key (config only)."),
    "overlisted": ("The ignore list catches too much, as with `{entry}`.", "narrow it (config only)."),
    "never-quantized": ("This is because {reason}.", "store {them} as BF16."),
}
# These are told from the config, so the matcher's answer is added.
_ABOUT_ENTRIES = ("unlisted", "unmatched-entry", "misspelt-entry", "overlisted")


class _Cause(NamedTuple):
    name: str  # a key of `_WORDS`
    key: str = ""  # the ignore list concerned
    reason: str = ""  # the same for all modules that share the cause: the rules' words, or a `Why`'s outcome

    def words(self, table: ModuleTable, first: Row, them: str, entry: str) -> tuple[str, str]:
        built = first.built
        facts = {"key": self.key, "reason": built.reason or "it does not quantize this module", "entry": entry}
        facts |= {"engine": table.engine.title, "release": table.release, "them": them}
        facts["read"] = table.report.unread_lists.get(self.key, "")
        why, fix = (text.format_map(facts) for text in _WORDS[self.name])
        if built.why and self.name in _ABOUT_ENTRIES and built.why.outcome != NOT_KNOWN:
            why += f" In {table.release}, {built.reason}."
        elif not built.why and built.basis != table.report.basis:
            why += f" That is predicted by the rules, since {table.release} refused to build {them}."
        return why, fix


def _matcher_facts(row: Row) -> dict[str, Any]:
    """Of a finding's first module, where the engine's own matchers were watched."""
    if (why := row.built.why) is None:
        return {}
    asked = {"function": why.matcher, "asked_as": why.asked_as, "entries": len(why.entries), "entry": why.entry}
    return {"matcher": {"outcome": why.outcome, **asked, "method": why.method}}


def mixed_fused_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    refused = table.refused_modules
    held: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows:
        if row.built.served and not table.unchecked_format(row):
            held[row.built.prefix or row.place.group].append(row)
    odd: dict[str, list[str]] = defaultdict(list)
    for rows in held.values():
        if len({row.place.group for row in rows}) > 1:
            continue  # a fusion of the engine's own, which converts its parts as it loads them
        unintended = [row for row in rows if row.decision.scheme.format is not row.format]
        if len({row.format for row in rows}) > 1:
            if not refused and all(row.built.format is row.format and row.built.basis == OBSERVED for row in rows):
                continue  # seen to be built apart
            sizes = Counter(row.format for row in rows for _ in row.modules)
            rare = min(sizes, key=lambda format: (sizes[format], format.quantized))
            at_fault = unintended or [row for row in rows if row.format is rare]
            odd["stored"] += [name for row in at_fault for name in row.names]
        elif 0 < len(unintended) < len(rows) and any(row.first.name in refused for row in rows):
            odd["listed"] += [name for row in unintended for name in row.names]
        else:
            continue
        blamed.update(name for row in rows for name in row.names)

    for how, names in odd.items():
        differs = "stored in a different precision" if how == "stored" else "treated differently by the ignore list"
        fault = about(names, "is", "are", f"{differs} from the other parts of the same fused module")
        if table.report.knows_architecture:
            why, fix = f"{table.release} holds all its parts in one precision.", "make each such group uniform."
            yield finding("mixed-fused-module", "error", names, fault, why, fix=fix, cause=how)
        else:
            why = "An engine that fuses them holds them in one precision."
            yield finding("mixed-fused-module", "warning", names, fault, why, table.may_be_convention, cause=how)


def unquantized_in_quantized_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    by_cause: dict[tuple[_Cause, str, bool], list[tuple[Row, str]]] = defaultdict(list)
    rows = [row for row in table.rows if row.format.plain and row.built.format.quantized]
    dead = {names.key: dead_entries(table, names) for names in table.intent.ignore_lists if rows}
    for row in rows:
        if not blamed.issuperset(row.names):
            cause, entry = _why_not_ignored(table, row, dead)
            by_cause[cause, table.built_name(row), row.first.scale is not None].append((row, entry))
    for (cause, built, scaled), found in by_cause.items():
        names = [name for row, _ in found for name in row.names if name not in blamed]
        (first, entry), them = found[0], it_or_them(names)
        why, fix = cause.words(table, first, them, entry)
        format, scheme = first.built.format, table.intent.quantized_scheme(first.first)
        packed = scheme.storage if scheme.format is format else not format.dtypes
        yield finding(
            "unquantized-in-fp8-module",
            "error",
            names,
            about(names, "is", "are", f"stored as {first.dtype}, but {table.release} builds {them} as {built}"),
            why,
            _NO_ROOM if packed else _OLD_SCALES.format(built=built) if scaled else _NO_SCALES,
            fix=f"quantize {them}, or drop the scales and list {them}." if scaled else fix,
            stored=first.dtype,
            built=built,
            cause=cause.name,
            ignore_entry=entry,
            **_matcher_facts(first),
        )
    yield from _unquantized_mtp_modules(table)


def _unquantized_mtp_modules(table: ModuleTable) -> Iterator[Finding]:
    by_format: dict[Format, list[str]] = defaultdict(list)
    for name, built in table.report.mtp_modules.items():
        if built.format.quantized and format_of(table.checkpoint.modules[name]).plain:
            by_format[built.format].append(name)
    for format, names in by_format.items():
        them = it_or_them(names)
        yield finding(
            "unquantized-in-fp8-module",
            "warning",
            names,
            about(names, "is", "are", f"stored unquantized in a draft layer, and no ignore entry covers {them}"),
            f"The main model does not load draft layers, but with speculative decoding {table.release} is predicted to",
            f"build {them} as {format.name}.",
            fix=f"list {them} (config only).",
            built=format.name,
            cause="unlisted",
        )


def _why_not_ignored(table: ModuleTable, row: Row, dead: dict[str, list[str]]) -> tuple[_Cause, str]:
    """With the ignore entry that was meant to cover the row, if there is one."""
    unread, lists = table.report.unread_lists, table.intent.ignore_lists
    outcome = row.built.why.outcome if row.built.why else ""
    listed = {names.key: entry for names in lists if (entry := names.match(row.first))}
    listed = listed or {names.key: entry for names in lists if (entry := near_miss(names.entries, row))}
    if outcome == UNCONSULTED:
        return _Cause("unconsulted-list"), next(iter(listed.values()), "")
    if not listed:
        misspelt = ((key, entry) for key, entries in dead.items() if (entry := misspelt_entry(entries, row)))
        key, entry = next(misspelt, ("", ""))
        return _Cause("misspelt-entry" if entry else "unlisted", key), entry
    key = min(listed, key=lambda key: (key in unread, key != table.report.ignore_key))
    if key in unread:
        return _Cause("shadowed-list" if unread[key] else "unread-list", key), listed[key]
    return _Cause("not-known" if outcome == NOT_KNOWN else "unmatched-entry", key), listed[key]


def quantized_in_unquantized_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    by_cause: dict[tuple[_Cause, str], list[tuple[Row, str]]] = defaultdict(list)
    for row in table.rows:
        quantized = row.format.quantized or row.first.packing or format_of(row.first).quantized
        if quantized and row.built.format.plain and not blamed.issuperset(row.names):
            cause, entry = _why_not_quantized(table, row)
            by_cause[cause, table.unchecked_format(row) or table.stored_name(row)].append((row, entry))
    for (cause, stored), found in by_cause.items():
        names = [name for row, _ in found for name in row.names if name not in blamed]
        (first, entry), them = found[0], it_or_them(names)
        (why, fix), built = cause.words(table, first, them, entry), first.built.format.name
        yield finding(
            "fp8-in-unquantized-module",
            "error",
            names,
            about(names, "is", "are", f"stored as {stored}, but {table.release} builds {them} as {built}"),
            why,
            f"The scales have nowhere to go: it refuses them, or uses the raw {stored} values,",
            "hundreds of times too large.",
            fix=fix,
            stored=stored,
            built=built,
            cause=cause.name,
            ignore_entry=entry,
            **_matcher_facts(first),
        )


def _why_not_quantized(table: ModuleTable, row: Row) -> tuple[_Cause, str]:
    if table.intent.dialect == "none":
        return _Cause("no-config"), ""
    if table.report.lacks_quant_method:
        return _Cause("no-quant-method", reason=row.built.reason), ""
    group = table.checkpoint.groups[row.place.group]
    entries = (names.match(module) for names in table.intent.ignore_lists for module in group)
    meant, why = next(filter(None, entries), ""), row.built.why
    if why is None:
        # An engine may match what the producer did not.
        entry = "" if row.built.basis == OBSERVED else meant or row.built.ignore_entry
        return _Cause("overlisted") if entry else _Cause("never-quantized", reason=row.built.reason), entry
    if why.outcome == IGNORED and (entry := as_written(table, why.entry) or meant):
        return _Cause("overlisted"), entry
    if why.outcome == NOT_KNOWN:
        return _Cause("not-known"), meant
    return _Cause("never-quantized", reason=why.outcome), ""
