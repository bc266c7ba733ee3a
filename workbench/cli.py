"""The `fp8-workbench` command. Exit status: 0, sound; 1, broken or undecided; 2, could not run."""

import gc
import itertools
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial, wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from workbench import api
from workbench.diagnosis.finding import OnFinding, ignore_finding
from workbench.engines import DEFAULT_ENGINE, ENGINES, read_choice
from workbench.engines.gpus import GPUS
from workbench.errors import WorkbenchError
from workbench.jobs.options import DEFAULT_TOKENS
from workbench.jobs.outputs import check_outputs
from workbench.paths import cleaning_up_on_termination, user_path
from workbench.result import JobResult
from workbench.views.result import as_result, load_result
from workbench.views.saving import KINDS, check_replaceable, save
from workbench.views.terminal import plain, progress_bar, show_early, show_result

_NAMES = ", ".join(ENGINES)
_DEFAULT = DEFAULT_ENGINE.package

app = typer.Typer(
    help="Find, explain and fix faults in FP8 mixture-of-experts checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
engine_app = typer.Typer(help="Install and list the engines that can be asked.", no_args_is_help=True)
app.add_typer(engine_app, name="engine")

_ENGINE_HELP = f"auto, rules, {_NAMES}, NAME==VERSION or NAME=PYTHON. With no name, {_DEFAULT.title} is meant."
Model = Annotated[str, typer.Argument(help="A folder, or a hub id such as org/model or org/model@revision.")]
Reference = Annotated[
    str | None, typer.Option(help="The BF16 original: a folder, a hub id, or for `compare` a recording.")
]
Engine = Annotated[str, typer.Option(help=_ENGINE_HELP)]
Engines = Annotated[list[str] | None, typer.Option(help=f"{_ENGINE_HELP} Repeat it to ask several.")]
Tp = Annotated[int, typer.Option(help="The tensor-parallel size.")]
_GPU_HELP = f"{', '.join(GPUS)}, or a compute capability such as 12.0."
Gpu = Annotated[str | None, typer.Option(help=f"{_GPU_HELP} By default this machine's card, or else h100.")]
Launch = Annotated[str | None, typer.Option(help="The line that you serve with. It is only read, never run.")]
Hide = Annotated[
    bool,
    typer.Option("--hide-modules-to-not-convert", help="What-if: keep that list from the engine, as old releases did."),
]
Prompts = Annotated[
    Path | None, typer.Option(help="A prompt a line; or JSON, JSON Lines or CSV with text, prompt or messages.")
]
Tokens = Annotated[int, typer.Option(help="The most tokens to measure.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default CUDA where there is one.")]
Memory = Annotated[str | None, typer.Option(help="A budget such as 4GB. By default 80% of what is free.")]
Sample = Annotated[str | None, typer.Option(help="Read only this much, such as 500MB or 2%, spread over the model.")]
Layers = Annotated[str | None, typer.Option(help="Read only these layers, such as 0-3,60.")]
_Job = tuple[Callable[..., JobResult], dict[str, Any]]  # and its arguments, which carry the command's own names


@dataclass(frozen=True)
class _Shared:
    """The options of every command that gives a result."""

    json: Annotated[Path | None, typer.Option(help="Also write the result as JSON.")] = None
    html: Annotated[Path | None, typer.Option(help="Also write a report that opens offline.")] = None
    markdown: Annotated[Path | None, typer.Option(help="Also write a summary to paste into a bug report.")] = None
    strict: Annotated[bool, typer.Option(help="Exit with 1 if the status is undecided.")] = True
    quote_prompts: Annotated[
        bool, typer.Option("--quote-prompts", help="Let the report and the summary quote your prompts.")
    ] = False


def _result_command(command: Callable[..., _Job]) -> Callable[..., None]:
    """Adds the shared options to a command, and runs the job that it names."""
    own, shared = signature(command).parameters, signature(_Shared).parameters

    @wraps(command)
    def run(**given: Any) -> None:
        options = _Shared(**{name: given.pop(name) for name in shared})
        _run(*command(**given), options)

    run.__signature__ = Signature([*own.values(), *shared.values()])  # type: ignore[attr-defined]
    return app.command()(run)


def _run(job: Callable[..., JobResult], arguments: dict[str, Any], shared: _Shared) -> None:
    asked = [(name, value) for name, value in (*arguments.items(), *vars(shared).items()) if value is not None]
    files = [(user_path(path), kind) for kind, path in asked if kind in KINDS]
    given = {name: value for name, value in asked if name in arguments and name not in KINDS}
    check_outputs(
        [path for path, _ in files],
        sources=(given[name] for name in ("model", "reference", "trainer", "old", "new") if name in given and files),
        inputs=(user_path(given[name]) for name in ("prompts", "plan", "path", "baseline") if name in given),
        export=user_path(given["out"]) if "out" in given else None,
    )
    for path, kind in files:
        check_replaceable(path, kind)
    with progress_bar() as progress:
        result = as_result(job(**given, progress=progress))
    piped = any(str(path) in ("/dev/stdout", "/dev/fd/1") for path, _ in files)
    with redirect_stdout(sys.stderr if piped else sys.stdout):  # so that the pipe gets only the file
        show_result(result)
        refusals = []
        for path, kind in files:
            try:
                save(result, kind, path, shared.quote_prompts)
                Console().print(plain(f"Wrote {path}"), soft_wrap=True)
            except WorkbenchError as refusal:  # the others may hold hours of work
                refusals.append(str(refusal))
    if refusals:
        raise WorkbenchError(" ".join(refusals))
    raise typer.Exit({"sound": 0, "broken": 1, "undecided": int(shared.strict)}[result.status])


@_result_command
def demo(out: Annotated[Path, typer.Option(help="Where the models and the report go.")] = Path("fp8-demo")) -> _Job:
    """Break a tiny trained model, diagnose it and fix it. Needs no network, GPU or engine."""
    from workbench.jobs.demo import run_demo

    numbered = (user_path(out) / f"run-{number}" for number in itertools.count(2))
    taken = ("broken", "fixed", "report.html", "result.json")
    folder = next(
        f for f in itertools.chain([user_path(out)], numbered) if not any((f / name).exists() for name in taken)
    )
    return run_demo, {"folder": folder, "json": folder / "result.json", "html": folder / "report.html"}


@app.command()
def lab(
    model: Annotated[str | None, typer.Argument(help="A folder or a hub id. By default, the demo.")] = None,
    reference: Reference = None,
    folder: Annotated[Path, typer.Option(help="Where your copy of the notebooks goes.")] = Path("fp8-notebooks"),
    port: Annotated[int | None, typer.Option(help="JupyterLab's port.")] = None,
    browser: Annotated[bool, typer.Option(help="Open a browser.")] = True,
) -> None:
    """Open the workbench in JupyterLab."""
    from workbench.views.lab import launch_lab

    launch_lab(model, reference, folder, port, browser)


@_result_command
def audit(
    model: Model,
    values: Annotated[bool, typer.Option("--values", help="Also read every tensor, for NaN and bad scales.")] = False,
    tp: Tp = 1,
    engine: Engines = None,
    gpu: Gpu = None,
    launch: Launch = None,
    hide_modules_to_not_convert: Hide = False,
    sample: Sample = None,
    layers: Layers = None,
) -> _Job:
    """Compare what the config intends, what is stored, and what the engine builds. Reads headers only."""
    arguments = dict(locals())
    gc.disable()  # a million small objects and no cycles: collecting would double the time
    return partial(api.audit, on_finding=_early(model)), arguments


@_result_command
def matrix(
    model: Model,
    gpu: Annotated[list[str] | None, typer.Option(help=f"{_GPU_HELP} Repeat it; by default all those named.")] = None,
    tp: Annotated[list[int] | None, typer.Option(help="A parallel size. Repeat it; by default 1, 2, 4 and 8.")] = None,
    engine: Engines = None,
    launch: Launch = None,
) -> _Job:
    """One table for a model card: each GPU and parallel size, with its status, kernels and memory."""
    return api.matrix, dict(locals())


@_result_command
def compare(
    model: Model,
    reference: Reference = None,
    server: Annotated[
        str | None, typer.Option(help="The URL of an OpenAI-compatible server that serves MODEL.")
    ] = None,
    prompts: Prompts = None,
    tokens: Tokens = DEFAULT_TOKENS,
    device: Device = None,
    memory: Memory = None,
    kernel: Annotated[
        str, typer.Option(help=f"auto, torch (our emulation) or {_DEFAULT.name} (its own fused-MoE kernel).")
    ] = "auto",
    tp: Tp = 1,
    engine: Engines = None,
    gpu: Gpu = None,
    launch: Launch = None,
    hide_modules_to_not_convert: Hide = False,
    sample: Sample = None,
    layers: Layers = None,
    max_kl: Annotated[float | None, typer.Option(help="Fail if KL is above this.")] = None,
    baseline: Annotated[Path | None, typer.Option(help="Fail if KL has risen since this --json result.")] = None,
    card: Annotated[Path | None, typer.Option(help="Also write a section for a model card.")] = None,
) -> _Job:
    """Run FP8 beside BF16, layer by layer, and name the module and the cause of any fault."""
    return partial(api.compare, on_finding=_early(model, reference)), dict(locals())


def _early(*sources: str | None) -> OnFinding:
    """Findings are shown as they come on a terminal, and wherever a download may take hours."""
    remote = any(source and not os.path.exists(os.path.expanduser(source)) for source in sources)  # noqa: PTH110, PTH111
    return show_early if remote or sys.stderr.isatty() else ignore_finding


@_result_command
def diff(
    old: Model,
    new: Model,
    prompts: Prompts = None,
    tokens: Tokens = DEFAULT_TOKENS,
    device: Device = None,
    memory: Memory = None,
    engine: Engine = "auto",
    gpu: Gpu = None,
    launch: Launch = None,
) -> _Job:
    """Name what changed between two checkpoints of one model, and measure KL between them."""
    return api.diff, dict(locals())


@_result_command
def record(
    reference: Model,
    out: Annotated[Path, typer.Option(help="A new file, for --reference.")],
    prompts: Prompts = None,
    tokens: Tokens = DEFAULT_TOKENS,
    device: Device = None,
    memory: Memory = None,
) -> _Job:
    """Save a reference's token ids and log-probabilities, so that later comparisons need no BF16 weights."""
    return api.record, dict(locals())


@_result_command
def plan(
    model: Model,
    reference: Annotated[str, typer.Option(help="The BF16 original: a folder or a hub id.")],
    extra: Annotated[str, typer.Option(help="The bytes to add, such as 10% or 2GB.")] = "10%",
    out: Annotated[Path | None, typer.Option(help="A new folder for the planned checkpoint.")] = None,
    plan_file: Annotated[Path | None, typer.Option("--plan", help="Write the plan, for `fix --plan`.")] = None,
    ignore_list: Annotated[Path | None, typer.Option(help="Write llm-compressor's `ignore`, as JSON.")] = None,
    scheme: Annotated[list[str] | None, typer.Option(help="A scheme to measure beside it. Repeat it.")] = None,
    prompts: Prompts = None,
    tokens: Tokens = DEFAULT_TOKENS,
    device: Device = None,
    memory: Memory = None,
    tp: Tp = 1,
    engine: Engines = None,
    gpu: Gpu = None,
    launch: Launch = None,
) -> _Job:
    """Choose what to keep in BF16 by KL saved per byte, and measure that on prompts that did not choose it."""
    return api.plan, dict(locals())


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="What to ask.")],
    max_tokens: int = 32,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
    device: Device = None,
    memory: Memory = None,
    engine: Engine = "auto",
    gpu: Gpu = None,
    launch: Launch = None,
    hide_modules_to_not_convert: Hide = False,
) -> None:
    """Decode greedily from the model as the engine would load it."""
    arguments = dict(locals())
    with progress_bar() as progress:
        made = api.generate(**arguments, progress=progress)
    for note in made.notes:
        Console(stderr=True).print(plain(note, "dim"))
    Console().print(plain(made.text).plain, markup=False, highlight=False, emoji=False, soft_wrap=True)


