"""Isolated environments that each hold one official vLLM wheel, which pins its own torch and transformers."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from workbench.engines.engine import Installed
from workbench.errors import WorkbenchError
from workbench.progress import Progress, silent

TICK_SECONDS = 0.2
_FINISHED = "finished"  # written last, so that an interrupted install is never listed
# Releases before the first version set no upper bound on a library that has since broken them.
_UPPER_BOUNDS = (
    ("0.10.2", "transformers<4.56"),
    ("0.10.2", "pydantic<2.12"),
    ("0.12", "transformers<5"),
)


def home() -> Path:
    return Path(os.environ.get("FP8_WORKBENCH_HOME") or "~/.cache/fp8-workbench").expanduser().absolute()


def parse_version(text: str) -> Version:
    try:
        if re.fullmatch(r"v?\d+\.\d+[\w.]{0,30}", text):
            return Version(text)
    except InvalidVersion:
        pass
    raise WorkbenchError(f"{text!r} is not a vLLM version. Give one such as 0.35.0.")


def list_engines() -> list[Installed]:
    """The current interpreter's vLLM if it has one, then the installed ones, newest first."""
    finished = [marker.parent for marker in (home() / "engines").glob(f"*/{_FINISHED}")]
    installed = [engine for folder in finished if (engine := _engine_in(folder))]
    installed.sort(key=lambda engine: Version(engine.version), reverse=True)
    try:
        current = Installed(metadata.version("vllm"), Path(sys.executable))
    except metadata.PackageNotFoundError:
        return installed
    return [current, *(engine for engine in installed if engine != current)]


def install_engine(version: str, progress: Progress = silent) -> Installed:
    import uv

    release = parse_version(version)
    if version.count(".") == 1 and release.base_version == release.public:
        release = Version(f"{release}.0")  # one folder, however it is written
    folder = home() / "engines" / str(release)
    log, task = folder.with_name(f"{release}.log"), f"Installing vLLM {release}"
    bounds = [bound for before, bound in _UPPER_BOUNDS if release < Version(before)]
    program = uv.find_uv_bin()
    steps = (
        [program, "venv", "--no-project", "--python", sys.executable, str(folder)],
        # Built from source it would need a CUDA toolchain and hours.
        [program, "pip", "install", "--python", str(_python_in(folder)), "--only-binary", "vllm"]
        + ["--compile-bytecode", f"vllm=={release}", *bounds],
    )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{release}.lock").open("w") as lock:
            _wait_for(lock.fileno(), task, progress)
            if (folder / _FINISHED).exists() and (engine := _engine_in(folder)):
                return engine
            shutil.rmtree(folder, ignore_errors=True)
            try:
                for command in steps:
                    _run(command, log, lock.fileno(), task, progress)
                if not (engine := _engine_in(folder)):
                    raise WorkbenchError(f"{task} left no vLLM in {folder}. The log is {log}.")
                (folder / _FINISHED).touch()
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            return engine
    except OSError as error:
        raise WorkbenchError(f"{task} failed: {error.filename or folder}: {error.strerror}.") from None


def _python_in(folder: Path) -> Path:
    return Path(sysconfig.get_path("scripts", "venv", {"base": str(folder)})) / "python"


def _engine_in(folder: Path) -> Installed | None:
    packages = [str(path) for path in folder.glob("lib/*/site-packages")]
    found = next(iter(metadata.distributions(name="vllm", path=packages)), None)
    return Installed(found.version, _python_in(folder)) if found and _python_in(folder).exists() else None


def _wait_for(lock: int, task: str, progress: Progress) -> None:
    import fcntl  # like vLLM itself, not on Windows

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
                try:
                    process.wait(TICK_SECONDS)
                except subprocess.TimeoutExpired:
                    continue
        finally:
            process.kill()
            process.wait()
    if process.returncode:
        said = " ".join(log.read_text(errors="replace").split())[-400:]
        raise WorkbenchError(f"{task} failed: {said} (the log is {log})")
