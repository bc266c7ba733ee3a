"""From the `--engine` option to an engine."""

from workbench.engine.rules import Rules
from workbench.engine.story import Engine
from workbench.errors import WorkbenchError


def choose_engine(choice: str) -> Engine:
    if choice in ("auto", "rules"):
        return Rules()
    raise WorkbenchError(f"--engine {choice}: only the rules are available.")
