"""Turns a measurement into findings."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import torch

from workbench.checkpoint.catalog import EMBEDDING, Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.names import PROJECTIONS
from workbench.diagnosis.causes import UNEXPLAINED, Explainer, findings_of, percent
from workbench.diagnosis.coverage import WRONG_REFERENCE
from workbench.diagnosis.finding import Finding, about, claim, finding
from workbench.diagnosis.global_scales import Mismatch
from workbench.diagnosis.overflow import float16_overflow
from workbench.diagnosis.values import ValueScan
from workbench.formats import format_of
from workbench.measure.layers import gap_limit
from workbench.measure.measurement import Measurement
from workbench.measure.records import as_metric
from workbench.measure.weights.expected_error import judge
from workbench.measure.weights.pair import ModelPair
from workbench.progress import Progress
from workbench.thresholds import (
    CLEAR_IMPROVEMENT,
    DRIFT,
    FEWEST_SIBLINGS,
    GPTQ_MARGINS,
    GPTQ_MOST_ERROR,
    LONE_RATIO,
    MOST_LORA_RANK,
    SAME_MODEL_AGREEMENT,
    SIBLING_RATIO,
    SIBLING_SPREADS,
    SUSPECT_MARGIN,
    UNRELATED_ERROR,
)

_SAMPLE = 48


class Measured(NamedTuple):
    """Findings, by the check that made them."""

    values: list[Finding]
    weights: list[Finding]  # against the reference
    activations: list[Finding]


def check_measurement(
    pair: ModelPair, measured: Measurement, known: list[Finding], scan: ValueScan, progress: Progress
) -> Measured:
    """`known` findings' modules are not blamed again."""
    model = pair.model
    faulty = {key: check.error for key, check in measured.checks.items() if check.faulty}
    mismatches, wrong_parts = _blame_global_scales(pair, scan.mismatches)
    scan.scales()
    scan.weights({model.slots[key].module.name for key, error in faulty.items() if not math.isfinite(error)})
    findings = scan.findings(mismatches)
    errors = (found for found in (*known, *findings) if found.severity == "error" and found.code != "block-vs-tp")
    blamed = {key for found in errors for label in found.modules for key in model.catalog.keys_of(label)}
    faulty = {key: error for key, error in faulty.items() if key not in blamed and pair.loader.faithful(key)}

    faulty = _without_gptq_error(pair, measured, faulty) | {k: e for k, e in wrong_parts.items() if k not in blamed}
    weights: list[Finding] = []
    if pair.self_referenced:
        findings += () if measured.sampled else _standing_out(pair, measured, blamed)
    elif mismatch := _swapped(pair) or _wrong_reference(pair, measured, faulty):
        return Measured(findings, [mismatch], [])
    else:
        weights += _broken_reference(pair, faulty)
        weights += _dropped_vectors(pair, known)
        weights += findings_of(pair, Explainer(pair).explain_all(faulty, progress))
    ranges = [*_clipping(pair, measured, blamed), *float16_overflow(pair, measured, {*blamed, *faulty})]
    return Measured(findings, weights, ranges)


def _blame_global_scales(pair: ModelPair, mismatches: list[Mismatch]) -> tuple[list[Mismatch], dict[Key, float]]:
    """Unequal global scales are the cause only where each part is right by its own. Also gives those that are not."""
    left: list[Mismatch] = []
    wrong_parts: dict[Key, float] = {}
    for mismatch in mismatches:
        keys = {key for label in mismatch.parts for key in pair.model.catalog.keys_of(label)}
        wrong = {}
        for key in () if pair.self_referenced else filter(pair.comparable, keys):
            stored = pair.model.stored(key)
            if (check := judge(stored.values(), pair.reference.read(key).values(), stored.scheme)).faulty:
                wrong[key] = check.error
        left += [] if wrong else [mismatch]
        wrong_parts |= wrong
    return left, wrong_parts


