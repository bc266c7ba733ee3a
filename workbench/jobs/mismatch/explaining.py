"""Which candidate, under which sampling, gives the log-probabilities that one side logged.

One takes another's place only if it is clearly closer to them. So a fault is named even where it hides in the noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.diagnosis.mismatch import HONEST, MAY_ROUND_LESS
from workbench.errors import NotRunnable
from workbench.inputs.rollouts.sample import Sample
from workbench.jobs.mismatch.emulating import Candidate, Emulator, Run, spread_over
from workbench.measure.rollouts.judging import Judge, Verdict
from workbench.measure.rollouts.sampler import fitted_sampling
from workbench.runners.emulation.routing import changed_share
from workbench.runners.sampling import Sampling
from workbench.thresholds import CAUSE_SHARE, CLEAR_IMPROVEMENT, LESS_ROUNDING_GAIN, ROLLOUT_MARGIN

RANKING_TOKENS, MOST_CONFIRMED = 256, 3
MOST_BY_LAYER = 131_072  # tokens run, over all the candidates that differ in one layer


class Fit(NamedTuple):
    run: Run
    sampling: Sampling = Sampling()
    shift: int = 0  # each value is that of the token so many later

    @property
    def logprobs(self) -> Tensor:
        return self.run.logprobs(self.sampling).roll(-self.shift)

    @property
    def is_honest(self) -> bool:
        """A sampling is judged beside the other side's."""
        return self.run.candidate.kind in HONEST and not self.shift


@dataclass(frozen=True)
class Explanation:
    expected: Fit  # the honest one to hold the side against
    noise: list[Run]  # that one, jittered
    verdict: Verdict  # on it
    telling: int  # tokens
    cause: Fit | None = None
    cause_rows: int = 0  # where the cause fits only some
    asked_differs: bool = True  # whether the tokens tell the first that was asked for from the expected one
    tried_layers: bool = True
    needs_wider_noise: bool = False  # to hold

    @property
    def is_right(self) -> bool:
        return self.cause is None and self.verdict.holds

    @property
    def sampling(self) -> Sampling:
        return (self.cause or self.expected).sampling


