"""How a checkpoint is served. A checkpoint is only ever sound for a deployment."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.errors import WorkbenchError

MAX_TP = 1024


class Gpu(NamedTuple):
    capability: tuple[int, int]
    memory: int  # bytes
    multiprocessors: int


H100 = Gpu((9, 0), 80 << 30, 132)


@dataclass(frozen=True)
class Deployment:
    engine: str
    version: str | None  # auto, rules, a release, or the path of a Python; None is the first one installed
    gpu: Gpu = H100
    tp: int = 1
    hide_modules_to_not_convert: bool = False  # a what-if: the engine does not read that list

    def __post_init__(self) -> None:
        if not 1 <= self.tp <= MAX_TP:
            raise WorkbenchError(f"The tensor-parallel size must be from 1 to {MAX_TP}, not {self.tp}.")
