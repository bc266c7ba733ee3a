"""`trace --reproducer`: keeps the first wrong step, and writes it once the result has its finding."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.measure.trace.causes import WrongStep
from workbench.measure.trace.judging import NON_FINITE_CHECKPOINT
from workbench.reproducer.case import Case, case_of
from workbench.reproducer.folder import write_reproducer
from workbench.reproducer.inputs import Model
from workbench.result import JobResult
from workbench.runners.emulation.points import Point

Readme = Callable[[JobResult, Case], str]
_NOTHING = "No reproducer was written, since no step of the engine's was found to differ from the emulation."


@dataclass
class Reproducer:
    folder: Path | None  # None if none was asked for
    quote_prompts: bool
    readme: Readme
    _case: Case | None = None
    _notes: list[str] = field(default_factory=list)
    _excused: set[tuple[int | None, Point]] = field(default_factory=set)

    def start_again(self, excused: set[tuple[int | None, Point]]) -> None:
        """Those steps, by layer and point, are no findings after all."""
        self._case, self._notes, self._excused = None, [], excused

    def keep(self, model: Model, wrong: WrongStep) -> None:
        if (wrong.step.layer, wrong.step.point) in self._excused:
            return
        if self.folder and not (self._case or self._notes) and wrong.cause is not NON_FINITE_CHECKPOINT:
            self._case, self._notes = case_of(wrong, model, self.quote_prompts)

    def written(self, result: JobResult) -> JobResult:
        if self.folder is None or result.traced is None:
            return result
        if self._case is None:
            return replace(result, notes=[*result.notes, *(self._notes or [_NOTHING])])
        try:
            write_reproducer(self._case, self.readme(result, self._case), self.folder)
        except WorkbenchError as error:  # the finding may have taken an hour
            return replace(result, notes=[*result.notes, f"No reproducer was written: {error}"])
        traced = replace(result.traced, reproducer=str(self.folder))
        return replace(result, traced=traced, notes=[*result.notes, *self._notes])
