"""The tabs that each run a job of their own on the model as it stands."""

from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets

from workbench.engines import ENGINES
from workbench.errors import WorkbenchError
from workbench.jobs.command import COMMANDS
from workbench.options import Options
from workbench.paths import located
from workbench.progress import Progress
from workbench.result import JobResult, TradeOff
from workbench.views.dashboard.snippets import script
from workbench.views.dashboard.state import MODEL, REFERENCE, Check, DashboardState
from workbench.views.dashboard.subject import Subject
from workbench.views.dashboard.widgets import (
    Outcome,
    Pane,
    Panel,
    Picked,
    button,
    labelled,
    row,
    set_visible,
    whole_number,
)
from workbench.views.dashboard.worker import Worker
from workbench.views.lab import as_on_the_command_line
from workbench.weight_sync.senders import SENDERS

_CELL, _APPLYING = "deployment", "Applying the plan"


class CheckPanel(Panel):
    name: str  # of its command, and of the macro that draws the result
    title: str
    question: str
    action: str
    needs_weights = True

    def __init__(self, state: DashboardState, worker: Worker, *controls: Any) -> None:
        super().__init__(state, worker)
        self.check, self._fields = button(self.action, self._check, primary=True), controls
        self._controls = ipywidgets.VBox([Pane("heading", self.title, self.question), row(*controls, self.check)])
        self._pane, self._detail = Pane(on_pick=self.pick), Pane()
        self._outcome = Outcome(self.action, self._pane, self._detail, self._python)
        self.widget = ipywidgets.VBox([self._controls, self._outcome.widget])
        self.watch(*controls, on_enter=self._check)

    def arguments(self, subject: Subject) -> dict[str, object]:
        """The command's own."""
        return {"model": MODEL}

    def options(self, subject: Subject) -> Options:
        return subject.options

    def pick(self, picked: Picked) -> None:
        """Hears clicks on the result."""

    @property
    def _typed(self) -> list[str]:
        return [field.value.strip() for field in self._fields]

    def _check(self) -> None:
        self.worker.start(self.title, partial(self._run, self._typed))

    def _run(self, asked: object, progress: Progress) -> None:
        if (subject := self.state.subject) and (stage := self.state.stage):
            stage.checks.pop(self.name, None)  # first, so that no result outlives a failure
            self.state.changed()
            given = self.arguments(subject)
            stage.checks[self.name] = self.checked(self.name, self.options(subject), progress, asked, **given)

    def checked(self, name: str, options: Options, progress: Progress, asked: object, **given: object) -> Check:
        state, command = self.state, COMMANDS[name]
        result = state.run(command, options, progress, **given)
        code = script(state, f"result = {command.python(options, **self.in_python(name, result, given))}", "result")
        return Check(result, asked, code, state.session.revisions[-1] if state.session else None)

    def in_python(self, name: str, result: JobResult, given: dict[str, object]) -> dict[str, object]:
        """The arguments as the page may show them."""
        flags = COMMANDS[name].flags
        return {key: flags[key].without_secrets(one) if isinstance(one, str) else one for key, one in given.items()}

    def about(self, check: Check) -> tuple[object, ...]:
        """What its macro takes beside the result."""
        return ()

    def refresh(self) -> None:
        stage = self.state.stage
        live = bool(self.state.session if self.needs_weights else self.state.subject)
        check = stage.checks.get(self.name) if stage else None
        set_visible(self._controls, live)
        self.check.disabled = self.worker.busy
        if check:
            self._pane.show(self.name, check.result, live, *self.about(check))
        else:
            self._pane.show(*(() if live else ("empty", self.why_no_weights)))
        self._outcome.mark(check and live and check.asked != self._typed)
        self.show_python(check.code if check else "")


