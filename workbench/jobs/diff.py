"""`diff`: what changed between two checkpoints, and how far their predictions moved."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.diagnosis.coverage import (
    ACTIVATIONS,
    CONFIG,
    FAILED,
    NOT_ASKED,
    OUTPUTS,
    TOKENIZER,
    VALUES,
    WEIGHTS,
    Check,
    not_run,
    open_questions,
    ran,
)
from workbench.diagnosis.differences import Differences, changed_settings
from workbench.diagnosis.finding import Finding, claim, finding
from workbench.diagnosis.module_table import ModuleTable
from workbench.diagnosis.settings import check_config
from workbench.diagnosis.tokenizer import check_tokenizer
from workbench.diagnosis.values import ValueScan
from workbench.errors import NotRunnable
from workbench.inputs.prompts import read_prompts
from workbench.intent.weights import Weights
from workbench.jobs.audit import Audit
from workbench.jobs.compare import compare_checkpoint
from workbench.jobs.compare_setup import tokens_for
from workbench.measure.kl import judge_outputs
from workbench.measure.records import OutputMetrics
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.runner import Emulation, runnable
from workbench.runners.runner import run_layers
from workbench.runners.runtime import Runtime
from workbench.thresholds import KL_CEILING


def diff_checkpoints(old: Checkpoint, new: Checkpoint, options: Options, progress: Progress) -> JobResult:
    """It claims that the new one has no fault of its own, and computes what the old one does but for rounding."""
    audit, runtime = Audit.of(new, options, progress), make_runtime(options.device, options.memory)
    sides = ModuleTable.load(old, options.engines[0], progress).loader().weights, audit.table.loader().weights
    differences, scan, output = Differences(*sides), ValueScan(new, progress), None
    with prefetched(layer_of(None, old, new), progress), runtime.computing():
        try:
            output = _run(sides, differences, scan, options, runtime, progress)
            served = f"KL from the old one on {output.tokens:,} tokens, each emulated as it is served."
            checks = [ran(OUTPUTS, served, _too_far(output))]
        except NotRunnable as error:
            checks = [not_run(OUTPUTS, f"they cannot be run side by side: {error}", "KL between the two")]
        differences.compare(list(sides[1].slots))
        found = [*differences.findings(), *changed_settings(old, new)]
        scan.tensors(new.tensors)
    checks.append(ran(VALUES, "Every value of the new one, for NaN weights and bad scales.", scan.findings()))
    checks.append(ran(WEIGHTS, "Every tensor and file against the old one's.", found))
    against_old = [check_config(new, old), *check_tokenizer(new, old)]
    if differences.beyond_rounding and output and all(check.outcome != FAILED for check in checks):
        # Smoothing, GPTQ and new input scales are told from faults only by a whole comparison.
        compared = compare_checkpoint(audit, old, options, progress).checks
        checks += [check for check in compared if check.name == ACTIVATIONS]
        against_old += [check for check in compared if check.name in (WEIGHTS, OUTPUTS) and check.outcome != NOT_ASKED]
    checks += [*map(_undecided_if_failed, against_old), *differences.unjudged()]
    result = audit.result(
        "diff",
        *checks,
        needs=(VALUES, CONFIG, TOKENIZER, WEIGHTS, OUTPUTS),
        scope="the new one's loading and values, and that it computes what the old one does",
    )
    return replace(result, reference=old.name, output=output, identical=not found)


def _undecided_if_failed(check: Check) -> Check:
    """Either of the two may be the right one."""
    faults = [one for one in check.findings if one.severity == "error" or any(open_questions(check.name, [one]))]
    if not faults:
        return replace(check, what=check.what.replace("the reference", "the old one"), findings=())
    why = (
        f"with the old one as the reference, `compare` finds `{faults[0].code}`, and only the original can settle that"
    )
    return not_run(check.name, why, f"which of the two has the right {check.name}")


def _too_far(output: OutputMetrics) -> Iterator[Finding]:
    if output.kl is None:
        side, severity = ("new", "error") if output.perplexity is None else ("old", "warning")
        yield finding("kl-out-of-range", severity, [], claim(f"The {side} one gives NaN or infinite logits"), kl=None)
    elif output.kl > KL_CEILING:
        opening = claim(f"KL between the two is {output.kl:.3g}, more than any usable quantization gives")
        yield finding("kl-out-of-range", "warning", [], opening, "One is broken, or they are two models.", kl=output.kl)


def _run(
    sides: tuple[Weights, Weights],
    differences: Differences,
    scan: ValueScan,
    options: Options,
    runtime: Runtime,
    progress: Progress,
) -> OutputMetrics:
    """Compares each layer's tensors while they are at hand."""
    (old, new), meta_models = (side.checkpoint for side in sides), [runnable(side, runtime) for side in sides]
    if len({(len(one), one.vocabulary) for one in meta_models}) > 1:
        raise NotRunnable("they differ in their layers or vocabulary")
    tokens = tokens_for(meta_models[0], read_prompts(options.prompts), options, runtime, old, new)
    before, after = (Emulation.start(*model, tokens, runtime) for model in zip(sides, meta_models, strict=True))
    for layer, _ in run_layers([before, after], range(len(meta_models[0])), progress, "Comparing layers", (old, new)):
        differences.compare(sides[1].catalog.layers[layer])
        scan.tensors(new.layer_tensors.get(layer, []))
    return judge_outputs(before, [after])[0].without_control()
