"""`plan`: what to keep in BF16 for a given number of bytes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import layer_of, prefetched
from workbench.checkpoint.tensors import total_bytes
from workbench.diagnosis.coverage import OUTPUTS, WRONG_REFERENCE, ran
from workbench.diagnosis.finding import Finding, counted
from workbench.errors import WorkbenchError
from workbench.fixes.actions import apply_fix
from workbench.fixes.plan import Fix
from workbench.fixes.quantizing import quantized
from workbench.fixes.search import Search
from workbench.formats import SCHEMES, format_of
from workbench.inputs.tokens import Tokens
from workbench.intent.weights import Weights
from workbench.jobs.audit import Audit
from workbench.jobs.compare import compare_checkpoint
from workbench.jobs.compare_setup import naming
from workbench.jobs.session import Session
from workbench.measure.comparison import Comparison
from workbench.measure.kl import judge_outputs
from workbench.measure.paired import estimate
from workbench.measure.records import Metric, OutputMetrics, as_metric
from workbench.measure.regression import change_between
from workbench.measure.sensitivity import kl_shares
from workbench.measure.weights.pair import ModelPair
from workbench.progress import Progress
from workbench.result import JobResult, TradeOff
from workbench.runners.devices import make_runtime
from workbench.runners.emulation.runner import Emulation
from workbench.runners.runner import run_through
from workbench.runners.runtime import Runtime
from workbench.sizes import parse_size
from workbench.thresholds import GAP_CONFIDENCE, KL_CEILING

CHOOSING_TOKENS = 512  # at the most, since every layer's probe runs through all later layers
BUDGET_SHARES = (0.25, 0.5, 1)  # the points of the curve
_NOTHING_FITS = "No module that the engine can load in BF16 fits in that budget."
USUAL_SCHEMES = ("block", "channel", "nvfp4")


def plan_precision(
    session: Session, extra: str | int, schemes: Sequence[str] | None, out: Path | None, progress: Progress
) -> JobResult:
    model, reference, options = session.original, session.reference, session.options
    assert reference is not None
    if out is not None:
        session.check_export(out)
    budget, audit = parse_size(extra, "--extra", total_bytes(model.tensors)), Audit.of(model, options, progress)
    _require_sound(model, audit.findings)
    compared = compare_checkpoint(audit, reference, options, progress)
    _require_sound(model, compared.result.findings)
    if (comparison := compared.comparison) is None:
        gaps = " ".join(map(str, compared.result.coverage.open_gaps))
        raise WorkbenchError(f"{model.name} cannot be planned for, since this was not checked. {gaps}")
    pair, meta_model, runtime = compared.pair, comparison.meta_model, make_runtime(options.device, options.memory)
    planner = _Planner(audit, pair, Search(options.engines, reference, progress))
    others = dict(_other_schemes(audit, reference, schemes))
    with prefetched(layer_of(None, *pair.checkpoints), progress), runtime.computing(), naming(model):
        choosing, unseen = _split(comparison.tokens)
        shares = kl_shares(pair, planner.units, Emulation.start(pair.model, meta_model, choosing, runtime), progress)
        picks: dict[str, list[str]] = {"as it is": []}
        picks |= {f"{share:.0%} of the budget": planner.pick(shares, share * budget) for share in BUDGET_SHARES}
        chosen = [*picks.values()][-1]
        picks = {label: units for at, (label, units) in enumerate(picks.items()) if units not in [*picks.values()][:at]}
        plain = {"all attention in BF16": planner.attention} if planner.attention else {}
        models = {label: planner.keeping(units) for label, units in (picks | plain).items()} | others
        outputs = _measure(comparison, models, unseen, runtime, progress)

    curve = [planner.point(label, units, outputs[label]) for label, units in picks.items()]
    alternatives = [planner.point(label, units, outputs[label]) for label, units in plain.items()]
    for label, other in others.items():
        added = total_bytes(other.checkpoint.tensors) - total_bytes(model.tensors)
        alternatives.append(TradeOff([], added, outputs[label].kl, label, outputs[label].kl_standard_error))
    planned = outputs[next(label for label, units in picks.items() if units == chosen)]
    curve, alternatives = (
        [replace(point, kl_margin=_margin(outputs[point.label], planned)) for point in points]
        for points in (curve, alternatives)
    )
    notes = [_gain(outputs[label], planned, label) for label in ("as it is", *plain)] if chosen else [_NOTHING_FITS]
    session.apply([planner.fix(chosen)] if chosen else [], progress)
    notes += [] if out is None else session.export(out, progress)
    kl = ran(OUTPUTS, f"The plan's KL on {unseen.count:,} tokens. It was chosen on {choosing.count:,} others.")
    result = Audit.of(session.checkpoint, options, progress).result(
        "plan",
        *compared.checks,
        kl,
        needs=compared.result.coverage.needs,
        scope="the model against the reference, and the plan's loading and KL",
    )
    return replace(
        result,
        reference=reference.name,
        output=planned,
        fixes=session.applied,
        trade_offs=curve,
        alternatives=alternatives,
        ignore=_ignore_list(session.checkpoint),
        notes=[*notes, *unseen.notes, *result.notes],
        out=None if out is None else str(out),
    )


def _require_sound(model: Checkpoint, findings: list[Finding]) -> None:
    for found in findings:
        if found.severity == "error" or found.code == WRONG_REFERENCE:
            raise WorkbenchError(f"{model.name} cannot be planned for. {found.summary} `compare` has the details.")


def engines_of(result: JobResult) -> list[tuple[str, str]]:
    return [(engine.name, engine.version) for engine in result.engines or filter(None, [result.engine])]


def keeping_in_bf16(model: Checkpoint, units: list[str], engines: list[tuple[str, str]]) -> Fix:
    """`engines` are those that must load the result, by name and version."""
    names = [module.name for unit in units for module in model.groups[unit]]
    settings = {"version": engines[0][1], "engines": list(map(list, engines)), "from_reference": True}
    return Fix("unquantize", f"Keep {counted(len(names), 'module')} in BF16", names, settings, "quality")


def quantized_units(pair: ModelPair) -> dict[str, set[Key]]:
    """A unit is what the engine holds in one precision: q, k and v together, or all of a layer's experts."""
    units: dict[str, set[Key]] = defaultdict(set)
    for key, slot in pair.model.slots.items():
        if key.tower == "text" and key.layer is not None and format_of(slot.module).quantized:
            if not pair.comparable(key):
                raise WorkbenchError(f"{pair.reference.checkpoint.name} has nothing that fits `{slot.label}`.")
            units[slot.module.place.group].add(key)
    return units


