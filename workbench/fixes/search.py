"""Picks fixes by trying each on the lazy checkpoint and asking the engine again."""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import group_of
from workbench.diagnosis.finding import Finding, worst_first
from workbench.diagnosis.headers import check_headers
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.engine import Engine
from workbench.errors import WorkbenchError
from workbench.fixes.actions import apply_fix
from workbench.fixes.plan import Fix
from workbench.fixes.suggestions import Case, candidates
from workbench.progress import Progress

MOST_FIXES = 24
# These let the engine reach modules that it never got to, whose own faults then show for the first time.
_UNCOVERING = (
    "strip-wrappers",
    "drop-repeated-prefix",
    "convert-experts",
    "rename-prefix",
    "set-model-config",
    "restore-config",
)


@dataclass(frozen=True)
class State:
    table: ModuleTable
    findings: list[Finding]  # from the headers

    @property
    def checkpoint(self) -> Checkpoint:
        return self.table.checkpoint

    def errors(self) -> set[tuple[str, str]]:
        return {(f.code, name) for f in self.findings if f.severity == "error" for name in f.modules or [""]}


@dataclass(frozen=True)
class Search:
    engine: Engine
    reference: Checkpoint | None
    progress: Progress

    def state(self, checkpoint: Checkpoint) -> State:
        table = ModuleTable.load(checkpoint, self.engine, self.progress)
        return State(table, check_headers(table))

    def working_fixes(self, state: State, found: Finding) -> Iterator[tuple[Fix, State]]:
        """The fixes after which the engine loads this finding's modules, and still loads all that it did."""
        tried = set()
        for fix in candidates(Case(state.table, found, self.reference is not None)):
            if fix.action in tried:
                continue
            try:
                edited = apply_fix(state.checkpoint, fix, self.engine, self.reference)
            except WorkbenchError:
                continue
            after = self.state(edited)
            if _clears(found, fix, state, after):
                tried.add(fix.action)
                yield fix, after

    def choose(self, checkpoint: Checkpoint, measured: list[Finding]) -> tuple[list[Fix], Checkpoint]:
        """The first working fix for each finding still standing. `measured` findings came from reading values."""
        state, fixes = self.state(checkpoint), []
        for found in worst_first(found for found in measured if found.severity != "info"):
            if step := next(self.working_fixes(state, found), None):
                fixes.append(step[0])
                state = step[1]
        while len(fixes) < MOST_FIXES + len(measured):
            steps = (step for found in worst_first(state.findings) for step in self.working_fixes(state, found))
            if (step := next(steps, None)) is None:
                break
            fixes.append(step[0])
            state = step[1]
        return fixes, state.checkpoint


def _clears(found: Finding, fix: Fix, before: State, after: State) -> bool:
    same = [f for f in after.findings if (f.code, f.severity) == (found.code, found.severity)]
    if fields := found.details.get("fields"):
        same = [f for f in same if set(fields) & set(f.details.get("fields", ()))]
    if any(set(found.modules) & set(f.modules) or f.modules == found.modules for f in same):
        # A rewritten ignore list may remove only some errors; another fix may then clear the rest.
        return after.errors() < before.errors() and fix.action == "rewrite-ignore-list"
    new = after.errors() - before.errors()
    if fix.action in _UNCOVERING:
        touched = {group_of(name) for name in found.modules}
        if fix.action == "rename-prefix":
            touched = {group_of(name) for _, name in new if name.startswith(fix.options["new"])}
        return not any(
            code in ("engine-refuses", "tensor-not-loaded") and group_of(name) in touched for code, name in new
        )
    return not new
