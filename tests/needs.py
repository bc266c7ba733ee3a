"""Things that tests need from outside the project. `make test` skips a test that asks for one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
NEWEST_VLLM = "0.35.0"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUICK = "FP8_WORKBENCH_QUICK_TESTS"
NOT_SHARED = "which is not part of the repository"


def only_in_all():
    if os.environ.get(QUICK):
        pytest.skip("`make test-all` runs it")


def need(present, what):
    """In CI a missing one fails the test."""
    only_in_all()
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present


def shared(relative):
    if not SHARED.exists():
        pytest.skip(f"needs ../shared/{relative}, {NOT_SHARED}")
    need((SHARED / relative).exists(), f"../shared/{relative}")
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


def vllm_cpu():
    """The Python that runs the newest release on its own CPU back end, with a KV cache and ranks."""
    return tool("vllm-cpu/installed").parent / "bin/python"


def granite():
    from huggingface_hub import snapshot_download

    only_in_all()
    try:
        return Path(snapshot_download(GRANITE))
    except Exception as error:
        need(False, f"{GRANITE} from the hub ({error})")


def sglang():
    from workbench.engines.sglang import PACKAGE

    need(any(found.version == PACKAGE.tested for found in PACKAGE.installed()), "SGLang: run `make tools`")
    return PACKAGE.choice(PACKAGE.tested)
