"""From a deployment's version to the Python that has that vLLM."""

import os
import re
import shutil
from pathlib import Path

from packaging.version import Version

from workbench.engines.vllm.families import VERSION
from workbench.engines.vllm.installs import list_engines, parse_version
from workbench.errors import WorkbenchError


def choose_python(choice: str | None) -> Path | None:
    """The Python whose vLLM is meant; None for the rules."""
    if choice == "rules":
        return None
    if choice is None or choice == "auto":
        if engines := list_engines():
            return engines[0].python
        if choice == "auto":
            return None
        raise WorkbenchError(f"No vLLM is installed. Run `fp8-workbench engine install {VERSION}`.")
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
