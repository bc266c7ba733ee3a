"""Files that we can read past and the engine cannot."""

from collections import defaultdict
from collections.abc import Iterator

from workbench.checkpoint.model import FileDefect
from workbench.diagnosis.coverage import LOADING, Check, not_run
from workbench.diagnosis.finding import Finding, claim, counted, finding
from workbench.diagnosis.module_table import ModuleTable

_FIXES = {
    "stale-index": "write a true index, or delete this one.",
    "stray-weights": "move it out of the folder, or write an index.",
    "shard-layout": "download it again, or write it anew.",
    "encoding": "save it as UTF-8 with no byte-order mark.",
}


def unloadable_files(table: ModuleTable, blamed: set[str]) -> Iterator[Finding]:
    by_kind: dict[str, list[FileDefect]] = defaultdict(list)
    for defect in table.checkpoint.defects:
        if defect.kind in table.engine.file_failures:
            by_kind[defect.kind].append(defect)
    for kind, (first, *others) in by_kind.items():
        yield finding(
            "unloadable-file",
            "error",
            [],
            claim(f"{table.release} is predicted to fail on `{first.file}`", f": {first.detail},"),
            f"and {table.engine.file_failures[kind]}.",
            f"The same goes for {counted(len(others), 'more file')}." if others else "",
            fix=_FIXES[kind],
            fault=kind,
            files=[defect.file for defect in (first, *others)],
        )


def unread_files(table: ModuleTable) -> Iterator[Check]:
    for defect in table.checkpoint.defects:
        if defect.kind == "other-format":
            why = f"{table.engine.title} loads it by default, not the shards that were checked, and {defect.detail}"
            yield not_run(LOADING, why, f"the weights in `{defect.file}`")
