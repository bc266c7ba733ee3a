"""Why a step is wrong: which known fault gives the engine's output."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.catalog import Key
from workbench.engines.tracing.trace import TracedEngine
from workbench.formats.weight import Weight
from workbench.intent.reader import Rows
from workbench.intent.weights import Weights
from workbench.measure.known_faults import KnownFault, WrongSetting
from workbench.measure.trace.errors import StepError, fitted_gain
from workbench.measure.trace.steps import Step
from workbench.measure.weights.engine_faults import Fault
from workbench.thresholds import (
    BF16_STEP,
    CAUSE_IMPROVEMENT,
    CAUSE_MARGIN,
    CAUSE_TOKENS,
    FITTED_PENALTY,
    STEP_GAIN_LIMIT,
)

_FAILING_ROWS, _PASSING_ROWS = 12, 4  # that a cause is tried on, since each may need other experts
GAIN = "gain"
_GRID, _REFINEMENTS = 17, 10
_FLOAT16 = torch.finfo(torch.float16).max


class Cause(NamedTuple):
    name: str
    words: str  # completes "Its output is reproduced with"
    value: float | None = None
    known: KnownFault | None = None
    spares_others: bool = False  # under it, the tokens that pass stay as they are


@dataclass(eq=False)
class WrongStep:
    step: Step
    theirs: Tensor  # the copy that is furthest off
    error: StepError
    base: Tensor  # what the step only passes on, such as a shared expert's output
    experts: list[int] = field(default_factory=list)  # empty unless only some are at fault
    rank: int | None = None
    cause: Cause | None = None

    @property
    def ours(self) -> Tensor:
        return self.step.expected[0]


def plain_cause(wrong: WrongStep, engine: TracedEngine) -> Cause | None:
    """One that shows in the engine's values themselves."""
    failing = wrong.error.failing
    theirs, ours = wrong.theirs[failing].float(), wrong.ours[failing].float()
    largest = max(ours.abs().max().item(), wrong.step.peak)
    if engine.dtype == "float16" and largest > (1 - BF16_STEP) * _FLOAT16 and not theirs.abs().max() < _FLOAT16:
        return Cause("float16-overflow", f"float16, which ends at {_FLOAT16:,.0f}: it needs {largest:,.0f}", largest)
    step, own = wrong.step, (wrong.theirs.double() - wrong.base)[failing]
    leftovers = {"they are zero": torch.zeros_like(own)}
    if step.shares is not None:  # some kernels write over their input
        leftovers["they still hold the input"] = torch.cat([run.routing[0] for run in step.runs])[step.tokens[failing]]
    # Only a sum with a shared expert's output has been rounded since.
    slack = 0 if step.shares is None else (CAUSE_MARGIN * wrong.error.noise * wrong.error.sizes)[failing]
    for words, values in leftovers.items():
        if ((own - values).norm(dim=1) <= slack).all():
            return Cause("rows-unwritten", f"those rows left unwritten: {words}")
    return None


