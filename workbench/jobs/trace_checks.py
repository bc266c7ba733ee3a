"""What a judged trace has checked and found, and what it has not."""

from collections.abc import Iterator

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.names import abbreviate, number_ranges
from workbench.diagnosis.coverage import ENGINE, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import counted
from workbench.diagnosis.trace import WeightFaults, trace_findings
from workbench.engines import ENGINES
from workbench.engines.held import read_digests
from workbench.engines.tracing.trace import Trace
from workbench.errors import WorkbenchError
from workbench.intent.weights import Weights
from workbench.measure.trace.judging import Judged, Judgement
from workbench.measure.trace.naming import Names
from workbench.runners.emulation.points import EMBEDDING, NORM, PROJECTION
from workbench.thresholds import FEWEST_TOKENS, OTHER_MODEL_SHARE
from workbench.weight_sync.verifying import UNFOLLOWED, Verification


def require_same_model(trace: Trace, judgement: Judgement, model: str) -> None:
    """No fault of an engine touches the embedding, the norms and the projections alike."""

    def mostly_wrong(kind: str) -> bool:
        wrong = [not step.error.holds for step in judgement.steps if step.point.step == kind]
        return sum(wrong) >= OTHER_MODEL_SHARE * len(wrong) > 0

    if trace.engine.model == model:  # so its weights have changed, and the findings say which
        return
    if mostly_wrong(PROJECTION) and mostly_wrong(EMBEDDING if 0 in trace.layers else NORM):
        raise WorkbenchError(
            f"{trace.name} has the tensors of another model than {model}: nearly every module gives something else. "
            f"It was started from {trace.engine.model or 'a model that it does not name'}."
        )


def trace_checks(trace: Trace, judgement: Judgement, weights: Weights, names: Names, layers: int) -> Iterator[Check]:
    engine, wrong = trace.engine, [step for step in judgement.steps if not step.error.holds]
    decoded = sum(len(one.ids) - one.prefilled for one in trace.sequences)
    if judgement.steps:
        modules = {(step.layer, step.point.module) for step in judgement.steps}
        tokens = f"{counted(trace.count - decoded, 'token')} and {decoded:,} decoded"
        ranks = f", on {engine.ranks} ranks" if engine.ranks > 1 else ""
        what = (
            f"{counted(len(modules), 'module')} against their emulation, on the engine's own inputs: {tokens}{ranks}."
        )
        findings = trace_findings(trace, wrong, names, weights.catalog, _held(trace, wrong, weights, names))
        yield ran(ENGINE, what, findings)
    for why, places in judgement.unchecked.items():
        left = {names.module(layer, module) for layer, module in places}
        yield not_run(ENGINE, why, abbreviate(left, most=6))
    yield from (not_run(ENGINE, why, what) for what, why in engine.unchecked)
    if trace.count < FEWEST_TOKENS:
        yield not_run(
            ENGINE, f"{trace.count} tokens are too few; it takes {FEWEST_TOKENS}", "faults that only some tokens show"
        )
    if others := set(range(layers)) - set(trace.layers):
        yield not_asked(ENGINE, "they were not traced (`--layers`)", f"layers {number_ranges(others).strip('{}')}")
    if judgement.unused_experts:
        what = f"{judgement.unused_experts:,} of {counted(judgement.experts, 'routed expert')}"
        yield not_asked(ENGINE, "no token chose them. Raise `--tokens`", what)
    if judgement.tied_tokens:
        why = "the engine's choice of experts is not in the trace, and for these it is a near tie"
        yield not_asked(
            ENGINE, why, f"the experts' output for {counted(judgement.tied_tokens, 'token')}, over all layers"
        )
    if not decoded:
        yield not_asked(ENGINE, "no token was computed from the KV cache", "decoding")
    if engine.compiles:
        yield not_asked(ENGINE, "hooks need eager mode (`--server URL`)", "compiled code and CUDA graphs")
    unused = "the engine's weights that these tokens do not use, such as most rows of the embedding"
    yield not_asked(ENGINE, "they are compared only where a step is wrong (`workbench.verify`)", unused)
    longest = max(len(one.ids) for one in trace.sequences)
    yield not_asked(
        ENGINE,
        "they are not in the trace (`compare --server URL`)",
        f"random sampling, load, cached prefixes, and contexts over {longest:,} tokens",
    )


def _held(trace: Trace, wrong: list[Judged], weights: Weights, names: Names) -> WeightFaults:
    """Asked only where a step is wrong, since it reads those weights again."""
    keys = {key for step in wrong for key in names.keys(step.layer, step.point.module, step.point.step, step.experts)}
    if not keys or trace.engine.name not in ENGINES or not (answers := trace.digests()):
        return {}
    knows_loader = ENGINES[trace.engine.name].knows_loader(weights.checkpoint)
    # Where the loader is not known, the same matrices of other layers show whether it rearranges them.
    alike = {
        Key(layer, key.part, key.expert and 0)
        for key in keys
        for layer in trace.layers[:: max(len(trace.layers) // 3, 1)]
    }
    check = Verification(weights, read_digests(trace.engine.model, trace.engine.version, answers), knows_loader)
    check.add(weights, only=keys if knows_loader else keys | (alike & weights.slots.keys()))
    kinds = {key: kind for kind, errors in check.faults().items() for key in errors}
    return {pair.key: kinds.get(pair.key) for pair in check.pairs if kinds.get(pair.key) != UNFOLLOWED}
