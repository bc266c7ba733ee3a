"""Paths that users give, and the guards on where we write."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.errors import WorkbenchError


def user_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise WorkbenchError(f"{os.fspath(path)}: there is no user of that name.") from None


def real_path(path: Path) -> Path:
    """With no link or `..` left, so that creating it makes no folder anywhere else."""
    return Path(os.path.realpath(path))


def check_writable(path: Path) -> None:
    """For use before the work, which may take hours."""
    nearest = next(place for place in (real_path(path), *real_path(path).parents) if os.path.lexists(place))
    if not (nearest.is_dir() or nearest == real_path(path)) or not os.access(nearest, os.W_OK):
        raise WorkbenchError(f"{path} cannot be written: {nearest} is not a folder that you may write to.")


@contextmanager
def cleaning_up_on_termination() -> Iterator[None]:
    """By default SIGTERM and SIGHUP end Python without running `finally` blocks. A caller's own handlers stay."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    in_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in numbers if in_main_thread and signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