@_result_command
def fix(
    model: Model,
    out: Annotated[Path | None, typer.Option(help="A new folder for the fixed checkpoint.")] = None,
    reference: Reference = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show and measure the fixes, and write nothing.")] = False,
    plan: Annotated[Path | None, typer.Option(help="Replay a saved plan instead of choosing fixes.")] = None,
    values: Annotated[bool | None, typer.Option(help="Read every tensor. By default, for models up to 8 GB.")] = None,
    keep_bf16: Annotated[int, typer.Option(help="Keep this many of the costliest layers in BF16.")] = 0,
    prompts: Prompts = None,
    tokens: Tokens = DEFAULT_TOKENS,
    device: Device = None,
    memory: Memory = None,
    tp: Tp = 1,
    engine: Engines = None,
    gpu: Gpu = None,
    launch: Launch = None,
    hide_modules_to_not_convert: Hide = False,
    link: Annotated[bool, typer.Option("--link", help="Hard-link untouched shards instead of copying them.")] = False,
) -> _Job:
    """Apply the smallest set of fixes that clears the errors, check again, and write a new checkpoint."""
    return api.fix, dict(locals())


@_result_command
def quantize(
    model: Model,
    out: Annotated[Path, typer.Option(help="A new folder for the FP8 checkpoint.")],
    scheme: Annotated[
        str, typer.Option(help="FP8: block, channel or tensor. 4-bit weights: nvfp4, mxfp4 or int4.")
    ] = "block",
    ignore: Annotated[list[str] | None, typer.Option(help="A name, glob or re: pattern to keep in BF16.")] = None,
    pow2_scales: Annotated[
        bool | None, typer.Option(help="Block scales that are powers of two. By default, as the deployment needs.")
    ] = None,
    engine: Engine = "rules",
    gpu: Gpu = None,
    launch: Launch = None,
) -> _Job:
    """Write a BF16 model as FP8 that the engine loads. Routers and the head stay in BF16."""
    return api.quantize, dict(locals())


