"""Which known fault, put into the emulation, reproduces a server that is wrong.

All are ranked on a few tokens, and the nearest are confirmed on more. Faults in every layer go first, and the others
are tried only if none of those fits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from workbench.checkpoint.catalog import Key
from workbench.diagnosis.server import ServerCause
from workbench.engines.serving import PREFILL
from workbench.formats.weight import Weight
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.jobs.server_trial import Trial
from workbench.measure.agreement import Agreement, Rounding, judge_agreement, phases_of
from workbench.measure.known_faults import KnownFault, known_faults
from workbench.measure.weights.engine_faults import Fault
from workbench.runners.emulation.points import EXPERTS
from workbench.runners.emulation.runner import Alteration
from workbench.runners.emulation.variants import Variant
from workbench.runners.server import ServerRunner
from workbench.thresholds import CAUSE_SHARE

RANKING_TOKENS, CONFIRMING_TOKENS, MOST_CONFIRMED = 32, 256, 3
MOST_BY_LAYER = 256  # variants. Past that, only the faults of a weight update are tried in single layers
_OF_UPDATES = ("gate-up-swapped", "experts-unscaled")


class _Candidate(NamedTuple):
    variant: Variant
    cause: ServerCause


def find_cause(trial: Trial, server: ServerRunner) -> ServerCause | None:
    faults = list(known_faults(trial.model, trial.comparison.meta_model))
    for candidates in (_in_every_layer, _in_part):
        nearest = _nearest(trial, server.first_tokens(RANKING_TOKENS), list(candidates(trial, faults)))
        if found := _confirmed(trial, server.first_tokens(CONFIRMING_TOKENS), nearest):
            blames_modules = found.cause.in_weights and found.cause.name != "serves-reference"
            return found.cause._replace(modules=_changed(trial.model, found.variant) if blames_modules else ())
    return None


def _nearest(trial: Trial, server: ServerRunner, candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """Of those that come nearer to the server than the model does."""
    own, *others = (phases[PREFILL].ratio for phases in trial.agreements(server, [one.variant for one in candidates]))
    nearer = [at for at, ratio in enumerate(others) if ratio < own]
    return [candidates[at] for at in sorted(nearer, key=others.__getitem__)[:MOST_CONFIRMED]]


def _confirmed(trial: Trial, server: ServerRunner, candidates: Sequence[_Candidate]) -> _Candidate | None:
    """Each is given its own rounding noise, since a fault may make the model far more or less sensitive."""
    if not candidates:
        return None
    variants = [replace(one.variant, jitter_seed=seed) for one in candidates for seed in (None, 1, 2)]
    served, rounding, outputs = trial.emulate(server, variants)

    def judged(output: torch.Tensor, noise: Rounding) -> Agreement:
        return judge_agreement(served, output, noise, phases_of(served, trial.logits), trial.logits)[PREFILL]

    fits, most = [], CAUSE_SHARE * judged(rounding.clean, rounding).ratio
    for at in range(len(candidates)):
        clean, *jittered = outputs[3 * at : 3 * at + 3]
        if (left := judged(clean, rounding).ratio) <= most and judged(clean, Rounding(clean, jittered)).holds:
            fits.append((left, at))
    return candidates[min(fits)[1]] if fits else None


def _in_every_layer(trial: Trial, faults: Sequence[KnownFault]) -> Iterator[_Candidate]:
    comparison = trial.comparison
    yield from (_candidate(trial.model, fault) for fault in faults)
    if not comparison.pair.self_referenced and comparison.meta_model is comparison.reference_model:
        cause = ServerCause("serves-reference", "the reference's weights")
        yield _Candidate(Variant(comparison.pair.original.dequantized()), cause)


def _in_part(trial: Trial, faults: Sequence[KnownFault]) -> Iterator[_Candidate]:
    """In the routed experts alone, which have a kernel and a loader of their own; and in one layer."""
    model, layers = trial.model, range(len(trial.comparison.meta_model))
    in_experts = [
        replace(fault, read=partial(_in_experts, fault.read), words=f"{fault.words}, in the routed experts")
        for fault in faults
        if fault.read and EXPERTS in fault.steps and any(key.expert is not None for key in model.slots)
    ]
    yield from (_candidate(model, fault) for fault in in_experts)
    updates = [fault for fault in in_experts if fault.cause in _OF_UPDATES]
    for fault in [*updates, *faults] if (len(updates) + len(faults)) * len(layers) <= MOST_BY_LAYER else updates:
        variant, cause = _candidate(model, fault)
        for layer in layers:
            yield _Candidate(replace(variant, layer=layer), cause._replace(words=f"{cause.words}, in layer {layer}"))


def _candidate(model: Weights, fault: KnownFault) -> _Candidate:
    alteration = None if fault.read else Alteration(fault.applied, EXPERTS in fault.steps)
    cause = ServerCause(fault.cause, fault.words, in_weights=fault.read is not None)
    return _Candidate(Variant(fault.weights(model), alteration=alteration), cause)


def _in_experts(fault: Fault, model: Weights, key: Key, rows: Rows) -> Weight:
    return model.read(key, rows) if key.expert is None else fault(model, key, rows)


def _changed(model: Weights, variant: Variant) -> list[str]:
    """The modules whose weights it changes. A layer's first expert stands for all."""
    layers = [keys for layer, keys in model.catalog.layers.items() if layer is not None and variant.reaches(layer)]
    changed = {
        (key.layer, key.part)
        for keys in layers
        for key in keys
        if not key.expert and not torch.equal(model.read(key).values(), variant.weights.read(key).values())
    }
    return model.catalog.labels({key for keys in layers for key in keys if (key.layer, key.part) in changed})
