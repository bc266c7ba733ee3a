"""A dump may not say how its engine was started, and what an option rounds would then pass for a fault."""

from dataclasses import replace

from workbench.checkpoint.model import Checkpoint
from workbench.engines.tracing.trace import Trace
from workbench.intent.kv_cache import FP8_CACHE
from workbench.measure.trace.judging import Judge, Judgement
from workbench.measure.trace.rounding import roundings
from workbench.progress import Progress
from workbench.runners.emulation.points import Point
from workbench.runners.emulation.runner import runnable
from workbench.runners.runtime import Runtime

DEFAULTS_NOTE = (
    "The dump does not say how the engine was started, so its defaults were assumed. If it quantizes the KV cache or "
    "the weights, or overrides the config, add `--launch LINE`."
)
_MAY_BE_ROUNDING = "they are off by no more than FP8 would round them, if the engine was told to (`--launch LINE`)"


def excuse_rounding(
    judgement: Judgement, trace: Trace, checkpoint: Checkpoint, runtime: Runtime, progress: Progress
) -> set[tuple[int | None, Point]]:
    """Leaves unchecked the wrong steps that are right with an FP8 cache and FP8 weights, and gives them."""
    if not (layers := {layer for layer, _ in _wrong(judgement) if layer is not None}):
        return set()
    engine = replace(trace.engine, kv_cache=trace.engine.kv_cache or FP8_CACHE, quantization="fp8")
    weights, again = roundings(checkpoint, engine), replace(trace, engine=engine, layers=sorted(layers))
    rounded = Judge(again, weights, runnable(weights.rounded, runtime), lambda wrong: None).run(progress)
    excused = (_wrong(judgement) & {(step.layer, step.point) for step in rounded.steps}) - _wrong(rounded)
    for layer, point in (key for step in judgement.steps if (key := (step.layer, step.point)) in excused):
        judgement.leave(_MAY_BE_ROUNDING, layer, point.module)
    judgement.steps = [step for step in judgement.steps if (step.layer, step.point) not in excused]
    return excused


def _wrong(judgement: Judgement) -> set[tuple[int | None, Point]]:
    return {(step.layer, step.point) for step in judgement.steps if not step.error.holds}
