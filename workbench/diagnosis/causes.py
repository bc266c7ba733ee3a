"""Names the cause of each weight beyond its limit: the hypothesis that brings its error back within it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.diagnosis.finding import Finding, about, finding
from workbench.formats.format import Format
from workbench.measure.records import as_metric
from workbench.measure.weights import hypotheses
from workbench.measure.weights.expected_error import block_errors, judge, judged_block, worst_block
from workbench.measure.weights.pair import ModelPair
from workbench.progress import Progress
from workbench.thresholds import SAME_GAIN, UNRELATED_ERROR

UNEXPLAINED = "unexplained-error"
SKETCH_ROWS = 8
# What is wrong, and the fix.
_WORDS = {
    "scale-inverted": ("scales stored as divisors, where the engine multiplies by them", "invert them."),
    "scale-transposed": ("a scale grid that is turned on its side", "turn it back."),
    "global-scale-inverted": (
        "the inverse of the right global scale, as when llm-compressor's and ModelOpt's are mixed up",
        "invert it.",
    ),
    "nibbles-swapped": ("the two codes of each byte in the wrong order", "swap them back."),
    "gate-up-swapped": ("gate and up in each other's place", "swap them back."),
    "experts-permuted": ("the weights of other experts of the same layer", "put them back in order."),
    "norm-offset": (
        "smoothing factors (as by AWQ or SmoothQuant) divided out of {divided}, where the model multiplies by {used}",
        "divide {used} by them instead. `fix` does that from the reference.",
    ),
    "scale-gain": ("the right values with the wrong factor", "quantize again from the reference."),
}


class Cause(NamedTuple):
    code: str
    before: float
    after: float = math.nan
    gains: tuple[float, float] | None = None  # the least and the greatest, for scale-gain
    belongs_at: int | None = None  # the expert that these weights are, for experts-permuted
    block: tuple[int, int] | None = None  # the worst one's row and column, where blocks differ


# Found while a layer is at hand, so that a model on the hub is not fetched again.
_CAUSES: WeakKeyDictionary[ModelPair, dict[Key, Cause]] = WeakKeyDictionary()


class Explainer:
    def __init__(self, pair: ModelPair) -> None:
        self._pair = pair
        self._known = _CAUSES.setdefault(pair, {})
        self._sketches: tuple[Key, list[int], Tensor] | None = None

    def explain_all(self, errors: dict[Key, float], progress: Progress) -> dict[Key, Cause]:
        causes = {}
        for done, (key, error) in enumerate(errors.items()):
            progress("Testing causes", done, len(errors))
            causes[key] = self.explain(key, error)
        return causes

    def explain(self, key: Key, before: float) -> Cause:
        if key not in self._known:
            self._known[key] = self._explain(key, before)
        return self._known[key]

    def _explain(self, key: Key, before: float) -> Cause:
        model, reference = self._pair.model, self._pair.reference
        weight, wanted = model.stored(key), reference.read(key).values()
        values, scheme = weight.values(), weight.scheme
        tried = []
        for code, undo in hypotheses.REVERSIBLE.items():
            undone = undo(model, key)
            if undone is not None and not (check := judge(undone.values(), wanted, scheme)).faulty:
                tried.append(Cause(code, before, check.error))
        if key.part.endswith("norm.weight"):
            original, offset = self._pair.original.read(key).values(), int(model.checkpoint.has_zero_centred_norms)
            mistaken = hypotheses.smoothed_with_other_offset(original, wanted, offset)
            if not (check := judge(values, mistaken, scheme)).faulty:
                return Cause("norm-offset", before, check.error)
        whole, gain = hypotheses.fitted_gain(values, wanted)
        if not (check := judge(whole, wanted, scheme)).faulty:
            tried.append(Cause("scale-gain", before, check.error, (gain.item(), gain.item())))
        if tried:
            # A fitted gain always does a little better than an exact cause, so it must do clearly better.
            return min(tried, key=lambda cause: cause.after * (1 + SAME_GAIN if cause.gains else 1))

        if before > UNRELATED_ERROR:
            other = hypotheses.partner(reference, key)
            if other and not (check := judge(values, reference.read(other).values(), scheme)).faulty:
                return Cause("gate-up-swapped", before, check.error)
            if key.expert is not None:
                other = key._replace(expert=self._likeliest_expert(key, values))
                if not (check := judge(values, reference.read(other).values(), scheme)).faulty:
                    return Cause("experts-permuted", before, check.error, belongs_at=other.expert)
        block = None
        if weight.scale is not None:
            size = judged_block(scheme, tuple(values.shape))
            block = worst_block(block_errors(values, wanted, size))
            blockwise, gains = hypotheses.fitted_gain(values, wanted, size)
            if not (check := judge(blockwise, wanted, scheme)).faulty:
                return Cause("scale-gain", before, check.error, (gains.min().item(), gains.max().item()), block=block)
        return Cause(UNEXPLAINED, before, block=block)

    def _likeliest_expert(self, key: Key, values: Tensor) -> int:
        """The reference's expert whose first rows are nearest."""
        reference, family = self._pair.reference, key._replace(expert=None)
        rows = 0, min(SKETCH_ROWS, len(values))
        if self._sketches is None or self._sketches[0] != family:
            keys = [k for k in reference.catalog.layers[key.layer] if k.part == key.part and self._pair.comparable(k)]
            sketches = torch.stack([reference.read(k, rows).values() for k in keys])
            self._sketches = family, [k.expert or 0 for k in keys], sketches
        _, experts, sketches = self._sketches
        return experts[int((sketches - values[: rows[1]]).square().sum((1, 2)).argmin())]


