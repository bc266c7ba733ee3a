"""The public functions. Heavy imports wait until they are needed, so a header audit never loads torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.sources import Source, open_checkpoint
from workbench.diagnosis.finding import OnFinding, ignore_finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.errors import WorkbenchError
from workbench.isolation import isolated
from workbench.jobs.audit import Audit, audit_checkpoint
from workbench.jobs.matrix import check_matrix
from workbench.jobs.options import DEFAULT_TOKENS, Options
from workbench.paths import user_path
from workbench.progress import Progress, silent
from workbench.result import Generation, JobResult
from workbench.views.result import Result, as_result

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.inputs.prompts import PromptSource
    from workbench.jobs.sync import SenderChoice
    from workbench.weight_sync.given import Given

Folder = str | os.PathLike[str]


@isolated
def audit(
    model: Source,
    *,
    values: bool = False,
    tp: int = 1,
    engine: str | Sequence[str] = "auto",
    hide_modules_to_not_convert: bool = False,
    gpu: str | None = None,
    launch: str | None = None,
    sample: str | int | None = None,
    layers: str | None = None,
    progress: Progress = silent,
    on_finding: OnFinding = ignore_finding,
) -> Result:
    """Compares each module's intent, stored form and engine form, from the headers. `values` reads tensors too."""
    options = Options(engine, tp, hide_modules_to_not_convert, gpu=gpu, launch=launch, sample=sample, layers=layers)
    values = values or options.reads_part
    checkpoint = open_checkpoint(model, values=values, stream=True, in_part=options.reads_part)
    if sample is None:
        return _counted(audit_checkpoint(checkpoint, options, values, progress, on_finding), checkpoint)
    from workbench.jobs.sample import sample_checkpoint

    audited = Audit.of(checkpoint, options, progress)
    return _counted(sample_checkpoint("audit", audited, None, options, progress), checkpoint)


def matrix(
    model: Source,
    *,
    gpu: str | Sequence[str] = (),
    tp: int | Sequence[int] = (),
    engine: str | Sequence[str] = "auto",
    launch: str | None = None,
    progress: Progress = silent,
) -> Result:
    """Says for each card and parallel size whether the model starts, on which kernels, and in how much memory."""
    gpus, sizes = [gpu] if isinstance(gpu, str) else gpu, [tp] if isinstance(tp, int) else tp
    options = Options(engine, launch=launch)
    return as_result(check_matrix(open_checkpoint(model, values=False), gpus, sizes, options, progress))


@isolated
def compare(
    model: Source,
    reference: Source | None = None,
    *,
    server: str | None = None,
    prompts: PromptSource = None,
    tokens: int = DEFAULT_TOKENS,
    device: str | None = None,
    memory: str | int | None = None,
    kernel: str = "auto",
    tp: int = 1,
    engine: str | Sequence[str] = "auto",
    hide_modules_to_not_convert: bool = False,
    gpu: str | None = None,
    launch: str | None = None,
    sample: str | int | None = None,
    layers: str | None = None,
    max_kl: float | None = None,
    baseline: Folder | None = None,
    progress: Progress = silent,
    on_finding: OnFinding = ignore_finding,
) -> Result:
    """Runs the model as the engine would load it beside its BF16 reference, layer by layer, and names what is wrong.

    `reference` may also be a file from `record`. With the URL of a `server`, it also says whether that computes this
    checkpoint.
    """
    from workbench.jobs.compare import compare_checkpoint, open_reference
    from workbench.jobs.connect import connect
    from workbench.jobs.gate import Gate
    from workbench.jobs.sample import sample_checkpoint
    from workbench.jobs.server import check_server

    given = engine, tp, hide_modules_to_not_convert, prompts, tokens, device, memory, kernel, gpu, launch
    options = Options(*given, sample=sample, layers=layers, max_kl=max_kl, baseline=baseline)
    if server is not None and options.reads_part:
        raise WorkbenchError("--server is held against the whole model, so it takes no --sample or --layers.")
    gate = Gate(options, reference is not None)
    # A server's check runs the layers several times.
    checkpoint = open_checkpoint(model, stream=server is None, in_part=options.reads_part)
    original = None if reference is None else open_reference(reference, checkpoint, options, stream=server is None)
    weights = original if isinstance(original, Checkpoint) else None
    # First, so that a wrong URL costs no time.
    running, options = (None, options) if server is None else connect(server, checkpoint.name, options)
    audited = Audit.of(checkpoint, options, progress)
    if sample is not None:
        return _counted(sample_checkpoint("compare", audited, weights, options, progress), checkpoint, weights)
    compared = compare_checkpoint(audited, original, options, progress, on_finding=on_finding)
    result = check_server(running, audited.table, compared, progress) if running else compared.result
    return _counted(gate.applied(result), checkpoint, weights)


