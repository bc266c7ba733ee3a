"""`trace`: which module of a running engine is wrong, and why?"""

import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.sources import Source
from workbench.checkpoint.writer import check_destination
from workbench.diagnosis.coverage import ENGINE, not_run
from workbench.diagnosis.finding import counted
from workbench.engines import ENGINES
from workbench.engines.load_report import OBSERVED
from workbench.engines.overrides import overridden
from workbench.engines.tracing.files import write_trace
from workbench.engines.tracing.trace import Request, Trace
from workbench.errors import NotRunnable, WorkbenchError
from workbench.inputs.tokenizer import Tokenizer
from workbench.intent.weights import Weights
from workbench.jobs.audit import layer_words, own_versions
from workbench.jobs.compare_setup import naming
from workbench.jobs.job import Job
from workbench.jobs.trace_checks import require_same_model, trace_checks
from workbench.jobs.trace_defaults import DEFAULTS_NOTE, excuse_rounding
from workbench.jobs.trace_reproducer import Readme, Reproducer
from workbench.jobs.trace_rows import trace_gaps, trace_info, trace_rows
from workbench.jobs.trace_server import checked_server, with_server
from workbench.jobs.trace_sources import Prompts, live_engine, read_dump, started_engine
from workbench.measure.trace.judging import Judge
from workbench.measure.trace.naming import Names
from workbench.measure.trace.rounding import roundings
from workbench.reproducer.inputs import Model
from workbench.result import EngineInfo, JobResult, new_result, with_checks
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.runner import runnable
from workbench.runners.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class Tracing:
    """What is asked for, beside the job's options. Of `live`, `launch` and `dump`, one is given, or the last two."""

    model: Source | None
    live: object
    launch: str | None
    dump: Path | None
    save: Path | None
    reproducer: Path | None
    server: str | None
    quote_prompts: bool
    readme: Readme  # writes the reproducer's


def trace_engine(job: Job, asked: Tracing) -> JobResult:
    options, live = job.options, None if asked.live is None else live_engine(asked.live)
    if not (source := asked.model or (live and live.model)):
        raise WorkbenchError("Say which checkpoint the engine was loaded from, with `model=`.")
    starts_engine = not (live or asked.dump)  # which loads whole files
    checkpoint = job.open(source, access="download" if starts_engine else "keep")
    for folder in filter(None, (asked.save, asked.reproducer)):
        check_destination(folder, checkpoint)
    # An engine has taken most of its card, so the judge stays off that unless it is told otherwise.
    runtime = make_runtime(options.device or (None if asked.dump and not asked.server else "cpu"), options.memory)
    with naming(checkpoint), runtime.computing():
        count = len(runnable(Weights.of(checkpoint), runtime))  # first, since starting an engine may take an hour
    chosen = options.chosen_layers(checkpoint)
    if not asked.dump:
        prompts = Prompts.of(checkpoint, options, bool(asked.reproducer) and not asked.quote_prompts)
        record = live.record if live else started_engine(asked.launch or "", checkpoint, options)
    served = checked_server(job, checkpoint, asked.server, asked.launch) if asked.server else None

    with tempfile.TemporaryDirectory(prefix="fp8-workbench-trace-") as scratch:
        if asked.dump:
            trace = read_dump(asked.dump, checkpoint, asked.launch, job.progress)
            trace = _of_layers(trace, chosen, count, checkpoint)
            notes = [DEFAULTS_NOTE] if trace.engine.assumes_defaults else []
        else:
            request = Request([], sorted(chosen or range(count)), count, Path(scratch), job.progress)
            trace = prompts.recorded(record, request)
            notes = prompts.notes
        if asked.save:
            write_trace(trace, count, asked.save, job.progress)
        reproducer = Reproducer(asked.reproducer, asked.quote_prompts, asked.readme)
        result = reproducer.written(_judged(job, asked, trace, checkpoint, runtime, count, reproducer))
    if served:
        result = with_server(result, served, is_whole=len(trace.layers) == count, compiles=trace.engine.compiles)
    return replace(result, notes=[*checkpoint.notes, *notes, *result.notes])


def _of_layers(trace: Trace, chosen: set[int] | None, count: int, checkpoint: Checkpoint) -> Trace:
    if not all(0 <= layer < count for layer in trace.layers):
        sizes = f"it has layer {max(trace.layers)}, and {checkpoint.name} has {counted(count, 'layer')}"
        raise WorkbenchError(f"{trace.name} has the tensors of another model: {sizes}.")
    ids = [id for sequence in trace.sequences for id in sequence.ids]
    if not 0 <= min(ids) <= max(ids) < checkpoint.size("vocab_size"):
        raise WorkbenchError(
            f"{trace.name} has the tensors of another model: {checkpoint.name} has no token {max(ids)}."
        )
    if absent := (chosen or set()) - set(trace.layers):
        raise WorkbenchError(f"{trace.name} does not have {layer_words(absent)}, which --layers asks for.")
    return replace(trace, layers=sorted(chosen)) if chosen else trace


def _judged(
    job: Job, asked: Tracing, trace: Trace, checkpoint: Checkpoint, runtime: Runtime, count: int, reproducer: Reproducer
) -> JobResult:
    engine = trace.engine
    info = replace(trace_info(trace, Tokenizer.find(checkpoint)), saved=str(asked.save or ""), layer_count=count)
    versions = own_versions() | {f"the engine's {name}": version for name, version in engine.versions.items()}
    result = new_result(
        "trace", checkpoint.name, EngineInfo(engine.name, engine.version, OBSERVED), versions=versions, traced=info
    )
    served, unsure = overridden(
        checkpoint, engine.overrides, engine.name in ENGINES and ENGINES[engine.name].merges_rope
    )
    if engine.overrides:
        result = replace(result, notes=[f"The config was read with the engine's overrides: `{engine.overrides}`."])
    with runtime.computing():
        try:
            weights = roundings(served, engine)
            meta_model = runnable(weights.rounded, runtime)
        except NotRunnable as error:
            return with_checks(
                result, not_run(ENGINE, str(error), "the engine's modules"), needs=[ENGINE], scope="nothing"
            )
        names = Names(weights.rounded, meta_model)
        on_wrong = partial(reproducer.keep, Model(trace, weights.rounded, meta_model, names))
        judgement = Judge(trace, weights, meta_model, on_wrong).run(job.progress)
        require_same_model(trace, judgement, checkpoint.name)
        excused = engine.assumes_defaults and excuse_rounding(judgement, trace, served, runtime, job.progress)
        if excused and reproducer.folder:
            reproducer.start_again(excused)
            Judge(trace, weights, meta_model, on_wrong).run(job.progress)
        result = replace(result, traced=replace(info, gaps=trace_gaps(judgement, names)))
        checks = list(trace_checks(trace, judgement, Weights.of(served), names, count))
    checks += [not_run(ENGINE, "it is not followed", f"the override of `{key}`") for key in unsure]
    layers = "each layer" if len(trace.layers) == count else layer_words(set(trace.layers))
    scope = f"{layers} of the engine, on {counted(trace.count, 'token')}"
    return with_checks(replace(result, trace=trace_rows(judgement.steps, names)), *checks, needs=[ENGINE], scope=scope)
