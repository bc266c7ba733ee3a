"""Modules that the engine builds in another precision than they are stored in."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from workbench.checkpoint.modules import owner_of
from workbench.checkpoint.names import locate
from workbench.diagnosis.finding import MAY_BE_CUSTOM, Finding, finding, it_or_them, subject
from workbench.diagnosis.module_table import ModuleTable, Row
from workbench.engines.load_report import NO_QUANT_METHOD

_NO_SCALES = "The weights are cast with no scaling and their scales never load, so expect garbage such as `!!!!`."
_OLD_SCALES = (
    "Scales are stored too. The weights are cast with no scaling and then multiplied by those scales, which is wrong "
    "unless they are FP8 values saved in a wider dtype."
)


class _Cause(NamedTuple):
    why: str  # with `{them}` and `{entry}` to fill in
    fix: str


def mixed_fused_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    report = table.report
    held: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows:
        if row.built.kind != "absent" and not table.unchecked_format(row):
            held[row.built.prefix or row.place.group].append(row)
    refused = {owner_of(name) for refusal in report.refusals for name in refusal.tensors}
    odd: dict[str, list[str]] = defaultdict(list)
    for rows in held.values():
        if len({row.place.group for row in rows}) > 1:
            continue  # a fusion of the engine's own, which converts its parts as it loads them
        unintended = [row for row in rows if row.decision.scheme.kind != row.kind]
        if len({row.kind for row in rows}) > 1:
            if all(row.built.kind == row.kind for row in rows) and report.basis == "observed" and not refused:
                continue  # seen to be built apart
            sizes: Counter[str] = Counter(module.kind for row in rows for module in row.modules)
            rare = "fp8" if sizes["fp8"] < sizes["plain"] else "plain"
            at_fault = unintended or [row for row in rows if row.kind == rare]
            odd["stored"] += [name for row in at_fault for name in row.names]
        elif 0 < len(unintended) < len(rows) and any(row.first.name in refused for row in rows):
            odd["listed"] += [name for row in unintended for name in row.names]
        else:
            continue
        blamed.update(name for row in rows for name in row.names)

    for how, names in odd.items():
        differs = "stored in a different precision" if how == "stored" else "treated differently by the ignore list"
        yield finding(
            "mixed-fused-module",
            "error" if report.knows_architecture else "warning",
            names,
            f"{subject(names, 'is', 'are')} {differs} from the other parts of the same fused module.",
            f"{report.title} holds q/k/v, gate/up, and a layer's experts in one parameter each, with one precision.",
            "Fix: make each such group uniform." if report.knows_architecture else MAY_BE_CUSTOM,
        )


def unquantized_in_fp8_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    report = table.report
    by_cause: dict[tuple[_Cause, bool], list[tuple[Row, str]]] = defaultdict(list)
    for row in table.rows:
        if row.kind == "plain" and row.built.kind == "fp8" and not blamed.issuperset(row.names):
            cause, entry = _why_not_ignored(table, row)
            by_cause[cause, row.first.scale is not None].append((row, entry))
    for (cause, scaled), found in by_cause.items():
        names = [name for row, _ in found for name in row.names if name not in blamed]
        (first, entry), them = found[0], it_or_them(names)
        yield finding(
            "unquantized-in-fp8-module",
            "error",
            names,
            f"{subject(names, 'is', 'are')} stored as {first.dtype}, but {report.title} builds {them} as FP8.",
            cause.why.replace("{them}", them).replace("{entry}", f"`{entry}`"),
            _OLD_SCALES if scaled else _NO_SCALES,
            f"Fix: quantize {them}, or drop the scales and list {them}."
            if scaled
            else f"Fix: {cause.fix.replace('{them}', them)} (config only).",
        )

    modules = table.checkpoint.modules
    drafts = [
        name for name, built in report.mtp_modules.items() if built.kind == "fp8" and modules[name].kind == "plain"
    ]
    if drafts:
        them = it_or_them(drafts)
        yield finding(
            "unquantized-in-fp8-module",
            "warning",
            drafts,
            f"{subject(drafts, 'is', 'are')} stored unquantized in a draft layer, and no ignore entry covers {them}.",
            f"The main model does not load draft layers, but with speculative decoding {report.title} is predicted to",
            f"build {them} as FP8. Fix: list {them} (config only).",
        )


def _why_not_ignored(table: ModuleTable, row: Row) -> tuple[_Cause, str]:
    """With the ignore entry that was meant to cover the row, if there is one."""
    read, engine, lists = table.report.ignore_key, table.report.title, table.intent.ignore_lists
    listed = {names.key: entry for names in lists if (entry := names.match(row.first))}
    listed = listed or {names.key: entry for names in lists if (entry := _near_miss(names.entries, row))}
    if not listed:
        return _Cause("No entry of the ignore list covers {them}.", "list {them}"), ""
    key = read if read in listed else next(iter(listed))
    if key == read:
        why = f"`{key}` has a short name, pattern or spelling for {{them}} that {engine} does not match: {{entry}}."
        return _Cause(why, "list {them} by the exact names that it reads"), listed[key]
    if any(names.key == read for names in lists):
        return _Cause(
            f"`{key}` lists {{them}}, but vLLM skips that because `{read}` is set.", "merge the two lists"
        ), ""
    return _Cause(f"`{key}` lists {{them}}, but {engine} does not read that here.", "list {them} where it looks"), ""


def _near_miss(entries: tuple[str, ...], row: Row) -> str | None:
    """An entry with the wrong prefix, a `.weight` too many, or only the end of the name."""
    name, layer = row.first.name, row.place.layer
    tail = name if layer is None else f".{layer}.{row.place.part}"
    stems = ((entry, entry.removesuffix(".weight")) for entry in entries)
    towers = (pair for pair in stems if locate(pair[1], 0)[0].tower in ("text", row.place.tower))
    return next((entry for entry, stem in towers if stem.endswith(tail) or f".{name}".endswith(f".{stem}")), None)


def fp8_in_unquantized_modules(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    by_cause: dict[_Cause, list[str]] = defaultdict(list)
    entries: dict[_Cause, str] = {}
    for row in table.rows:
        if row.kind == "fp8" and row.built.kind == "plain" and not blamed.issuperset(row.names):
            cause, entry = _why_not_quantized(table, row)
            by_cause[cause] += (name for name in row.names if name not in blamed)
            entries.setdefault(cause, entry)
    for cause, names in by_cause.items():
        them = it_or_them(names)
        yield finding(
            "fp8-in-unquantized-module",
            "error",
            names,
            f"{subject(names, 'is', 'are')} stored as FP8, but {table.report.title} builds {them} as BF16.",
            cause.why.replace("{entry}", f"`{entries[cause]}`"),
            "The scales have nowhere to go: it refuses them, or uses the raw FP8 values, hundreds of times too large.",
            f"Fix: {cause.fix.replace('{them}', them)}.",
        )


def _why_not_quantized(table: ModuleTable, row: Row) -> tuple[_Cause, str]:
    if table.intent.dialect == "none":
        return _Cause("The checkpoint has no quantization config.", "declare one (config only)"), ""
    group, reason = table.checkpoint.groups[row.place.group], row.built.reason
    if reason == NO_QUANT_METHOD:
        return _Cause(f"This is because {reason}.", "add that key (config only)"), ""
    entries = (names.match(module) for names in table.intent.ignore_lists for module in group)
    # The engine matches more loosely than some producers do; its reason then quotes the entry.
    quoted = re.match(r"`(.+)` in `\w+` covers", reason)
    if entry := next(filter(None, entries), quoted and quoted[1]):
        return _Cause("The ignore list catches too much, as with {entry}.", "narrow it (config only)"), entry
    return _Cause(f"This is because {reason or 'it does not quantize this module'}.", "store {them} as BF16"), ""
