"""The public functions. Heavy imports wait until they are needed, so a header audit never loads torch."""

import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial, wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import Access
from workbench.checkpoint.sources import HasCheckpoint, Source, open_checkpoint
from workbench.diagnosis.finding import OnFinding, ignore_finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.engines import ENGINES, clean_line
from workbench.engines.server import base_url
from workbench.errors import WorkbenchError
from workbench.formats import SCHEME_CHOICES
from workbench.isolation import isolated
from workbench.jobs.command import COMMANDS, Command
from workbench.jobs.job import Job
from workbench.jobs.matrix import check_matrix
from workbench.options import DEPLOYING, GPU_CHOICES, MEASURING, RUNNING, SCORING, Flag, Options, declared, taking
from workbench.paths import user_path
from workbench.progress import Progress, silent
from workbench.result import Generation, JobResult
from workbench.views.result import Result, as_result
from workbench.weight_sync.senders import SENDERS

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.weight_sync.given import Given

Takes = ParamSpec("Takes")
Made = TypeVar("Made")
Folder = str | os.PathLike[str]
Model = Annotated[Source, Flag("A folder, or a hub id such as org/model or org/model@revision.", positional=True)]
Reference = Annotated[Source | None, Flag("The BF16 original: a folder, a hub id, or for `compare` a recording.")]
_SENDERS = f"{', '.join(SENDERS)}."


def command(*options: str, tells_findings: bool = False, **defaults: object) -> Callable[..., Callable[..., Any]]:
    """Makes a function of a `Job` into a public function, and a command whose help is its first paragraph.

    Both also take the shared `options` that are named, and those in `defaults` with that default.
    """

    def publish(function: Callable[..., Any]) -> Callable[..., Any]:
        COMMANDS[function.__name__] = made = Command(function, declared(*options, **defaults), tells_findings)

        def run(*, progress: Progress = silent, on_finding: OnFinding = ignore_finding, **given: Any) -> Any:
            answer = made.run(progress=progress, on_finding=on_finding, **given)
            return as_result(answer) if made.gives_result else answer

        progress, on_finding, _ = signature(run).parameters.values()
        shown = [*made.own, progress, on_finding] if tells_findings else [*made.own, progress]
        gives = Result if made.gives_result else signature(function).return_annotation
        wraps(function)(run).__signature__ = Signature(shown, return_annotation=gives)  # type: ignore[attr-defined]
        call = taking(made.shared)(run)

        @wraps(call)
        def with_defaults(*args: Any, **given: Any) -> Any:
            first = args[0] if args else given.get(made.own[0].name)
            defaults = getattr(first, "command_defaults", {})  # of a model from `load_model`
            left = made.parameters.keys() - {one.name for one in made.own[: len(args)]}
            return call(*args, **{name: defaults[name] for name in left & defaults.keys()} | given)

        return isolated(with_defaults)

    return publish


@command(*DEPLOYING, "tp", "hide_modules_to_not_convert", "sample", "layers", tells_findings=True)
def audit(
    job: Job, model: Model, *, values: Annotated[bool, Flag("Also read every tensor, for NaN and bad scales.")] = False
) -> JobResult:
    """Compare what the config intends, what is stored, and what the engine builds. Reads headers only."""
    values = values or job.options.reads_part
    return job.audit(job.open(model, values=values, access="once"), values)


@command("engine", "launch")
def matrix(
    job: Job,
    model: Model,
    *,
    gpu: Annotated[str | Sequence[str], Flag(f"{GPU_CHOICES} Repeat it; by default all those named.", list[str])] = (),
    tp: Annotated[int | Sequence[int], Flag("A parallel size. Repeat it; by default 1, 2, 4 and 8.", list[int])] = (),
) -> JobResult:
    """One table for a model card: each GPU and parallel size, with its status, kernels and memory."""
    return check_matrix(job.open(model, values=False), _listed(gpu), _listed(tp), job.options, job.progress)


