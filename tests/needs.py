"""Things that tests need from outside the project. In CI a missing one fails the test; elsewhere it skips."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return present


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"needs ../shared/{relative}, which is not part of the repository")
    return SHARED / relative


def sparse_checkpoint(name, out):
    """A published checkpoint at full size, with holes for data."""
    tool, listing = shared("tools/sparse_checkpoint.py"), shared(f"checkpoints/{name}")
    subprocess.run([sys.executable, tool, listing, out], check=True)
    return out