class CauseSearch:
    """Tries faults on a few tokens of the sequence that has the most failing ones."""

    def __init__(self, wrong: WrongStep, spans: list[slice]) -> None:
        self.wrong, tokens, failing = wrong, wrong.step.tokens, wrong.error.failing & wrong.error.errors.isfinite()
        inside = max(
            ((tokens >= span.start) & (tokens < span.stop) for span in spans), key=lambda own: (own & failing).sum()
        )
        self.failing = _spread(inside & failing, _FAILING_ROWS)
        self.rows = torch.cat([self.failing, _spread(inside & ~wrong.error.failing, _PASSING_ROWS)])

    def best(self, known: list[KnownFault], settings: list[WrongSetting], likely: list[KnownFault]) -> Cause | None:
        """The `likely` ones explained another layer, and are taken at once if they fit."""
        if not len(self.failing):
            return None
        applies = partial(filter, self._applies)
        fits = [fit for fault in applies(likely) if (fit := self._tried(fault))]
        fits = fits or [fit for fault in applies(known) if (fit := self._tried(fault))]
        fits += filter(None, [self._gain()])
        if not any(cause.known for _, cause in fits):
            fits += filter(None, (self._fitted(one) for one in settings if self._applies(one.fault(one.low))))
        return min(fits, key=lambda fit: fit[0])[1] if fits else None

    def _applies(self, fault: KnownFault) -> bool:
        return self.wrong.step.point.step in fault.steps or bool(self.wrong.step.covers & {*fault.steps})

    def _left(self, candidate: Tensor | None) -> Tensor:
        """The error of each of `rows`. It is relative to the candidate, since a fault may change the output's size."""
        wrong, rows = self.wrong, self.rows
        if candidate is None:
            return wrong.error.errors[rows] + math.inf
        sizes = torch.maximum((candidate - wrong.base[rows]).norm(dim=1), wrong.error.sizes[rows] / 4)
        return ((wrong.theirs[rows].double() - candidate.double()).norm(dim=1) / sizes).nan_to_num(math.inf, math.inf)

    def _fit(self, left: Tensor, cause: Cause, fitted: bool) -> tuple[float, Cause] | None:
        error, count = self.wrong.error, len(self.failing)
        median, within = left[:count].median().item(), left <= error.limits[self.rows]
        most = min(
            CAUSE_MARGIN * error.noise[self.failing].median().item(),
            CAUSE_IMPROVEMENT * error.errors[self.failing].median().item(),
        )
        if not median <= most or within[:count].float().mean() < CAUSE_TOKENS:
            return None
        # Errors that BF16 cannot resolve are all the same.
        score = (median + BF16_STEP / 4) * (FITTED_PENALTY if fitted else 1)
        return score, cause._replace(spares_others=len(within) > count and bool(within[count:].all()))

    def _under(self, fault: KnownFault) -> Tensor:
        if fault.read and self.wrong.experts:
            fault = replace(fault, read=partial(_only_experts, self.wrong.experts, fault.read))
        return self._left(self.wrong.step.trial(fault, self.wrong.step.tokens[self.rows]))

    def _tried(self, fault: KnownFault, fitted: bool = False) -> tuple[float, Cause] | None:
        return self._fit(self._under(fault), Cause(fault.cause, fault.words, fault.value, fault), fitted)

    def _gain(self) -> tuple[float, Cause] | None:
        wrong, step = self.wrong, self.wrong.step
        part = wrong.ours.double() - wrong.base
        if wrong.experts and step.shares is not None and step.ids is not None:
            part = (step.shares.double() * torch.isin(step.ids, step.ids.new_tensor(wrong.experts))[..., None]).sum(1)
        rows = wrong.error.failing & wrong.error.errors.isfinite()
        gain = fitted_gain((wrong.theirs.double() - wrong.ours + part)[rows], part[rows], wrong.error.sizes[rows])
        left = self._left((wrong.ours + (gain - 1) * part)[self.rows])
        if abs(gain) < STEP_GAIN_LIMIT and wrong.experts:
            fit = self._fit(left, Cause("experts-dropped", "those experts left out of the sum"), fitted=False)
            return fit and (0, fit[1])  # before any fault that only makes them very small
        cause = Cause(GAIN, f"a constant gain of {gain:.3g}", gain)
        # A gain that is smaller than the noise cannot halve the error. It shows only over many tokens.
        noise = wrong.error.noise[self.failing].median()
        is_small = wrong.error.worst.name in ("gain", "expert") and left[: len(self.failing)].median() <= noise
        return self._fit(left, cause, fitted=True) or ((math.inf, cause) if is_small else None)

    def _fitted(self, setting: WrongSetting) -> tuple[float, Cause] | None:
        """On a grid of logarithms, and then by halving the step."""

        def left(log: float) -> float:
            return self._under(setting.fault(math.exp(log)))[: len(self.failing)].clamp(max=10).mean().item()

        low, step = math.log(setting.low), math.log(setting.high / setting.low) / (_GRID - 1)
        least, best = min((left(low + at * step), low + at * step) for at in range(_GRID))
        for _ in range(_REFINEMENTS):
            step /= 2
            least, best = min((least, best), *((left(log), log) for log in (best - step, best + step)))
        value = math.exp(best)
        return self._tried(setting.fault(value), fitted=True) if setting.low <= value <= setting.high else None


def _only_experts(experts: list[int], fault: Fault, model: Weights, key: Key, rows: Rows) -> Weight:
    return fault(model, key, rows) if key.expert in experts else model.read(key, rows)


def _spread(chosen: Tensor, most: int) -> Tensor:
    rows = chosen.nonzero().flatten()
    return rows[torch.linspace(0, len(rows) - 1, most).round().long()] if len(rows) > most else rows
