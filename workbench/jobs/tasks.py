"""`compare --tasks`: both models' accuracy on lm-eval's multiple-choice tasks."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import TYPE_CHECKING
from unittest.mock import patch

from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.accuracy import accuracy_drop, not_finite
from workbench.diagnosis.coverage import TASKS, Check, not_run, ran
from workbench.diagnosis.finding import counted
from workbench.errors import NotRunnable, WorkbenchError, summary
from workbench.inputs.requests import Answer
from workbench.intent.weights import Weights
from workbench.jobs.compare import Compared
from workbench.measure.accuracy import TaskAccuracy, flips, paired_interval
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult, with_checks
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.loglikelihood import Budget, budget_for, score_requests
from workbench.runners.emulation.meta_model import MetaModel, why_not_runnable
from workbench.runners.recording import Recording
from workbench.runners.runtime import Runtime
from workbench.thresholds import TASK_CONFIDENCE

if TYPE_CHECKING:
    from workbench.inputs.tasks.harness import Task, Tasks


@dataclass(frozen=True)
class TaskRun:
    tasks: Tasks | None  # None where none were asked for
    options: Options
    progress: Progress

    @staticmethod
    def prepare(
        model: Checkpoint, reference: Checkpoint | Recording | None, options: Options, progress: Progress
    ) -> TaskRun:
        """Fetches the data and builds the requests, so that what it can is refused before the comparison."""
        if options.tasks is None:
            return TaskRun(None, options, progress)
        if not isinstance(reference, Checkpoint):
            what = "give --reference" if reference is None else f"{reference.name} is a recording, which has no weights"
            raise WorkbenchError(f"--tasks runs the BF16 model too: {what}.")
        try:
            with patch.dict(os.environ):  # importing lm-eval changes how the hub's files are downloaded
                from workbench.inputs.tasks.harness import load_tasks
        except ImportError as error:
            raise WorkbenchError(
                f"--tasks needs the `lm-eval` extra: in the clone, run pip install '.[lm-eval]' ({summary(error)})."
            ) from None
        settings = options.limit, options.num_fewshot, options.apply_chat_template
        tasks = load_tasks(options.task_names, [reference, model], *settings, progress)
        run = TaskRun(tasks, options, progress)
        if not why_not_runnable(reference):
            runtime = make_runtime(options.device, options.memory)
            with runtime.computing(), suppress(NotRunnable):  # the comparison says why
                run._budget(tasks, MetaModel(Weights.of(reference), runtime.device), runtime)
        return run

    def applied(self, result: JobResult, compared: Compared) -> JobResult:
        if self.tasks is None:
            return result
        result = replace(result, versions=result.versions | {"lm-eval": version("lm-eval")})
        try:
            return self._scored(self.tasks, result, compared)
        except WorkbenchError as error:  # the comparison may have taken hours, and still stands
            return with_checks(result, not_run(TASKS, str(error).rstrip(".")), needs=[TASKS])

    def _budget(self, tasks: Tasks, meta_model: MetaModel, runtime: Runtime) -> Budget:
        if (largest := tasks.requests.largest_id) >= meta_model.vocabulary:
            raise WorkbenchError(
                f"tokenizer.json gives id {largest} for the tasks, but the vocabulary has {meta_model.vocabulary}."
            )
        return budget_for(tasks.requests, meta_model, runtime)

    def _scored(self, tasks: Tasks, result: JobResult, compared: Compared) -> JobResult:
        if (comparison := compared.comparison) is None:
            raise NotRunnable("the two models cannot be run side by side")
        pair, runtime, requests = compared.pair, comparison.runtime, tasks.requests
        sides = {"model": (pair.model, comparison.meta_model), "reference": (pair.original, comparison.reference_model)}
        with runtime.computing():
            budget = self._budget(tasks, comparison.meta_model, runtime)
            model, reference = (
                score_requests(*side, requests, budget, self.progress, f"Scoring the {name}")
                for name, side in sides.items()
            )
        if count := _not_finite(reference.answers):
            raise NotRunnable(f"the reference's output is NaN or infinite for {counted(count, 'request')}")
        if count := _not_finite(model.answers):
            found = list(not_finite(count, bool(result.errors)))
            checks: list[Check] = [ran(TASKS, "That the tasks' log-likelihoods are finite.", found)] if found else []
            return with_checks(result, *checks, not_run(TASKS, "the model's output is not finite"), needs=[TASKS])
        rows = self._rows(tasks, model.answers, reference.answers)
        named = counted(len(tasks.tasks), "task")
        what = f"Accuracy on {named} against the reference's, from {counted(len(requests.all), 'request')}."
        notes = [*result.notes, *_notes(tasks, budget, max(model.reads, reference.reads), runtime)]
        return with_checks(
            replace(result, tasks=rows, notes=notes),
            ran(TASKS, what, accuracy_drop(rows, bool(result.errors or result.wrong_reference))),
            needs=[TASKS],
            scope=f"{result.coverage.scope}; accuracy on {named}",
        )

    def _rows(self, tasks: Tasks, model: list[Answer], reference: list[Answer]) -> list[TaskAccuracy]:
        """Groups first, the largest at the top."""
        by_name = {task.name: task for task in tasks.tasks}
        marks = {task.name: (task.marks(model), task.marks(reference)) for task in tasks.tasks}
        metrics = {name: [metric for metric in ours if metric in theirs] for name, (ours, theirs) in marks.items()}
        if bare := [name for name in metrics if not metrics[name]]:
            raise NotRunnable(f"{bare[0]} has no `acc` or `acc_norm` that is right or wrong")
        members: dict[tuple[str, str], list[str]] = {}
        for group in sorted(tasks.groups, key=lambda group: -len(group.tasks)):
            shared = (metric for metric in group.metrics if all(metric in metrics[name] for name in group.tasks))
            members |= {(group.name, metric): group.tasks for metric in shared}
        groups = list(members)
        members |= {(name, metric): [name] for name in metrics for metric in metrics[name]}
        parents = {}
        for at, (name, metric) in enumerate(members):
            around = (one for one in groups[:at] if one[1] == metric and {*members[name, metric]} <= {*members[one]})
            parents[name, metric] = next(around, ("", ""))[0]

        def row(name: str, metric: str) -> TaskAccuracy:
            own: list[Task] = [by_name[one] for one in members[name, metric]]
            ours, theirs = ([mark for task in own for mark in marks[task.name][side][metric]] for side in (0, 1))
            # Bonferroni's correction, or many tasks would raise a false alarm. A group's own tasks do not widen it.
            tested = len(members) if parents[name, metric] else list(parents.values()).count("")
            confidence, count = 1 - (1 - TASK_CONFIDENCE) / tested, len(ours)
            lost, gained = flips(ours, theirs)
            low, high = paired_interval(lost, gained, count, confidence)
            shots = {task.shots for task in own}
            return TaskAccuracy(
                task=name,
                metric=metric,
                documents=count,
                accuracy=sum(ours) / count,
                reference_accuracy=sum(theirs) / count,
                difference=(gained - lost) / count,
                low=low,
                high=high,
                confidence=confidence,
                flipped=lost + gained,
                lost=lost,
                gained=gained,
                num_fewshot=shots.pop() if len(shots) == 1 else None,
                chat_template=self.options.apply_chat_template,
                limited=any(task.is_limited for task in own),
                group=parents[name, metric],
            )

        return [row(*key) for key in members]


def _not_finite(answers: list[Answer]) -> int:
    return sum(not math.isfinite(answer.loglikelihood) for answer in answers)


def _notes(tasks: Tasks, budget: Budget, reads: int, runtime: Runtime) -> Iterator[str]:
    requests = tasks.requests
    size = f"{counted(len(requests.sequences), 'sequence')} of {counted(requests.token_count, 'token')} in all"
    chunks = f", in {len(budget.chunks):,} chunks that waited on disk" if budget.chunks[1:] else ""
    read = "Each layer's weights were read once for them."
    if reads > 1:
        read = f"A layer did not fit in memory beside a chunk, so some of its weights were read {reads:,} times."
    yield f"The tasks took {size}{chunks}. {read}"
    if requests.cut:
        yield f"{requests.cut:,} of the requests had over the model's {requests.window:,} tokens, and lost their start."
    if runtime.kernel:
        yield "The tasks were scored by the emulation, and not by the engine's own kernel."
