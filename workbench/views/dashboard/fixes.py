"""Tick, apply, compare, undo and export."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ipywidgets

from workbench.diagnosis.finding import Finding
from workbench.jobs.command import COMMANDS
from workbench.paths import located
from workbench.progress import Progress
from workbench.resources import DEMO_PROMPT
from workbench.result import AppliedFix
from workbench.views.dashboard.files import unused_name
from workbench.views.dashboard.snippets import OPENED, diagnosing, script
from workbench.views.dashboard.state import MODEL, DashboardState, Stage
from workbench.views.dashboard.widgets import Outcome, Pane, Panel, button, labelled, row, set_visible, whole_number
from workbench.views.dashboard.worker import Worker
from workbench.views.words import printable

if TYPE_CHECKING:
    from workbench.jobs.session import Suggestion


@dataclass
class Choice:
    applied: AppliedFix
    findings: list[Finding]
    tick: Any

    def rivals(self, other: Choice) -> bool:
        return other is not self and any(found in other.findings for found in self.findings)


class Fixes(Panel):
    def __init__(self, state: DashboardState, worker: Worker) -> None:
        super().__init__(state, worker)
        self.choices: list[Choice] = []
        self._suggestions: list[Suggestion] | None = None
        self.apply = button("Apply and measure", self._apply, primary=True)
        self.undo = button("Undo", lambda: worker.start("Undoing", state.undo))
        self.prompt = labelled(ipywidgets.Text, "Prompt", wide=True, value=DEMO_PROMPT)
        self.length = labelled(ipywidgets.Text, "Most new tokens", value="16")
        self.ask = button("Ask", self._ask)
        self.folder = labelled(ipywidgets.Text, "New folder", wide=True, value=unused_name("fp8-fixed"))
        self.export = button("Export checkpoint", self._export)
        self._list = ipywidgets.VBox()
        self._hint, self._applied, self._outcome, self._answers, self._written = (Pane() for _ in range(5))
        self._answered = Outcome("Ask", self._answers)
        self._exported: Stage | None = None  # if the last export succeeded
        self._choosing = ipywidgets.VBox([self._list, row(self.apply, self.undo)])
        asking = Pane("heading", "Try a prompt", "Greedy decoding, as the engine would load each model.")
        self._asking = ipywidgets.VBox([asking, row(self.prompt, self.length, self.ask)])
        exporting = Pane("heading", "Export", "Your checkpoint is never changed.")
        self._exporting = ipywidgets.VBox([exporting, row(self.folder, self.export), self._written])
        above = self._hint, self._applied, self._choosing, self._asking, self._answered.widget
        self.widget = ipywidgets.VBox([*above, self._outcome, self._exporting, self._python])
        self.watch(self.prompt, self.length, on_enter=self._ask)
        self.watch(self.folder, on_enter=self._export)

    def _apply(self) -> None:
        fixes = [choice.applied.fix for choice in self.choices if choice.tick.value]
        self.worker.start("Applying the fixes", partial(self.state.apply, fixes))

    def _ask(self) -> None:
        def job(progress: Progress) -> None:
            self.state.ask(self.prompt.value, whole_number(self.length, 1), progress)

        self.worker.start("Generating", job)

    def _export(self) -> None:
        folder = self.folder.value.strip() or unused_name("fp8-fixed")

        def job(progress: Progress) -> None:
            self._exported = None
            self.state.export(located(folder), progress)
            self._exported = self.state.stage
            self.folder.value = unused_name(folder)

        self.worker.start("Writing the checkpoint", job)

    def _list_suggestions(self, suggestions: list[Suggestion]) -> None:
        """A fix that repairs several findings is listed once. The least invasive for each is ticked."""
        choices: dict[str, Choice] = {}
        for suggestion in suggestions:
            for applied in suggestion.fixes:
                key = repr(replace(applied.fix, code=""))
                if key not in choices:
                    tick = ipywidgets.Checkbox(description=printable(applied.fix.title.replace("`", "")), indent=False)
                    choices[key] = Choice(applied, [], tick)
                choices[key].findings.append(suggestion.finding)
        self.choices, boxes = list(choices.values()), []
        for choice in self.choices:
            choice.tick.value = not any(other.tick.value for other in self.choices if choice.rivals(other))
            choice.tick.observe(partial(self._ticked, choice), "value")
            diff = Pane("suggestion", choice.applied, list(dict.fromkeys(found.code for found in choice.findings)))
            boxes.append(ipywidgets.VBox([choice.tick, diff]).add_class("fp8-suggestion"))
        lacking = "" if self.state.subject and self.state.subject.reference else " A BF16 reference may allow one."
        for code in dict.fromkeys(suggestion.finding.code for suggestion in suggestions if not suggestion.fixes):
            boxes.append(Pane("note", f"There is no fix here for {code}.{lacking}"))
        old, self._list.children = self._list.children, boxes
        for box in old:
            for widget in (*getattr(box, "children", ()), box):
                widget.close()

    def _ticked(self, choice: Choice, _: object) -> None:
        for other in self.choices:
            if choice.tick.value and choice.rivals(other):
                other.tick.value = False
        self._enable()

    def _enable(self) -> None:
        self.apply.disabled = not (self.ready and any(choice.tick.value for choice in self.choices))
        session = self.state.session
        self.undo.disabled = not (self.ready and session and len(session.revisions) > 1)
        self.ask.disabled = self.export.disabled = not self.ready

    def refresh(self) -> None:
        stage, live = self.state.stage, self.state.session is not None
        if stage is None:
            return
        if stage.suggestions is not self._suggestions:
            self._suggestions = stage.suggestions
            self._list_suggestions(stage.suggestions or [])
        if not live:
            self._hint.show(*(() if stage.result.fixes else ("empty", self.why_no_weights)))
        elif stage.suggestions is None:
            self._hint.show("heading", "Fixes", "Each one is tried against the engine before it is offered.")
        elif stage.suggestions:
            self._hint.show("heading", "Fixes", "Tick what to apply. Nothing is written until you export.")
        elif not stage.measured:
            self._hint.show("heading", "Fixes", "The headers call for none, but the weights have not been measured.")
        elif not stage.result.ok:
            self._hint.show("heading", "Fixes", "None is known, but not everything could be checked.")
        else:
            self._hint.show("heading", "Fixes", "Nothing is left to fix." if stage.result.fixes else "None is needed.")
        self._enable()
        set_visible(self.apply, self.choices)
        set_visible(self.undo, self.choices or stage.result.fixes)
        set_visible(self._choosing, live)
        set_visible(self._asking, live)
        set_visible(self._exporting, live and stage.result.fixes)
        self.apply.description = "Apply and measure" if self.state.measures else "Apply"
        self._applied.show("applied", stage.result)
        self._outcome.show("outcome", stage.result)
        self._answers.show("generations", replace(stage.result, generations=stage.answers))
        exported = "exported", stage.result, stage.out, stage.measured, stage.left_out
        self._written.show(*(exported if self._exported is stage else ()))
        prompt, length = self.state.question or ("", 0)
        self._answered.mark(
            live and stage.answers and (prompt, str(length)) != (self.prompt.value, self.length.value.strip())
        )
        lines = [] if stage.plan_file else [diagnosing(self.state)]
        if self.state.subject and self.state.question:
            generating = partial(
                COMMANDS["generate"].python, self.state.subject.options, prompt=prompt, max_tokens=length
            )
            lines += [f"print({generating(model=one)})" for one in ((OPENED, MODEL) if stage.plan_file else (MODEL,))]
        self.show_python(script(self.state, *lines))
