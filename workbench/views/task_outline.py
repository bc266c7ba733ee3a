"""Task accuracy in words, for the views and the card."""

from workbench.measure.accuracy import TaskAccuracy
from workbench.result import JobResult
from workbench.thresholds import TASK_CONFIDENCE
from workbench.views.words import percent

_DIFFERENCE = f"difference in points ({TASK_CONFIDENCE:.0%} interval)"
HEADINGS = ("task", "metric", "documents", "model", "reference", _DIFFERENCE, "flipped")


def shown_tasks(result: JobResult) -> list[TaskAccuracy]:
    """A group stands for its tasks, but for those whose accuracy dropped."""
    return [row for row in result.tasks if not row.group or row.high < 0]


def task_cells(row: TaskAccuracy) -> tuple[str, ...]:
    shots = "mixed shots" if row.num_fewshot is None else f"{row.num_fewshot}-shot"
    return (
        row.task,
        f"{row.metric}, {shots}{', chat' if row.chat_template else ''}",
        f"{'first ' if row.limited else ''}{row.documents:,}",
        percent(row.accuracy),
        percent(row.reference_accuracy),
        f"{100 * row.difference:+.2f} ({100 * row.low:+.2f} to {100 * row.high:+.2f})",
        f"{row.flipped:,} ({row.lost:,} lost)",
    )
