"""`verify`: does a live engine hold these weights?"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from statistics import median
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.checkpoint.names import abbreviate, number_ranges
from workbench.checkpoint.sources import open_checkpoint
from workbench.diagnosis.coverage import ENGINE, Check, not_asked, not_run, ran
from workbench.diagnosis.finding import Finding, about, counted, finding
from workbench.engines import ENGINES
from workbench.engines.engine import Engine
from workbench.engines.held import EVERY_LAYER, HeldWeights
from workbench.engines.load_report import OBSERVED
from workbench.errors import WorkbenchError
from workbench.intent.weights import Weights
from workbench.isolation import isolated
from workbench.measure.records import as_metric
from workbench.progress import Progress
from workbench.result import EngineInfo, JobResult, new_result, with_checks
from workbench.thresholds import EXACT, OTHER_QUANTIZER
from workbench.weight_sync.given import Given, Parts, in_parts, pairs_of
from workbench.weight_sync.update import NamedTensors
from workbench.weight_sync.verifying import TIED, UNFOLLOWED, Verification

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


class Digested:
    """Named tensors that are digested as they are iterated over, for `verify` to take afterwards."""

    def __init__(self, live: Any, named_tensors: NamedTensors, model: str | None, layers: slice | None) -> None:
        if isinstance(named_tensors, str) or not isinstance(named_tensors, Iterable):
            raise WorkbenchError("`digest` takes a state dict, or an iterator of (name, tensor) pairs.")
        self.layers = _chosen(layers)
        engine, layout = _ask(live, lambda engine: engine.held_layout(live))
        if layout.obstacle:
            raise WorkbenchError(f"No digest can be taken: {layout.obstacle}.")
        self._check = _verification(engine, layout, model, self.layers, ahead=True)
        self._named_tensors: NamedTensors | None = named_tensors
        self._finished = False

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        named_tensors, self._named_tensors = self._named_tensors, None
        if named_tensors is None:
            raise WorkbenchError("These tensors have been sent already. Call `digest` for each update.")
        return self._digesting(iter(pairs_of(named_tensors)))

    @isolated
    def _digesting(self, pairs: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        parts = Parts(self._check.served.checkpoint, streamed=True, layers=self.layers)
        for name, tensor in pairs:
            for part in parts.add(name, tensor):
                self._check.add(part)
            yield name, tensor
        self._check.add(parts.rest())
        self._finished = True

    def against(self, held: HeldWeights) -> Verification:
        if not self._finished:
            raise WorkbenchError("The tensors from `digest` have not all been sent. Call `verify` after the update.")
        if held.model != self._check.held.model:
            raise WorkbenchError(f"This digest is for an engine that serves {self._check.held.model}.")
        return self._check.after(held)


def _chosen(layers: slice | None) -> range:
    if layers is None:
        return EVERY_LAYER
    bounds = (layers.start, layers.stop, layers.step) if isinstance(layers, slice) else [-1]
    if not all(one is None or (isinstance(one, int) and one >= 0) for one in bounds) or layers.step == 0:
        raise WorkbenchError("`layers` is a slice with no negative number, such as `slice(step % 4, None, 4)`.")
    return EVERY_LAYER[layers]


def _ask(live: Any, question: Callable[[type[Engine]], HeldWeights | None]) -> tuple[type[Engine], HeldWeights]:
    for engine in ENGINES.values():
        if held := question(engine):
            return engine, held
    what = "This string names none" if isinstance(live, str) else f"A {type(live).__name__} is neither"
    titles = " or ".join(one.package.title for one in ENGINES.values() if one.held_weights is not Engine.held_weights)
    raise WorkbenchError(f"`verify` takes a live engine of {titles}, or its server's URL. {what}.")


def _verification(
    engine: type[Engine], held: HeldWeights, model: str | None, layers: range, ahead: bool = False
) -> Verification:
    try:
        served = _served(model or held.model)
    except WorkbenchError as error:
        if model:
            raise
        raise WorkbenchError(f"{error} The engine was started from that; give a copy of it as `model`.") from None
    if layers != EVERY_LAYER and not any(layer in layers for layer in served.catalog.layers if layer is not None):
        raise WorkbenchError(f"`layers` selects none of the layers of {served.checkpoint.name}.")
    return Verification(served, held, engine.knows_loader(served.checkpoint), ahead, layers)


def verify_engine(live: Any, given: Given, model: str | None, layers: slice | None, progress: Progress) -> JobResult:
    if isinstance(given, Digested) and (model or layers):
        raise WorkbenchError("With a digest, give `model` and `layers` to `digest`.")
    chosen = given.layers if isinstance(given, Digested) else _chosen(layers)
    progress("Reading the engine's weights", 0, 0)
    engine, held = _ask(live, lambda engine: engine.held_layers(live, chosen))
    result = new_result("verify", held.model, EngineInfo(engine.package.name, held.version, OBSERVED))
    if held.obstacle:
        unread = not_run(ENGINE, held.obstacle, f"the weights of {'a sleeping' if held.asleep else 'the'} engine")
        return with_checks(result, unread, needs=[ENGINE], scope="nothing")
    if isinstance(given, Digested):
        check = given.against(held)
    else:
        check = _verification(engine, held, model, chosen)
        with torch.no_grad():
            for part in in_parts(given, check.served.checkpoint, whole_layers=bool(held.recognise), layers=chosen):
                progress("Comparing digests", len(check.pairs), len(held.digests))
                check.add(part)
    if not (check.pairs or held.unread or (held.recognise and check.expected)):
        raise WorkbenchError(f"None of these weights is one of {held.model}, which the engine serves.")
    faults = check.faults()
    unfollowed = set(faults.get(UNFOLLOWED, ()))
    count = counted(len({pair.key for pair in check.pairs} - unfollowed), "weight")
    ranks = "every rank" if not held.silent_ranks else "this process's rank" if held.launched_apart else "one replica"
    scope = f"{count} in {ranks} of the live engine" if held.silent_ranks else f"{count} in the live engine"
    numbers = {layer for layer in check.served.catalog.layers if layer is not None}
    left = {layer for layer in numbers if layer not in chosen}
    return with_checks(
        result,
        ran(ENGINE, f"{count} as {ranks} holds them, by digests.", _findings(check, faults)),
        *_gaps(check, unfollowed, set(faults.get(TIED, ()))),
        *([not_asked(ENGINE, "not asked for (`layers`)", f"layers {number_ranges(left)}")] if left else []),
        needs=[ENGINE],
        scope=f"{scope}, from {len(numbers - left)} of its {len(numbers)} layers" if left else scope,
    )


def _findings(check: Verification, faults: dict[str, dict[Key, float]]) -> Iterator[Finding]:
    for kind, (what, fix) in _WORDS.items():
        if errors := faults.get(kind):
            names, error = check.served.catalog.labels(set(errors)), as_metric(median(errors.values()))
            size = "" if error is None or error > 1e6 else f"The difference is about {100 * error:.3g}%."
            yield finding(f"weight-{kind}", "error", names, about(names, "is", "are", what), size, fix=fix, error=error)
    if lacking := check.served.catalog.labels(check.not_given()):
        fault = about(lacking, "is", "are", "in the engine and absent from these weights")
        fix = "see that the sender sends them, and give `state_dict()`, which has the buffers too."
        yield finding("weight-absent", "warning", lacking, fault, fix=fix)


def _gaps(check: Verification, unfollowed: set[Key], tied: set[Key]) -> Iterator[Check]:
    def named(keys: set[Key], why: str) -> Check:
        names = abbreviate(check.served.catalog.labels(keys & check.served.slots.keys()))
        return not_run(ENGINE, f"{why} ({names})" if names else why, counted(len(keys), "weight"))

    if check.held.silent_ranks:
        others = counted(check.held.silent_ranks, "other rank")
        if check.held.launched_apart:
            yield not_asked(ENGINE, "each process checks its own rank, so call `verify` in all of them", others)
        else:
            yield not_run(ENGINE, "the engine passes on the answers of one data-parallel replica only", others)
    if lacking := check.not_given():
        yield not_run(ENGINE, "they are not among those given", f"{counted(len(lacking), 'weight')} of the engine's")
    if check.ties_another_head:
        yield not_run(
            ENGINE, "the engine uses the embedding in its place, and the one given differs from that", "the head"
        )
    if drafts := [key for key in check.unmatched if key.tower == "draft"]:
        why = "they are past the model's last layer, as draft layers are"
        yield not_asked(ENGINE, why, f"{counted(len(drafts), 'weight')} of those given")
    kernels = ", ".join(sorted(set(check.held.unread.values())))
    why = f"the layout of {kernels} is not known" if kernels else "the engine holds nothing of that name and shape"
    if unread := check.not_read():
        yield named(unread, check.held.why_unread or why)
    elif kernels:  # on some ranks only
        yield not_run(ENGINE, why, abbreviate(check.held.unread))
    if unfollowed:
        yield named(unfollowed, "they differ in every layer, and this architecture's loader may rearrange them")
    if tied:
        yield named(tied, "they differ as little as another quantizer's ties would")
    if check.held.recognise:
        yield not_asked(ENGINE, "checksums do not show it", "whether a kernel wants these bytes in another layout")
    if (tolerance := max(check.tolerance(8), check.tolerance(4))) > EXACT:
        why = "the engine's values were not quantized as we would. Give the quantized tensors for an exact check"
        gap = not_run if tolerance > OTHER_QUANTIZER else not_asked  # at 4 bits, that may hide many steps of training
        yield gap(ENGINE, why, f"differences under {tolerance:.1%} in quantized matrices")
    derived = "input and KV-cache scales, and tensors that the engine derives from its weights"
    yield not_asked(ENGINE, "they are not digested", derived)
