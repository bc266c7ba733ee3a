"""Picks fixes by trying each on the lazy checkpoint and asking the engines again."""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import group_of
from workbench.diagnosis.disagreements import merged
from workbench.diagnosis.finding import Finding, worst_first
from workbench.diagnosis.headers import check_headers
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines.engine import Engine
from workbench.errors import FetchFailed, WorkbenchError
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
    "rename-tensors",
    "set-model-config",
    "restore-config",
)


@dataclass(frozen=True)
class State:
    tables: list[ModuleTable]  # one for each engine
    by_engine: list[list[Finding]]  # from the headers

    @property
    def checkpoint(self) -> Checkpoint:
        return self.tables[0].checkpoint

    @property
    def findings(self) -> list[Finding]:
        return merged(self.tables, self.by_engine)

    def having(self, found: Finding) -> list[int]:
        """The positions of the engines that have it, where there are several."""
        return [at for at, table in enumerate(self.tables) if table.release in found.details.get("engines", ())]

    def errors(self) -> set[tuple[str, str, int]]:
        """Each as its code, a module, and the engine's position."""
        every = ((at, found) for at, own in enumerate(self.by_engine) for found in own if found.severity == "error")
        errors = {(found.code, name, at) for at, found in every for name in found.modules or [""]}
        for at, table in enumerate(self.tables):  # another finding may be telling of a refusal that has its own cause
            errors.update(("engine-refuses", name, at) for name in table.refused_modules)
        return errors


@dataclass(frozen=True)
class Search:
    engines: list[Engine]
    reference: Checkpoint | None
    progress: Progress

    def state(self, checkpoint: Checkpoint) -> State:
        tables = [ModuleTable.load(checkpoint, engine, self.progress) for engine in self.engines]
        return State(tables, list(map(check_headers, tables)))

    def working_fixes(self, state: State, found: Finding) -> Iterator[tuple[Fix, State]]:
        """The fixes after which every engine loads this finding's modules, and still loads all that it did."""
        return ((fix, after) for fix, after, works in self._tried(state, found) if works)

    def conflicts(self, state: State, found: Finding) -> Iterator[str]:
        """In words, each fix that clears the finding for one engine and gives another a new error."""
        for fix, after, works in self._tried(state, found):
            helped = any(_clears(found, fix, _alone(state, at), _alone(after, at)) for at in state.having(found))
            if helped and not works and (new := after.errors() - state.errors()):
                code, _, at = min(new)
                yield f'"{fix.title}" would give {state.tables[at].release} the error `{code}`'

    def _tried(self, state: State, found: Finding) -> Iterator[tuple[Fix, State, bool]]:
        tried = set()
        readers = [[table.engine.name, table.report.version] for table in state.tables]
        table = state.tables[min(state.having(found), default=0)]
        for fix in candidates(Case(table, found, self.reference is not None, readers)):
            if fix.action in tried:
                continue
            try:
                edited = apply_fix(state.checkpoint, fix, self.engines[0], self.reference)
            except FetchFailed:
                raise
            except WorkbenchError:
                continue
            after = self.state(edited)
            if works := _clears(found, fix, state, after):
                tried.add(fix.action)
            yield fix, after, works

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


def _alone(state: State, at: int) -> State:
    return State([state.tables[at]], [state.by_engine[at]])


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
            touched = {group_of(name) for _, name, _ in new if name.startswith(fix.options["new"])}
        return not any(
            code in ("engine-refuses", "tensor-not-loaded") and group_of(name) in touched for code, name, _ in new
        )
    return not new
