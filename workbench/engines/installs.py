"""Finds an engine's releases, and installs each in an environment of its own, since each pins its own torch."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from workbench.errors import WorkbenchError
from workbench.progress import Progress, silent

TICK_SECONDS = 0.2
_FINISHED = "finished"  # written last, so that an interrupted install is never listed


class Installed(NamedTuple):
    version: str
    python: Path


def home() -> Path:
    return Path(os.environ.get("FP8_WORKBENCH_HOME") or "~/.cache/fp8-workbench").expanduser().absolute()


@dataclass(frozen=True)
class Package:
    name: str
    title: str
    tested: str  # the release that CI runs
    is_default: bool = False  # so its releases go by their number alone
    extras: tuple[tuple[str, str], ...] = ()  # a requirement to add, and the first release that has no need of it
    left_out: str = ""  # a pattern for those of its own requirements that only a GPU has use for

    def choice(self, version: object) -> str:
        """As `--engine` and `engine install` take it."""
        return str(version) if self.is_default else f"{self.name}=={version}"

    def installed(self) -> list[Installed]:
        """The current interpreter's if it has one, then the others, newest first."""
        finished = [marker.parent for marker in (home() / "engines").glob(f"{self._prefix}[0-9]*/{_FINISHED}")]
        installed = [engine for folder in finished if (engine := self._found_in(folder))]
        installed.sort(key=lambda engine: Version(engine.version), reverse=True)
        try:
            current = Installed(metadata.version(self.name), Path(sys.executable))
        except metadata.PackageNotFoundError:
            return installed
        return [current, *(engine for engine in installed if engine != current)]

    def python_for(self, choice: str | None) -> Path:
        """From a version or a path. With neither, the first that is installed."""
        if choice is None or re.match(r"v?\d+\.\d+[^/]*$", choice):
            release = choice and self._parse(choice)
            for engine in self.installed():
                if not release or release in (Version(engine.version), Version(Version(engine.version).public)):
                    return engine.python
            absent, wanted = f"{self.title} {release or ''}".strip(), self.choice(release or self.tested)
            raise WorkbenchError(f"{absent} is not installed. Run `fp8-workbench engine install {wanted}`.")
        path = os.path.expanduser(choice)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        is_path = choice.isprintable() and "/" in path
        if is_path and (python := shutil.which(path) or shutil.which(f"{path}/bin/python")):
            return Path(python)
        raise WorkbenchError(
            f"--engine {choice!r}: expected auto, rules, an engine's name, a version, or the path of a Python."
        )

    def install(self, version: str, progress: Progress = silent) -> Installed:
        release = self._parse(version)
        if version.count(".") == 1 and release.base_version == release.public:
            release = Version(f"{release}.0")  # one folder, however it is written
        folder = home() / "engines" / f"{self._prefix}{release}"
        log, task = folder.with_name(f"{folder.name}.log"), f"Installing {self.title} {release}"
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with folder.with_name(f"{folder.name}.lock").open("w") as lock:
                _wait_for(lock.fileno(), task, progress)
                if (folder / _FINISHED).exists() and (engine := self._found_in(folder)):
                    return engine
                shutil.rmtree(folder, ignore_errors=True)
                try:
                    for command in self._steps(release, folder):
                        _run(command, log, lock.fileno(), task, progress)
                    if not (engine := self._found_in(folder)):
                        raise WorkbenchError(f"{task} left no {self.title} in {folder}. The log is {log}.")
                    (folder / _FINISHED).touch()
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                return engine
        except OSError as error:
            raise WorkbenchError(f"{task} failed: {error.filename or folder}: {error.strerror}.") from None

    def _steps(self, release: Version, folder: Path) -> Iterator[list[str]]:
        import uv
        from packaging.requirements import Requirement

        program = uv.find_uv_bin()
        yield [program, "venv", "--no-project", "--python", sys.executable, str(folder)]
        # Built from source it would need a CUDA toolchain and hours.
        install = [program, "pip", "install", "--python", str(_python_in(folder)), "--compile-bytecode"]
        wanted = ["--only-binary", self.name, f"{self.name}=={release}"]
        extras = [extra for extra, until in self.extras if not until or release < Version(until)]
        yield [*install, *wanted, *(["--no-deps"] if self.left_out else extras)]
        if self.left_out and (found := self._distribution(folder)):
            needs = [need for need in map(Requirement, found.requires or ()) if not re.match(self.left_out, need.name)]
            if kept := [*extras, *(str(need) for need in needs if not need.marker or need.marker.evaluate())]:
                yield [*install, *kept]

    @property
    def _prefix(self) -> str:
        return "" if self.is_default else f"{self.name}-"

    def _parse(self, text: str) -> Version:
        try:
            if re.fullmatch(r"v?\d+\.\d+[\w.]{0,30}", text):
                return Version(text)
        except InvalidVersion:
            pass
        raise WorkbenchError(f"{text!r} is not a {self.title} version. Give one such as {self.choice(self.tested)}.")

    def _distribution(self, folder: Path) -> metadata.Distribution | None:
        packages = [str(path) for path in folder.glob("lib/*/site-packages")]
        return next(iter(metadata.distributions(name=self.name, path=packages)), None)

    def _found_in(self, folder: Path) -> Installed | None:
        found = self._distribution(folder)
        return Installed(found.version, _python_in(folder)) if found and _python_in(folder).exists() else None


def _python_in(folder: Path) -> Path:
    return Path(sysconfig.get_path("scripts", "venv", {"base": str(folder)})) / "python"


def _wait_for(lock: int, task: str, progress: Progress) -> None:
    import fcntl  # like the engines, not on Windows

    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"{task}: waiting for another install", 0, 0)
            time.sleep(TICK_SECONDS)


def _run(command: list[str], log: Path, lock: int, task: str, progress: Progress) -> None:
    # From the engines' folder, so that no project's uv settings apply. uv holds the lock too, since it outlives a kill.
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent, pass_fds=[lock]) as process,
    ):
        try:
            while process.poll() is None:
                text = log.read_text(errors="replace")
                progress(task, text.count("Downloaded "), text.count("Downloading "))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(TICK_SECONDS)
        finally:
            process.kill()
            process.wait()
    if process.returncode:
        said = " ".join(log.read_text(errors="replace").split())[-400:]
        raise WorkbenchError(f"{task} failed: {said} (the log is {log})")
