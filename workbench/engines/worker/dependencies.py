"""The files and folders that the engine's process has read, each stamped as it was when it was first read.

They are watched, not guessed from what is installed, so an editable install or PYTHONPATH is followed like any other.
A folder counts by the names in it: that shows a new package, a plugin, or a file that now hides another.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import site
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Stamps = dict[str, str]  # by path
IMPORTED = "imported.json"  # in the process's folder: the stamps of what it keeps from one question to the next
_NOT_ON_DISK = ("/proc/", "/sys/", "/dev/")
_ASKED_AFTER = "?"  # before the path of one that was only looked for, so that its kind alone counts
_LOOKUPS = (os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir"))
_MAPPED_LIBRARY = re.compile(r" (/.*\.so[.\d]*)(?: \(deleted\))?$", re.MULTILINE)


def stamp(path: str) -> str:
    """A copy can keep a file's size and time of modification, but not its inode and time of change."""
    try:
        status = os.stat(path.removeprefix(_ASKED_AFTER))  # noqa: PTH116 (making a Path takes longer than the call)
        if path.startswith(_ASKED_AFTER):
            return str(stat.S_IFMT(status.st_mode))
        if not stat.S_ISDIR(status.st_mode):
            return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        names = sorted(name for name in os.listdir(path) if name != "__pycache__" and name[0] != ".")  # noqa: PTH208
    except (OSError, ValueError):
        return ""
    return hashlib.sha256(os.fsencode("/".join(names))).hexdigest()[:32]


def unchanged(stamps: Stamps) -> bool:
    return all(stamp(path) == then for path, then in stamps.items())


class Dependencies:
    """Watches from now on, for the rest of the process and in its forks."""

    def __init__(self) -> None:
        self._stamps: Stamps = {}
        self._own_folder = str(Path.cwd())  # it has the questions, and the temporary files
        self._left_out = (*_NOT_ON_DISK, f"{self._own_folder}/")
        # Python read these as it started.
        started_with = [sys.executable, f"{sys.prefix}/pyvenv.cfg", site.getusersitepackages(), *sys.path]
        started_with += [str(file) for folder in sys.path for file in Path(folder).glob("*.pth")]
        started_with += [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
        for path in filter(None, started_with):
            self._note(path)
        sys.addaudithook(self._hear)
        for owner, names in _LOOKUPS:  # these raise no audit event
            for name in names:
                setattr(owner, name, self._heard(getattr(owner, name)))

    def stamps(self) -> Stamps:
        with contextlib.suppress(OSError):  # Python is not told of a library that another one loads
            for library in set(_MAPPED_LIBRARY.findall(os.fsdecode(Path("/proc/self/maps").read_bytes()))):
                self._note(library)
        return dict(self._stamps)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if not arguments[2] & (os.O_WRONLY | os.O_CREAT):
                self._note(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            self._note(arguments[0])
        elif event == "import":  # it has a path only if it is an extension
            self._note(arguments[1])

    def _heard(self, lookup: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(lookup)
        def look(path: object, *arguments: Any, **keywords: Any) -> bool:
            self._note(path, _ASKED_AFTER)
            return lookup(path, *arguments, **keywords)

        return look

    def _note(self, given: object, mark: str = "") -> None:
        if not isinstance(given, (str, bytes, os.PathLike)):
            return
        path = os.path.join(self._own_folder, os.fsdecode(given))  # noqa: PTH118
        if path.endswith(".pyc"):  # it is written on the way, and stands for its source
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        if (key := mark + path) not in self._stamps and not f"{path}/".startswith(self._left_out):
            self._stamps[key] = ""  # or stamping a folder would be heard, and stamp it again
            self._stamps[key] = stamp(key)
