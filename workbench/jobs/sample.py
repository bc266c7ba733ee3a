"""`--sample`: scales, vectors and a few rows of each matrix, within a budget of bytes."""

import math
from contextlib import ExitStack
from dataclasses import replace

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.model import Checkpoint
from workbench.checkpoint.ranges import prefetched
from workbench.checkpoint.tensors import LazyTensor, Stored, total_bytes
from workbench.diagnosis.coverage import (
    CONFIG,
    TOKENIZER,
    VALUES,
    WEIGHTS,
    WRONG_REFERENCE,
    Check,
    not_asked,
    not_run,
    ran,
)
from workbench.diagnosis.finding import counted
from workbench.diagnosis.measured import check_measurement
from workbench.diagnosis.settings import check_config
from workbench.diagnosis.tokenizer import check_tokenizer
from workbench.diagnosis.values import ValueScan
from workbench.errors import WorkbenchError
from workbench.intent.transforms import online_rotations
from workbench.jobs.audit import Audit
from workbench.jobs.compare_coverage import unfit_reference
from workbench.measure.measurement import Measurement, layer_weights
from workbench.measure.weights import sampling
from workbench.measure.weights.expected_error import WeightCheck
from workbench.measure.weights.pair import ModelPair
from workbench.measure.weights.sampling import Sample, cost, judge_rows, kinds_of, largest_sample, spread
from workbench.options import Options
from workbench.progress import Progress
from workbench.result import JobResult
from workbench.sizes import parse_size
from workbench.thresholds import DRIFT

FIRST_SHARE = 0.7  # of what is left after the scales; the rest is for whatever looks odd
_RESERVE = 0.97  # merged requests take in a few bytes between their ranges
_UNSEEN = not_asked(
    VALUES, "only a sample was read (`--sample`)", "a fault in other rows or in one block, layer outputs and KL"
)
_CHANGED = not_run(
    WEIGHTS, "the model was smoothed or rotated, which only a full `compare` follows", "the sampled weights"
)