def looks_like_gptq(pair: ModelPair, measured: Measurement) -> bool:
    """Whether many matrices are further off than rounding to nearest leaves them, as after GPTQ."""
    moved = [
        GPTQ_MARGINS[0] * check.rounding_error(pair.model.scheme(key)) < check.error < _most_gptq_error(pair, key)
        for key, check in measured.checks.items()
        if format_of(pair.model.slots[key].module).quantized
    ]
    return 4 * sum(moved) > len(moved)


def _most_gptq_error(pair: ModelPair, key: Key) -> float:
    return min(GPTQ_MARGINS[1] * pair.model.scheme(key).rounding_error, GPTQ_MOST_ERROR)


def _without_gptq_error(pair: ModelPair, measured: Measurement, faulty: dict[Key, float]) -> dict[Key, float]:
    """GPTQ trades error in the weights for less in the output. So KL judges those that no cause explains."""
    if not faulty or not looks_like_gptq(pair, measured):
        return faulty
    explainer = Explainer(pair)

    def moved(key: Key, error: float) -> bool:
        moderate = format_of(pair.model.slots[key].module).quantized and error < _most_gptq_error(pair, key)
        return moderate and not explainer.explain(key, error).after < CLEAR_IMPROVEMENT * error

    return {key: error for key, error in faulty.items() if not moved(key, error)}


def is_quantized(checkpoint: Checkpoint) -> bool:
    return not all(format_of(module).plain for module in checkpoint.modules.values())


def _swapped(pair: ModelPair) -> Finding | None:
    """Asked first, or a fault of the quantized one would be blamed on its original."""
    model, reference = pair.checkpoints
    if is_quantized(model) or not is_quantized(reference):
        return None
    opening = claim("The model and the reference seem to be swapped", f": {reference.name} is quantized,")
    rest = f"and {model.name} is not. No module is blamed."
    fix = "give the quantized checkpoint as the model, and its original as the reference."
    return finding(WRONG_REFERENCE, "warning", [], opening, rest, fix=fix, cause="swapped")


def different_model(pair: ModelPair, evidence: str) -> Finding:
    """A warning that leaves the run undecided, since it says nothing of the model."""
    fault = f"{pair.reference.checkpoint.name} is not the model that this checkpoint was made from"
    causes = "A base model, a later fine-tune, or a transform that is not recognised all look like this."
    opening, fix = claim(fault, f": {evidence}."), "compare with the original, or with no reference."
    return finding(
        WRONG_REFERENCE, "warning", [], opening, causes, "No module is blamed.", fix=fix, cause="other-model"
    )


def _wrong_reference(pair: ModelPair, measured: Measurement, faulty: dict[Key, float]) -> Finding | None:
    checks, slots = measured.checks, pair.model.slots
    matrices = [key for key in checks if len(slots[key].shape) == 2]
    untouched = [key for key in matrices if pair.model.scheme(key).format.plain and pair.loader.faithful(key)]
    drifted = [key for key in untouched if checks[key].error > DRIFT]
    # Faulty or not, only another model differs in its embedding and most of its other unquantized weights.
    if 2 * len(drifted) > len(untouched) and len(drifted) > 1 and (EMBEDDING in drifted or EMBEDDING not in checks):
        share = percent(median(checks[key].error for key in drifted))
        evidence = f"{len(drifted)} of its {len(untouched)} unquantized weights differ too, by a median of {share}"
    elif untouched and not drifted and _ruined(measured, faulty):
        return None  # no training leaves the embedding as it was, and the other weights unrelated
    elif 2 * len(faulty) > len(matrices) and _mostly_unexplained(pair, faulty):
        evidence = (
            f"{len(faulty):,} of {len(checks):,} weights differ by more than {pair.model.format_name} explains, "
            "for no known cause"
        )
    elif adapted := _low_rank_parts(pair, faulty):
        evidence = f"in most layers `{adapted[0]}` differs by a matrix of low rank, as after merging a LoRA"
    else:
        return None
    return different_model(pair, evidence)


