import json
import os
import re
import shutil
import site
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from urllib.error import URLError

import pytest
import uv

from tests.needs import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["wheel", "git"])
def command(request, tmp_path_factory):
    """Installed in a new environment. Libraries are borrowed from this one, less its link to the checkout."""
    folder = tmp_path_factory.mktemp("wheel")

    def run_uv(*words):
        # A new hard link to a file that an engine shares looks like a change, and restarts other tests' probes.
        copying = os.environ | {"UV_LINK_MODE": "copy"}
        subprocess.run([uv.find_uv_bin(), "--quiet", *words], check=True, cwd=folder, env=copying)

    if request.param == "wheel":
        run_uv("build", "--out-dir", folder, "--python", sys.executable, ROOT)  # the source archive, then its wheel
        (source,) = folder.glob("*.whl")
    else:  # from a repository of its own, since the tests may run on files that are not in one
        shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*_cache", ".cache", ".git", ".venv"))
        git = ["git", "-C", folder / "source", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "source"]):
            subprocess.run([*git, *words], check=True)
        source = f"git+{(folder / 'source').as_uri()}"
    run_uv("venv", "--python", sys.executable, "env")
    run_uv("pip", "install", "--python", folder / "env", "--no-deps", source)
    (packages,) = (folder / "env").glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    where = [folder / "env/bin/python", "-c", "from workbench.resources import DEMO_MODEL; print(DEMO_MODEL)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(packages))
    return folder / "env/bin/fp8-workbench"


def test_an_installed_copy_runs_the_demo(command, tmp_path):
    printed = subprocess.check_output([command, "demo"], cwd=tmp_path, text=True)
    assert "!!!!!!!!" in printed and "Paris" in printed
    assert "unquantized-in-fp8-module" in (tmp_path / "fp8-demo/report.html").read_text()


def test_an_installed_copy_serves_its_notebooks(command, tmp_path):
    jupyter = {"JUPYTER_PATH": f"{sys.prefix}/share/jupyter", "JUPYTER_RUNTIME_DIR": str(tmp_path / "runtime")}
    start = [command, "lab", "--no-browser"]
    with subprocess.Popen(start, cwd=tmp_path, env=os.environ | jupyter, stderr=subprocess.PIPE, text=True) as lab:
        try:
            found = (re.search(r"(http://127\.0\.0\.1:\d+)/\S*(\?token=\w+)", line) for line in lab.stderr)
            address, token = next(filter(None, found)).groups()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for _ in range(600):  # it prints its address just before it listens
                with suppress(URLError):
                    listed = json.load(direct.open(f"{address}/api/contents{token}", timeout=60))["content"]
                    break
                time.sleep(0.1)
        finally:
            lab.terminate()
    assert {path.name for path in (ROOT / "notebooks").glob("*.ipynb")} <= {entry["name"] for entry in listed}