@command(
    *MEASURING,
    "tp",
    "hide_modules_to_not_convert",
    "sample",
    "layers",
    "kernel",
    "max_kl",
    "baseline",
    *SCORING,
    tells_findings=True,
)
def compare(
    job: Job,
    model: Model,
    reference: Reference = None,
    *,
    server: Annotated[
        str | None, Flag("The URL of an OpenAI-compatible server that serves MODEL.", without_secrets=base_url)
    ] = None,
) -> JobResult:
    """Run FP8 beside BF16, layer by layer, and name the module and the cause of any fault.

    The model is run as the engine would load it. `reference` may also be a file from `record`. With the URL of a
    `server`, it also says whether that computes this checkpoint.
    """
    from workbench.jobs.connect import connect
    from workbench.jobs.gate import Gate
    from workbench.jobs.tasks import TaskRun

    if server is not None and job.options.reads_part:
        raise WorkbenchError("--server is held against the whole model, so it takes no --sample or --layers.")
    gate, running = Gate(job.options, reference is not None), None
    access: Access = "once" if server is None and not job.options.tasks else "keep"  # these run the layers again
    checkpoint = job.open(model, access=access)
    original = None if reference is None else job.open_reference(reference, checkpoint, access=access)
    if job.options.sample is not None:
        return job.sample("compare", checkpoint, original if isinstance(original, Checkpoint) else None)
    if server is not None:  # first, so that a wrong URL costs no time
        running, job.options = connect(server, checkpoint.name, job.options)
    tasks = TaskRun.prepare(checkpoint, original, job.options, job.progress)
    compared = job.compare(checkpoint, original, running)
    return tasks.applied(gate.applied(compared.result), compared)


@command(*MEASURING)
def diff(job: Job, old: Model, new: Model) -> JobResult:
    """Name what changed between two checkpoints of one model, and measure KL between them as they are served."""
    from workbench.jobs.diff import diff_checkpoints

    return diff_checkpoints(job.open(old, access="once"), job.open(new, access="once"), job.options, job.progress)


@command("prompts", "tokens", "device", "memory")
def record(job: Job, reference: Model, out: Annotated[Folder, Flag("A new file, for --reference.", Path)]) -> JobResult:
    """Save a reference's token ids and log-probabilities, so that later comparisons need no BF16 weights."""
    from workbench.jobs.record import record_reference

    return record_reference(job.open(reference, access="once"), user_path(out), job.options, job.progress)


@command(*MEASURING, "tp")
def plan(
    job: Job,
    model: Model,
    reference: Annotated[Source, Flag("The BF16 original: a folder or a hub id.")],
    *,
    extra: Annotated[str | int, Flag("The bytes to add, such as 10% or 2GB.")] = "10%",
    out: Annotated[Folder | None, Flag("A new folder for the planned checkpoint.", Path)] = None,
    scheme: Annotated[str | Sequence[str] | None, Flag("A scheme to measure beside it. Repeat it.", list[str])] = None,
) -> JobResult:
    """Choose what to keep in BF16 by KL saved per byte, and measure that on prompts that did not choose it."""
    from workbench.jobs.plan import plan_precision
    from workbench.jobs.session import Session

    session = Session(job.open(model), job.open(reference), job.options)
    return plan_precision(session, extra, _listed(scheme), None if out is None else user_path(out), job.progress)


@command(*RUNNING, "hide_modules_to_not_convert")
def generate(
    job: Job,
    model: Model,
    prompt: Annotated[str, Flag("What to ask.")],
    *,
    max_tokens: Annotated[int, Flag("The most tokens to make.")] = 32,
    raw: Annotated[bool, Flag("Leave out the chat template.")] = False,
) -> Generation:
    """Decode greedily from the model as the engine would load it."""
    from workbench.jobs.generate import generate_as_loaded

    return generate_as_loaded(job.open(model), prompt, max_tokens, raw, job.options, job.progress)


@command(*MEASURING, "tp", "hide_modules_to_not_convert")
def fix(
    job: Job,
    model: Model,
    out: Annotated[Folder | None, Flag("A new folder for the fixed checkpoint.", Path)] = None,
    *,
    reference: Reference = None,
    dry_run: Annotated[bool, Flag("Show and measure the fixes, and write nothing.")] = False,
    plan: Annotated[Folder | None, Flag("Replay a saved plan instead of choosing fixes.", Path)] = None,
    values: Annotated[bool | None, Flag("Read every tensor. By default, for models up to 8 GB.")] = None,
    keep_bf16: Annotated[int, Flag("Keep this many of the costliest layers in BF16.")] = 0,
    link: Annotated[bool, Flag("Hard-link untouched shards instead of copying them.")] = False,
) -> JobResult:
    """Apply the smallest set of fixes that clears the errors, check again, and write a new checkpoint."""
    from workbench.jobs.fix import fix_checkpoint
    from workbench.jobs.session import Session

    if out is None and not dry_run:
        raise WorkbenchError("Say where to write with --out, or only look with --dry-run.")
    folder, replay = None if dry_run or out is None else user_path(out), None if plan is None else user_path(plan)
    session = Session(job.open(model), None if reference is None else job.open(reference), job.options)
    return fix_checkpoint(session, folder, replay, values, keep_bf16, link, job.progress)


