"""Why a step is wrong: which experts and rank, and which known fault gives the engine's output."""

import math
from collections.abc import Iterator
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
from workbench.measure.trace.experts import share_gains
from workbench.measure.trace.steps import Step
from workbench.measure.weights.engine_faults import Fault
from workbench.runners.emulation.points import EXPERTS, PROJECTION
from workbench.thresholds import (
    BF16_STEP,
    CAUSE_IMPROVEMENT,
    CAUSE_MARGIN,
    CHANNEL_GROUP,
    FITTED_PENALTY,
    STANDS_OUT,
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
    base: Tensor | int  # what the step only passes on, such as a shared expert's output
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
    own = (wrong.theirs.double() - wrong.base)[failing].norm(dim=1) / wrong.error.sizes[failing]
    if (own <= CAUSE_MARGIN * wrong.error.noise[failing] * torch.is_tensor(wrong.base)).all():
        return Cause("rows-unwritten", "those rows left unwritten: they are zero")
    return None


def is_unreduced(wrong: WrongStep, earlier: Step) -> bool:
    """Whether each rank went on with its own partial sum of that `earlier` step."""
    copies, parts = wrong.step.copies, earlier.partial_sums
    if len(copies) != len(parts) or copies[0].shape != parts[0].shape:
        return False
    gaps = [(theirs.float() - wrong.ours).flatten() for theirs in copies]
    lacking = [(part.float() - earlier.copies[0]).flatten() for part in parts]
    return torch.cosine_similarity(torch.cat(gaps), torch.cat(lacking), dim=0).item() > 1 - STANDS_OUT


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
        """The error of each of `rows`, relative to the candidate where a fault has made the output larger."""
        wrong, rows = self.wrong, self.rows
        if candidate is None:
            return wrong.error.errors[rows] + math.inf
        own = (candidate.double() - (wrong.base[rows] if torch.is_tensor(wrong.base) else 0)).norm(dim=1)
        sizes = (
            torch.maximum(own, BF16_STEP * wrong.error.sizes[rows])
            if not torch.is_tensor(wrong.base)
            else torch.maximum(own, wrong.error.sizes[rows])
        )
        return ((wrong.theirs[rows].double() - candidate.double()).norm(dim=1) / sizes).nan_to_num(math.inf, math.inf)

    def _fit(self, left: Tensor, cause: Cause, fitted: bool) -> tuple[float, Cause] | None:
        error, count = self.wrong.error, len(self.failing)
        median, within = left[:count].median().item(), left <= error.limits[self.rows]
        most = min(
            CAUSE_MARGIN * error.noise[self.failing].median().item(),
            CAUSE_IMPROVEMENT * error.errors[self.failing].median().item(),
        )
        if not median <= most or within[:count].float().mean() < 0.75:
            return None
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
            return self._fit(left, Cause("experts-dropped", "those experts left out of the sum"), fitted=False)
        cause = Cause(GAIN, f"a constant gain of {gain:.3g}", gain)
        # A gain that is smaller than the noise cannot halve the error. It shows only over many tokens.
        is_small = (
            wrong.error.worst.name in ("gain", "expert")
            and left[: len(self.failing)].median() <= wrong.error.noise[self.failing].median() * CAUSE_MARGIN / 2
        )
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
        return self._tried(setting.fault(math.exp(best)), fitted=True)


def rank_at_fault(wrong: WrongStep, engine: TracedEngine, spans: list[slice]) -> int | None:
    """By its experts, by its columns of the output, or by its part of a sum."""
    step = wrong.step
    if engine.expert_ranks and step.point.step == EXPERTS:
        ranks = {engine.expert_ranks[expert] for expert in wrong.experts if expert < len(engine.expert_ranks)}
    elif step.slices > 1:
        groups = (wrong.error.by_channels > 1).nonzero().flatten() * CHANNEL_GROUP
        ranks = set((groups * step.slices // wrong.theirs.shape[1]).tolist()) if step.slices == engine.ranks else set()
    elif engine.ranks > 1 and step.point.step in (PROJECTION, EXPERTS) and not wrong.experts:
        ranks = set(_by_partial_sums(wrong, engine.ranks, CauseSearch(wrong, spans).failing))
    else:
        return None
    return ranks.pop() if len(ranks) == 1 else None


def _by_partial_sums(wrong: WrongStep, ranks: int, rows: Tensor) -> Iterator[int]:
    def without(rank: int, model: Weights, key: Key, _: Rows) -> Weight:
        weight = model.read(key)
        if weight.data.ndim != 2 or (key.expert is not None and key.part != "down"):
            return weight
        values = weight.bf16().clone()
        values.tensor_split(ranks, 1)[rank].zero_()
        return Weight(values)

    tokens = wrong.step.tokens[rows]
    rests = (
        [wrong.step.trial(KnownFault("", "", (), read=partial(without, rank)), tokens) for rank in range(ranks)]
        if len(rows)
        else [None]
    )
    if all(rest is not None for rest in rests):
        ours = wrong.ours[rows].float()
        gains = (
            share_gains(wrong.theirs[rows] - ours, torch.stack([ours - rest for rest in rests], 1))[0]
            .median(0)
            .values.abs()
        )
        if gains.max() > STEP_GAIN_LIMIT:
            yield from (gains > STANDS_OUT * gains.max()).nonzero().flatten().tolist()


def _only_experts(experts: list[int], fault: Fault, model: Weights, key: Key, rows: Rows) -> Weight:
    return fault(model, key, rows) if key.expert in experts else model.read(key, rows)


def _spread(chosen: Tensor, most: int) -> Tensor:
    rows = chosen.nonzero().flatten()
    return rows[torch.linspace(0, len(rows) - 1, most).round().long()] if len(rows) > most else rows
