"""The dashboard's state, and the jobs that change it. No widgets here; jobs run on the worker's thread."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.sources import open_checkpoint
from workbench.errors import WorkbenchError
from workbench.fixes.plan import Fix
from workbench.jobs.audit import audit_checkpoint
from workbench.jobs.options import Options
from workbench.progress import Progress
from workbench.resources import DEMO_PROMPT
from workbench.result import Generation, JobResult, read_result
from workbench.views.dashboard.subject import Subject, demo_subject
from workbench.views.dashboard.worker import abandonable
from workbench.views.result import Result, as_result

if TYPE_CHECKING:
    from workbench.jobs.session import Revision, Session, Suggestion
    from workbench.numerics.inspection import Inspection

DEMO_TOKENS = 512


@dataclass
class Stage:
    """What the page shows of one of the session's revisions. It is kept, so an undo has nothing to measure again."""

    result: JobResult
    measured: bool = False
    suggestions: list[Suggestion] | None = None
    answers: list[Generation] = field(default_factory=list)
    inspection: tuple[Inspection, str] | None = None  # and which of an expert's projections it is
    sync: JobResult | None = None
    out: str | None = None


class DashboardState:
    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self.subject: Subject | None = None  # None for a saved result
        self.session: Session | None = None  # None until the weights are at hand
        self.stage: Stage | None = None  # the one shown
        self._stages: WeakKeyDictionary[Revision, Stage] = WeakKeyDictionary()
        self.question: tuple[str, int] | None = None  # the last prompt, and its most tokens
        self._headers: Checkpoint | None = None

    @property
    def result(self) -> Result | None:
        """All that is known of the model as it now stands."""
        stage = self.stage
        if stage is None or self.subject is None:
            return as_result(stage.result) if stage else None
        result = replace(stage.result, generations=stage.answers, out=stage.out)
        if self.subject.demo:
            result = replace(result, reproduce="fp8-workbench demo")
        elif result.fixes and self.session:
            # Only an exported plan names the very fixes that were ticked; `fix` alone makes its own choice.
            more = {"reference": self.session.reference, "plan": stage.out, "dry_run": True}
            result = replace(result, reproduce=self.session.options.command_line("fix", self.session.original, **more))
        return as_result(replace(result, command="fix") if result.fixes else result)

    def show_saved(self, result: JobResult) -> None:
        self._reset(None)
        self.stage = Stage(result, True, answers=result.generations, sync=result if result.sync else None)

    def open_demo(self, options: Options, progress: Progress) -> None:
        self.open(abandonable("Breaking the demo model", partial(demo_subject, options), progress), progress)

    def open(self, subject: Subject, progress: Progress) -> None:
        """Headers and the built-in rules first, which take a moment; then all that is slower."""
        if subject.is_saved_result:
            return self.show_saved(read_result(subject.model))
        self._reset(subject)
        self.question = (DEMO_PROMPT, 16) if subject.demo else None
        headers = abandonable("Reading headers", partial(open_checkpoint, subject.model, values=False), progress)
        self._headers = replace(headers, name="demo-fp8") if subject.demo else headers
        self._show(audit_checkpoint(self._headers, replace(subject.options, engine="rules"), False, progress))
        if not subject.is_on_hub or subject.reference:
            return self.finish(progress)
        # Hundreds of gigabytes are not fetched for someone who gave only a name.
        if subject.options.engine_choices != ["rules"]:
            self._show(audit_checkpoint(self._headers, subject.options, False, progress))
        return None

    def finish(self, progress: Progress) -> None:
        """Whatever is still to do for the model as it stands."""
        if self.session is None:
            self.session = abandonable("Opening the weights", self._open_session, progress)
            self._stages[self.session.revisions[0]] = self._need_stage()
        if self.session.result is None:
            self._show(self.session.audit(progress=progress))
        stage = self._need_stage()
        # Suggested before measuring too, so that a config can be fixed without waiting for a huge model.
        self._find_suggestions(progress)
        if not stage.measured:
            self._show(self.session.compare(progress))
            stage.measured = True
            self._find_suggestions(progress)
        if self.question and not stage.answers:
            self.ask(*self.question, progress)

    def apply(self, fixes: list[Fix], progress: Progress) -> None:
        session, before = self._need_session(), self._need_stage()
        session.apply(fixes)
        try:
            self.stage = self._stages[session.revisions[-1]] = Stage(session.audit(progress=progress))
        except BaseException:
            session.undo()
            raise
        self._changed()
        if before.measured:
            self.finish(progress)
        else:
            self._find_suggestions(progress)

    def undo(self, progress: Progress) -> None:
        session = self._need_session()
        session.undo()
        self.stage = self._stages[session.revisions[-1]]

    def ask(self, prompt: str, max_tokens: int, progress: Progress) -> None:
        session, stage = self._need_session(), self._need_stage()
        original = self._stages[session.revisions[0]]
        known = {made.label: made for made in original.answers if self.question == (prompt, max_tokens)}
        if self.question != (prompt, max_tokens):
            for earlier in self._stages.values():
                earlier.answers = []
        self.question, stage.answers = (prompt, max_tokens), []
        for which in ("reference", "broken", "fixed")[: 2 if stage is original else 3]:
            made = known.get(which) or session.generate(prompt, which, max_tokens, progress=progress)
            if which == "reference" and session.reference is None:
                made = replace(made, notes=["No reference was given: these are the model's own weights, dequantized."])
            stage.answers = [*stage.answers, made]
            self._changed()

    def inspect(self, layer: int, part: str, expert: int | None, progress: Progress) -> None:
        session = self._need_session()
        self._need_stage().inspection = None
        seen = session.inspect(layer, part, expert, progress)
        self._need_stage().inspection = seen, "" if expert is None else f"the {part} projection of expert {expert}"

    def sync(self, sender: str, trainer: str, progress: Progress) -> None:
        session = self._need_session()
        trained = abandonable("Opening the trainer's weights", partial(open_checkpoint, trainer), progress)
        if self.subject and self.subject.demo and trainer == self.subject.trainer:
            trained = replace(trained, name="demo-trainer")
        self._need_stage().sync = session.sync(sender, trained, progress)

    def export(self, folder: str, progress: Progress) -> None:
        self._need_stage().out = str(self._need_session().export(folder, progress))

    def _reset(self, subject: Subject | None) -> None:
        self.subject, self.session, self.stage, self.question = subject, None, None, None
        self._changed()

    def _show(self, result: JobResult) -> None:
        if self.stage is None:
            self.stage = Stage(result)
        elif result.findings != self.stage.result.findings:
            self.stage.suggestions = None
        self.stage.result = result
        self._changed()

    def _find_suggestions(self, progress: Progress) -> None:
        stage = self._need_stage()
        if stage.suggestions is None:
            progress("Trying fixes", 0, 0)
            troubled = any(found.severity != "info" for found in stage.result.findings)
            stage.suggestions = self._need_session().suggestions(progress) if troubled else []
            self._changed()

    def _open_session(self) -> Session:
        from workbench.jobs.session import Session  # loads torch, which the first audit does not wait for

        subject, headers = self.subject, self._headers
        assert subject and headers
        reference = None if subject.reference is None else open_checkpoint(subject.reference)
        if subject.demo and reference:
            reference = replace(reference, name="demo-bf16")
        return Session(subject.model if subject.is_on_hub else headers, reference, subject.options)

    def _need_session(self) -> Session:
        if self.session is None:
            raise WorkbenchError("That needs the model's weights, which are not open.")
        return self.session

    def _need_stage(self) -> Stage:
        assert self.stage is not None  # every job but opening starts from a page that shows one
        return self.stage
