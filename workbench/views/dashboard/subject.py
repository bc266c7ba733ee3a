"""What the dashboard was asked to open."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.writer import write_checkpoint
from workbench.engines import DEFAULT_ENGINE, read_choice, read_launch
from workbench.options import Options
from workbench.resources import DEMO_MODEL


@dataclass(frozen=True)
class Subject:
    model: str
    reference: str | None = None
    options: Options = field(default_factory=Options)
    demo: bool = False
    trainer: str | None = None  # for the sync check, where it is not the reference
    server: str | None = None

    @property
    def is_saved_result(self) -> bool:
        """A checkpoint may be named by its config.json too."""
        path = Path(os.path.expanduser(self.model))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        return path.suffix == ".json" and path.name != "config.json" and ".index." not in path.name and path.is_file()

    @property
    def is_on_hub(self) -> bool:
        return not os.path.exists(os.path.expanduser(self.model))  # noqa: PTH110, PTH111 (these never raise)


def by_rules(options: Options) -> Options | None:
    """None unless the built-in rules can stand in for the engine that is run, and for the one that is launched."""
    launched = read_launch(options.launch)[0] if options.launch else DEFAULT_ENGINE
    first = read_choice(options.engine_choices[0], launched)[0]
    return replace(options, engine="rules") if launched.has_rules and first.has_rules else None


def demo_subject(options: Options) -> Subject:
    """The tiny trained model with the router fault. It needs no engine, so `auto` means the rules where any apply."""
    folder = Path(_demo_folder().name)
    options = (by_rules(options) or options) if options.engine == "auto" else options
    return Subject(str(folder / "broken"), str(DEMO_MODEL), options, demo=True, trainer=str(folder / "trainer"))


@cache
def _demo_folder() -> tempfile.TemporaryDirectory[str]:
    from workbench.fixes.layout import relayout
    from workbench.jobs.demo import write_broken_model

    folder = tempfile.TemporaryDirectory(prefix="fp8-workbench-demo-")
    write_broken_model(Path(folder.name) / "broken")
    # Fused experts, as a trainer on transformers 5 holds them: that is what trips the senders.
    write_checkpoint(relayout(open_checkpoint(DEMO_MODEL), "fused"), Path(folder.name) / "trainer")
    return folder
