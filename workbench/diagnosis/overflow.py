"""Values that the served dtype cannot hold."""

from collections.abc import Collection, Iterator

from workbench.checkpoint.catalog import EMBEDDING, Key, key_of
from workbench.diagnosis.finding import Finding, claim, finding
from workbench.measure.measurement import Measurement
from workbench.measure.records import as_metric
from workbench.measure.weights.pair import ModelPair
from workbench.runners.emulation.peaks import FLOAT16_MAX


def float16_overflow(pair: ModelPair, measured: Measurement, faulty: Collection[Key]) -> Iterator[Finding]:
    """Values that come after a faulty weight may be large because of it, and do not count."""
    model = pair.model

    def depth(key: Key) -> int:
        return key.layer if key.layer is not None else -1 if key == EMBEDDING else model.checkpoint.layer_count

    first_fault = min((depth(key) for key in faulty if key.tower == "text"), default=model.checkpoint.layer_count + 1)
    keys = {name: key_of(f"{name}.weight") for name in measured.peaks}
    peaks = {name: peak for name, peak in measured.peaks.items() if depth(keys[name]) < first_fault}
    if not peaks:
        return
    # A step with no weight is a sum of the residual stream.
    limits = {name: FLOAT16_MAX * (1 if keys[name] in model.slots else pair.loader.residual_divisor) for name in peaks}
    beyond = [name for name in peaks if peaks[name] > limits[name]]
    first, largest, launched = next(iter(beyond or peaks)), max(peaks.values()), bool(pair.loader.launch_dtype)
    name = model.slots[keys[first]].label if keys[first] in model.slots else first
    yield finding(
        "float16-overflow",
        "error" if beyond else "warning",
        [name],
        claim(
            f"Activations {'overflow' if beyond else 'come near the limit of'} float16, first in `{name}`",
            f": they reach {largest:,.0f}, and float16 ends at {FLOAT16_MAX:,.0f}.",
        ),
        f"It is served in float16 because of {'`--dtype`' if launched else 'its config'}.",
        "Expect infinities and NaN, and output such as `!!!!`." if beyond else "Other text may overflow.",
        "The figures here are emulated in BF16, and do not show that.",
        fix="serve it in bfloat16." if launched else "set `dtype` to `bfloat16` in config.json.",
        largest=as_metric(largest),
        launched=launched,
    )
