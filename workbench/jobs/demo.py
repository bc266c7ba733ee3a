"""The founding bug on a tiny trained model: break it, diagnose it, fix it."""

from dataclasses import replace
from pathlib import Path

from workbench.checkpoint.sources import open_checkpoint
from workbench.checkpoint.writer import write_checkpoint
from workbench.engines import choose_engine
from workbench.fixes.quantizing import quantized
from workbench.intent import with_settings
from workbench.jobs.session import Session
from workbench.options import Options
from workbench.progress import Progress, silent
from workbench.resources import DEMO_MODEL, DEMO_PROMPT
from workbench.result import JobResult


def write_broken_model(out: Path) -> Path:
    """The demo model in FP8, with an `ignored_layers` that hides its real ignore list from the engine."""
    engine = choose_engine("rules")
    healthy = quantized(open_checkpoint(DEMO_MODEL), engine, engine.package.tested)
    write_checkpoint(with_settings(healthy, {"ignored_layers": ["lm_head"]}), out)
    return out


def run_demo(folder: Path, progress: Progress = silent) -> JobResult:
    broken = write_broken_model(folder / "broken")
    session = Session(broken, DEMO_MODEL, Options(engine="rules"))
    garbage = session.generate(DEMO_PROMPT, "broken", max_tokens=8, progress=progress)
    session.compare(progress)
    session.apply(session.choose(progress))
    result = session.compare(progress)
    session.export(folder / "fixed", progress)
    return replace(
        result,
        command="fix",
        generations=[garbage, session.generate(DEMO_PROMPT, "fixed", progress=progress)],
        out=str(folder / "fixed"),
        reproduce="fp8-workbench demo",
    )
