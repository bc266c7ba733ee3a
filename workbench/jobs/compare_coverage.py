"""What a comparison claims, and what it did and did not measure."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from workbench.checkpoint.catalog import Key
from workbench.diagnosis.coverage import (
    ACTIVATIONS,
    CONFIG,
    OUTPUTS,
    TOKENIZER,
    VALUES,
    WEIGHTS,
    WRONG_REFERENCE,
    Check,
    not_asked,
    not_run,
    ran,
)
from workbench.diagnosis.finding import Finding, counted
from workbench.diagnosis.measured import is_quantized, looks_like_gptq
from workbench.diagnosis.settings import changed_defaults
from workbench.formats.kv_cache import KvCache
from workbench.jobs.audit import OTHER_LAYERS, layer_words
from workbench.jobs.compare_setup import Setup
from workbench.measure.comparison import Comparison
from workbench.measure.measurement import Measurement
from workbench.measure.weights.pair import ModelPair
from workbench.result import RECORDING, SAME_VALUES, STORED_WEIGHTS
from workbench.runners.recording import Recording
from workbench.thresholds import DRIFT, EXACT_SHARE, FEWEST_TOKENS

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


@dataclass(frozen=True)
class Run:
    pair: ModelPair
    recording: Recording | None
    setup: Setup
    measured: Measurement
    comparison: Comparison | None  # None where no layer was run
    layers: set[int] | None  # the chosen ones
    findings: dict[str, list[Finding]]  # by check

    @property
    def _partial(self) -> set[int]:
        return (self.layers if self.measured.output is None else None) or set()

    @property
    def _at_load(self) -> bool:
        return any(map(self.pair.loader.is_quantized_at_load, self.measured.checks))

    @property
    def _wrong_reference(self) -> bool:
        return any(found.code == WRONG_REFERENCE for found in self.findings[WEIGHTS])

    @cached_property
    def _same_values(self) -> bool:
        """Whether the reference is the model's copy, or was dequantized from it. An original differs by rounding."""
        schemes = ((self.pair.model.scheme(key), check.error) for key, check in self.measured.checks.items())
        same = [error < min(DRIFT, one.rounding_error / 3) for one, error in schemes if one.format.quantized]
        return not self.pair.self_referenced and sum(same) > EXACT_SHARE * len(same)

    @property
    def against(self) -> str:
        if self._same_values:
            return SAME_VALUES
        return RECORDING if self.recording else STORED_WEIGHTS if self.pair.self_referenced and self._at_load else ""

    @property
    def needs(self) -> list[str]:
        two_models = (self.recording or not self.pair.self_referenced) and not self._wrong_reference
        return [
            VALUES,
            *((CONFIG, TOKENIZER) if two_models else ()),
            *(() if self.pair.self_referenced else (WEIGHTS,)),
            *(() if self._partial else (OUTPUTS,)),
        ]

    @property
    def scope(self) -> str:
        if self._partial:
            return f"loading, and the weights of {layer_words(self._partial)}"
        if self.comparison is None:
            return "the config, headers and weights"
        outputs = f"outputs on {counted(self.comparison.tokens.count, 'token')}"
        if self.recording:
            return f"loading, and {outputs} against a recording"
        if self.pair.self_referenced and not self._at_load:
            return f"loading, and {outputs} with no reference"
        return f"loading, weights, and {outputs} against {SAME_VALUES if self._same_values else 'the reference'}"

    def checks(self) -> Iterator[Check]:
        where = f" of {layer_words(self._partial)}" if self._partial else ""
        yield ran(VALUES, f"Every scale and weight{where}, for NaN and bad scales.", self.findings[VALUES])
        yield from self._weights()
        if not self._partial:
            yield from self._outputs()
            return
        yield OTHER_LAYERS
        if run := {layer.index for layer in self.measured.layers if layer.parts}:
            yield ran(ACTIVATIONS, f"The outputs of {layer_words(run)}.", self.findings[ACTIVATIONS])
        elif 0 in self._partial:
            yield not_run(ACTIVATIONS, self.setup.obstacle, "the outputs of the first layers")
        why = "a layer's input comes from all those before it"
        yield not_asked(OUTPUTS, why, "the outputs of the other layers, and KL")

    def _weights(self) -> Iterator[Check]:
        pair, measured = self.pair, self.measured
        if self.recording and self.recording.digest == measured.digests[0] and not self._at_load:
            yield not_run(WEIGHTS, "the recording is of these very weights")
        elif self.recording:
            yield not_asked(WEIGHTS, "a recording holds none")
        if pair.self_referenced:
            return
        count, rounding = counted(len(measured.checks), "weight"), f"{pair.model.format_name} rounding"
        yield ran(
            WEIGHTS, f"{count} against the reference, each against what {rounding} explains.", self.findings[WEIGHTS]
        )
        yield from (unfit := [] if self._wrong_reference else list(unfit_reference(pair, self._at_load)))
        if self._same_values and not unfit:
            gap = (
                not_run
                if len(set(measured.digests)) == 1 and measured.output and not pair.model.checkpoint.in_memory
                else not_asked
            )
            yield gap(WEIGHTS, f"the reference is {SAME_VALUES}", "the weights against an unquantized original")
        if (left := sum(key not in measured.checks for key in pair.model.slots)) and not self._partial:
            why = "the text model does not run them" if self.comparison else "they have no match"
            yield not_asked(WEIGHTS, why, f"{counted(left, 'tensor')} against the reference")

    def _outputs(self) -> Iterator[Check]:
        if self.comparison is None:
            yield not_run(OUTPUTS, self.setup.obstacle)
            return
        model, output = self.pair.model, self.measured.output
        count, runtime = counted(self.comparison.tokens.count, "token"), self.comparison.runtime
        if self.comparison.tokens.count < FEWEST_TOKENS:
            yield not_run(OUTPUTS, f"{count} cannot show a fault; it takes at least {FEWEST_TOKENS}")
        if self.recording and output and output.kl_expected is None:
            why = f"the recording does not say what {model.format_name} costs this model, so run `record` again"
            yield not_run(OUTPUTS, why, "whether this KL is too high")
        ranges = "The range of the activations"
        if KvCache.supports(cache := self.pair.loader.report.kv_cache):
            ranges += f", and the KV cache's rounding to {cache}, emulated. That is part of KL"
        elif cache:
            yield not_run(OUTPUTS, f"{cache} is not emulated", "the rounding of the KV cache")
        yield ran(ACTIVATIONS, f"{ranges}.", self.findings[ACTIVATIONS])
        how = f"{model.format_name} kernels emulated in torch"
        if runtime.kernel and output and output.kernel_gap is not None:
            how = f"{runtime.kernel.title}'s own fused-MoE kernel for the experts"
        what = f"Every layer and every expert on {count}, on {runtime.device.type}, with {how}."
        yield ran(OUTPUTS, what, self.findings[OUTPUTS])

    def notes(self, findings: list[Finding]) -> Iterator[str]:
        pair = self.pair
        if self.recording:
            yield _RECORDED
            if self.recording.is_quantized:
                yield "The recording is of a model that is quantized too, so a fault that both have is not seen."
        elif pair.self_referenced and self._at_load:
            yield "The engine quantizes this model while loading, so its stored weights were the reference."
        elif pair.self_referenced:
            yield _NO_REFERENCE.format(pair.model.format_name)
        elif not self._wrong_reference:
            yield from _reference_notes(pair, self.measured)
            yield from changed_defaults(*pair.checkpoints)
        if self._partial:
            return
        if self.comparison is None:
            yield f"{self.setup.obstacle}. Only weights were compared."
            return
        yield from self.comparison.tokens.notes
        if any(_is_rounded_twice(pair, key) for key in self.measured.checks):
            yield _ROUNDED_TWICE
        if any(found.details.get("refusal") for found in findings):
            yield "The engine would refuse this checkpoint. The figures are for what it would hold if it did not."
        if kernel := self.comparison.runtime.kernel:
            yield from kernel.notes


