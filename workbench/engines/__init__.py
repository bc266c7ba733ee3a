"""What an engine builds from a checkpoint. Each engine is a folder; other packages see only an `Engine`."""

import re
from collections.abc import Iterable
from typing import Any

from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.launch import is_bare
from workbench.engines.sglang.engine import Sglang
from workbench.engines.transformers.engine import Transformers
from workbench.engines.vllm.engine import Vllm
from workbench.engines.vllm.worker.extension import WorkerExtension as WorkerExtension
from workbench.errors import WorkbenchError

DEFAULT_ENGINE: type[Engine] = Vllm
ENGINES: dict[str, type[Engine]] = {engine.package.name: engine for engine in (Vllm, Sglang, Transformers)}
SENT_TO_BY_NAME = (Sglang.package.name,)  # verl cannot look into their models, so it chooses tensors by name


def read_choice(choice: str, unnamed: type[Engine] = DEFAULT_ENGINE) -> tuple[type[Engine], str | None]:
    """From `NAME`, `NAME==VERSION` or `NAME=PATH`. A choice with no name means the `unnamed` engine."""
    name, equals, version = choice.partition("=")
    if name.lower() in ENGINES:
        return ENGINES[name.lower()], version.removeprefix("=") if equals else None
    return (DEFAULT_ENGINE if choice == "rules" else unnamed), (
        None if choice == "auto" and not unnamed.has_rules else choice
    )


def choose_engine(choice: str, **settings: Any) -> Engine:
    """From one `--engine` option and the `Deployment`'s other fields. Starts nothing yet."""
    engine, version = read_choice(choice)
    return engine(Deployment(engine.package.name, version, **settings))


def read_launch(line: str, likely: Iterable[type[Engine]] = ()) -> tuple[type[Engine], dict[str, Any]]:
    """The engine that a line starts, and the `Deployment` fields that it sets.

    Bare flags go to the engine whose variables stand before them, or else to the first `likely`.
    """
    named = [engine for name, engine in ENGINES.items() if re.search(rf"\b{name.upper()}_\w+=", line)]
    readers = dict.fromkeys((*named, *likely, *ENGINES.values()))
    read = ((engine, fields) for engine in readers if (fields := engine.read_launch(line)) is not None)
    if first := next(read, None):
        if not is_bare(line) and next(read, None):
            raise WorkbenchError("--launch starts more than one server. Give one of them at a time.")
        return first
    example = DEFAULT_ENGINE.launch_line(Deployment(DEFAULT_ENGINE.package.name, None, tp=4), "MODEL")
    raise WorkbenchError(f"--launch starts no engine that is known here. Give a line such as `{example}`.")


def clean_line(line: str, likely: Iterable[type[Engine]] = ()) -> str:
    """With only what matters, and so with no secret."""
    engine, given = read_launch(line, likely)
    return engine.launch_line(Deployment(engine.package.name, None, **given), "MODEL")


def title_of(name: str) -> str:
    """A saved result may name an engine that this release does not have."""
    return ENGINES[name].package.title if name in ENGINES else name
