"""What a comparison did and did not measure."""

import math
from collections.abc import Iterator
from dataclasses import replace

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.folder import TOKENIZER
from workbench.checkpoint.model import Checkpoint
from workbench.diagnosis.coverage import Gap
from workbench.diagnosis.finding import counted
from workbench.diagnosis.measured import moves_rounding_error
from workbench.formats import format_of
from workbench.formats.kv_cache import KvCache
from workbench.jobs.audit import NOT_COMPARED, OTHER_LAYERS, layer_words
from workbench.jobs.compare_setup import Setup
from workbench.numerics.comparison import Comparison, Measurement
from workbench.numerics.pair import ModelPair
from workbench.result import RECORDING, STORED_WEIGHTS, JobResult, covering

FEWEST_TOKENS = 16
_NO_REFERENCE = (
    "There was no reference, so the model's own weights stood in, dequantized. That shows loading faults and the cost "
    "of {} activations. It cannot show wrong scales, misplaced weights, or the cost of rounding the weights."
)
_RECORDED = (
    "KL and perplexity are against the recording, on its tokens. It holds no weights, so the layers' figures are only "
    "against the model's own weights, dequantized, and a wrong scale shows only in KL."
)
_ROUNDED_TWICE = (
    "This deployment's kernel quantizes block weights a second time, to scales that are powers of two, and the figures "
    "include that. `quantize --pow2-scales` writes weights that it leaves as they are."
)
_AGAINST_ORIGINAL = "the weights against the BF16 original"


def with_coverage(
    result: JobResult,
    pair: ModelPair,
    setup: Setup,
    measured: Measurement,
    comparison: Comparison | None,
    layers: set[int] | None,
) -> JobResult:
    partial, recording = layers is not None and measured.output is None, comparison and comparison.recording
    notes, checked = list(result.notes), []
    gaps = [OTHER_LAYERS] if partial else list(_unmatched(pair, measured, comparison))
    at_load = any(map(pair.model.is_quantized_at_load, measured.checks))
    if recording:
        result = replace(result, against=RECORDING)
        notes.append(_RECORDED)
        gaps.append(Gap("the weights, config, tokenizer and template against the reference's", "a recording has none"))
        if recording.digest == measured.digests[0] and not at_load:
            gaps.append(Gap(_AGAINST_ORIGINAL, "the recording is of these very weights", attempted=True))
        elif math.isnan(recording.fp8_kl):
            notes.append("The recording is of a model that is quantized too, so a fault that both have is not seen.")
        asked = [gap for gap in result.coverage.unchecked if gap != NOT_COMPARED]
        result = replace(result, coverage=replace(result.coverage, unchecked=asked))
    elif pair.self_referenced and at_load:
        result = replace(result, against=STORED_WEIGHTS)
        notes.append("The engine quantizes this model while loading, so its stored weights were the reference.")
    elif pair.self_referenced:
        notes.append(_NO_REFERENCE.format(pair.model.format_name))
    elif not any(found.code == "wrong-reference" for found in result.findings):
        notes += _reference_notes(pair, measured)
        gaps += _reference_gaps(pair, setup, at_load)
        checked += ["The config against the reference's."] if setup.configs_compared else []
        if _has_tokenizer(pair.model.checkpoint) and _has_tokenizer(pair.reference.checkpoint):
            checked.append("The vocabulary, chat template and stop tokens against the reference's.")
    if partial and layers:
        run = {layer.index for layer in measured.layers if layer.parts}
        checked += [f"The outputs of {layer_words(run)}."] if run else []
        gaps.append(Gap("the outputs of the other layers, and KL", "a layer's input comes from all those before it"))
        return covering(
            replace(result, notes=notes), checked, gaps, f"loading, and the weights of {layer_words(layers)}"
        )
    if comparison is None:
        notes.append(f"{setup.obstacle}. Only weights were compared.")
        gaps.insert(0, Gap("layer outputs and KL", setup.obstacle, attempted=True))
        return covering(replace(result, notes=notes), checked, gaps, "the config, headers and weights")

    tokens, runtime = comparison.tokens, comparison.runtime
    notes += tokens.notes
    if tokens.count < FEWEST_TOKENS:
        why = f"{counted(tokens.count, 'token')} cannot show a fault; it takes at least {FEWEST_TOKENS}"
        gaps.append(Gap("layer outputs and KL", why, attempted=True))
    if cache := pair.model.report.kv_cache:
        if KvCache.supports(cache):
            checked.append(f"The KV cache's rounding to {cache}, emulated. It is part of KL.")
        else:
            gaps.append(Gap("the rounding of the KV cache", f"{cache} is not emulated", attempted=True))
    if any(_is_rounded_twice(pair, key) for key in measured.checks):
        notes.append(_ROUNDED_TWICE)
    if any(found.details.get("refusal") for found in result.findings):
        notes.append("The engine would refuse this checkpoint. The figures are for what it would hold if it did not.")
    how = f"{pair.model.format_name} kernels emulated in torch"
    if runtime.kernel and measured.output and measured.output.kernel_gap is not None:
        how = f"{runtime.kernel.title}'s own fused-MoE kernel for the experts"
    notes += runtime.kernel.notes if runtime.kernel else []
    count = counted(tokens.count, "token")
    checked.append(f"Every layer and every expert on {count}, on {runtime.device.type}, with {how}.")
    scope = f"loading, and outputs on {count} with no reference"
    if recording:
        scope = f"loading, and outputs on {count} against a recording"
    elif at_load or not pair.self_referenced:
        scope = f"loading, weights, and outputs on {count} against the reference"
    return covering(replace(result, notes=notes), checked, gaps, scope)