@command(*DEPLOYING, engine="rules")
def quantize(
    job: Job,
    model: Model,
    out: Annotated[Folder, Flag("A new folder for the FP8 checkpoint.", Path)],
    *,
    scheme: Annotated[str, Flag(SCHEME_CHOICES)] = "block",
    ignore: Annotated[str | Sequence[str], Flag("A name, glob or re: pattern to keep in BF16.", list[str])] = (),
    pow2_scales: Annotated[
        bool | None, Flag("Block scales that are powers of two. By default, as the deployment needs.")
    ] = None,
) -> JobResult:
    """Write a BF16 model as FP8 that the engine loads, and audit it. Routers and the head stay in BF16."""
    from workbench.jobs.quantize import quantize_checkpoint

    source, folder = job.open(model, access="once"), user_path(out)
    return quantize_checkpoint(source, folder, scheme, _listed(ignore), pow2_scales, job.options, job.progress)


@command(*MEASURING)
def sync(
    job: Job,
    model: Model,
    trainer: Annotated[Source, Flag("The trainer's checkpoint, in BF16 or FP32.")],
    sender: Annotated[str | Callable[..., Any] | Iterable[Any], Flag(_SENDERS, required=True)] = "workbench",
    *,
    measure: Annotated[bool, Flag("Run the synced model, or read headers only.")] = True,
    trainer_fp8: Annotated[Source | None, Flag("The trainer's own codes and scales, if it runs FP8 itself.")] = None,
) -> JobResult:
    """Check an RL weight update: what the sender sends against what the engine holds.

    `sender` is a built-in one's name, a predicate that says by tensor name what is quantized, a function from the
    trainer's `(name, tensor)` pairs to those that are sent, or the sent pairs themselves. `trainer_fp8` is held against
    the codes of `model`, or against the sent pairs where those are given.
    """
    from workbench.jobs.sync import check_sync

    served, trained = (job.open(source, values=measure or trainer_fp8 is not None) for source in (model, trainer))
    codes = None if trainer_fp8 is None else job.open(trainer_fp8)
    return check_sync(served, trained, sender, job.options, measure, job.progress, codes)


@command(*RUNNING, "tp", tokens=8192)
def mismatch(
    job: Job,
    model: Model,
    trainer: Annotated[Source, Flag("The trainer's BF16 checkpoint, at the step that the rollouts are from.")],
    rollouts: Annotated[
        Folder | Iterable[Any], Flag("Token ids with their log-probabilities, as JSON Lines or tensors.", Path)
    ],
    *,
    previous: Annotated[Source | None, Flag("The trainer's checkpoint of an earlier step, to try as stale.")] = None,
    temperature: Annotated[float, Flag("That the trainer divides logits by, for rows that state none.")] = 1.0,
    cap: Annotated[float, Flag("On the importance ratio.")] = 2.0,
    bf16_layers: Annotated[str | Collection[int] | None, Flag("Try these layers in BF16, such as 0-3,60.")] = None,
) -> JobResult:
    """Say whether the gap between an RL run's rollout and trainer log-probabilities is normal, and what it is made of.

    `model` is the checkpoint that the engine was started from. `rollouts` may also be rows, or a batch of columns.
    """
    from workbench.jobs.mismatch.job import Asked, explain_mismatch

    checkpoints = job.open(model), job.open(trainer), None if previous is None else job.open(previous)
    return explain_mismatch(Asked(*checkpoints, rollouts, temperature, cap, bf16_layers), job.options, job.progress)


