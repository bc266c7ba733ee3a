"""`compare`: the model beside its reference, layer by layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

from workbench.checkpoint.catalog import EMBEDDING
from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.finding import Finding, counted
from workbench.diagnosis.measured import check_kernel, check_measurement, different_model
from workbench.engines.engine import Engine
from workbench.engines.moe_kernel import MoeKernel
from workbench.errors import WorkbenchError
from workbench.intent.weights import Weights
from workbench.jobs.audit import Audit
from workbench.jobs.options import Options
from workbench.numerics.comparison import Comparison, LayerCache, Measurement, compare_weights
from workbench.numerics.meta_model import MetaModel, needs_remote_code, why_not_runnable
from workbench.numerics.pair import ModelPair
from workbench.numerics.requirements import first_misfit, least_memory, needed_shapes
from workbench.numerics.runtime import make_runtime
from workbench.numerics.text import Tokenizer, read_prompts, tokenize
from workbench.progress import Progress
from workbench.result import JobResult

_NO_REFERENCE = (
    "There was no reference, so the model's own weights stood in, dequantized. That shows loading faults and the cost "
    "of {} activations. It cannot show wrong scales, misplaced weights, or the cost of rounding the weights."
)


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
    pair = ModelPair(audit.table.loaded_weights(), Weights(reference or checkpoint))
    runtime, prompts = make_runtime(options.device, options.memory), read_prompts(options.prompts)
    comparison, obstacle = None, why_not_runnable(checkpoint)
    if obstacle is None:
        meta_model = MetaModel(checkpoint, runtime.device)
        shapes = needed_shapes(meta_model)
        if misfit := first_misfit(pair.model, meta_model, shapes):
            obstacle = f"{checkpoint.name} cannot be run: {misfit}"
        elif misfit := first_misfit(pair.reference, meta_model, shapes):
            if pair.reference.checkpoint.absent or why_not_runnable(pair.reference.checkpoint):
                raise WorkbenchError(f"The reference {pair.reference.checkpoint.name} cannot be used: {misfit}.")
            return Compared(_result(audit, pair, options, [different_model(pair, misfit)]), pair)
        else:
            tokenizer = Tokenizer.find(checkpoint, pair.reference.checkpoint)
            window = checkpoint.size("max_position_embeddings")
            tokens = tokenize(prompts, options.tokens, tokenizer, shapes[EMBEDDING][0], window)
            runtime.require(least_memory(meta_model, shapes, tokens.count), f"One layer with {tokens.count:,} tokens")
            kernel = choose_kernel(options.kernel, audit.table.engine, str(runtime.device))
            comparison = Comparison(pair, meta_model, tokens, replace(runtime, kernel=kernel), layer_cache)
    if pair.self_referenced and needs_remote_code(checkpoint):
        raise WorkbenchError(
            f"{obstacle}. `audit --values` works, and so does a comparison of weights with --reference."
        )

    with runtime.computing():
        measured = comparison.measure(progress) if comparison else compare_weights(pair, progress)
        if not measured.checks:
            raise WorkbenchError(
                f"{pair.reference.checkpoint.name} has no weight that matches one of {checkpoint.name}."
            )
        findings = check_measurement(pair, measured, audit.findings, progress)
    findings += list(check_kernel(pair, measured, audit.table.engine.title, findings + audit.findings))
    count = counted(len(measured.checks), "weight")
    values = "Every scale, and the text model's weights for NaN."
    weights = f"{count} against the reference, each against its {pair.model.format_name} band."
    result = _result(audit, pair, options, findings, values, "" if pair.self_referenced else weights)
    result = replace(result, layers=measured.layers, output=measured.output)
    return Compared(_with_coverage(result, pair, measured, comparison, obstacle), pair, comparison)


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


def _with_coverage(
    result: JobResult, pair: ModelPair, measured: Measurement, comparison: Comparison | None, obstacle: str | None
) -> JobResult:
    notes, gaps = list(result.notes), []
    if pair.self_referenced:
        notes.append(_NO_REFERENCE.format(pair.model.format_name))
    if left := len(pair.model.slots) - len(measured.checks):
        gaps.append(
            f"{counted(left, 'tensor')} that the text model does not run, or that the reference has no match for."
        )
    if comparison is None:
        notes.append(f"{obstacle}. Only weights were compared.")
        return replace(result, notes=notes, not_checked=["Layer outputs and KL.", *gaps, *result.not_checked])
    tokens, runtime = comparison.tokens, comparison.runtime
    if tokens.tokenizer is None:
        notes.append(
            "There is no tokenizer.json, so seeded random ids were used. KL and perplexity mean less on those."
        )
    if any(found.details.get("refusal") for found in result.findings):
        notes.append("The engine would refuse this checkpoint. The figures are for what it would hold if it did not.")
    how = f"{pair.model.format_name} kernels emulated in torch"
    if runtime.kernel and measured.output and measured.output.kernel_gap is not None:
        how = f"{runtime.kernel.title}'s own fused-MoE kernel for the experts"
    notes += runtime.kernel.notes if runtime.kernel else []
    ran = f"Every layer and every expert on {counted(tokens.count, 'token')}, on {runtime.device.type}, with {how}."
    return replace(result, checked=[*result.checked, ran], notes=notes, not_checked=[*gaps, *result.not_checked])
