"""A drop in task accuracy that chance does not explain."""

from collections.abc import Iterator

from workbench.diagnosis.finding import Finding, claim, counted, finding
from workbench.measure.accuracy import TaskAccuracy
from workbench.thresholds import GROSS_ACCURACY_DROP


def accuracy_drop(rows: list[TaskAccuracy], has_cause: bool) -> Iterator[Finding]:
    """One finding for all tasks. Damage from an error that is known already is no further error."""
    if not (dropped := [row for row in rows if row.high < 0]):
        return
    worst, tasks = min(dropped, key=lambda row: row.high), list(dict.fromkeys(row.task for row in dropped))
    figures = f"from {worst.reference_accuracy:.1%} to {worst.accuracy:.1%}"
    yield finding(
        "accuracy-drop",
        "error" if worst.high < -GROSS_ACCURACY_DROP and not has_cause else "warning",
        [],
        claim(f"`{worst.metric}` on `{worst.task}` falls {figures}", ", which chance does not explain."),
        f"Of {counted(worst.documents, 'answer')}, {worst.lost:,} turned wrong and {worst.gained:,} turned right.",
        f"It also falls on {counted(len(tasks) - 1, 'other task')}." if tasks[1:] else "",
        fix="" if has_cause else "keep the most sensitive modules in BF16; `plan` finds them.",
        tasks=tasks,
        difference=worst.difference,
        low=worst.low,
        high=worst.high,
    )


def not_finite(count: int, has_cause: bool) -> Iterator[Finding]:
    if not has_cause:
        opening = claim(f"The model's output is NaN or infinite for {counted(count, 'request')} of the tasks")
        yield finding("task-nan", "error", [], opening, "The reference's is finite.", requests=count)
