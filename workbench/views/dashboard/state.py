"""The dashboard's state, and the jobs that change it. No widgets here; jobs run on the worker's thread."""

from __future__ import annotations

import secrets
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from workbench.checkpoint.catalog import Catalog, Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import free_disk
from workbench.checkpoint.sources import open_checkpoint
from workbench.diagnosis.finding import counted
from workbench.engines.server import Server
from workbench.errors import WorkbenchError
from workbench.fixes.plan import Fix
from workbench.jobs.command import COMMANDS, Command
from workbench.jobs.connect import connect
from workbench.options import Options
from workbench.paths import user_path
from workbench.progress import Progress, silent
from workbench.resources import DEMO_PROMPT
from workbench.result import Generation, JobResult, TradeOff, read_result
from workbench.views.dashboard.files import saved_plan
from workbench.views.dashboard.subject import Subject, by_rules, demo_subject
from workbench.views.dashboard.worker import TICK_SECONDS, abandonable
from workbench.views.privacy import with_strings
from workbench.views.result import Result, as_result

if TYPE_CHECKING:
    from workbench.jobs.loaded.inspecting import ModuleInspection
    from workbench.jobs.session import Revision, Session, Suggestion

_SPEAKERS = ("reference", "broken", "fixed")


@dataclass(frozen=True)
class Variable:
    """An argument that the Python on the page has under a name."""

    name: str

    def __repr__(self) -> str:
        return self.name


MODEL, REFERENCE = Variable("model"), Variable("reference")


@dataclass(frozen=True)
class Check:
    """The result of a tab's own job."""

    result: JobResult
    asked: object = None  # what its controls said
    code: str = ""  # the Python that gives it
    revision: Revision | None = None  # what it was run on
    applied: int = 0  # of a plan's points, where the first is the model as it is


@dataclass
class Stage:
    """What the page shows of one of the session's revisions. It is kept, so an undo has nothing to measure again."""

    result: JobResult
    measured: bool = False
    suggestions: list[Suggestion] | None = None
    answers: list[Generation] = field(default_factory=list)
    catalog: Catalog | None = None
    inspection: tuple[Key, ModuleInspection, bool] | None = None  # true if it is from before the fixes
    checks: dict[str, Check] = field(default_factory=dict)  # sync, matrix, deployment, diff, plan or trace
    plan_file: str = ""  # of the fixes so far
    out: str | None = None
    left_out: list[str] = field(default_factory=list)  # notes on the files that the export lacks


