"""Things that tests need from outside the project. In CI a missing one fails the test; elsewhere it skips."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
NEWEST_VLLM = "0.35.0"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present


def shared(relative):
    need((SHARED / relative).exists(), f"../shared/{relative}, which is not part of the repository")
    return SHARED / relative


def sparse_checkpoint(name, out):
    """A published checkpoint at full size, with holes for data."""
    tool, listing = shared("tools/sparse_checkpoint.py"), shared(f"checkpoints/{name}")
    subprocess.run([sys.executable, tool, listing, out], check=True)
    return out


def tool(relative):
    """Another project's code, which `make tools` installs."""
    need((ROOT / ".cache" / relative).exists(), f".cache/{relative}: run `make tools`")
    return ROOT / ".cache" / relative


def vllm(version=NEWEST_VLLM):
    """The Python that has this release."""
    from workbench.engines.vllm import PACKAGE

    found = [engine.python for engine in PACKAGE.installed() if engine.version == version]
    return need(found, f"vLLM {version}: run `make tools`")[0]


def granite():
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(GRANITE))
    except Exception as error:
        need(False, f"{GRANITE} from the hub ({error})")


def sglang():
    from workbench.engines.sglang import PACKAGE

    need(any(found.version == PACKAGE.tested for found in PACKAGE.installed()), "SGLang: run `make tools`")
    return PACKAGE.choice(PACKAGE.tested)
