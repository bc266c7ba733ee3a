"""A KL that is too high, where no fault explains it."""

from collections.abc import Iterator

from workbench.diagnosis.finding import Finding, claim, finding, subject
from workbench.measure.measurement import Measurement
from workbench.measure.weights.pair import ModelPair
from workbench.thresholds import BF16_KL, GROSS_KL, GROSS_MARGIN, KL_CEILING, KL_DEVIATIONS, KL_MARGIN


def kl_out_of_range(pair: ModelPair, measured: Measurement) -> Iterator[Finding]:
    if (output := measured.output) is None:
        return
    kl, expected = output.kl, output.kl_expected or 0
    if output.kl_expected is None and pair.self_referenced and not measured.suspects:  # against a recording
        expected = KL_CEILING
    noise = KL_DEVIATIONS * (output.kl_standard_error or 0)
    if measured.suspects:  # a fault that ruins a few tokens makes its own standard error large
        noise = min(noise, GROSS_KL)
    limit = min(KL_MARGIN * expected + noise + BF16_KL, KL_CEILING)
    names = pair.model.catalog.labels(measured.suspects)
    lead = f"{subject(names, 'is', 'are')} off by more than usual, each within its own limit." if names else ""
    severity = "warning"
    if kl is None:
        where = f", from {output.first_non_finite} on" if output.first_non_finite else ""
        opening, severity = claim(f"The output is NaN or infinite{where}"), "error"
    elif kl > limit:
        usual = f"a correct quantization gives {expected:.3g}" if limit < KL_CEILING else f"the most is {KL_CEILING}"
        opening = claim(f"KL is {kl:.3g}, outside the expected range", f": {usual}.")
        severity = "error" if kl > max(GROSS_MARGIN * expected, GROSS_KL) else "warning"
    elif measured.transform_kl is None or measured.transform_kl > max(GROSS_KL, kl / 2):
        opening = claim(f"KL is {kl:.3g}, and most of that comes from the smoothing or rotation itself")
    else:
        return
    static = any(key in measured.clipping and measured.clipping[key].suspect for key in measured.suspects)
    cache = any(clip.suspect for clip in measured.cache_clipping.values())
    yield finding(
        "kl-out-of-range",
        severity,
        names,
        opening,
        lead,
        "Static input scales are far larger than the activations need." if static else "",
        "The KV cache's scales are far larger than its contents need." if cache else "",
        fix="switch to dynamic activations." if static else "quantize those again from the reference." if names else "",
        kl=kl,
        expected=output.kl_expected,
        input_scales=static,
    )
