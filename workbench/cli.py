"""The `fp8-workbench` command. Exit status: 0, sound; 1, broken or undecided; 2, could not run."""

import gc
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from rich.console import Console

from workbench import api
from workbench.diagnosis.finding import OnFinding, ignore_finding
from workbench.engines import DEFAULT_ENGINE, ENGINES, read_choice
from workbench.errors import WorkbenchError
from workbench.jobs.command import COMMANDS, Command, flag_name
from workbench.jobs.outputs import check_outputs
from workbench.options import Flag, flag_of, python_type
from workbench.paths import cleaning_up_on_termination, user_path
from workbench.result import JobResult
from workbench.views.result import as_result, load_result
from workbench.views.saving import check_replaceable, save
from workbench.views.terminal import plain, progress_bar, show_early, show_result

_DEFAULT = DEFAULT_ENGINE.package
_RELEASE_HELP = f"NAME==VERSION, or a {_DEFAULT.title} release such as {_DEFAULT.tested}."
# The flags that save a result, by the kind of file: those of every command, and those of one.
_FILES = {
    "json": "Also write the result as JSON.",
    "html": "Also write a report that opens offline.",
    "markdown": "Also write a summary to paste into a bug report.",
}
_OWN_FILES = {
    "compare": {"card": "Also write a section for a model card."},
    "plan": {"plan": "Write the plan, for `fix --plan`.", "ignore_list": "Write llm-compressor's `ignore`, as JSON."},
}

app = typer.Typer(
    help="Find, explain and fix faults in FP8 mixture-of-experts checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
engine_app = typer.Typer(help="Install and list the engines that can be asked.", no_args_is_help=True)
app.add_typer(engine_app, name="engine")


@dataclass(frozen=True, kw_only=True)
class _Outputs:
    """What the command line does with a result."""

    files: list[tuple[Path, str]]  # each with its kind
    strict: Annotated[bool, Flag("Exit with 1 if the status is undecided.")] = True
    quote_prompts: Annotated[bool, Flag("Let the report and the summary quote your prompts.")] = False
    verbose: Annotated[bool, Flag("Print every table, finding and check, and not only the answer.")] = False

    def check(self, sources: Iterable[str] = (), inputs: Iterable[Path] = (), export: Path | None = None) -> None:
        """Before the work, which may take hours."""
        if self.files:
            check_outputs(
                [path for path, _ in self.files], sources, map(user_path, inputs), export and user_path(export)
            )
        for path, kind in self.files:
            check_replaceable(path, kind)

    def deliver(self, record: JobResult) -> None:
        result, refusals = as_result(record), []
        piped = any(str(path) in ("/dev/stdout", "/dev/fd/1") for path, _ in self.files)
        with redirect_stdout(sys.stderr if piped else sys.stdout):  # so that the pipe gets only the file
            written = [f"Wrote {path}" for path, _ in self.files]
            show_result(result, self.verbose, written)
            for (path, kind), line in zip(self.files, written, strict=True):
                try:
                    save(result, kind, path, self.quote_prompts)
                    Console().print(plain(line), soft_wrap=True)
                except WorkbenchError as refusal:  # the others may hold hours of work
                    refusals.append(str(refusal))
        if refusals:
            raise WorkbenchError(" ".join(refusals))
        raise typer.Exit({"sound": 0, "broken": 1, "undecided": int(self.strict)}[result.status])


def _add(function: Callable[..., None], command: Command | None = None) -> None:
    """With the name, help and flags of `command`, or its own. One that takes `outputs` gets their flags too."""
    described, own = command.function if command else function, signature(function).parameters
    name, parameters = described.__name__, list((command.parameters if command else own).values())
    kinds = _OWN_FILES.get(name, {}) | _FILES if "outputs" in own else {}
    for kind, text in kinds.items():
        parameters.append(Parameter(kind, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[Path, Flag(text)]))
    if kinds:
        parameters += signature(_Outputs).parameters.values()

    def run(**given: Any) -> None:
        if kinds:
            files = [(user_path(path), kind) for kind in kinds if (path := given.pop(kind))]
            flags = {name: given.pop(name) for name in ("strict", "quote_prompts", "verbose")}
            given["outputs"] = _Outputs(files=files, **flags)
        function(**{name: value for name, value in given.items() if value is not None})

    run.__signature__ = Signature([_for_typer(one, flag) for one in parameters if (flag := flag_of(one))])  # type: ignore[attr-defined]
    app.command(name, help=(described.__doc__ or "").split("\n\n")[0])(run)


def _for_typer(parameter: Parameter, flag: Flag) -> Parameter:
    kind = flag.type or next(iter(get_args(python_type(parameter))), python_type(parameter))
    # A flag that repeats has no default of its own: left out, it takes the function's.
    default = Parameter.empty if flag.required else None if get_origin(kind) is list else parameter.default
    names = [flag_name(parameter.name)] if default is False else []  # then it needs no --no-NAME
    described = typer.Argument(help=flag.help) if flag.positional else typer.Option(*names, help=flag.help)
    return parameter.replace(kind=Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, described])


