"""The options that commands share, each declared once. What only one command takes is declared in its function."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

from workbench.checkpoint.model import Checkpoint
from workbench.engines import DEFAULT_ENGINE, ENGINES, read_choice, read_launch
from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.gpus import GPUS, parse_gpu, present_gpu
from workbench.errors import WorkbenchError
from workbench.inputs.prompts import PromptSource
from workbench.sizes import parse_layers

Made = TypeVar("Made")
DEFAULT_TOKENS = 2048
MAX_TOKENS = 10_000_000
_ANY_ENGINES = {"tp", "pp", "expert_parallel", "overrides"}  # what one engine's line says of the others too
_DEFAULT = DEFAULT_ENGINE.package
KERNELS = ("auto", "torch", _DEFAULT.name)
GPU_CHOICES = f"{', '.join(GPUS)}, or a compute capability such as 12.0."
_ENGINE_HELP = (
    f"auto, rules, {', '.join(ENGINES)}, NAME==VERSION or NAME=PYTHON. With no name, {_DEFAULT.title} is meant. "
    "Repeat it to ask several."
)
_PROMPTS_HELP = "A prompt a line; or JSON, JSON Lines or CSV with text, prompt or messages."
_TASKS_HELP = "Score these multiple-choice tasks of lm-eval: names, YAML files or folders, with commas between."

DEPLOYING = ("engine", "gpu", "launch")
RUNNING = ("device", "memory", *DEPLOYING)
MEASURING = ("prompts", "tokens", *RUNNING)
SCORING = ("tasks", "limit", "num_fewshot", "apply_chat_template")


@dataclass(frozen=True)
class Flag:
    """Annotates a parameter that the command line has too."""

    help: str
    type: Any = None  # there; by default the first of the parameter's own types. A list makes the flag repeat.
    positional: bool = False
    required: bool = False  # although Python has a default
    without_secrets: Callable[[str], str] = str  # for the `reproduce` line


@dataclass(frozen=True, kw_only=True)
class Options:
    prompts: Annotated[PromptSource, Flag(_PROMPTS_HELP, Path)] = None
    tokens: Annotated[int, Flag("The most tokens to measure.")] = DEFAULT_TOKENS
    device: Annotated[str | None, Flag("cpu, cuda or cuda:N. By default CUDA where there is one.")] = None
    memory: Annotated[str | int | None, Flag("A budget such as 4GB. By default 80% of what is free.")] = None
    kernel: Annotated[str, Flag(f"auto, torch (our emulation) or {_DEFAULT.name} (its own fused-MoE kernel).")] = "auto"
    sample: Annotated[str | int | None, Flag("Read only this much, such as 500MB or 2%, spread over the model.")] = None
    layers: Annotated[str | Collection[int] | None, Flag("Read only these layers, such as 0-3,60.")] = None
    max_kl: Annotated[float | None, Flag("Fail if KL is above this.")] = None
    baseline: Annotated[str | os.PathLike[str] | None, Flag("Fail if KL has risen since this --json result.", Path)] = (
        None
    )
    tp: Annotated[int, Flag("The tensor-parallel size.")] = 1
    engine: Annotated[str | Sequence[str], Flag(_ENGINE_HELP, list[str])] = "auto"
    hide_modules_to_not_convert: Annotated[
        bool, Flag("What-if: keep that list from the engine, as old releases did.")
    ] = False
    gpu: Annotated[str | None, Flag(f"{GPU_CHOICES} By default this machine's card, or else h100.")] = None
    # Rewritten at once with only what matters, so that no secret is kept.
    launch: Annotated[str | None, Flag("The line that you serve with. It is only read, never run.")] = None
    tasks: Annotated[str | os.PathLike[str] | Sequence[str] | None, Flag(_TASKS_HELP, list[str])] = None
    limit: Annotated[float | None, Flag("Score only each task's first documents: a number, or a share below 1.")] = None
    num_fewshot: Annotated[int | None, Flag("Examples before each question. By default the task's own.")] = None
    apply_chat_template: Annotated[bool, Flag("Put the tasks' questions in the chat template.")] = False

    def __post_init__(self) -> None:
        self._check_tasks()
        if not 1 <= self.tokens <= MAX_TOKENS:
            raise WorkbenchError(f"--tokens must be from 1 to {MAX_TOKENS:,}, not {self.tokens}.")
        if self.kernel not in KERNELS:
            raise WorkbenchError(f"--kernel {self.kernel!r} is not known. Choose from {', '.join(KERNELS)}.")
        if self.max_kl is not None and not 0 <= self.max_kl < math.inf:
            raise WorkbenchError(f"--max-kl must be a number of nats, such as 0.05, not {self.max_kl}.")
        if isinstance(self.layers, list | tuple | range | set):
            object.__setattr__(self, "layers", ",".join(map(str, self.layers)))
        if self.gpu is not None:
            parse_gpu(self.gpu)
        if self.launch is not None:
            engine, given = read_launch(self.launch, (read_choice(choice)[0] for choice in self.engine_choices))
            if self.tp != 1 and given.get("tp", self.tp) != self.tp:
                raise WorkbenchError(f"--tp is {self.tp}, but --launch has {given['tp']}. Give only one of them.")
            object.__setattr__(
                self, "launch", engine.launch_line(Deployment(engine.package.name, None, **given), "MODEL")
            )

    def _check_tasks(self) -> None:
        if self.tasks is None:
            if self.limit is not None or self.num_fewshot is not None or self.apply_chat_template:
                raise WorkbenchError("--limit, --num-fewshot and --apply-chat-template need --tasks.")
            return
        if not self.task_names:
            raise WorkbenchError(f"--tasks takes names or paths, such as arc_easy,piqa, and not {self.tasks!r}.")
        if self.reads_part:
            raise WorkbenchError("--tasks runs the whole model, so it takes no --sample or --layers.")
        limit, shots = self.limit, self.num_fewshot
        if limit is not None and not (isinstance(limit, int | float) and limit > 0 and (limit < 1 or limit % 1 == 0)):
            raise WorkbenchError(f"--limit must be a whole number of documents, or a share below 1, not {limit!r}.")
        if shots is not None and not (isinstance(shots, int) and shots >= 0):
            raise WorkbenchError(f"--num-fewshot must be a whole number, 0 or more, not {shots!r}.")

    @property
    def task_names(self) -> list[str]:
        """Empty unless all are text or paths."""
        given = self.tasks if isinstance(self.tasks, list | tuple) else [self.tasks]
        names: list[str] = []
        for one in given:
            if not isinstance(one, str | os.PathLike):
                return []
            names += (
                map(str.strip, one.split(",")) if isinstance(one, str) else [str(Path(one).expanduser().absolute())]
            )
        return list(dict.fromkeys(filter(None, names)))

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


def declared(*names: str, **defaults: object) -> list[Parameter]:
    """These options as keyword parameters. Those in `defaults` get that default."""
    every = signature(Options).parameters
    chosen = {name: every[name] for name in names} | {
        name: every[name].replace(default=defaults[name]) for name in defaults
    }
    return [chosen[name] for name in every if name in chosen]


def taking(keywords: list[Parameter]) -> Callable[[Callable[..., Made]], Callable[..., Made]]:
    """A function's parameter `options` is made from these keywords, which its signature shows in its place."""

    def decorate(function: Callable[..., Made]) -> Callable[..., Made]:
        own = signature(function)
        parameters = [*(one for one in own.parameters.values() if one.name != "options"), *keywords]
        shown = own.replace(parameters=[one.replace(annotation=python_type(one)) for one in parameters])

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Made:
            try:
                given = shown.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{function.__qualname__}() {error}") from None
            options = Options(**{one.name: given.pop(one.name, one.default) for one in keywords})
            return function(**given, options=options)

        call.__signature__ = shown  # type: ignore[attr-defined]
        return call

    return decorate


def flag_of(parameter: Parameter) -> Flag | None:
    return getattr(parameter.annotation, "__metadata__", [None])[0]


def python_type(parameter: Parameter) -> Any:
    return parameter.annotation.__origin__ if flag_of(parameter) else parameter.annotation
