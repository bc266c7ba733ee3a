"""A real JupyterLab, started as a user starts it."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PATIENCE = 420  # seconds; nothing here is timed, and CI's cores are shared


@dataclass(frozen=True)
class Lab:
    url: str
    token: str
    started_in: Path


@contextmanager
def running_lab(root, *arguments, **variables):
    homes = ("CONFIG_DIR", "DATA_DIR", "RUNTIME_DIR")
    environment = {**os.environ, **{f"JUPYTER_{name}": str(root / name) for name in homes}, **variables}
    environment.pop("JUPYTER_TOKEN", None)
    environment["IPYTHONDIR"] = str(root / "ipython")
    settings = root / "CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')  # its question covers buttons
    (widgets := settings.parents[1] / "@jupyter-widgets/jupyterlab-manager").mkdir(parents=True, exist_ok=True)
    (widgets / "plugin.jupyterlab-settings").write_text('{"saveState": true}')
    port = 20000 + secrets.randbelow(10000)  # Jupyter moves on if it is taken
    command = [sys.executable, "-m", "workbench", "lab", *arguments, "--folder", root / "notebooks", "--no-browser"]
    with (root / "lab.log").open("w") as log:
        server = subprocess.Popen([*command, f"--port={port}"], env=environment, cwd=root, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE
        while "is running at" not in (said := (root / "lab.log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        about = json.loads(next((root / "RUNTIME_DIR").glob("jpserver-*.json")).read_text())
        yield Lab(about["url"], about["token"], root)
    finally:
        server.terminate()  # it stops its kernels
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def run_first_cell(page, lab):
    page.goto(f"{lab.url}?token={lab.token}")
    page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
    page.locator(".jp-Cell.jp-mod-active").click(position={"x": 20, "y": 20})  # the first, as the terminal says
    page.keyboard.press("Shift+Enter")
    return page.locator(".fp8-dashboard")