def _judge(command: Command, /, outputs: _Outputs, **given: Any) -> None:
    sources = [given[name] for name in command.checkpoints if name in given]
    inputs = [value for name, value in given.items() if isinstance(value, Path) and name != "out"]
    outputs.check(sources, inputs, given.get("out"))
    if "quote_prompts" in command.parameters:
        given["quote_prompts"] = outputs.quote_prompts
    if command.tells_findings:
        given["on_finding"] = _early(sources)
    if command.name == "audit":
        gc.disable()  # a million small objects and no cycles: collecting would double the time
    with progress_bar() as progress:
        result = getattr(api, command.name)(**given, progress=progress)
    outputs.deliver(result)


def _early(sources: list[str]) -> OnFinding:
    """Findings are shown as they come on a terminal, and wherever a download may take hours."""
    remote = any(not os.path.exists(os.path.expanduser(source)) for source in sources)  # noqa: PTH110, PTH111
    return show_early if remote or sys.stderr.isatty() else ignore_finding


def _generate(**given: Any) -> None:
    with progress_bar() as progress:
        made = api.generate(**given, progress=progress)
    for note in made.notes:
        Console(stderr=True).print(plain(note, "dim"))
    Console().print(plain(made.text).plain, markup=False, highlight=False, emoji=False, soft_wrap=True)


@_add
def demo(
    outputs: _Outputs, out: Annotated[Path, Flag("Where the models and the report go.")] = Path("fp8-demo")
) -> None:
    """Break a tiny trained model, diagnose it and fix it. Needs no network, GPU or engine."""
    from workbench.jobs.demo import run_demo

    numbered = (user_path(out) / f"run-{number}" for number in itertools.count(2))
    taken = ("broken", "fixed", "report.html", "result.json")
    folder = next(
        f for f in itertools.chain([user_path(out)], numbered) if not any((f / name).exists() for name in taken)
    )
    outputs.files[:0] = (folder / "result.json", "json"), (folder / "report.html", "html")
    outputs.check()
    with progress_bar() as progress:
        result = run_demo(folder, progress)
    outputs.deliver(result)


@_add
def lab(
    model: Annotated[str | None, Flag("A folder or a hub id. By default, the demo.", positional=True)] = None,
    reference: Annotated[str | None, Flag("The BF16 original: a folder, a hub id or a recording.")] = None,
    folder: Annotated[Path, Flag("Where your copy of the notebooks goes.")] = Path("fp8-notebooks"),
    port: Annotated[int | None, Flag("JupyterLab's port.")] = None,
    browser: Annotated[bool, Flag("Open a browser.")] = True,
) -> None:
    """Open the workbench in JupyterLab."""
    from workbench.views.lab import launch_lab

    launch_lab(model, reference, folder, port, browser)


for _command in COMMANDS.values():
    _add(partial(_judge, _command) if _command.gives_result else _generate, _command)


@_add
def report(outputs: _Outputs, result: Annotated[Path, Flag("A file written by --json.", positional=True)]) -> None:
    """Show a saved result again, with no model at hand."""
    outputs.check(inputs=[result])
    outputs.deliver(load_result(result))


@engine_app.command("install")
def install(version: Annotated[str, typer.Argument(help=_RELEASE_HELP)]) -> None:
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