def sample_checkpoint(
    command: str, audit: Audit, reference: Checkpoint | None, options: Options, progress: Progress
) -> JobResult:
    model, layers = audit.table.checkpoint, options.chosen_layers(audit.table.checkpoint)
    pair, sides = ModelPair.plain(audit.table.loader(), reference or model), {model, reference or model}
    whole = sum(total_bytes(side.tensors) for side in sides)
    asked = parse_size(options.sample or 0, "--sample", whole)
    budget = int(_RESERVE * asked) - sum(side.traffic.bytes for side in sides)
    keys = [
        key
        for key, slot in pair.model.slots.items()
        if key.tower == "text" and (layers is None or key.layer in layers) and pair.comparable(key) and all(slot.shape)
    ]
    vectors, matrices = ([key for key in keys if len(pair.model.slots[key].shape) == rank] for rank in (1, 2))
    both = pair.model, pair.reference
    paid = {side.checkpoint.tensors[side.slots[key].module.weight] for side in both for key in vectors}
    scales = _scales(pair, matrices)
    if every_scale := 2 * cost(scales.values()) < budget:
        paid |= set(scales.values())
    order, budget = spread(matrices), budget - cost(paid)
    samples = [largest_sample(pair, order, int(FIRST_SHARE * budget), paid)]
    if len(samples[0].keys) < len(kinds_of(matrices)):
        least = cost(sampling.tensors_of(pair, Sample(order[: len(kinds_of(matrices))], sampling.FEWEST_ROWS), paid))
        needed = (asked - budget + least / FIRST_SHARE) / _RESERVE
        raise WorkbenchError(
            f"--sample needs about {needed / 1e6:,.2f} MB to reach every kind of module in every layer."
        )

    with ExitStack() as stack:

        def judged(sample: Sample) -> dict[Key, WeightCheck]:
            nonlocal budget
            tensors = list(sampling.tensors_of(pair, sample, paid))
            stack.enter_context(prefetched(tensors, progress, "Downloading the sample"))
            budget -= cost(tensors)
            paid.update(tensors)
            sampled, checks = sampling.sampled_pair(pair, [sample]), {}
            for done, key in enumerate(sample.keys):
                progress("Comparing the sample", done, len(sample.keys))
                checks[key] = judge_rows(*sampled.read(key))
            return checks

        stack.enter_context(prefetched(paid, progress, "Downloading scales"))
        checks = {key: judge_rows(*pair.read(key)) for key in vectors}
        if changed := _is_transformed(pair, checks):
            checks = {}
        else:
            checks |= judged(samples[0])
        odd = {(key.layer, key.expert is None) for key in samples[0].keys if key in checks and checks[key].faulty}
        more = largest_sample(pair, spread(k for k in matrices if (k.layer, k.expert is None) in odd), budget, paid)
        if more.keys and more.rows >= samples[0].rows:
            samples.append(more)
            checks |= judged(more)
        sampled = sampling.sampled_pair(pair, samples)
        measured = Measurement(checks, layer_weights(sampled, checks), sampled=True)
        within = [*(scales if every_scale else _scales(pair, list(checks)))]
        suspects = (*vectors, *(key for key in checks if checks[key].faulty and key.layer is not None))
        within += [pair.model.slots[key].module.weight for key in suspects]
        outer = _outer_rows(pair, samples[0], checks)
        scan = ValueScan(model.with_tensors(outer) if outer else model, progress, [*within, *outer])
        findings = check_measurement(sampled, measured, audit.findings, scan, progress)

    read = {key for sample in samples for key in sample.keys}
    scale_words = "Every scale" if every_scale else "The scales of the sampled matrices"
    rows = f"{samples[0].rows} rows each of {len(read):,} of {counted(len(matrices), 'matrix', 'matrices')}"
    every_matrix = len(read) == len(matrices)
    reach = "a whole matrix" if every_matrix else "one projection of all a layer's experts, or a whole dense matrix"
    made, needs = [ran(VALUES, f"{scale_words}, and {rows} for NaN.", findings.values), _UNSEEN], [VALUES]
    if reference:
        weights = f"The same rows against the reference. A fault was seen if it covers {reach}."
        made += [_CHANGED if changed else ran(WEIGHTS, weights, findings.weights), *unfit_reference(pair, False)]
        made += _unmatched(pair, layers)
        needs.append(WEIGHTS)
        if all(found.code != WRONG_REFERENCE for found in findings.weights):
            made += [check_config(model, reference), *check_tokenizer(model, reference)]
            needs += CONFIG, TOKENIZER
    return replace(
        audit.result(command, *made, needs=needs, scope="loading, scales and a sample of the weights"),
        reference=reference.name if reference else None,
        layers=measured.layers if reference else [],
    )


def _scales(pair: ModelPair, keys: list[Key]) -> dict[str, LazyTensor]:
    names = (name for key in keys for name in pair.model.slots[key].module.tensor_names[1:])
    return {name: pair.model.checkpoint.tensors[name] for name in names}


def _is_transformed(pair: ModelPair, vectors: dict[Key, WeightCheck]) -> bool:
    """Smoothing and rotation change the norms of most layers."""
    layers = {key.layer for key in vectors}
    moved = {key.layer for key, check in vectors.items() if check.error > DRIFT}
    rotated = bool(online_rotations(pair.model.checkpoint)) and not pair.self_referenced
    return rotated or 2 * len(moved) > len(layers)


def _outer_rows(pair: ModelPair, sample: Sample, checks: dict[Key, WeightCheck]) -> dict[str, LazyTensor]:
    """The sampled rows of a head or an embedding that has a NaN among them. The rest of it is gigabytes."""
    rows = {}
    for key in (key for key in sample.keys if key.layer is None and key in checks):
        name = pair.model.slots[key].module.weight
        if not math.isfinite(checks[key].error):
            tensor = pair.model.checkpoint.tensors[name]
            rows[name] = tensor.rows(*sample.span(key, tensor.shape[0])) if isinstance(tensor, Stored) else tensor
    return rows


def _unmatched(pair: ModelPair, layers: set[int] | None) -> list[Check]:
    """A tied head may be stored on one side only, so this is of the layers."""
    keys = {key for side in (pair.model, pair.reference) for key in side.slots if key.tower == "text"}
    chosen = (key for key in keys if key.layer is not None and (layers is None or key.layer in layers))
    left = sum(not pair.comparable(key) for key in chosen)
    return [not_run(WEIGHTS, "only one of the two has them in that shape", counted(left, "weight"))] if left else []