def findings_of(pair: ModelPair, causes: dict[Key, Cause]) -> Iterator[Finding]:
    by_code: dict[str, dict[Key, Cause]] = defaultdict(dict)
    for key, cause in causes.items():
        by_code[cause.code][key] = cause
    for code, found in by_code.items():
        names = pair.model.catalog.labels(set(found))
        before, after = (median(getattr(cause, side) for cause in found.values()) for side in ("before", "after"))
        details: dict[str, Any] = {"error_before": as_metric(before), "error_after": as_metric(after)}
        matrices = [[pair.model.slots[key].label, key.part, cause.belongs_at] for key, cause in found.items()]
        format = pair.model.reader.quantized_scheme(pair.model.slots[next(iter(found))].module).format
        worst, several = max(found, key=lambda key: found[key].before), len(found) > 1
        if code == UNEXPLAINED:
            amount = f"a median of {percent(before)}" if several else percent(before)
            rest = f", or in some blocks by more than {format.name} rounding explains, and no known cause fits."
            opening, evidence = about(names, "differs", "differ", f"from the reference by {amount}", rest), ""
            fix = "quantize again from the reference, if that is the model that this was made from."
        else:
            used, divided = ("1 + w", "w") if pair.model.checkpoint.has_zero_centred_norms else ("w", "1 + w")
            what, fix = (words.format(used=used, divided=divided) for words in _WORDS[code])
            opening = about(names, "has", "have", what, _gain_words(found, format) if code == "scale-gain" else ".")
            error = "median weight error" if several else "weight error"
            evidence = f"The {error} is {percent(before)}, and {percent(after)} with that undone."
        label = pair.model.slots[worst].label
        where = f"The worst is `{label}`, at {percent(found[worst].before)}." if names[1:] else ""
        if block := found[worst].block:
            details["worst_block"] = {"module": label, "row": block[0], "column": block[1]}
            where = f"{where} Its" if where else "The"
            where += f" worst block is row {block[0]}, column {block[1]}."
        yield finding(code, "error", names, opening, evidence, where, fix=fix, **details, matrices=matrices)


def _gain_words(found: dict[Key, Cause], format: Format) -> str:
    gains = [gain for cause in found.values() for gain in cause.gains or ()]
    low, high = min(gains), max(gains)
    if high > (1 + SAME_GAIN) * low:
        return f": from {low:.3g} to {high:.3g} times, as when scales are rounded or merged without requantizing."
    known = (
        f", as when {cause}" for gain, cause in format.gain_causes.items() if abs(math.log2(low / gain)) < SAME_GAIN
    )
    return f": {median(gains):.3g} times{next(known, '')}."


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 10 else f"{share:.2g} times their size"
