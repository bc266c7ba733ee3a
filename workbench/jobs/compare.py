"""The numerical comparison, and generation."""

from __future__ import annotations

from dataclasses import dataclass, replace

from workbench.checkpoint.catalog import EMBEDDING
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.parsing import read_config
from workbench.diagnosis.finding import Finding, counted, finding
from workbench.diagnosis.measured import check_measurement, different_model
from workbench.engines.vllm.fused_moe import choose_kernel
from workbench.errors import WorkbenchError
from workbench.intent.weights import LoadedWeights, Weights
from workbench.jobs.audit import NOT_COMPARED, VALUES_UNREAD, Audit, covering
from workbench.jobs.options import Options
from workbench.numerics.comparison import Comparison, LayerCache, Measurement, compare_weights
from workbench.numerics.generation import Decoder
from workbench.numerics.meta_model import MetaModel, why_not_runnable
from workbench.numerics.pair import ModelPair
from workbench.numerics.requirements import first_misfit, least_memory, needed_shapes
from workbench.numerics.runtime import make_runtime
from workbench.numerics.text import Tokenizer, read_prompts, tokenize
from workbench.progress import Progress
from workbench.result import Generation, Result

KERNEL_TOLERANCE = 0.01  # a fifth of what FP8 itself costs; the emulation is within 0.001 of a sound kernel
_NO_REFERENCE = (
    "There was no reference, so the model's own weights stood in, dequantized. That shows loading faults and the cost "
    "of FP8 activations. It cannot show wrong scales, misplaced weights, or the cost of rounding the weights."
)


@dataclass(frozen=True)
class Compared:
    result: Result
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
    pair = ModelPair(LoadedWeights(checkpoint, audit.table.report), Weights(reference or checkpoint))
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
            kernel = choose_kernel(options.kernel, options.engines[0], str(runtime.device))
            comparison = Comparison(pair, meta_model, tokens, replace(runtime, kernel=kernel), layer_cache)
    if obstacle and pair.self_referenced and "remote code" in obstacle:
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
    result = _result(audit, pair, options, [*findings, *_kernel_fault(measured, findings + audit.findings)])
    result = replace(result, layers=measured.layers, output=measured.output)
    return Compared(_with_coverage(result, pair, measured, comparison, obstacle), pair, comparison)


def _result(audit: Audit, pair: ModelPair, options: Options, findings: list[Finding]) -> Result:
    reference = None if pair.self_referenced else pair.reference.checkpoint
    return replace(
        audit.result("compare", findings),
        reference=reference.name if reference else None,
        reproduce=options.command_line("compare", pair.model.checkpoint, reference=reference),
    )


def _kernel_fault(measured: Measurement, others: list[Finding]) -> list[Finding]:
    gap = measured.output.kernel_gap if measured.output else None
    if gap is None or gap <= KERNEL_TOLERANCE:
        return []
    return [
        finding(
            "kernel-mismatch",
            "warning" if any(found.severity == "error" for found in others) else "error",
            [],
            f"vLLM's fused-MoE kernel differs from exact FP8 arithmetic on the same weights by {gap:.1%}.",
            "That points at the kernel, the driver or the card, not at the checkpoint. Try another MoE backend.",
        )
    ]


def _with_coverage(
    result: Result, pair: ModelPair, measured: Measurement, comparison: Comparison | None, obstacle: str | None
) -> Result:
    result = covering(result, VALUES_UNREAD, "Every scale, and the text model's weights for NaN.")
    notes, gaps = list(result.notes), []
    if pair.self_referenced:
        notes.append(_NO_REFERENCE)
    else:
        compared = f"{counted(len(measured.checks), 'weight')} against the reference, each against its FP8 band."
        result = covering(result, NOT_COMPARED, compared)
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
    real_kernel = measured.output is not None and measured.output.kernel_gap is not None
    how = "vLLM's own fused-MoE kernel for the experts" if real_kernel else "FP8 kernels emulated in torch"
    notes += runtime.kernel.notes if runtime.kernel else []
    ran = f"Every layer and every expert on {counted(tokens.count, 'token')}, on {runtime.device.type}, with {how}."
    return replace(result, checked=[*result.checked, ran], notes=notes, not_checked=[*gaps, *result.not_checked])


def generate_text(
    weights: Weights, prompt: str, max_tokens: int, raw: bool, options: Options, progress: Progress, *others: Checkpoint
) -> Generation:
    """`others` may lend a tokenizer."""
    checkpoint, runtime = weights.checkpoint, make_runtime(options.device, options.memory)
    if max_tokens < 1:
        raise WorkbenchError(f"--max-tokens must be at least 1, not {max_tokens}.")
    if obstacle := why_not_runnable(checkpoint):
        raise WorkbenchError(f"{obstacle}.")
    meta_model = MetaModel(checkpoint, runtime.device)
    if misfit := first_misfit(weights, meta_model, needed_shapes(meta_model)):
        raise WorkbenchError(f"{checkpoint.name} cannot be run: {misfit}.")
    tokenizer, vocabulary = Tokenizer.find(checkpoint, *others), meta_model.config.vocab_size
    if tokenizer is None:
        ids, notes = (
            tokenize([], 8, None, vocabulary, 0).sequences[0],
            ["There is no tokenizer.json: seeded ids in, ids out."],
        )
    else:
        chat = tokenizer.chat_template and not raw
        ids, notes = tokenizer.encode([{"role": "user", "content": prompt}] if chat else prompt, ask=True), []
    if not ids or max(ids) >= vocabulary:
        raise WorkbenchError("The prompt is empty, or tokenizer.json gives it ids beyond the model's vocabulary.")
    with runtime.computing():
        made = Decoder(weights, meta_model, runtime).generate(ids, max_tokens, _stops(checkpoint, tokenizer), progress)
    return Generation(prompt, tokenizer.decode(made) if tokenizer else " ".join(map(str, made)), notes=notes)


def _stops(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> list[int]:
    configs = [checkpoint.config, checkpoint.text_config]
    if checkpoint.folder and (checkpoint.folder / "generation_config.json").exists():
        configs.append(read_config(checkpoint.folder / "generation_config.json"))
    stated = [config.get("eos_token_id") for config in configs] + [tokenizer.end_id() if tokenizer else None]
    return [id for ids in stated for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)]
