"""What the user asked for, and the command line that asks for it again."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.model import Checkpoint
from workbench.engines import DEFAULT_ENGINE, read_choice, read_launch
from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.gpus import parse_gpu, present_gpu
from workbench.errors import WorkbenchError
from workbench.sizes import parse_layers

if TYPE_CHECKING:
    from workbench.inputs.prompts import PromptSource

DEFAULT_TOKENS = 2048
MAX_TOKENS = 10_000_000
_ANY_ENGINES = {"tp", "pp", "expert_parallel", "overrides"}  # what one engine's line says of the others too
KERNELS = ("auto", "torch", DEFAULT_ENGINE.package.name)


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
    gpu: str | None = None
    launch: str | None = None  # rewritten at once with only what matters, so that no secret is kept
    sample: str | int | None = None
    layers: str | None = None
    max_kl: float | None = None
    baseline: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.tokens <= MAX_TOKENS:
            raise WorkbenchError(f"--tokens must be from 1 to {MAX_TOKENS:,}, not {self.tokens}.")
        if self.kernel not in KERNELS:
            raise WorkbenchError(f"--kernel {self.kernel!r} is not known. Choose from {', '.join(KERNELS)}.")
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise WorkbenchError(f"--max-kl must be a number of nats, such as 0.05, not {self.max_kl}.")
        if self.gpu is not None:
            parse_gpu(self.gpu)
        if self.launch is not None:
            engine, given = read_launch(self.launch, (read_choice(choice)[0] for choice in self.engine_choices))
            if self.tp != 1 and given.get("tp", self.tp) != self.tp:
                raise WorkbenchError(f"--tp is {self.tp}, but --launch has {given['tp']}. Give only one of them.")
            object.__setattr__(
                self, "launch", engine.launch_line(Deployment(engine.package.name, None, **given), "MODEL")
            )

    @property
    def reads_part(self) -> bool:
        return self.sample is not None or self.layers is not None

    @property
    def engine_choices(self) -> list[str]:
        chosen = [self.engine] if isinstance(self.engine, str | os.PathLike) else self.engine
        return list(dict.fromkeys(map(os.fspath, chosen))) or ["auto"]

    @cached_property
    def engines(self) -> list[Engine]:
        """Each in its deployment. All are asked about loading; the first one's weights are run."""
        settings: dict[str, Any] = {"tp": self.tp, "hide_modules_to_not_convert": self.hide_modules_to_not_convert}
        if gpu := present_gpu() if self.gpu is None else parse_gpu(self.gpu):
            settings |= {"gpu": gpu, "gpu_source": "present" if self.gpu is None else "given"}
        launched, given = (DEFAULT_ENGINE, {}) if self.launch is None else read_launch(self.launch)
        chosen = list(dict.fromkeys(read_choice(choice, launched) for choice in self.engine_choices))
        if self.launch is not None and all(engine is not launched for engine, _ in chosen):
            raise WorkbenchError(f"--launch starts {launched.package.title}, and --engine asks for another engine.")
        shared = {name: given[name] for name in given.keys() & _ANY_ENGINES}
        return [
            engine(Deployment(engine.package.name, version, **settings | (given if engine is launched else shared)))
            for engine, version in chosen
        ]

    def chosen_layers(self, model: Checkpoint) -> set[int] | None:
        count = model.layer_count or 1 + max((layer or 0 for layer in model.layer_tensors), default=0)
        return None if self.layers is None else parse_layers(str(self.layers), count)

    def command_line(self, command: str, *models: Checkpoint, **more: object) -> str:
        changed = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default
        }
        if command == "audit":
            changed = {
                name: changed[name]
                for name in changed.keys() & {"tp", "hide_modules_to_not_convert", "gpu", "launch", "sample", "layers"}
            }
        if self.engines[0].deployment.gpu_source == "present":  # another machine may have another
            changed["gpu"] = self.engines[0].deployment.gpu.name
        changed.pop("engine", None)
        words = ["fp8-workbench", command, *(model.name for model in models)]
        engines = [("engine", engine) for engine in self.engine_choices if self.engine_choices != ["auto"]]
        for name, value in (*more.items(), *engines, *sorted(changed.items())):
            flag = f"--{name.replace('_', '-')}"
            if value is True:
                words.append(flag)
            elif isinstance(value, float) or (value and isinstance(value, str | int | os.PathLike | Checkpoint)):
                words += [flag, value.name if isinstance(value, Checkpoint) else str(value)]
        return shlex.join(words)
