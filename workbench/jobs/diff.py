"""`diff`: what changed between two checkpoints, and how far their predictions moved."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.diagnosis.coverage import Gap
from workbench.diagnosis.differences import Differences
from workbench.diagnosis.divergence import KL_CEILING
from workbench.diagnosis.finding import Finding, claim, finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.values import ValueScan
from workbench.engines.loaded_weights import LoadedWeights
from workbench.jobs.audit import Audit
from workbench.jobs.compare_setup import tokens_for
from workbench.jobs.options import Options
from workbench.numerics.calls import NotRunnable
from workbench.numerics.prompts import read_prompts
from workbench.numerics.records import OutputFigures
from workbench.numerics.runtime import Runtime, make_runtime
from workbench.numerics.scorer import output_figures, score
from workbench.numerics.served import Served, runnable
from workbench.progress import Progress
from workbench.result import JobResult, covering


def diff_checkpoints(old: Checkpoint, new: Checkpoint, options: Options, progress: Progress) -> JobResult:
    """The findings that are no differences are the new one's."""
    audit, runtime = Audit.of(new, options, progress), make_runtime(options.device, options.memory)
    sides = ModuleTable.load(old, options.engines[0], progress).loaded_weights(), audit.table.loaded_weights()
    differences, output, gaps = Differences(*sides), None, []
    with prefetched(layer_of(None, old, new), progress), runtime.computing():
        try:
            output = _run(sides, differences, options, runtime, progress)
        except NotRunnable as error:
            gaps.append(Gap("KL between the two", f"they cannot be run side by side: {error}", attempted=True))
        differences.compare(list(sides[1].slots))
        findings = differences.findings()
        (scan := ValueScan(new, progress)).scales()
        scan.weights({sides[1].slots[key].module.name for key in differences.errors})
    identical = not findings
    findings += scan.findings()
    findings += _too_far(output) if output else ()
    result = audit.result("diff", findings, "The new one's scales, and its changed weights for NaN.")
    checked = ["Every tensor, the configs and the tokenizer against the old checkpoint's."]
    checked += [f"KL from the old one on {output.tokens:,} tokens, each emulated as it is served."] if output else []
    line = options.command_line("diff", old, new)
    result = replace(result, reference=old.name, output=output, identical=identical, reproduce=line)
    return covering(result, checked, gaps, "the new one's config, headers and scales, and what changed")


def _too_far(output: OutputFigures) -> Iterator[Finding]:
    if output.kl is None:
        side, severity = ("new", "error") if output.perplexity is None else ("old", "warning")
        yield finding("kl-out-of-range", severity, [], claim(f"The {side} one gives NaN or infinite logits"), kl=None)
    elif output.kl > KL_CEILING:
        opening = claim(f"KL between the two is {output.kl:.3g}, more than any usable quantization gives")
        yield finding("kl-out-of-range", "warning", [], opening, "One is broken, or they are two models.", kl=output.kl)


def _run(
    sides: tuple[LoadedWeights, LoadedWeights],
    differences: Differences,
    options: Options,
    runtime: Runtime,
    progress: Progress,
) -> OutputFigures:
    """Compares each layer's tensors while they are at hand."""
    (old, new), meta_models = (side.checkpoint for side in sides), [runnable(side, runtime) for side in sides]
    if len({(len(one), one.vocabulary) for one in meta_models}) > 1:
        raise NotRunnable("they differ in their layers or vocabulary")
    tokens = tokens_for(meta_models[0], read_prompts(options.prompts), options, runtime, old, new)
    runs = [Served.start(*model, tokens, runtime) for model in zip(sides, meta_models, strict=True)]
    for layer in range(count := len(meta_models[0])):
        with prefetched(layer_of(layer, old, new), progress):
            differences.compare(sides[1].catalog.layers[layer])
            runs = [run.through(layer, partial(progress, "Comparing layers", layer, count)) for run in runs]
    before, after = score(runs[0].logits(), [runs[1].logits()], tokens, runs[0].vocabulary, runtime.device)
    return replace(output_figures(before, after, after, tokens), kl_expected=None)
