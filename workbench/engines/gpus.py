"""The cards that a deployment may name."""

import re
import subprocess
from functools import cache
from typing import NamedTuple

from workbench.errors import WorkbenchError


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int = 0  # bytes; 0 where only the capability was given
    amd: bool = False


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", (8, 0), 80 << 30),
        Gpu("l40s", (8, 9), 45 << 30),
        Gpu("h100", (9, 0), 80 << 30),
        Gpu("h200", (9, 0), 140 << 30),
        Gpu("b200", (10, 0), 179 << 30),
        Gpu("mi300x", (9, 4), 192 << 30, amd=True),
    )
}
H100 = GPUS["h100"]
CAPABILITIES = ("8.0", "8.6", "8.9", "9.0", "10.0", "10.3", "12.0", "12.1")


def parse_gpu(text: str) -> Gpu:
    name = str(text).strip().lower()
    if name in GPUS:
        return GPUS[name]
    name = re.sub(r"^sm_?(\d+)(\d)$", r"\1.\2", name)
    if name not in CAPABILITIES:
        choices = f"{', '.join(GPUS)}, or an NVIDIA compute capability: {', '.join(CAPABILITIES)}"
        raise WorkbenchError(f"--gpu {str(text)[:40]!r} is not known. Give {choices}.")
    major, minor = map(int, name.split("."))
    return Gpu(name, (major, minor))


@cache
def present_gpu() -> Gpu | None:
    """The first NVIDIA card here, if it is of a known capability. Asks the driver, since torch is slow to import."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
        title, capability, mebibytes = answer.splitlines()[0].rsplit(", ", 2)
        card = parse_gpu(next((word for word in re.findall(r"\w+", title.lower()) if word in GPUS), capability))
    except (OSError, subprocess.SubprocessError, LookupError, ValueError, WorkbenchError):
        return None
    return card._replace(memory=int(mebibytes) << 20 if mebibytes.isdecimal() else 0)
