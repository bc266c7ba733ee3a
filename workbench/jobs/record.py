"""`record`: saves what a reference predicts."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path

from workbench.checkpoint.digest import Digester, joined
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.engines import choose_engine
from workbench.errors import WorkbenchError
from workbench.fixes.quantizing import quantized
from workbench.intent.weights import DequantizedWeights, Weights
from workbench.jobs.compare_setup import naming, tokens_for
from workbench.jobs.options import Options
from workbench.jobs.outputs import check_outputs
from workbench.numerics.prompts import read_prompts
from workbench.numerics.recording import Recording, sample_vocabulary
from workbench.numerics.runtime import make_runtime
from workbench.numerics.scorer import score
from workbench.numerics.served import Served, runnable
from workbench.paths import real_path
from workbench.progress import Progress
from workbench.result import Digests, EngineInfo, JobResult, covering


def record_reference(reference: Checkpoint, out: Path, options: Options, progress: Progress) -> JobResult:
    """It also runs the reference in block FP8, so that a later comparison knows what KL to expect."""
    check_outputs([out], [str(reference.folder)] if reference.folder else [], [], None)
    if out.exists():
        raise WorkbenchError(f"{out} exists. Name a new file.")
    runtime, prompts, engine = (
        make_runtime(options.device, options.memory),
        read_prompts(options.prompts),
        choose_engine("rules"),
    )
    every: list[Weights] = [DequantizedWeights(Weights(reference))]
    with suppress(WorkbenchError):  # it is quantized already
        fp8 = quantized(reference, engine, engine.package.tested)
        every.append(engine.weights(fp8, engine.predict(fp8)))
    with prefetched(layer_of(None, reference), progress), runtime.computing(), naming(reference):
        meta_model = runnable(every[0], runtime)
        tokens = tokens_for(meta_model, prompts, options, runtime, reference, reference)
        runs = [Served.start(one, meta_model, tokens, runtime) for one in every]
        digests = [Digester().of_layer(reference, None)]
        for layer in range(len(meta_model)):
            tensors = layer_of(layer, reference)
            with prefetched(tensors, progress), Digester().listening(tensors) as digester:
                runs = [run.through(layer, partial(progress, "Running layers", layer, len(meta_model))) for run in runs]
                digests.append(digester.of_layer(reference, layer))
        source, *others = (run.logits() for run in runs)
        own, *usual = score(source, others, tokens, runs[0].vocabulary, runtime.device)
        ids, logprobs, threshold = sample_vocabulary(source, tokens.count, runs[0].vocabulary)
    if not logprobs.isfinite().all():
        raise WorkbenchError(f"{reference.name} gives NaN or infinite logits, so nothing was recorded.")
    facts = meta_model.vocabulary, joined(digests), usual[0].kl.mean().item() if usual else math.nan
    saved = Recording(str(out), tokens, ids, logprobs, threshold, own.loss.cpu(), *facts).to_bytes()
    real_path(out).parent.mkdir(parents=True, exist_ok=True)
    real_path(out).write_bytes(saved)
    result = JobResult(
        "record",
        reference.name,
        EngineInfo(engine.name, engine.package.tested, "predicted"),
        [],
        [],
        out=str(out),
        notes=[
            *tokens.notes,
            f"The reference's perplexity is {own.perplexity:.4g}. The file has {len(saved) / 1e6:.1f} MB.",
        ],
        reproduce=options.command_line("record", reference, out=out),
        digests=Digests(tokens.digest, facts[1], facts[1]),
    )
    return covering(result, [f"The logits of {tokens.count:,} tokens, for NaN."], scope="that the reference runs")
