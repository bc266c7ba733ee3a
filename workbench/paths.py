"""Paths that users give, and the guards on where we write."""

import os
import re
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workbench.errors import WorkbenchError

STARTED_IN = "FP8_WORKBENCH_STARTED_IN"  # `lab` sets it, since a kernel starts in its notebook's folder


def user_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(path).expanduser()
    except TypeError:
        raise WorkbenchError(f"A path is text or a Path, and not {path!r:.60}.") from None
    except RuntimeError:
        raise WorkbenchError(f"{os.fspath(path)}: there is no user of that name.") from None


def located(path: str) -> str:
    """To read or write, a relative path starts where `lab` was started, unless it is only beside the notebook."""
    there = os.path.join(os.environ.get(STARTED_IN, ""), os.path.expanduser(path))  # noqa: PTH111, PTH118 (any text)
    return path if os.path.lexists(path) and not os.path.lexists(there) else there


def real_path(path: Path) -> Path:
    """With no link or `..` left, so that creating it makes no folder anywhere else."""
    return Path(os.path.realpath(path))


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor: it is written to, and never replaced."""
    named = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", str(path))
    return path.exists() and not path.is_dir() and (bool(named) or not path.is_file())


def check_writable(path: Path) -> None:
    """For use before the work, which may take hours."""
    if is_stream(path):
        return
    folder = next(place for place in real_path(path).parents if os.path.lexists(place))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise WorkbenchError(f"{path} cannot be written: {folder} is not a folder that you may write to.")
    if path.exists() and not os.access(path, os.W_OK):
        raise WorkbenchError(f"{path} cannot be written: it is read-only.")


def write_file(path: Path, data: bytes, replace: bool) -> None:
    """The file appears whole or not at all. Without `replace`, one that exists or appears meanwhile is refused."""
    target = real_path(path)
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        if replace and is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with cleaning_up_on_termination(), ExitStack() as undo:
            with partial.open("xb") as file:
                undo.callback(partial.unlink, missing_ok=True)
                if target.is_file():
                    shutil.copymode(target, partial)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if not replace:
                target.touch(exist_ok=False)  # only one writer gets the name, also where there are no hard links
                undo.callback(target.unlink)
            partial.replace(target)
            undo.pop_all()
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(target):
            raise WorkbenchError(f"{path} exists. Name a new file.") from None
        raise WorkbenchError(f"{path} could not be written: {error.strerror or error}.") from None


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