class Deployments(CheckPanel):
    """Every card and parallel size, where a cell opens its findings."""

    name, title, action = "matrix", "Every GPU and size", "Try them all"
    question = "Where does it start, and on which kernels? This reads only headers."
    needs_weights = False

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        """Its jobs have a thread of their own, since measuring the weights may take hours."""
        worker.beside = Worker(state.changed, state.changed)
        super().__init__(state, worker.beside)
        self._news, self.cancel = Pane(), button("Stop", self.worker.cancel)
        self._controls.children += (row(self._news, self.cancel).add_class("fp8-progress"),)

    def _run(self, asked: object, progress: Progress) -> None:
        with self.state.alone(progress):
            super()._run(asked, progress)

    def about(self, check: Check) -> tuple[object, ...]:
        return (bool(check.result.fixes and self.state.stage and not self.state.stage.out),)

    def arguments(self, subject: Subject) -> dict[str, object]:
        if self.state.stage:
            self.state.stage.checks.pop(_CELL, None)
        return super().arguments(subject)

    def _audit(self, number: int, progress: Progress) -> None:
        with self.state.alone(progress):
            stage, subject = self.state.stage, self.state.subject
            if stage is None or subject is None or self.name not in stage.checks:
                return
            cell, own = stage.checks[self.name].result.matrix[number], stage.checks[self.name].result.engine
            is_own = own and (cell.engine, cell.version) == (own.name, own.version)
            engine = subject.options.engine_choices[0] if is_own else ENGINES[cell.engine].package.choice(cell.version)
            launch = cell.launch if ENGINES[cell.engine].is_parallel else None
            stage.checks.pop(_CELL, None)
            self.state.changed()
            options = Options(engine=engine, gpu=cell.gpu, launch=launch)
            stage.checks[_CELL] = self.checked("audit", options, progress, None, model=MODEL)

    def pick(self, picked: Picked) -> None:
        if self.state.subject:
            self.worker.submit("Auditing that deployment", partial(self._audit, picked[_CELL]))

    def refresh(self) -> None:
        worker = self.worker
        if self.state.stage is None and worker.busy and not worker.cancelled:  # another model is being opened
            worker.cancel()
        super().refresh()
        if worker.busy:
            self._news.show("working", *(("Stopping", 0, 0) if worker.cancelled else worker.step))
        else:
            self._news.show(*(("failure", worker.failure.message, worker.failure.trace) if worker.failure else ()))
        set_visible(self.cancel, worker.busy)
        cell = self.state.stage and self.state.stage.checks.get(_CELL)
        self._detail.show(*((_CELL, cell.result, True) if cell else ()))
        if cell:
            self.show_python(cell.code)


class Diff(CheckPanel):
    """What changed since an older checkpoint."""

    name, title, action = "diff", "Diff", "Compare"
    question = "What changed since another checkpoint of this model?"

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        self.old = labelled(ipywidgets.Text, "Old checkpoint", wide=True, placeholder="Folder or hub id")
        super().__init__(state, worker, self.old)

    def arguments(self, subject: Subject) -> dict[str, object]:
        if not (source := as_on_the_command_line(self.old.value.strip())):
            raise WorkbenchError("Enter the old checkpoint: a folder or a hub id.")
        return {"old": source, "new": MODEL}


class Plan(CheckPanel):
    """Size against KL, where a point applies its plan."""

    name, title, action = "plan", "Precision plan", "Make a plan"
    question = "What is most worth keeping in BF16, for a given size?"

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        self.extra = labelled(ipywidgets.Text, "Extra size, such as 10% or 2GB", value="10%")
        self._clicked: TradeOff | None = None
        super().__init__(state, worker, self.extra)

    def arguments(self, subject: Subject) -> dict[str, object]:
        if self.state.need_session().reference is None:
            raise WorkbenchError("A plan needs the BF16 weights. Give them as the reference, under More options.")
        return {"model": MODEL, "reference": REFERENCE, "extra": self.extra.value.strip()}

    def pick(self, picked: Picked) -> None:
        """While other work runs, the last click waits for it."""
        if self.state.session and self.state.stage and (check := self.state.stage.checks.get(self.name)):
            self._clicked = [*check.result.trade_offs, *check.result.alternatives][picked["plan"]]
            self.worker.submit(_APPLYING, partial(self.state.apply_plan, self._clicked))

    def about(self, check: Check) -> tuple[object, ...]:
        return check.applied, self._clicked if self.worker.is_waiting(_APPLYING) else None


