"""`compare`: the model beside its reference, layer by layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from workbench.checkpoint.catalog import EMBEDDING
from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.divergence import kl_out_of_range
from workbench.diagnosis.finding import Finding, counted
from workbench.diagnosis.kv_cache import clipped_cache
from workbench.diagnosis.measured import check_kernel, check_measurement, different_model
from workbench.diagnosis.settings import changed_config
from workbench.diagnosis.tokenizer import changed_tokenizer
from workbench.engines.engine import Engine
from workbench.engines.moe_kernel import MoeKernel
from workbench.errors import WorkbenchError
from workbench.jobs.audit import Audit
from workbench.jobs.compare_coverage import with_coverage
from workbench.jobs.compare_setup import Setup, cannot_be_run, set_up
from workbench.jobs.options import Options
from workbench.numerics.calls import NotRunnable
from workbench.numerics.comparison import Comparison, Measurement, compare_weights
from workbench.numerics.layer_cache import LayerCache
from workbench.numerics.meta_model import needs_remote_code
from workbench.numerics.pair import ModelPair
from workbench.numerics.prompts import read_prompts
from workbench.numerics.requirements import least_memory, needed_shapes
from workbench.numerics.runtime import make_runtime
from workbench.numerics.text import Tokenizer, tokenize
from workbench.progress import Progress
from workbench.result import JobResult


@dataclass(frozen=True)
class Compared:
    result: JobResult
    pair: ModelPair
    comparison: Comparison | None = None  # None where the layers could not be run


def compare_checkpoint(
    audit: Audit,
    reference: Checkpoint | None,
    options: Options,
    progress: Progress,
    layer_cache: LayerCache | None = None,
) -> Compared:
    checkpoint = audit.table.checkpoint
    pair = ModelPair.of(audit.table.loaded_weights(), reference)
    runtime, prompts = make_runtime(options.device, options.memory), read_prompts(options.prompts)
    setup = set_up(pair, audit.findings, runtime.device)
    if setup.other_model:
        return Compared(_result(audit, pair, options, [different_model(pair, setup.other_model)]), pair)
    if pair.self_referenced and needs_remote_code(checkpoint):
        raise WorkbenchError(
            f"{setup.obstacle}. `audit --values` works, and so does a comparison of weights with --reference."
        )
    comparison = None
    if setup.meta_models:
        meta_model, shapes = setup.meta_models[0], needed_shapes(setup.meta_models[0])
        tokenizer = Tokenizer.find(pair.reference.checkpoint, checkpoint)
        window = pair.reference.checkpoint.size("max_position_embeddings")
        tokens = tokenize(prompts, options.tokens, tokenizer, shapes[EMBEDDING][0], window)
        runtime.require(least_memory(meta_model, shapes, tokens.count), f"One layer with {tokens.count:,} tokens")
        kernel = choose_kernel(options.kernel, audit.table.engine, str(runtime.device))
        comparison = Comparison(pair, *setup.meta_models, tokens, replace(runtime, kernel=kernel), layer_cache)

    with runtime.computing():
        try:
            measured = comparison.measure(progress) if comparison else compare_weights(pair, progress)
        except NotRunnable as error:
            setup, comparison = replace(setup, obstacle=cannot_be_run(checkpoint.name, error)), None
            measured = compare_weights(pair, progress)
        if not measured.checks:
            raise WorkbenchError(
                f"{pair.reference.checkpoint.name} has no weight that matches one of {checkpoint.name}."
            )
        findings = _findings(audit, pair, setup, measured, progress)
    count = counted(len(measured.checks), "weight")
    values = "Every scale, and the text model's weights for NaN."
    weights = f"{count} against the reference, each against what {pair.model.format_name} rounding explains."
    result = _result(audit, pair, options, findings, values, "" if pair.self_referenced else weights)
    result = replace(result, layers=measured.layers, output=measured.output)
    return Compared(with_coverage(result, pair, setup, measured, comparison), pair, comparison)


def _findings(audit: Audit, pair: ModelPair, setup: Setup, measured: Measurement, progress: Progress) -> list[Finding]:
    config = list(changed_config(setup.changes))
    findings = check_measurement(pair, measured, [*audit.findings, *config], progress)
    if not any(found.code == "wrong-reference" for found in findings):
        findings += config
        findings += clipped_cache(pair.model.checkpoint, measured, [*audit.findings, *findings])
        if all(found.severity != "error" for found in (*audit.findings, *findings)):
            findings += kl_out_of_range(pair, measured)
        if not pair.self_referenced:
            findings += changed_tokenizer(pair.model.checkpoint, pair.reference.checkpoint)
    others = [found for found in (*findings, *audit.findings) if found.code != "kl-out-of-range"]
    kernel = list(check_kernel(pair, measured, audit.table.engine.title, others))
    blamed = any(found.severity == "error" for found in kernel)
    return [*(found for found in findings if not (blamed and found.code == "kl-out-of-range")), *kernel]


def choose_kernel(choice: str, engine: Engine, device: str) -> MoeKernel | None:
    """For `--kernel`; None means the emulation. Starts nothing yet."""
    if choice == "torch" or (choice == "auto" and not device.startswith("cuda")):
        return None
    return engine.moe_kernel(device, required=choice != "auto")


def _result(audit: Audit, pair: ModelPair, options: Options, findings: list[Finding], *checked: str) -> JobResult:
    reference = None if pair.self_referenced else pair.reference.checkpoint
    return replace(
        audit.result("compare", findings, *checked),
        reference=reference.name if reference else None,
        reproduce=options.command_line("compare", pair.model.checkpoint, reference=reference),
    )