def _reference_notes(pair: ModelPair, measured: Measurement) -> Iterator[str]:
    if transforms := pair.equivalent.recognised(measured.checks):
        yield (
            f"The weights were changed on purpose before quantizing: {'; '.join(transforms)}. "
            "Each weight was held against the reference changed in the same way; KL is from the original"
            + (f", and that change alone gives {measured.transform_kl:.2g}." if measured.transform_kl else ".")
        )
    if looks_like_gptq(pair, measured):
        yield (
            "Many weights are further from the reference than rounding to nearest leaves them, as after GPTQ. Where "
            "no cause explains that, they were judged by the output's KL."
        )
    if is_quantized(pair.reference.checkpoint):
        yield "The reference is quantized too. It was run dequantized, so a fault that both have is not seen."


def unfit_reference(pair: ModelPair, at_load: bool) -> Iterator[Check]:
    model, reference = pair.checkpoints
    on_disk = not (at_load or model.in_memory or reference.in_memory)
    if on_disk and model.folder and reference.folder and model.folder.samefile(reference.folder):
        yield not_run(WEIGHTS, "the model and the reference are the same folder")


def _is_rounded_twice(pair: ModelPair, key: Key) -> bool:
    scheme = pair.model.scheme(key)
    return pair.loader.kernel_scheme(key, scheme).requantized and not scheme.power_of_two