def _unmatched(pair: ModelPair, measured: Measurement, comparison: Comparison | None) -> Iterator[Gap]:
    left = [key for key in pair.model.slots if key not in measured.checks]
    if left:
        why = "the text model does not run them, or the reference has no match" if comparison else "they have no match"
        yield Gap(f"the values of {counted(len(left), 'tensor')}", why)


def _reference_notes(pair: ModelPair, measured: Measurement) -> Iterator[str]:
    if transforms := pair.transforms(measured.checks):
        yield (
            f"The weights were changed on purpose before quantizing: {'; '.join(transforms)}. "
            "Each weight was held against the reference changed in the same way; KL is from the original"
            + (f", and that change alone gives {measured.transform_kl:.2g}." if measured.transform_kl else ".")
        )
    if moves_rounding_error(pair, measured):
        yield (
            "Many weights are further from the reference than rounding to nearest leaves them, as after GPTQ. Where "
            "no cause explains that, they were judged by the output's KL."
        )
    if _is_quantized(pair.reference.checkpoint):
        yield "The reference is quantized too. It was run dequantized, so a fault that both have is not seen."


def unfit_reference(pair: ModelPair, at_load: bool) -> Iterator[Gap]:
    model, reference = pair.model.checkpoint, pair.reference.checkpoint
    if not at_load and model.folder and reference.folder and model.folder.samefile(reference.folder):
        yield Gap(_AGAINST_ORIGINAL, "the model and the reference are the same folder", attempted=True)
    elif _is_quantized(reference) and not _is_quantized(model):
        why = "the reference is quantized and the model is not, so the two seem to be swapped"
        yield Gap(_AGAINST_ORIGINAL, why, attempted=True)


def _reference_gaps(pair: ModelPair, setup: Setup, at_load: bool) -> Iterator[Gap]:
    model, reference = pair.checkpoints
    yield from unfit_reference(pair, at_load)
    if not setup.configs_compared:
        yield Gap("the config against the reference's", "one of the two models could not be built")
    if lacking := [one.name for one in (model, reference) if not _has_tokenizer(one)]:
        yield Gap("the vocabulary and chat template", f"there is no {TOKENIZER} in {' or '.join(lacking)}")


def _is_rounded_twice(pair: ModelPair, key: Key) -> bool:
    scheme = pair.model.scheme(key)
    return pair.model.kernel_scheme(key, scheme).requantized and not scheme.power_of_two


def _is_quantized(checkpoint: Checkpoint) -> bool:
    return not all(format_of(module).plain for module in checkpoint.modules.values())


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    return checkpoint.read_file(TOKENIZER) is not None
