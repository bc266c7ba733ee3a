"""Picks fixes by trying each on the lazy checkpoint and asking the engine again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import group_of
from workbench.diagnosis.finding import Finding, worst_first
from workbench.diagnosis.headers import check_headers
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.load_report import LoadReport
from workbench.errors import WorkbenchError
from workbench.fixes.actions import apply_fix
from workbench.fixes.plan import Fix
from workbench.fixes.suggestions import Case, candidates

MOST_FIXES = 24
# Renaming lets the engine reach modules that it never got to, whose own faults then show for the first time.
_UNCOVERING = ("strip-wrappers", "convert-experts")


@dataclass(frozen=True)
class State:
    checkpoint: Checkpoint
    report: LoadReport
    findings: list[Finding]  # from the headers

    def errors(self) -> set[tuple[str, str]]:
        return {(f.code, name) for f in self.findings if f.severity == "error" for name in f.modules or [""]}


@dataclass(frozen=True)
class Search:
    ask: Callable[[Checkpoint], LoadReport]
    reference: Checkpoint | None

    def state(self, checkpoint: Checkpoint) -> State:
        report = self.ask(checkpoint)
        return State(checkpoint, report, check_headers(ModuleTable(checkpoint, report)))

    def working_fixes(self, state: State, found: Finding) -> Iterator[tuple[Fix, State]]:
        """The fixes after which the engine no longer objects to this finding's modules, nor to any that it took."""
        offered = set()
        for fix in candidates(Case(state.checkpoint, state.report, found, self.reference is not None)):
            if fix.action in offered:
                continue
            try:
                edited = apply_fix(state.checkpoint, fix, self.reference)
            except WorkbenchError:
                continue
            after = self.state(edited)
            if _clears(found, fix, state, after):
                offered.add(fix.action)
                yield fix, after

    def choose(self, checkpoint: Checkpoint, measured: list[Finding]) -> tuple[list[Fix], Checkpoint]:
        """The first working fix for each finding still standing. `measured` findings came from reading values."""
        state, fixes = self.state(checkpoint), []
        for found in worst_first(measured):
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
    if any(set(found.modules) & set(f.modules) or f.modules == found.modules for f in same):
        # Half a cause mended is progress, if the rest can then be tried with another fix.
        return after.errors() < before.errors() and fix.action == "rewrite-ignore-list"
    new = after.errors() - before.errors()
    if fix.action in _UNCOVERING:
        touched = {group_of(name) for name in found.modules}
        return not any(
            code in ("engine-refuses", "tensor-not-loaded") and group_of(name) in touched for code, name in new
        )
    return not new
