"""From the `--engine` option to an engine."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from workbench.checkpoint.model import Checkpoint
from workbench.engines.load_report import Engine, LoadReport
from workbench.engines.process import ProbeError
from workbench.engines.vllm.installs import list_engines, parse_version
from workbench.engines.vllm.probe import Probe
from workbench.engines.vllm.rules import Rules
from workbench.errors import WorkbenchError
from workbench.progress import Progress, silent


class ProbeOrRules:
    """The real vLLM, or the rules where the probe fails."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe

    def load(self, checkpoint: Checkpoint, tp: int = 1, progress: Progress = silent) -> LoadReport:
        try:
            return self.probe.load(checkpoint, tp, progress)
        except ProbeError as error:
            report = Rules().load(checkpoint, tp, progress)
            return replace(report, notes=(*report.notes, f"{error} The built-in rules answered instead."))


def choose_engine(choice: str) -> Engine:
    """`auto`, `rules`, `vllm`, a version of vLLM, or the path of a Python that has one. Starts nothing yet."""
    if (python := choose_python(choice)) is None:
        return Rules()
    return ProbeOrRules(Probe(python)) if choice == "auto" else Probe(python)


def choose_python(choice: str) -> Path | None:
    """The Python whose vLLM is meant; None for the rules."""
    if choice == "rules":
        return None
    if choice in ("auto", "vllm"):
        if engines := list_engines():
            return engines[0].python
        if choice == "auto":
            return None
        raise WorkbenchError(f"No vLLM is installed. Run `fp8-workbench engine install {Rules().version}`.")
    if re.match(r"v?\d+\.\d+[^/]*$", choice):
        return _python_with(parse_version(choice))
    path = os.path.expanduser(choice)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if choice.isprintable() and (python := shutil.which(path) or shutil.which(f"{path}/bin/python")) and "/" in path:
        return Path(python)
    raise WorkbenchError(f"--engine {choice!r}: expected auto, rules, vllm, a version, or the path of a Python.")


def _python_with(release: Version) -> Path:
    for engine in list_engines():
        if release in (Version(engine.version), Version(Version(engine.version).public)):
            return engine.python
    raise WorkbenchError(f"vLLM {release} is not installed. Run `fp8-workbench engine install {release}`.")