@isolated
def diff(
    old: Source,
    new: Source,
    *,
    prompts: PromptSource = None,
    tokens: int = DEFAULT_TOKENS,
    device: str | None = None,
    memory: str | int | None = None,
    engine: str = "auto",
    gpu: str | None = None,
    launch: str | None = None,
    progress: Progress = silent,
) -> Result:
    """Names what changed between two checkpoints of one model, and measures KL between them as they are served."""
    from workbench.jobs.diff import diff_checkpoints

    options = Options(engine, prompts=prompts, tokens=tokens, device=device, memory=memory, gpu=gpu, launch=launch)
    before, after = (open_checkpoint(source, stream=True) for source in (old, new))
    return _counted(diff_checkpoints(before, after, options, progress), before, after)


@isolated
def record(
    reference: Source,
    out: Folder,
    *,
    prompts: PromptSource = None,
    tokens: int = DEFAULT_TOKENS,
    device: str | None = None,
    memory: str | int | None = None,
    progress: Progress = silent,
) -> Result:
    """Saves a reference's token ids and log-probabilities, which `compare` then takes in place of its weights."""
    from workbench.jobs.record import record_reference

    options = Options(prompts=prompts, tokens=tokens, device=device, memory=memory)
    checkpoint = open_checkpoint(reference, stream=True)
    return _counted(record_reference(checkpoint, user_path(out), options, progress), checkpoint)


@isolated
def plan(
    model: Source,
    reference: Source,
    *,
    extra: str | int = "10%",
    out: Folder | None = None,
    scheme: str | Sequence[str] | None = None,
    prompts: PromptSource = None,
    tokens: int = DEFAULT_TOKENS,
    device: str | None = None,
    memory: str | int | None = None,
    tp: int = 1,
    engine: str | Sequence[str] = "auto",
    gpu: str | None = None,
    launch: str | None = None,
    progress: Progress = silent,
) -> Result:
    """Chooses what to keep in BF16 for `extra` bytes, and measures that on other prompts. `out` writes the result."""
    from workbench.jobs.plan import plan_precision
    from workbench.jobs.session import Session

    options = Options(engine, tp, False, prompts, tokens, device, memory, gpu=gpu, launch=launch)
    session, schemes = Session(model, reference, options), [scheme] if isinstance(scheme, str) else scheme
    result = plan_precision(session, extra, schemes, None if out is None else user_path(out), progress)
    return _counted(result, session.original, session.reference)


def _counted(result: JobResult, *read: Checkpoint | None) -> Result:
    return as_result(replace(result, bytes_read=sum(one.bytes for one in {side.traffic for side in read if side})))


@isolated
def generate(
    model: Source,
    prompt: str,
    *,
    max_tokens: int = 32,
    raw: bool = False,
    device: str | None = None,
    memory: str | int | None = None,
    engine: str = "auto",
    hide_modules_to_not_convert: bool = False,
    gpu: str | None = None,
    launch: str | None = None,
    progress: Progress = silent,
) -> Generation:
    """Decodes greedily from the model as the engine would load it. `raw` leaves out the chat template."""
    from workbench.jobs.generate import generate_as_loaded

    options = Options(engine, 1, hide_modules_to_not_convert, device=device, memory=memory, gpu=gpu, launch=launch)
    return generate_as_loaded(open_checkpoint(model), prompt, max_tokens, raw, options, progress)