def costliest_layers(comparison: Comparison, progress: Progress) -> dict[int, list[str]]:
    """Each layer with its quantized units, by the KL that they cause together."""
    pair, runtime, units = comparison.pair, comparison.runtime, quantized_units(comparison.pair)
    layers: dict[int, list[str]] = defaultdict(list)
    for unit, keys in units.items():
        layers[next(iter(keys)).layer or 0].append(unit)
    tokens = comparison.tokens
    if len(set(tokens.prompts)) > 1:
        tokens, _ = _split(tokens)
    else:
        tokens = replace(tokens, sequences=[tokens.sequences[0][:CHOOSING_TOKENS]], prompts=tokens.prompts[:1])
    with prefetched(layer_of(None, *pair.checkpoints), progress), runtime.computing(), naming(pair.model.checkpoint):
        shares = kl_shares(pair, units, Emulation.start(pair.model, comparison.meta_model, tokens, runtime), progress)
    return dict(sorted(layers.items(), key=lambda layer: -sum(shares[unit] for unit in layer[1])))


class _Planner:
    def __init__(self, audit: Audit, pair: ModelPair, search: Search) -> None:
        self._audit, self._pair, self._model = audit, pair, pair.model.checkpoint
        if not (units := quantized_units(pair)):
            raise WorkbenchError(f"{self._model.name} has no quantized module.")
        kinds = {unit: self._model.groups[unit][0].place.part for unit in units}
        loads = {}
        for kind, unit in {kind: unit for unit, kind in kinds.items()}.items():
            trial = apply_fix(self._model, self.fix([unit]), search.engines[0], search.reference)
            loads[kind] = not search.state(trial).errors()
        self.units = {unit: keys for unit, keys in units.items() if loads[kinds[unit]]}
        self.attention = [unit for unit in self.units if self._model.groups[unit][0].place.role == "attention"]

    def added_bytes(self, unit: str) -> int:
        names = (name for module in self._model.groups[unit] for name in module.tensor_names)
        plain = sum(2 * math.prod(self._pair.model.slots[key].shape) for key in self.units[unit])
        return plain - total_bytes({name: self._model.tensors[name] for name in names})

    def pick(self, shares: dict[str, float], budget: float) -> list[str]:
        """By KL saved per byte."""
        picked = []
        for unit in sorted(self.units, key=lambda unit: -shares[unit] / max(self.added_bytes(unit), 1)):
            if self.added_bytes(unit) <= budget:
                picked.append(unit)
                budget -= self.added_bytes(unit)
        return picked

    def keeping(self, units: Iterable[str]) -> Weights:
        return self._pair.model.keeping({key for unit in units for key in self.units[unit]}, self._pair.reference)

    def fix(self, units: list[str]) -> Fix:
        return keeping_in_bf16(self._model, units, [(t.engine.name, t.report.version) for t in self._audit.tables])

    def point(self, label: str, units: list[str], output: OutputMetrics) -> TradeOff:
        layers = sorted({key.layer or 0 for unit in units for key in self.units[unit]})
        return TradeOff(layers, sum(map(self.added_bytes, units)), output.kl, label, output.kl_standard_error, units)


