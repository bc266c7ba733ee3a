"""What an engine builds from a checkpoint. Each engine is a folder; other packages see only an `Engine`."""

from typing import Any

from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.vllm.engine import Vllm
from workbench.errors import WorkbenchError

DEFAULT_ENGINE: type[Engine] = Vllm
ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Vllm,)}


def choose_engine(choice: str, **settings: Any) -> Engine:
    """From one `--engine` option and the `Deployment`'s other fields. Starts nothing yet."""
    name, version = (choice, None) if choice in ENGINES else (DEFAULT_ENGINE.name, choice)
    return ENGINES[name](Deployment(name, version, **settings))


def read_launch(line: str) -> tuple[type[Engine], dict[str, Any]]:
    """The engine that a line starts, and the `Deployment` fields that it sets."""
    for engine in ENGINES.values():
        if (fields := engine.read_launch(line)) is not None:
            return engine, fields
    example = DEFAULT_ENGINE.launch_line(Deployment(DEFAULT_ENGINE.name, None, tp=4), "MODEL")
    raise WorkbenchError(f"--launch starts no engine that is known here. Give a line such as `{example}`.")


def title_of(name: str) -> str:
    """A saved result may name an engine that this release does not have."""
    return ENGINES[name].title if name in ENGINES else name
