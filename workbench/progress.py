"""Long work reports through a callback, and is cancelled by that callback raising."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # what is being done, steps done, steps in all (0: not known)


class Cancelled(Exception):
    """Raised by a progress callback to stop the work."""


def silent(task: str, done: int, total: int) -> None:
    """The callback for callers who want no progress."""
