"""What an engine builds from a checkpoint. Each engine is a folder; other packages see only an `Engine`."""

from typing import Any

from workbench.engines.deployment import Deployment
from workbench.engines.engine import Engine
from workbench.engines.vllm.engine import Vllm

DEFAULT_ENGINE: type[Engine] = Vllm
ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Vllm,)}


def choose_engine(choice: str, **settings: Any) -> Engine:
    """From one `--engine` option and the `Deployment`'s other fields. Starts nothing yet."""
    name, version = (choice, None) if choice in ENGINES else (DEFAULT_ENGINE.name, choice)
    return ENGINES[name](Deployment(name, version, **settings))


def title_of(name: str) -> str:
    """A saved result may name an engine that this release does not have."""
    return ENGINES[name].title if name in ENGINES else name
