"""`verify`: does a live engine hold these weights?"""

from collections.abc import Iterator
from functools import lru_cache
from statistics import median
from typing import Any

import torch

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.names import abbreviate
from workbench.checkpoint.sources import open_checkpoint
from workbench.diagnosis.coverage import ENGINE, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import Finding, about, counted, finding
from workbench.engines import DEFAULT_ENGINE, ENGINES
from workbench.engines.load_report import OBSERVED
from workbench.errors import WorkbenchError
from workbench.intent.weights import Weights
from workbench.measure.records import as_metric
from workbench.progress import Progress
from workbench.result import EngineInfo, JobResult, new_result, with_checks
from workbench.thresholds import EXACT
from workbench.weight_sync.given import Given, in_parts
from workbench.weight_sync.verifying import UNFOLLOWED, Verification

_RELOAD = "send the update through the engine's reload API."
# What is wrong, and the fix.
_WORDS = {
    "non-finite": ("NaN or infinite in the engine", "check the weights and scales that are sent."),
    "absent": ("absent from the engine, which holds zeros there", "check that the sender sends them."),
    "swapped": ("swapped: the engine holds another matrix of the same layer there", _RELOAD),
    "unscaled": (
        "wrongly scaled in the engine: the values are right and their size is not",
        "send them quantized, with their scales.",
    ),
    "stale": (
        "stale: the engine holds other values",
        "check that the sender sends them, through the engine's reload API.",
    ),
}


@lru_cache(maxsize=2)
def _served(name: str) -> Weights:
    """Kept, since a training loop asks at every step."""
    return Weights.of(open_checkpoint(name, values=False))


def verify_engine(live: Any, given: Given, progress: Progress) -> JobResult:
    progress("Reading the engine's weights", 0, 0)
    answers = ((name, held) for name, engine in ENGINES.items() if (held := engine.held_weights(live)))
    name, held = next(answers, ("", None))
    if held is None:
        known = DEFAULT_ENGINE.package.title
        raise WorkbenchError(f"`verify` takes a live engine of {known}, and not a {type(live).__name__}.")
    served = _served(held.model)
    check = Verification(served, held, ENGINES[name].knows_loader(served.checkpoint))
    with torch.no_grad():
        for part in in_parts(given, check.served.checkpoint):
            progress("Comparing digests", len(check.pairs), len(held.digests))
            check.add(part)
    if not check.pairs and not held.unread:
        raise WorkbenchError(f"None of these weights is one of {held.model}, which the engine serves.")
    faults = check.faults()
    unfollowed = set(faults.get(UNFOLLOWED, ()))
    count = counted(len({pair.key for pair in check.pairs} - unfollowed), "weight")
    return with_checks(
        new_result("verify", held.model, EngineInfo(name, held.version, OBSERVED)),
        ran(ENGINE, f"{count} as every rank holds them, by digests.", _findings(check, faults)),
        *_gaps(check, unfollowed),
        needs=[ENGINE],
        scope=f"{count} in the live engine",
    )


def _findings(check: Verification, faults: dict[str, dict[Key, float]]) -> Iterator[Finding]:
    for kind, (what, fix) in _WORDS.items():
        if errors := faults.get(kind):
            names, error = check.served.catalog.labels(set(errors)), as_metric(median(errors.values()))
            size = "" if error is None else f"The difference is about {100 * error:.3g}%."
            yield finding(f"weight-{kind}", "error", names, about(names, "is", "are", what), size, fix=fix, error=error)
    if lacking := check.served.catalog.labels(check.not_given()):
        fault = about(lacking, "is", "are", "in the engine and absent from these weights")
        yield finding("weight-absent", "warning", lacking, fault, fix="give `state_dict()`, which has the buffers too.")


def _gaps(check: Verification, unfollowed: set[Key]) -> Iterator[Check]:
    def named(keys: set[Key], why: str) -> Check:
        names = abbreviate(check.served.catalog.labels(keys & check.served.slots.keys()))
        return not_run(ENGINE, f"{why} ({names})" if names else why, counted(len(keys), "weight"))

    if lacking := check.not_given():
        yield not_run(ENGINE, "they are not among those given", f"{counted(len(lacking), 'weight')} of the engine's")
    kernels = ", ".join(sorted(set(check.held.unread.values())))
    why = f"the layout of {kernels} is not known" if kernels else "the engine holds nothing of that name and shape"
    if unread := check.not_read():
        yield named(unread, why)
    elif kernels:  # on some ranks only
        yield not_run(ENGINE, why, abbreviate(check.held.unread))
    if unfollowed:
        yield named(unfollowed, "they differ in every layer, and this architecture's loader may rearrange them")
    if (tolerance := check.tolerance()) > EXACT:
        why = "the engine's values were not quantized as we would. Give the quantized tensors for an exact check"
        yield not_asked(ENGINE, why, f"differences under {tolerance:.1%} in quantized matrices")
    derived = "input and KV-cache scales, and tensors that the engine derives from its weights"
    yield not_asked(ENGINE, "they are not digested", derived)
