"""One whole process's time and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# Linux starts a child's peak at its parent's size, so a small Python stands between.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
_SETTINGS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_SETTINGS["PYTHONDONTWRITEBYTECODE"] = ""  # or every run would also time compiling its imports


class Usage(NamedTuple):
    seconds: float
    peak: int  # bytes

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak / 2**30:.2f} GiB"


def measure(*command: object, cache: Path | None = None) -> Usage:
    """It starts with an empty cache, unless it is given the folder of one."""
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryDirectory() as empty:
        variables = os.environ | _SETTINGS | {"XDG_CACHE_HOME": str(cache or empty)}
        start = time.perf_counter()
        launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        done = subprocess.run(launch, stdout=subprocess.PIPE, stderr=log, env=variables)
        seconds = time.perf_counter() - start
        if done.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} ended with status {done.returncode}:\n{log.read()[-3000:]}")
    return Usage(seconds, int(done.stdout) * (1 if sys.platform == "darwin" else 1024))