@_result_command
def sync(
    model: Model,
    trainer: Annotated[str, typer.Option(help="The trainer's BF16 checkpoint.")],
    sender: Annotated[str, typer.Option(help="verl-0.9.0, verl-0.9.1, slime, prime-rl or workbench.")],
    measure: Annotated[bool, typer.Option(help="Run the synced model, or read headers only.")] = True,
    prompts: Prompts = None,
    tokens: Tokens = DEFAULT_TOKENS,
    device: Device = None,
    memory: Memory = None,
    engine: Engine = "auto",
    gpu: Gpu = None,
    launch: Launch = None,
) -> _Job:
    """Check an RL weight update: what the sender sends against what the engine holds."""
    return api.sync, dict(locals())


@_result_command
def report(result: Annotated[Path, typer.Argument(help="A file written by --json.")]) -> _Job:
    """Show a saved result again, with no model at hand."""
    return lambda path, progress: load_result(path), {"path": result}


@engine_app.command("install")
def install(
    version: Annotated[
        str, typer.Argument(help=f"NAME==VERSION, or a {_DEFAULT.title} release such as {_DEFAULT.tested}.")
    ],
) -> None:
    """Install an engine's release in an environment of its own."""
    engine, release = read_choice(version)
    package = engine.package
    with progress_bar() as progress:
        installed = package.install(package.tested if release is None else release, progress)
    Console().print(
        plain(f"{package.title} {installed.version} is ready: --engine {package.choice(installed.version)}")
    )


@engine_app.command("list")
def list_installed() -> None:
    """List the releases found, this Python's included."""
    for package in (engine.package for engine in ENGINES.values()):
        lines = [f"{package.choice(found.version)}  {found.python}" for found in package.installed()]
        nothing = f"No {package.title}. Add it with `fp8-workbench engine install {package.choice(package.tested)}`."
        Console().print(plain("\n".join(lines) or nothing), soft_wrap=True)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads slow a busy machine tenfold
    # oneDNN keeps the code that it compiles for a thousand shapes, and each expert's rows are another shape.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    gc.set_threshold(100_000)  # importing torch makes many objects and no garbage
    try:
        with cleaning_up_on_termination():
            app()
    except (WorkbenchError, OSError) as error:
        Console(stderr=True).print(plain(f"error: {error}"), soft_wrap=True)
        sys.exit(2)
    except Exception:  # status 1 would read as a fault in the checkpoint
        traceback.print_exc()
        print("This is a bug in fp8-workbench, not a finding about the checkpoint.", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # or Python spends a second on collecting what the system is about to free
