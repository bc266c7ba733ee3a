"""`fp8-workbench lab`: JupyterLab on the user's own copy of the notebooks."""

import hashlib
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from workbench.errors import WorkbenchError
from workbench.paths import STARTED_IN, located, real_path, user_path
from workbench.resources import shipped

FIRST_NOTEBOOK = "1-diagnose-your-model.ipynb"
_OFFLINE = (
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
)


def launch_lab(model: str | None, reference: str | None, folder: Path, port: int | None, browser: bool) -> None:
    """Becomes JupyterLab, so that Ctrl-C and the exit status are its own. Its authentication is left as it is."""
    if port is not None and not 0 <= port <= 65535:
        raise WorkbenchError(f"--port must be from 0 to 65535, not {port}.")
    notebook = prepare_notebooks(model, reference, real_path(user_path(folder)))
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={notebook.parent}", *_OFFLINE]
    command.append(f"--LabApp.default_url=/lab/tree/{quote(notebook.name)}")
    command += [] if port is None else [f"--port={port}"]
    command += [] if browser else ["--no-browser"]
    command += ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    print(f"Opening {notebook}. Run its first cell with Shift+Enter.", flush=True)
    # Or a `python3` kernel that the user once installed elsewhere would win, and lack this package.
    os.execve(sys.executable, command, {"JUPYTER_PREFER_ENV_PATH": "1", **os.environ, STARTED_IN: str(Path.cwd())})


def prepare_notebooks(model: str | None, reference: str | None, folder: Path) -> Path:
    """Copies the notebooks that are not there yet, and returns the one to open."""
    if model is None and reference is not None:
        raise WorkbenchError("--reference needs a MODEL to compare it with.")
    settings = {"MODEL": _from_anywhere(model), "REFERENCE": _from_anywhere(reference)}
    for source in filter(None, settings.values()):
        if Path(source).is_absolute() and folder.resolve().is_relative_to(Path(source).resolve()):
            raise WorkbenchError(f"{folder} is inside the checkpoint {source}. Choose another with --folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for original in shipped("notebooks").glob("*.ipynb"):
        _create(folder / original.name, original.read_bytes())
    if model is None:
        return folder / FIRST_NOTEBOOK

    notebook = json.loads((shipped("notebooks") / FIRST_NOTEBOOK).read_bytes())
    cell = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    for name, value in settings.items():
        cell["source"] = [
            line.replace(f"{name} = None", f"{name} = {value!r}") if line.startswith(name) else line
            for line in cell["source"]
        ]
    # The same arguments open the same notebook again, with the user's edits.
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]
    stem = re.sub(r"[^A-Za-z0-9.]+", "-", Path(settings["MODEL"] or "").name)[:60].strip("-.") or "model"
    path = folder / f"{stem}-{digest}.ipynb"
    _create(path, json.dumps(notebook, indent=1).encode())
    return path


def _from_anywhere(source: str | None) -> str | None:
    """The kernel starts in the notebooks' folder, so a path is made absolute. A hub id stays as it is."""
    path = os.path.expanduser(source or "")  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    return os.path.abspath(path) if os.path.exists(path) else source  # noqa: PTH100, PTH110 (links are kept)


def as_on_the_command_line(source: str) -> str:
    """What to read: the path that `located` gives if that exists, and otherwise a hub id or a mistake, as typed."""
    return there if source and os.path.exists(there := located(source)) else source  # noqa: PTH110 (never raises)


def _create(path: Path, content: bytes) -> None:
    with suppress(FileExistsError), path.open("xb") as file:
        file.write(content)