class Sync(CheckPanel):
    """The weight-sync check."""

    name, title, action = "sync", "Weight sync", "Check sync"
    question = "Does one update from an RL trainer arrive as the engine holds it?"

    def __init__(self, state: DashboardState, worker: Worker) -> None:
        self.trainer = labelled(ipywidgets.Text, "Trainer's BF16 checkpoint", wide=True)
        self.sender = labelled(ipywidgets.Dropdown, "Sender", options=list(SENDERS))
        self.trainer_fp8 = labelled(
            ipywidgets.Text, "Its own FP8 codes, if it trains in FP8", wide=True, placeholder="Optional"
        )
        super().__init__(state, worker, self.trainer, self.sender, self.trainer_fp8)
        self.mismatch = Mismatch(state, worker, self)
        self.widget = ipywidgets.VBox([self.widget, self.mismatch.widget])

    def trainer_of(self, subject: Subject) -> str:
        trainer = as_on_the_command_line(self.trainer.value.strip()) or subject.trainer or subject.reference
        if trainer is None:
            raise WorkbenchError("Enter the trainer's BF16 checkpoint: a folder or a hub id.")
        return trainer

    def arguments(self, subject: Subject) -> dict[str, object]:
        codes = as_on_the_command_line(self.trainer_fp8.value.strip())
        more = {"trainer_fp8": codes} if codes else {}
        return {"model": MODEL, "trainer": self.trainer_of(subject), "sender": self.sender.value, **more}

    def refresh(self) -> None:
        if subject := self.state.subject:
            default = "The demo's trainer, whose experts are fused" if subject.demo else "The reference"
            self.trainer.placeholder = default if subject.reference else "Folder or hub id"
        super().refresh()
        self.mismatch.refresh()
        # A saved result is of one of the two.
        is_saved_gap = not self.state.session and self.state.stage and "mismatch" in self.state.stage.checks
        set_visible(self.widget.children[0], not is_saved_gap)
        set_visible(self.mismatch.widget, is_saved_gap or self.state.session)


class Mismatch(CheckPanel):
    """Below the sync check, whose trainer it takes."""

    name, title, action = "mismatch", "Rollout against trainer", "Explain the gap"
    question = "Is the gap between their log-probabilities normal, and what is it made of? It takes the trainer above."

    def __init__(self, state: DashboardState, worker: Worker, sync: Sync) -> None:
        self._sync, defaults = sync, COMMANDS[self.name].parameters
        self.rollouts = labelled(ipywidgets.Text, "Rollouts", wide=True, placeholder="JSON Lines, or tensors")
        self.previous = labelled(ipywidgets.Text, "An earlier step, to try as stale", wide=True, placeholder="Optional")
        self.temperature = labelled(ipywidgets.Text, "Temperature", value=str(defaults["temperature"].default))
        self.tokens = labelled(ipywidgets.Text, "Tokens to run", value=str(defaults["tokens"].default))
        super().__init__(state, worker, self.rollouts, self.previous, self.temperature, self.tokens)
        self.watch(sync.trainer)

    @property
    def _typed(self) -> list[str]:
        return [field.value.strip() for field in (*self._fields, self._sync.trainer)]

    def arguments(self, subject: Subject) -> dict[str, object]:
        if not (rollouts := self.rollouts.value.strip()):
            raise WorkbenchError("Enter the file of rollouts.")
        given = {"model": MODEL, "trainer": self._sync.trainer_of(subject), "rollouts": located(rollouts)}
        if previous := as_on_the_command_line(self.previous.value.strip()):
            given["previous"] = previous
        try:
            return given | {"temperature": float(self.temperature.value)}
        except ValueError:
            raise WorkbenchError(f"Temperature must be a number, not {self.temperature.value!r}.") from None

    def options(self, subject: Subject) -> Options:
        return replace(subject.options, tokens=whole_number(self.tokens, 1))