@dataclass
class Explainer:
    emulator: Emulator
    observed: Callable[[Sample], Tensor]
    task: str
    asked: Sequence[Candidate] = ()  # these are always run on every token
    _samplings: dict[Run, Sampling] = field(default_factory=dict, init=False)

    def explain(
        self, others: Iterable[Candidate], by_layer: Iterable[Candidate] = (), wider: Iterable[Candidate] = ()
    ) -> Explanation:
        """Those `by_layer` are tried if no other fits. Two `wider` ones then stand in for the jitters."""
        base, asked = self._first[0], self.asked_runs
        if not Fit(base).logprobs.isfinite().all():
            raise NotRunnable(f"with the weights of {base.end.weights.checkpoint.name} it gives NaN")
        fits, fails = [Fit(run) for run in asked], not self._verdict(Fit(base)).holds
        fits += self._nearest(list(others), fails)
        best, tried_layers = self._best(fits), True
        if fails and not self._fits(best):
            part, listed = self._part(fails), list(by_layer)
            if tried_layers := len(listed) * part.sample.tokens.count <= MOST_BY_LAYER:
                best = self._best(fits := fits + self._nearest(listed, fails))
        if not self._fits(best):  # then a sampling or a fault only took up some of another fault
            nearest = sorted([*fits, self._resampled(base)], key=lambda fit: self._judge.distance(fit.logprobs))
            honest = [fit for fit in fits if fit.is_honest]
            tried = (fit for fit in dict.fromkeys([*honest, *nearest[:1]]) if self._verdict(fit).holds)
            best = next(filter(self._fits, tried), None) or self._best(honest, resampled=False)
        expected, cause, rows = (best, None, 0) if best.is_honest else (Fit(base), best, 0)
        if cause is None:
            cause, rows = self._in_some_rows(expected, fits)
        differs = all(
            self._judge.is_closer(expected.logprobs, Fit(run, expected.sampling).logprobs) for run in asked[:1]
        )
        verdict, noise, telling = self._verdict(expected), self._noise(expected.run), int(self._judge.telling.sum())
        made = Explanation(expected, noise, verdict, telling, cause, rows, differs, tried_layers)
        if cause or verdict.holds or expected.sampling != Sampling():
            return made
        noise = self.emulator.run(list(wider), "Trying other roundings")
        if noise and (verdict := self._judge.verdict(expected.logprobs, [Fit(run).logprobs for run in noise])).holds:
            return replace(made, noise=noise, verdict=verdict, needs_wider_noise=True)
        return made

    def is_closer(self, other: Explainer) -> bool:
        """Whether what this one expects is clearly closer than what the other does."""
        return self._judge.is_closer(Fit(self._first[0]).logprobs, Fit(other._first[0]).logprobs)

    @property
    def routing_noise(self) -> tuple[Mapping[int, Tensor], float]:
        """The expected routing, and the share of it that jitter changes."""
        base, *jittered = self._first[:3]
        return base.routing, max(changed_share(run.routing, base.routing) for run in jittered)

    @property
    def asked_runs(self) -> list[Run]:
        return self._first[3:]

    @cached_property
    def _first(self) -> list[Run]:
        base = Candidate(self.emulator.weights)
        return self.emulator.run([base, *base.jittered, *self.asked], self.task)

    @cached_property
    def _noises(self) -> dict[Run, list[Run]]:
        return {self._first[0]: self._first[1:3]}

    def _noise(self, run: Run) -> list[Run]:
        """Each has its own, since a fault may make the model far more or less sensitive."""
        if run not in self._noises:
            self._noises[run] = self.emulator.run(run.candidate.jittered, "Confirming a cause")
        return self._noises[run]

    @cached_property
    def _judge(self) -> Judge:
        return self._judge_of(self._first[0])

    def _judge_of(self, base: Run) -> Judge:
        return Judge(self.observed(base.sample), Fit(base).logprobs, base.sample.row, base.sample.offsets)

    def _verdict(self, fit: Fit) -> Verdict:
        return self._judge.verdict(fit.logprobs, [fit._replace(run=run).logprobs for run in self._noise(fit.run)])

    def _fits(self, fit: Fit) -> bool:
        verdict, before = self._verdict(fit), self._verdict(Fit(self._first[0]))
        if fit.is_honest and fit.sampling == Sampling():
            return verdict.holds
        most = math.inf if before.holds else max(math.sqrt(ROLLOUT_MARGIN), CAUSE_SHARE * before.ratio)
        return verdict.ratio <= min(verdict.limit, most)

    def _best(self, fits: Sequence[Fit], resampled: bool = True) -> Fit:
        best = base = Fit(self._first[0])

        def take(others: Iterable[Fit]) -> None:
            nonlocal best
            for other in others:
                is_closer = self._judge.is_closer(other.logprobs, best.logprobs, one_run=other.run is best.run)
                best = other if is_closer else best

        take(fits)
        if resampled:
            take(base._replace(shift=shift) for shift in (1, -1))
            take([self._resampled(run) for run in dict.fromkeys((base.run, best.run))])
            take(fit._replace(sampling=best.sampling) for fit in (base, *fits))
        return best

    def _resampled(self, run: Run) -> Fit:
        if not len(scored := spread_over(self._judge.telling.nonzero()[:, 0], RANKING_TOKENS)):
            return Fit(run)
        if run not in self._samplings:
            given = run.sample.ids[scored], run.temperatures[scored], self._judge.observed[scored]
            self._samplings[run] = fitted_sampling(run.logits(scored), *given)
        return Fit(run, self._samplings[run])

    def _part(self, fails: bool) -> Emulator:
        """On the worst rows; or, where none is wrong, on those that are quickest to run."""
        sample = self.emulator.sample
        worst = -self._judge.by_row(Fit(self._first[0]).logprobs).nan_to_num(-math.inf)
        order = (worst if fails else torch.tensor([row.prompt_length for row in sample.rows])).argsort(stable=True)
        return replace(self.emulator, sample=sample.part(order.tolist(), RANKING_TOKENS))

    def _nearest(self, candidates: Sequence[Candidate], fails: bool) -> list[Fit]:
        """Ranked on a few tokens. Those that come nearer than the expected one are run on all, in their order."""
        if not candidates:
            return []
        base, *runs = self._part(fails).run([self._first[0].candidate, *candidates], "Trying causes")
        judge = self._judge_of(base)
        own, *others = (judge.distance(Fit(run).logprobs) for run in (base, *runs))
        gains = [LESS_ROUNDING_GAIN if one.kind in MAY_ROUND_LESS else CLEAR_IMPROVEMENT**-2 for one in candidates]
        nearer = [at for at, distance in enumerate(others) if distance < own - math.log(gains[at])]
        chosen = sorted(sorted(nearer, key=others.__getitem__)[:MOST_CONFIRMED])
        return list(map(Fit, self.emulator.run([candidates[at] for at in chosen], "Confirming a cause")))

    def _in_some_rows(self, expected: Fit, fits: Sequence[Fit]) -> tuple[Fit | None, int]:
        """As when one of several engines missed the update."""
        judge, row = self._judge, self.emulator.sample.row
        for fit in (fit._replace(sampling=expected.sampling) for fit in fits if not fit.is_honest):
            if not (theirs := judge.closer_rows(fit.logprobs, expected.logprobs)).any():
                continue
            sides = (
                [one._replace(run=run).logprobs for run in (one.run, *self._noise(one.run))] for one in (fit, expected)
            )
            mixed, *jittered = (one.where(theirs[row], other) for one, other in zip(*sides, strict=True))
            if judge.verdict(mixed, jittered).holds:
                return fit, int(theirs.sum())
        return None, 0