def _low_rank_parts(pair: ModelPair, faulty: dict[Key, float]) -> list[str]:
    """A LoRA leaves all other weights as they were. `fix` would take its changes for damage, and undo them."""
    by_part = defaultdict(list)
    for key in (key for key in faulty if not key.expert and len(pair.model.slots[key].shape) == 2):
        by_part[key.part].append(key)
    explainer, layers = Explainer(pair), Counter(key.part for key in pair.model.slots if not key.expert)

    def is_low_rank(key: Key) -> bool:
        weight, wanted = pair.read(key)
        change, size = weight.values() - wanted.values(), wanted.values().norm()
        rounding = max(weight.scheme.rounding_error, DRIFT) * size
        if not faulty[key] < 1 or explainer.explain(key, faulty[key]).code != UNEXPLAINED:
            return False
        # Damage to some rows, columns or blocks has a low rank too, but leaves most of them as they were.
        typical = [change.norm(dim=side).median() * change.shape[1 - side] ** 0.5 for side in (0, 1)]
        rest = torch.linalg.svdvals(change)[min(min(change.shape) // 4, MOST_LORA_RANK) :].norm()
        return bool(min(typical) > SUSPECT_MARGIN * rounding >= rest)

    most = (keys for part, keys in by_part.items() if 2 * len(keys) > layers[part] > 1)
    return [keys[0].part.removesuffix(".weight") for keys in most if all(map(is_low_rank, keys[:2]))]


def _ruined(measured: Measurement, faulty: dict[Key, float]) -> bool:
    """A transform that is not recognised changes the weights as much, but not the output."""
    behaves_alike = measured.output is not None and (measured.output.top1_agreement or 0) > SAME_MODEL_AGREEMENT
    return not behaves_alike and 2 * sum(error > UNRELATED_ERROR for error in faulty.values()) > len(faulty)


def _mostly_unexplained(pair: ModelPair, faulty: dict[Key, float]) -> bool:
    explainer, sample = Explainer(pair), list(faulty)[:: max(len(faulty) // _SAMPLE, 1)]
    return 2 * sum(explainer.explain(key, faulty[key]).code == UNEXPLAINED for key in sample) > len(sample)


def _broken_reference(pair: ModelPair, faulty: dict[Key, float]) -> Iterator[Finding]:
    """Takes out of `faulty` the weights that the reference holds as NaN."""
    broken = [k for k, e in faulty.items() if math.isnan(e) and not pair.reference.read(k).values().isfinite().all()]
    for key in broken:
        del faulty[key]
    if broken:
        names = pair.reference.catalog.labels(set(broken))
        fault = about(names, "has", "have", "NaN or infinite weights", lead="In the reference, ")
        rest = "The figures from there on say nothing of the model."
        yield finding(WRONG_REFERENCE, "warning", [], fault, rest, fix="use a sound copy of it.", cause="not-finite")


def _dropped_vectors(pair: ModelPair, known: list[Finding]) -> Iterator[Finding]:
    """Norms and biases that only the reference has, in layers where none may be there under another name."""
    model, reference = pair.model, pair.reference
    told = {name for found in known if found.severity == "error" for name in found.modules}
    names = []
    for layer, keys in model.catalog.layers.items():
        if layer is not None and all(key in reference.slots for key in keys if len(model.slots[key].shape) == 1):
            lost = (reference.slots[key] for key in reference.catalog.layers.get(layer, []) if key not in model.slots)
            names += [slot.module for slot in lost if len(slot.shape) == 1 and slot.module.name not in told]
    if names and not any(found.code in ("missing-tensor", "misnamed-tensor", "config-mismatch") for found in known):
        modules = [module.name for module in names]
        fault = about(modules, "is", "are", "in the reference and not in this checkpoint")
        fix, tensors = "restore what is absent from the reference.", [module.weight for module in names]
        yield finding("missing-tensor", "error", modules, fault, fix=fix, tensors=tensors)


def _standing_out(pair: ModelPair, measured: Measurement, blamed: set[Key]) -> Iterator[Finding]:
    """With no reference: quantized matrices far larger or smaller than their siblings."""
    siblings: dict[tuple[int | None, str], dict[Key, float]] = defaultdict(dict)
    for key, check in measured.checks.items():
        if format_of(pair.model.slots[key].module).quantized and key not in blamed and 0 < check.rms < math.inf:
            siblings[None if key.expert is None else key.layer, key.part][key] = math.log(check.rms)
    offsets: dict[Key, float] = {}  # logarithms of size over the siblings' median
    outliers = []
    for sizes in siblings.values():
        usual = median(sizes.values())
        offsets |= {key: size - usual for key, size in sizes.items()}
        least = math.log(SIBLING_RATIO if len(sizes) >= FEWEST_SIBLINGS else LONE_RATIO)
        limit = max(least, SIBLING_SPREADS * median(abs(offsets[key]) for key in sizes))
        # Training shrinks an expert far more often than it grows one, so a small one must stand out further.
        outliers += [key for key in sizes if not -limit * (1 if key.expert is None else 2) <= offsets[key] <= limit]
    ratios = {key: math.exp(offsets[key]) for key in outliers if not _shaped_by_training(key, offsets)}
    if ratios:
        names = pair.model.catalog.labels(set(ratios))
        extreme = max(ratios.values(), key=lambda ratio: abs(math.log(ratio)))
        yield finding(
            "stands-out",
            "warning",
            names,
            about(names, "stands", "stand", f"out in size, at up to {extreme:.3g} times the siblings' median"),
            "A wrong scale does that, and sometimes so does training. `--reference` would decide it.",
            ratio=as_metric(extreme),
        )


def _shaped_by_training(key: Key, offsets: dict[Key, float]) -> bool:
    """A wrong scale leaves an expert's other projections ordinary. Training lets all die, or offsets one by another."""
    if key.expert is None:
        return False
    others = [offsets.get(key._replace(part=part), 0) for part in PROJECTIONS if part != key.part]
    dead = max(offsets[key], *others) < -math.log(SIBLING_RATIO)
    return dead or any(other * offsets[key] < 0 and abs(other) > abs(offsets[key]) / 6 for other in others)


def _clipping(pair: ModelPair, measured: Measurement, blamed: set[Key]) -> Iterator[Finding]:
    clipped = {key: clip for key, clip in measured.clipping.items() if clip.harmful}
    bad_scales = {(key.layer, pair.model.slots[key].module.place.group) for key in blamed if key in clipped}
    clipped = {k: c for k, c in clipped.items() if (k.layer, pair.model.slots[k].module.place.group) not in bad_scales}
    if clipped:
        names = pair.model.catalog.labels(set(clipped))
        overshoot = max(clip.overshoot for clip in clipped.values())
        harmed = max(clip.tokens_harmed for clip in clipped.values())
        yield finding(
            "activation-clipping",
            "error",
            names,
            about(names, "has", "have", "a static input scale too small for real activations", ": they reach"),
            f"{overshoot:.3g} times what it can hold, and up to {harmed:.0%} of tokens lose over a tenth of their",
            "size.",
            fix="quantize the weights only, or calibrate again."
            if pair.model.scheme(next(iter(clipped))).has_global_scale
            else "switch to dynamic activations, or calibrate again.",
            overshoot=as_metric(overshoot),
        )


def check_kernel(pair: ModelPair, measured: Measurement, title: str, others: list[Finding]) -> Iterator[Finding]:
    """`title` is the engine's. Beside an error in the checkpoint, a gap is only a warning."""
    gap = measured.output.kernel_gap if measured.output else None
    if gap is None:
        return
    formats = {pair.model.scheme(key).format for key in measured.checks if key.expert is not None}
    coarsest = max((format for format in formats if format.quantized), key=gap_limit)
    if gap > (limit := gap_limit(coarsest)):
        yield finding(
            "kernel-mismatch",
            "warning" if any(found.severity == "error" for found in others) else "error",
            [],
            claim(
                f"{title}'s fused-MoE kernel differs from exact {coarsest.name} arithmetic "
                f"on the same weights by {gap:.1%}"
            ),
            "That points at the kernel, the driver or the card, not at the checkpoint. Try another MoE backend.",
            gap=gap,
            limit=as_metric(limit),
        )
