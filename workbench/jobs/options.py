"""What the user asked for, and the command line that asks for it again."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING

from workbench.checkpoint.model import Checkpoint
from workbench.engines import ENGINES, choose_engine
from workbench.engines.engine import Engine
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.numerics.prompts import PromptSource

DEFAULT_TOKENS = 2048
MAX_TOKENS = 10_000_000
KERNELS = ("auto", "torch", *ENGINES)


@dataclass(frozen=True)
class Options:
    engine: str | Sequence[str] = "auto"
    tp: int = 1
    hide_modules_to_not_convert: bool = False
    prompts: PromptSource = None
    tokens: int = DEFAULT_TOKENS
    device: str | None = None
    memory: str | int | None = None
    kernel: str = "auto"

    def __post_init__(self) -> None:
        if not 1 <= self.tokens <= MAX_TOKENS:
            raise WorkbenchError(f"--tokens must be from 1 to {MAX_TOKENS:,}, not {self.tokens}.")
        if self.kernel not in KERNELS:
            raise WorkbenchError(f"--kernel {self.kernel!r} is not known. Choose from {', '.join(KERNELS)}.")

    @property
    def engine_choices(self) -> list[str]:
        chosen = [self.engine] if isinstance(self.engine, str | os.PathLike) else self.engine
        return list(dict.fromkeys(map(os.fspath, chosen))) or ["auto"]

    @cached_property
    def engines(self) -> list[Engine]:
        """Each in its deployment. The first one's answers are used; the others are only compared with it."""
        settings = {"tp": self.tp, "hide_modules_to_not_convert": self.hide_modules_to_not_convert}
        return [choose_engine(choice, **settings) for choice in self.engine_choices]

    def command_line(self, command: str, model: Checkpoint, **more: object) -> str:
        changed = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default
        }
        if command == "audit":
            changed = {name: changed[name] for name in changed.keys() & {"tp", "hide_modules_to_not_convert"}}
        changed.pop("engine", None)
        words = ["fp8-workbench", command, model.name]
        engines = [("engine", engine) for engine in self.engine_choices if self.engine_choices != ["auto"]]
        for name, value in (*more.items(), *engines, *sorted(changed.items())):
            flag = f"--{name.replace('_', '-')}"
            if value is True:
                words.append(flag)
            elif value and isinstance(value, str | int | os.PathLike | Checkpoint):
                words += [flag, value.name if isinstance(value, Checkpoint) else str(value)]
        return shlex.join(words)
