"""Which known fault, put into the emulation, reproduces a server that is wrong."""

from collections.abc import Iterator

from workbench.checkpoint.catalog import Key
from workbench.diagnosis.server import ServerCause
from workbench.jobs.server_trial import Trial, holds
from workbench.measure.comparison import Comparison
from workbench.measure.weights import engine_faults
from workbench.runners.emulation.variants import Variant
from workbench.runners.server import ServerRunner

CAUSE_TOKENS = 256  # there are two variants a layer, so causes are tried on fewer tokens


def find_cause(trial: Trial, server: ServerRunner) -> ServerCause | None:
    causes = dict(_known_causes(trial.comparison))
    tried = zip(causes.values(), trial.agreements(server.first_tokens(CAUSE_TOKENS), list(causes))[1:], strict=True)
    fits = [(phases["prefill"].ratio, cause) for cause, phases in tried if holds(phases)]
    return min(fits)[1] if fits else None


def _known_causes(comparison: Comparison) -> Iterator[tuple[Variant, ServerCause]]:
    pair, model = comparison.pair, comparison.pair.model
    faults = {
        "gate-up-swapped": (engine_faults.swapped_halves, ("gate", "up"), "gate and up swapped in the experts of {}"),
        "experts-unscaled": (
            engine_faults.unscaled_experts,
            ("gate", "up", "down"),
            "the experts of {} cast from BF16 under old scales",
        ),
    }
    sparse = [layer for layer in range(len(comparison.meta_model)) if Key(layer, "gate", 0) in model.slots]
    for name, (read, parts, words) in faults.items():
        weights = engine_faults.with_fault(model, read)
        for layer in (*sparse, None) if sparse else ():
            layers = sparse if layer is None else [layer]
            keys = {key for at in layers for key in model.catalog.layers[at] if key.part in parts}
            where = "every layer" if layer is None else f"layer {layer}"
            yield Variant(weights, layer), ServerCause(name, words.format(where), model.catalog.labels(keys))
    for gain, mix_up in model.intent.default.format.gain_causes.items():
        weights = engine_faults.with_fault(model, engine_faults.scaled_by(gain))
        yield Variant(weights), ServerCause("scale-gain", f"every scale times {gain:g}, as when {mix_up}")
    if not pair.self_referenced and comparison.meta_model is comparison.reference_model:
        yield Variant(pair.original.dequantized()), ServerCause("serves-reference", "the reference's weights")