@command("prompts", "device", "memory", "layers", "engine", tokens=256)
def trace(
    job: Job,
    llm: object = None,
    *,
    model: Annotated[Source | None, Flag("The checkpoint that it serves.", positional=True, required=True)] = None,
    launch: Annotated[
        str | None,
        Flag(
            "The line that you serve with. It is parsed, and given to no shell. With --dump, nothing is started.",
            without_secrets=clean_line,
        ),
    ] = None,
    dump: Annotated[Folder | None, Flag("A folder from --save, or from an engine's own dumper.", Path)] = None,
    save: Annotated[Folder | None, Flag("A new folder for the recorded tensors.", Path)] = None,
    reproducer: Annotated[Folder | None, Flag("A new folder for what a maintainer needs.", Path)] = None,
    server: Annotated[
        str | None, Flag("Also check this server, which need not be in eager mode.", without_secrets=base_url)
    ] = None,
    quote_prompts: bool = False,
) -> JobResult:
    """Find the module that a running engine computes wrongly, and name the cause.

    `llm` is a live engine in eager mode, or a transformers model. It is left as it was. With `launch` or `dump`, it
    may be the checkpoint instead. `quote_prompts` lets the reproducer hold what was computed from your prompts.
    """
    from workbench.jobs.trace import Tracing, trace_engine
    from workbench.views.reproducer import render_readme

    if model is None and isinstance(llm, str | os.PathLike | Checkpoint | HasCheckpoint):
        llm, model = None, llm
    if (llm is None) == (launch is None and dump is None):
        raise WorkbenchError("Say what to trace with one of --launch LINE, --dump DIR and, in Python, a live engine.")
    if dump is not None and job.options.prompts is not None:
        raise WorkbenchError("--dump has its own tokens, so it takes no --prompts.")
    folders = {"dump": dump, "save": save, "reproducer": reproducer}
    paths = {name: None if path is None else user_path(path) for name, path in folders.items()}
    asked = Tracing(
        model=model, live=llm, launch=launch, server=server, quote_prompts=quote_prompts, readme=render_readme, **paths
    )
    result = trace_engine(job, asked)
    job.reproduce = f"workbench.trace(llm, tokens={job.options.tokens})"  # no command line reaches a live engine
    if llm is None:
        job.reproduce = COMMANDS["trace"].line(job.options, model=model, server=server, **folders)
        if launch is not None and result.traced:  # as it was started, with no secret
            job.reproduce += f" --launch {shlex.quote(result.traced.launch or clean_line(launch))}"
    return result


def _listed(given: Any) -> Any:
    """Python takes one value or several, where a flag repeats."""
    return [given] if isinstance(given, str | int) else given


def _awaited_in_a_loop(function: Callable[Takes, Made]) -> Callable[Takes, Made]:
    """For a function of a live engine. Within an event loop, an asynchronous engine makes it give an awaitable."""

    @wraps(function)
    def call(*args: Takes.args, **kwargs: Takes.kwargs) -> Any:
        live, work = args[0] if args else kwargs.get("llm"), partial(function, *args, **kwargs)
        return next(filter(None, (engine.awaitable(live, work) for engine in ENGINES.values())), None) or work()

    return call


@_awaited_in_a_loop
@isolated
def verify(
    llm: object,
    weights: "Given",
    *,
    model: Folder | None = None,
    layers: slice | None = None,
    progress: Progress = silent,
) -> Result:
    """Names each matrix that a live engine holds stale, swapped, unscaled or not at all. It changes nothing.

    `llm` is an `LLM`, an `AsyncLLM` or a server's URL. With an `AsyncLLM` inside an event loop, await the call.
    `weights` is a folder, a state dict or an iterator of `(name, tensor)` pairs, in BF16 or already quantized; or what
    `digest` gave. `model` is the served checkpoint, where this machine does not have it under the engine's name for it.
    `layers`, such as `slice(step % 4, None, 4)`, checks only those and what is outside all layers.
    """
    from workbench.jobs.verify import verify_engine

    return as_result(verify_engine(llm, weights, os.fspath(model) if model else None, layers, progress))


@_awaited_in_a_loop
def digest(
    llm: object,
    named_tensors: Iterable[tuple[str, "Tensor"]],
    *,
    model: Folder | None = None,
    layers: slice | None = None,
) -> Iterable[tuple[str, "Tensor"]]:
    """The same pairs, digested as they are sent. Give them to `verify` afterwards, in place of the weights.

    So nothing is gathered or quantized twice. Call it before the update starts, with other arguments as for `verify`.
    """
    from workbench.jobs.verify import Digested

    return isolated(partial(Digested, llm, named_tensors, os.fspath(model) if model else None, layers))()


class SyncQuantizer:
    """Turns a trainer's BF16 `(name, tensor)` pairs into what the engine serving `model` loads.

    Whatever the engine holds quantized is rounded to nearest on its own device, and sent with its scales under the
    served checkpoint's names. All else passes through. Build it once, and call it for each update.
    """

    @isolated
    def __init__(self, model: Source, *, engine: str = "rules") -> None:
        from workbench.weight_sync.quantizer import StreamQuantizer, needs_values

        served = open_checkpoint(model, values=False)
        if needs_values(served):
            served = open_checkpoint(model, commit=served.commit)
        self._quantize = StreamQuantizer(served, ModuleTable.load(served, Options(engine=engine).engines[0]).report)

    @isolated
    def __call__(self, named_tensors: Iterable[tuple[str, "Tensor"]]) -> Iterator[tuple[str, "Tensor"]]:
        return self._quantize(named_tensors)