def _split(tokens: Tokens) -> tuple[Tokens, Tokens]:
    """Whole prompts, so that the plan has seen no part of those that judge it."""
    numbers = sorted(set(tokens.prompts))
    if len(numbers) < 2:
        raise WorkbenchError("A plan needs two prompts or more: some choose it, and the others judge it.")
    sizes = Counter[int]()
    for number, ids in zip(tokens.prompts, tokens.sequences, strict=True):
        sizes[number] += len(ids)
    # Every fourth first, so that both sets have each kind of text.
    order = sorted(numbers, key=lambda number: numbers.index(number) % 4)[:-1]
    wanted = min(CHOOSING_TOKENS, tokens.count // 2)
    starts = accumulate((sizes[number] for number in order), initial=0)
    first = {number for number, start in zip(order, starts, strict=False) if start < wanted}

    def part(choosing: bool) -> Tokens:
        kept = [pair for pair in zip(tokens.prompts, tokens.sequences, strict=True) if (pair[0] in first) == choosing]
        most = CHOOSING_TOKENS if choosing else None
        return replace(tokens, sequences=[ids[:most] for _, ids in kept], prompts=tuple(number for number, _ in kept))

    return part(True), part(False)


def _other_schemes(audit: Audit, reference: Checkpoint, asked: Sequence[str] | None) -> Iterator[tuple[str, Weights]]:
    """The reference, quantized in memory."""
    table, own = audit.table, audit.table.intent.default
    for name in USUAL_SCHEMES if asked is None else asked:
        if asked is None and (SCHEMES[name].format, SCHEMES[name].block) == (own.format, own.block):
            continue
        try:
            other = quantized(reference, table.engine, table.report.version, name)
        except WorkbenchError:
            if asked is not None:
                raise
        else:
            yield f"all in the {name} scheme", table.engine.loader(other, table.engine.predict(other)).weights


def _measure(
    comparison: Comparison, models: dict[str, Weights], tokens: Tokens, runtime: Runtime, progress: Progress
) -> dict[str, OutputMetrics]:
    reference = Emulation.start(comparison.pair.original.dequantized(), comparison.reference_model, tokens, runtime)
    runners = [Emulation.start(weights, comparison.meta_model, tokens, runtime) for weights in models.values()]
    count, checkpoints = len(comparison.meta_model), comparison.pair.checkpoints
    run_through([reference, *runners], count, progress, "Measuring the plans", checkpoints)
    outputs = dict(zip(models, judge_outputs(reference, runners), strict=True))
    if (kl := next(iter(outputs.values())).kl) is None or kl > KL_CEILING:
        raise WorkbenchError("The model's output is too far from the reference's for a plan. Run `compare` to see why.")
    return outputs


def _margin(other: OutputMetrics, planned: OutputMetrics) -> Metric:
    """Each token is held against itself, so this is far narrower than either mean's own error."""
    differences = np.array(other.token_kl, dtype=np.float64) - np.array(planned.token_kl, dtype=np.float64)
    positions = np.arange(len(differences))
    return as_metric(estimate(differences, np.zeros_like(positions), positions).margin)


def _gain(other: OutputMetrics, planned: OutputMetrics, label: str) -> str:
    """By the interval that the plot draws."""
    versus = "The model as it is" if label == "as it is" else label.capitalize().replace("bf16", "BF16")
    if other.kl is None or planned.kl is None or (margin := _margin(other, planned)) is None:
        return f"{versus} cannot be held against the plan, since one of them gives NaN."
    saved, change = other.kl - planned.kl, change_between(other.token_kl, planned.token_kl)
    words = f"{versus} gives a KL of {other.kl:.3g}, and the plan {planned.kl:.3g}."
    if not saved:
        return words
    words += f" The plan's is {'lower' if saved > 0 else 'higher'} by {abs(saved):.2g} ± {margin:.2g}"
    words += f" (a paired {GAP_CONFIDENCE:.0%} interval)"
    if abs(saved) > margin:
        return f"{words}."
    typical = f" A few tokens sway the mean: a typical token's KL changes by {change.typical:+.0%}, beyond noise."
    return f"{words}, which is within noise.{'' if change.is_noise else typical}"


def _ignore_list(checkpoint: Checkpoint) -> list[str]:
    """For llm-compressor, which takes experts one by one."""
    plain = [place for place, modules in checkpoint.places.items() if place.is_linear and format_of(modules[0]).plain]
    entries = (rf"re:{re.escape(place.group)}\..*" if place.role == "expert" else place.pattern for place in plain)
    return list(dict.fromkeys(["lm_head", *entries]))