@isolated
def fix(
    model: Source,
    out: Folder | None = None,
    *,
    reference: Source | None = None,
    dry_run: bool = False,
    plan: Folder | None = None,
    values: bool | None = None,
    keep_bf16: int = 0,
    prompts: PromptSource = None,
    tokens: int = DEFAULT_TOKENS,
    device: str | None = None,
    memory: str | int | None = None,
    tp: int = 1,
    engine: str | Sequence[str] = "auto",
    hide_modules_to_not_convert: bool = False,
    link: bool = False,
    gpu: str | None = None,
    launch: str | None = None,
    progress: Progress = silent,
) -> Result:
    """Applies the smallest set of fixes that clears the errors, checks again, and writes a new checkpoint."""
    from workbench.jobs.fix import fix_checkpoint
    from workbench.jobs.session import Session

    if out is None and not dry_run:
        raise WorkbenchError("Say where to write with --out, or only look with --dry-run.")
    options = Options(engine, tp, hide_modules_to_not_convert, prompts, tokens, device, memory, gpu=gpu, launch=launch)
    folder = None if dry_run or out is None else user_path(out)
    replay = None if plan is None else user_path(plan)
    return as_result(
        fix_checkpoint(Session(model, reference, options), folder, replay, values, keep_bf16, link, progress)
    )


@isolated
def quantize(
    model: Source,
    out: Folder,
    *,
    scheme: str = "block",
    ignore: Sequence[str] = (),
    engine: str = "rules",
    pow2_scales: bool | None = None,
    gpu: str | None = None,
    launch: str | None = None,
    progress: Progress = silent,
) -> Result:
    """Writes a BF16 model as FP8 that `engine` loads, and audits what it wrote."""
    from workbench.jobs.quantize import quantize_checkpoint

    source, patterns = open_checkpoint(model), [ignore] if isinstance(ignore, str) else ignore
    options = Options(engine, gpu=gpu, launch=launch)
    return as_result(quantize_checkpoint(source, user_path(out), scheme, patterns, pow2_scales, options, progress))


@isolated
def sync(
    model: Source,
    trainer: Source,
    sender: SenderChoice = "workbench",
    *,
    measure: bool = True,
    prompts: PromptSource = None,
    tokens: int = DEFAULT_TOKENS,
    device: str | None = None,
    memory: str | int | None = None,
    engine: str = "auto",
    gpu: str | None = None,
    launch: str | None = None,
    progress: Progress = silent,
) -> Result:
    """Checks one weight update from a BF16 trainer to the served FP8 model.

    `sender` is a built-in one's name, a predicate that says by tensor name what is quantized, a function from the
    trainer's `(name, tensor)` pairs to those that are sent, or the sent pairs themselves.
    Without `measure` only headers are read.
    """
    from workbench.jobs.sync import check_sync

    options = Options(engine, prompts=prompts, tokens=tokens, device=device, memory=memory, gpu=gpu, launch=launch)
    served, trained = (open_checkpoint(source, values=measure) for source in (model, trainer))
    return as_result(check_sync(served, trained, sender, options, measure, progress))


@isolated
def verify(llm: object, weights: Given, *, progress: Progress = silent) -> Result:
    """Names each matrix that a live engine holds stale, swapped, unscaled or not at all. It changes nothing.

    `weights` is a folder, a state dict or an iterator of `(name, tensor)` pairs, in BF16 or already quantized.
    """
    from workbench.jobs.verify import verify_engine

    return as_result(verify_engine(llm, weights, progress))


class SyncQuantizer:
    """Turns a trainer's BF16 `(name, tensor)` pairs into what the engine serving `model` loads.

    Whatever the engine holds in FP8 is quantized on its own device, and sent with its scales under the served
    checkpoint's names. All else passes through. Build it once, and call it for each update.
    """

    @isolated
    def __init__(self, model: Source, *, engine: str = "rules") -> None:
        from workbench.weight_sync.quantizer import StreamQuantizer

        served = open_checkpoint(model, values=False)
        if any(module.input_scale for module in served.modules.values()):
            served = open_checkpoint(model, values=True)
        self._quantize = StreamQuantizer(served, ModuleTable.load(served, Options(engine).engines[0]).report)

    @isolated
    def __call__(self, named_tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        return self._quantize(named_tensors)