class DashboardState:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.changed = changed
        self.subject: Subject | None = None  # None for a saved result
        self.session: Session | None = None  # None until the weights are at hand
        self.stage: Stage | None = None  # the one shown
        self._stages: WeakKeyDictionary[Revision, Stage] = WeakKeyDictionary()
        self.question: tuple[str, int] | None = None  # the last prompt, and its most tokens
        self._headers: Checkpoint | None = None
        self._server: Server | None = None
        self._changing = threading.Lock()

    @contextmanager
    def alone(self, progress: Progress) -> Iterator[None]:
        """Held while the model is changed or renamed, and by a job that reads it from the second thread."""
        while not self._changing.acquire(timeout=TICK_SECONDS):
            progress("Waiting for other work on the model", 0, 0)
        try:
            yield
        finally:
            self._changing.release()

    @property
    def measures(self) -> bool:
        """Whether the weights were measured at any revision. Fixes are then proven only by measuring again."""
        revisions = self.session.revisions if self.session else []
        return any(stage and stage.measured for stage in (self.stage, *map(self._stages.get, revisions)))

    @property
    def result(self) -> Result | None:
        """All that is known of the model as it now stands."""
        stage = self.stage
        if stage is None or self.subject is None:
            return as_result(stage.result) if stage else None
        result = replace(
            stage.result, generations=stage.answers, out=stage.out, notes=[*stage.result.notes, *stage.left_out]
        )
        if result.fixes and self.session:
            # Only a plan names the very fixes that were ticked; `fix` alone makes its own choice.
            line, session = self._fix_line(dry_run=True), self.session
            if session.recording:
                given = {"model": self._as_written(), "reference": session.recording.name}
                line = self._writing() + COMMANDS["compare"].line(session.options, **given)
            result = replace(result, command="fix", reproduce=line)
        return as_result(self._reproducible(result))

    def _fix_line(self, **more: object) -> str:
        session, plan = self.need_session(), self._need_stage().plan_file
        return COMMANDS["fix"].line(
            session.options, model=session.original, reference=session.reference, plan=plan, **more
        )

    def _writing(self) -> str:
        """What goes before a command that names the fixed model, until that has been exported."""
        return "" if self._need_stage().out else f"{self._fix_line(out=self.need_session().checkpoint.name)} && "

    def _as_written(self) -> Checkpoint:
        checkpoint, out = self.need_session().checkpoint, self._need_stage().out
        return replace(checkpoint, name=out) if out else checkpoint

    def _reproducible(self, result: JobResult) -> JobResult:
        """The demo's checkpoints are shown under short names, which no command knows."""
        if not (subject := self.subject) or not subject.demo:
            return result
        paths = {"demo-fp8": subject.model, "demo-bf16": subject.reference, "demo-trainer": subject.trainer}
        words = (shlex.quote(path) if (path := paths.get(word)) else word for word in result.reproduce.split(" "))
        return replace(result, reproduce=" ".join(words))

    def show_saved(self, result: JobResult) -> None:
        self.reset()
        held: dict[str, object] = {
            "sync": result.sync,
            "matrix": result.matrix,
            "plan": result.trade_offs,
            "trace": result.traced,
        }
        held["mismatch"] = result.mismatch
        checks = {name: Check(result) for name in held if held[name]}
        checks |= {} if result.identical is None else {"diff": Check(result)}
        self.stage = Stage(result, True, answers=result.generations, checks=checks)

    def open_demo(self, options: Options, progress: Progress) -> None:
        self.open(abandonable("Breaking the demo model", partial(demo_subject, options), progress), progress)

    def open(self, subject: Subject, progress: Progress) -> None:
        """Headers and the built-in rules first, which take a moment; then all that is slower."""
        if subject.is_saved_result:
            return self.show_saved(read_result(subject.model))
        self.reset(subject)
        self.question = (DEMO_PROMPT, 16) if subject.demo else None
        headers = abandonable("Reading headers", partial(open_checkpoint, subject.model, values=False), progress)
        self._headers = replace(headers, name="demo-fp8") if subject.demo else headers
        if subject.server:
            asking = partial(connect, subject.server, headers.name, subject.options)
            self._server, options = abandonable("Asking the server", asking, progress)
            self.subject = subject = replace(subject, options=options)
        first = by_rules(subject.options) or subject.options
        self._show(COMMANDS["audit"].run(first, progress, model=self._headers))
        if not subject.is_on_hub or subject.reference or subject.server:
            return self.finish(progress)
        # Hundreds of gigabytes are not fetched for someone who gave only a name.
        if subject.options.engine_choices != first.engine_choices:
            self._show(COMMANDS["audit"].run(subject.options, progress, model=self._headers))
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
            # A server has the checkpoint as it was opened, so it is not held against fixes.
            result = self.session.compare(progress, None if self.session.applied else self._server)
            self._show(self._named(result, stage.out))
            stage.measured = True
            self._find_suggestions(progress)
        if self.question and not stage.answers:
            self.ask(*self.question, progress)

    def apply(self, fixes: list[Fix], progress: Progress, plan: Check | None = None) -> None:
        """The `plan` that they come from stays on the page, so that another of its points can be tried."""
        with self.alone(progress):
            self._add_stage(fixes, progress, plan)
        self.changed()
        if self.measures:
            self.finish(progress)
        else:
            self._find_suggestions(progress)

    def _add_stage(self, fixes: list[Fix], progress: Progress, plan: Check | None) -> None:
        session = self.need_session()
        session.apply(fixes, progress)
        try:
            if session.applied:  # launch lines name it, and must not start the original or an earlier export
                session.revisions[-1].checkpoint = replace(session.checkpoint, name=f"unsaved-{secrets.token_hex(4)}")
            plan_file = saved_plan([applied.fix for applied in session.applied])
            stage = Stage(self._named(session.audit(progress=progress)), plan_file=plan_file)
            stage.checks = {"plan": plan} if plan else {}
            self.stage = self._stages[session.revisions[-1]] = stage
        except BaseException:
            session.undo()
            raise

    def undo(self, progress: Progress) -> None:
        session = self.need_session()
        with self.alone(progress):
            session.undo()
            self.stage = self._stages[session.revisions[-1]]
        self.changed()
        if self.question and session.applied and not self.stage.answers:
            self.ask(*self.question, progress)

    def ask(self, prompt: str, max_tokens: int, progress: Progress) -> None:
        session, stage = self.need_session(), self._need_stage()
        original = self._stages[session.revisions[0]]
        known = {made.label: made for made in original.answers if self.question == (prompt, max_tokens)}
        if self.question != (prompt, max_tokens):
            for earlier in self._stages.values():
                earlier.answers = []
        self.question, stage.answers = (prompt, max_tokens), []
        for which in _SPEAKERS[: 2 if stage is original else 3]:
            made = known.get(which) or session.generate(prompt, which, max_tokens, progress=progress)
            if which == "reference" and session.reference is None:
                made = replace(made, notes=["No reference was given: these are the model's own weights, dequantized."])
            stage.answers = [*stage.answers, made]
            if which not in known:  # these are the original's answers too, for after an undo
                original.answers = stage.answers[:2]
            self.changed()

    def inspect(self, key: Key, progress: Progress, run_earlier: bool = False, before: bool = False) -> None:
        session, stage = self.need_session(), self._need_stage()
        stage.inspection = key, session.inspect(*key[:3], progress, run_earlier, before), before

    def stage_of(self, before: bool) -> Stage | None:
        """The one shown, or the one from before any fix."""
        return self._stages[self.session.revisions[0]] if before and self.session else self.stage

    def run(self, command: Command, options: Options, progress: Progress, **given: Any) -> JobResult:
        """`MODEL` among the arguments is the model as it stands."""
        session = self.session
        known = {MODEL: self._as_written() if session else self._headers, REFERENCE: session and session.reference}
        names = given.keys() & command.checkpoints
        others = {name: self._open_other(given[name], progress) for name in names if not known.get(given[name])}
        given |= {name: others.get(name) or known[given[name]] for name in names}
        writing = self._writing() if session and session.applied else ""  # first: another model may be opened meanwhile
        try:
            result: JobResult = command.run(options, progress, **given)
        finally:
            free_disk(*others.values())
        if session and session.applied:
            result = replace(
                result,
                model=f"{session.original.name} with {counted(len(session.applied), 'fix', 'fixes')} in memory",
                fixes=[*session.applied, *result.fixes],
                reproduce=writing + result.reproduce,
            )
        return self._reproducible(result)

    def _open_other(self, source: str, progress: Progress) -> Checkpoint:
        """A trainer's checkpoint, or an older one."""
        opened, subject = abandonable(f"Opening {source}", partial(open_checkpoint, source), progress), self.subject
        names = {subject.trainer: "demo-trainer", subject.reference: "demo-bf16"} if subject and subject.demo else {}
        return replace(opened, name=names.get(source, opened.name))

    def apply_plan(self, chosen: TradeOff, progress: Progress) -> None:
        """In place of any point that was applied before."""
        from workbench.jobs.plan import engines_of, keeping_in_bf16

        session, check = self.need_session(), self._need_stage().checks.get("plan")
        if check is None or chosen not in (points := [*check.result.trade_offs, *check.result.alternatives]):
            raise WorkbenchError("The model or the plan has changed since that click, so the point was not applied.")
        if chosen.added_bytes and not chosen.modules:
            raise WorkbenchError(f"That point is another checkpoint. Write it with `quantize`: {chosen.label}.")
        if points.index(chosen) == check.applied:
            return
        while session.revisions[-1] is not check.revision and len(session.revisions) > 1:
            self.undo(progress)
        if chosen.modules:
            fix = keeping_in_bf16(session.checkpoint, chosen.modules, engines_of(check.result))
            self.apply([fix], progress, replace(check, applied=points.index(chosen)))

    def export(self, folder: str, progress: Progress) -> None:
        """From then on, every line names the folder."""
        session, stage = self.need_session(), self._need_stage()
        writing = self._reproducible(replace(stage.result, reproduce=self._writing())).reproduce
        left_out = session.export(out := user_path(folder), progress)
        with self.alone(silent):  # it is written, so this is not cancelled
            stage.out, stage.left_out = str(out), left_out
            stage.result = self._named(stage.result, stage.out)
            for name, check in list(stage.checks.items()):
                result = replace(check.result, reproduce=check.result.reproduce.removeprefix(writing))
                stage.checks[name] = replace(check, result=self._named(result, stage.out))

    def _named(self, result: JobResult, out: str | None = None) -> JobResult:
        """With the model under its own name, and launch lines that start its export."""
        session = self.need_session()
        unsaved = session.checkpoint.name
        result = replace(result, model=result.model.replace(unsaved, session.original.name))
        if out:
            result = with_strings(result, lambda text: text.replace(unsaved, shlex.quote(out)))
        return result

    def reset(self, subject: Subject | None = None) -> None:
        if self.session:
            free_disk(self.session.original, self.session.reference)
        self.subject, self.session, self.stage, self.question, self._server = subject, None, None, None, None
        self.changed()

    def _show(self, result: JobResult) -> None:
        if self.stage is None:
            self.stage = Stage(result)
        elif result.findings != self.stage.result.findings:
            self.stage.suggestions = None
        self.stage.result = result
        self.changed()

    def _find_suggestions(self, progress: Progress) -> None:
        stage = self._need_stage()
        if stage.suggestions is None:
            progress("Trying fixes", 0, 0)
            troubled = any(found.severity != "info" for found in stage.result.findings)
            stage.suggestions = self.need_session().suggestions(progress) if troubled else []
            self.changed()
        if stage.catalog is None:
            stage.catalog = Catalog(self.need_session().checkpoint)
            self.changed()

    def _open_session(self) -> Session:
        from workbench.jobs.session import Session  # it loads torch, which the first audit does not wait for

        subject, headers = self.subject, self._headers
        assert subject and headers
        model = open_checkpoint(subject.model, commit=headers.commit) if subject.is_on_hub else headers
        session = Session(model, subject.reference or None, subject.options)
        if subject.demo and session.reference:
            session.reference = replace(session.reference, name="demo-bf16")
        return session

    def need_session(self) -> Session:
        if self.session is None:
            raise WorkbenchError("That needs the model's weights, which are not open.")
        return self.session

    def _need_stage(self) -> Stage:
        assert self.stage is not None  # every job but opening starts from a page that shows one
        return self.stage
